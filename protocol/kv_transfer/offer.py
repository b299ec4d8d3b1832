"""What two workers tell each other so that one can write into the other's pool."""

from msgspec import Struct


class Offer(Struct, frozen=True):
    """One back end by which one writer may reach a pool. Only that back end reads `details`."""

    backend: str
    details: bytes
    problem: str = ""  # If this is set, the back end cannot be used, and this says why.
