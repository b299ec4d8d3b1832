"""Rank ops: what a scheduler's rank asks of each of its tensor-parallel ranks, itself included.

Every rank gets the same op, does its own part, and answers with one RankResult. Ops and engine
steps travel over one socket, so each rank meets them in the order in which they were issued.
"""

from msgspec import Struct

from protocol.kv_transfer.head_mapping import Route
from protocol.kv_transfer.offer import Offer
from protocol.layout import PageRows, PoolLayout
from protocol.requests import Message


class ReplayStep(Message, frozen=True, kw_only=True):
    """Has a rank run the same engine step as the scheduler's rank. It gets no reply."""

    frame: bytes  # The engine encodes and decodes this.


class Heartbeat(Message, frozen=True, kw_only=True):
    """Shows that a rank is alive, and returns its `stats` and `revoked`."""


class OpenWriters(Message, frozen=True, kw_only=True):
    """Registers the processes that will write into each rank's pool, and returns `offers`."""

    pairing: str
    writers: list[dict[int, bytes]]  # It is indexed by target rank, then by source rank.


class SelectBackend(Message, frozen=True, kw_only=True):
    """Records which back end each writer chose, and so how that writer is fenced."""

    pairing: str
    backends: list[dict[int, str]]  # It is indexed by target rank, then by source rank.


class ClearProbe(Message, frozen=True, kw_only=True):
    """Zeroes a probe slot, so that an earlier probe cannot pass for the next one."""

    slot: int


class ReadProbe(Message, frozen=True, kw_only=True):
    """Returns the contents of a probe slot as `data`."""

    slot: int


class Checksum(Message, frozen=True, kw_only=True):
    """Returns each KV group's checksums of these rows as `data`."""

    rows: list[list[PageRows]]


class CopyFromLeader(Message, frozen=True, kw_only=True):
    """Has each follower copy these rows from the first rank's pool. The rest is like Checksum."""

    rows: list[list[PageRows]]
    checksums: bool


class OffloadPages(Message, frozen=True, kw_only=True):
    """Copies whole pages to these pages of the host tier, and keeps their checksums."""

    rows: list[list[PageRows]]
    host_pages: list[list[int]]


class ReloadPages(Message, frozen=True, kw_only=True):
    """Copies whole pages back from the host tier. It fails unless their checksums are as before."""

    rows: list[list[PageRows]]
    host_pages: list[list[int]]


class Fence(Message, frozen=True, kw_only=True):
    """Shuts a pairing's writers out. It finishes once none of their writes can land."""

    pairing: str


class Forget(Message, frozen=True, kw_only=True):
    """Drops the records of a pairing whose writers hold no grant."""

    pairing: str


class Connect(Message, frozen=True):
    """Opens each rank's links to the ranks that it writes to, and returns `links`."""

    pairing: str
    routes: list[Route]
    offers: list[dict[int, list[Offer]]]  # It is indexed by target rank, then by source rank.
    target: PoolLayout  # Every target rank's pool has this layout.
    pattern: bytes


class WriteProbe(Message, frozen=True, kw_only=True):
    """Writes the probe pattern into a slot of every target rank."""

    pairing: str
    slot: int


class WritePages(Message, frozen=True):
    """Writes rows into the target's pages, and returns their checksums as `data`.

    Even after an error, it finishes only once nothing reads the rows any more.
    """

    pairing: str
    rows: list[list[PageRows]]
    target_pages: list[list[int]]
    checksums: bool
    # If so, the rows are whole pages of the host tier, and the checksums are those that it kept.
    from_host: bool = False


class Disconnect(Message, frozen=True, kw_only=True):
    """Closes a pairing's links. Writes that are still queued on them fail."""

    pairing: str


TargetOp = OpenWriters | SelectBackend | ClearProbe | ReadProbe | Checksum | Fence | Forget
WriterOp = Connect | WriteProbe | WritePages | Disconnect
LocalOp = CopyFromLeader | OffloadPages | ReloadPages
RankOp = Heartbeat | TargetOp | WriterOp | LocalOp


class RankCall(Message, frozen=True, kw_only=True):
    """Carries an op from the scheduler's rank to another rank."""

    call_id: int
    op: RankOp


class RankResult(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One rank's outcome of an op. Each op says which fields it fills."""

    error: str = ""
    unreachable: bool = False  # The error is a network's, so trying again may help.
    data: list[bytes] = []
    offers: dict[int, list[Offer]] = {}  # The keys are source ranks.
    links: dict[int, tuple[str, str]] = {}  # Each target rank has a back end, and a reason for it.
    writes: list[tuple[str, int, float]] = []  # A complete write has a back end, bytes and seconds.
    stats: dict[str, int] = {}
    revoked: list[str] = []


class RankReply(Message, frozen=True, kw_only=True):
    """Carries one rank's result back."""

    call_id: int
    rank: int
    result: RankResult


def first_error(results: list[RankResult]) -> str:
    for rank, result in enumerate(results):
        if result.error:
            return f"rank {rank}: {result.error}" if len(results) > 1 else result.error
    return ""
