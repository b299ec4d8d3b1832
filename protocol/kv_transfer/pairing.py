"""How a decode worker and a prefill worker pair, prove their data path, and part.

The decode worker asks, and repeats itself until it is answered:

    Hello -> Welcome     the fingerprints match
    Open -> Linked       the prefill worker can write into the decode worker's pool
    Challenge -> Proof   it has written known bytes there; repeated for as long as the pair lives
    Part -> Parted       Parted may also be the answer to anything else

The ranks that hold the schedulers do the talking, for all of their tensor-parallel ranks.
"""

from typing import Annotated

from msgspec import Meta, to_builtins

from protocol.kv_transfer.offer import Offer
from protocol.layout import SCRATCH_BYTES, PoolLayout
from protocol.requests import Count, Message

# A pool's scratch is cut into slots. A writer keeps its pattern in slot 0, and a target gives each
# writer one of the others, so that a late proof can never touch a page.
PROOF_BYTES = 1024
PROOF_SLOTS = SCRATCH_BYTES // PROOF_BYTES
MAX_TP = 128  # they share a slot


class PairMessage(Message, frozen=True, kw_only=True):
    pairing: str  # new each time two workers pair, so that nothing of an earlier time counts


class Hello(PairMessage, frozen=True, kw_only=True):
    decode: str
    generation: int  # counts the decode worker's pairings; only the newest is accepted
    fingerprint: dict[str, str]
    tp: Annotated[int, Meta(ge=1, le=MAX_TP)]
    heads: tuple[Count, ...]  # that each of those ranks holds, in each KV group


class Welcome(PairMessage, frozen=True, kw_only=True):
    # By target rank, then by source rank: the transport's description of each process that will
    # write there, for fencing it.
    writers: list[dict[int, bytes]]
    pattern: bytes  # what its proofs will write


class Open(PairMessage, frozen=True, kw_only=True):
    offers: list[dict[int, list[Offer]]]  # by target rank, then by source rank
    pages: tuple[Count, ...]  # in each KV group of the decode worker's pool


class Linked(PairMessage, frozen=True, kw_only=True):
    backends: list[dict[int, str]]  # by target rank, then by source rank
    reason: str

    @property
    def transport(self) -> str:
        return ",".join(sorted({name for sources in self.backends for name in sources.values()}))


class Challenge(PairMessage, frozen=True, kw_only=True):
    number: int
    slot: Annotated[int, Meta(ge=1, lt=PROOF_SLOTS)]


class Proof(PairMessage, frozen=True, kw_only=True):
    number: int


class Part(PairMessage, frozen=True, kw_only=True):
    pass


class Parted(PairMessage, frozen=True, kw_only=True):
    reason: str
    drained: bool  # every write of this pairing is known to be complete
    refused: bool = False  # pairing again cannot help


def slot_offset(layout: PoolLayout, slot: int) -> int:
    return layout.scratch_offset + slot * PROOF_BYTES


def full_fingerprint(model: dict[str, str], layout: PoolLayout) -> dict[str, str]:
    """All that two workers must share. The protocol version is checked in every frame."""
    fields = dict(model)
    for kv_group in layout.kv_groups:
        for name, value in to_builtins(kv_group.whole).items():
            fields[f"layout.{kv_group.name}.{name}"] = str(value)
    fields["layout"] = ",".join(kv_group.name for kv_group in layout.kv_groups)
    return fields


def fingerprint_mismatch(prefill: dict[str, str], decode: dict[str, str]) -> str | None:
    differences = [
        f"{name} ({prefill.get(name)} against {decode.get(name)})"
        for name in sorted(prefill.keys() | decode.keys())
        if prefill.get(name) != decode.get(name)
    ]
    if not differences:
        return None
    return "the prefill and decode workers differ in " + ", ".join(differences)
