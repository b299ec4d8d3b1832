"""The messages by which a receiver and a holder pair, test their data path and part.

The receiver is the worker whose pool is written, and the holder is the one that writes. Two workers
that write to each other have a pairing for each direction. The receiver asks, and repeats itself
until it is answered:

    Hello -> Welcome     The fingerprints match.
    Open -> Linked       The holder can write into the receiver's pool.
    Probe -> ProbeAck    It has written known bytes there. This recurs while the pair lives.
    Close -> Closed      It writes no more. Closed may also answer any other message.

The ranks that hold the schedulers do the talking, for all of their tensor-parallel ranks. The two
ends' state machines are in receiver_pairing.py and holder_pairing.py.
"""

from typing import Annotated

from msgspec import Meta, field, to_builtins

from protocol.kv_transfer.offer import Offer
from protocol.layout import SCRATCH_BYTES, PoolLayout
from protocol.requests import Count, Message
from protocol.status import PairStatus

# A pool's scratch area is cut into slots. A writer keeps its probe pattern in slot 0, and a
# target gives each writer one of the others, so that a late probe can never touch a page.
PROBE_BYTES = 1024
PROBE_SLOTS = SCRATCH_BYTES // PROBE_BYTES
MAX_TP = 128  # The ranks that write to one target rank each probe a part of one slot.


class PairMessage(Message, frozen=True, kw_only=True):
    """The base of every message between a receiver and a holder."""

    pairing: str  # This id is new each time two workers pair, so older messages never count.


class Hello(PairMessage, frozen=True, kw_only=True):
    """Asks a holder to pair."""

    receiver: str = field(name="decode")  # Released workers know it by this name.
    generation: int  # It counts the receiver's pairings, and only the newest is accepted.
    fingerprint: dict[str, str]
    tp: Annotated[int, Meta(ge=1, le=MAX_TP)]
    heads: tuple[Count, ...]  # Each of its ranks holds this many KV heads of each KV group.
    # A worker keeps its address when it changes its role and id, so this says which id is meant.
    holder: str = ""
    on_demand: bool = False  # The pair serves only fetches, and ends when it has had none for long.


class Welcome(PairMessage, frozen=True, kw_only=True):
    """Accepts a Hello."""

    # These describe the processes that will write, so that they can be fenced. They are indexed by
    # target rank, then by source rank.
    writers: list[dict[int, bytes]]
    pattern: bytes  # The holder's probes will write these bytes.


class Open(PairMessage, frozen=True, kw_only=True):
    """Tells the holder how each of its ranks can reach the receiver's pools."""

    offers: list[dict[int, list[Offer]]]  # It is indexed by target rank, then by source rank.
    pages: tuple[Count, ...]  # The receiver's pool has this many pages in each KV group.


class Linked(PairMessage, frozen=True, kw_only=True):
    """Says that every link is connected, and over which back ends."""

    backends: list[dict[int, str]]  # It is indexed by target rank, then by source rank.
    reason: str  # It says why these back ends were chosen.

    def status(self, peer: str, healthy: bool = False) -> PairStatus:
        names = ",".join(sorted({name for sources in self.backends for name in sources.values()}))
        return PairStatus(peer=peer, healthy=healthy, transport=names, detail=self.reason)


class Probe(PairMessage, frozen=True, kw_only=True):
    """Asks for a test transfer into a slot of the scratch area."""

    number: int
    slot: Annotated[int, Meta(ge=1, lt=PROBE_SLOTS)]


class ProbeAck(PairMessage, frozen=True, kw_only=True):
    """Says that the test transfer is complete. The receiver then checks its own memory."""

    number: int


class Close(PairMessage, frozen=True, kw_only=True):
    """Asks the holder to finish its writes and end the pairing."""


class Closed(PairMessage, frozen=True, kw_only=True):
    """Says that the pairing has ended, and whether its writes are known to have ended too."""

    reason: str
    drained: bool  # Every write of this pairing is known to be complete.
    refused: bool = False  # Pairing again cannot help.


def slot_offset(layout: PoolLayout, slot: int) -> int:
    return layout.scratch_offset + slot * PROBE_BYTES


def full_fingerprint(model: dict[str, str], layout: PoolLayout) -> dict[str, str]:
    """Return all that two workers must share. Each frame carries the protocol version."""
    fields = dict(model)
    for kv_group in layout.kv_groups:
        for name, value in to_builtins(kv_group.whole).items():
            fields[f"layout.{kv_group.name}.{name}"] = str(value)
    fields["layout"] = ",".join(kv_group.name for kv_group in layout.kv_groups)
    return fields


def fingerprint_mismatch(holder: dict[str, str], receiver: dict[str, str]) -> str | None:
    differences = [
        f"{name} ({holder.get(name)} against {receiver.get(name)})"
        for name in sorted(holder.keys() | receiver.keys())
        if holder.get(name) != receiver.get(name)
    ]
    if not differences:
        return None
    return "the two workers differ in " + ", ".join(differences)
