"""What two workers tell each other so that one can write into the other's pool."""

from msgspec import Struct


class Offer(Struct, frozen=True):
    """One way for one writer to reach a pool. Only the back end reads `details`."""

    backend: str
    details: bytes
    problem: str = ""  # why this way is closed, if it is
