"""What the rank that holds a scheduler asks of each of its tensor-parallel ranks, itself included.

Every rank gets the same chore, does its own part, and answers with one Done. Chores and steps
travel down one line, so a rank meets them in the order in which they were given.
"""

from msgspec import Struct

from protocol.kv_transfer.head_mapping import Route
from protocol.kv_transfer.offer import Offer
from protocol.layout import PageRows, PoolLayout
from protocol.requests import Message


class Step(Message, frozen=True, kw_only=True):
    frame: bytes  # the engine's


class Survey(Message, frozen=True, kw_only=True):
    """Shows that the rank is alive. Gives `stats` and `revoked`."""


class Admit(Message, frozen=True, kw_only=True):
    """Gives `offers`."""

    pairing: str
    writers: list[dict[int, bytes]]  # by target rank, then by source rank


class Expect(Message, frozen=True, kw_only=True):
    pairing: str
    backends: list[dict[int, str]]  # likewise


class Clear(Message, frozen=True, kw_only=True):
    slot: int


class Read(Message, frozen=True, kw_only=True):
    """Gives the slot as `data`."""

    slot: int


class Sum(Message, frozen=True, kw_only=True):
    """Gives each KV group's checksums as `data`."""

    rows: list[list[PageRows]]


class Fence(Message, frozen=True, kw_only=True):
    pairing: str


class Forget(Message, frozen=True, kw_only=True):
    pairing: str


class Connect(Message, frozen=True, kw_only=True):
    """Gives `links`."""

    pairing: str
    routes: list[Route]
    offers: list[dict[int, list[Offer]]]  # by target rank, then by source rank
    target: PoolLayout  # of each target rank
    pattern: bytes


class Prove(Message, frozen=True, kw_only=True):
    pairing: str
    slot: int


class Ship(Message, frozen=True, kw_only=True):
    """Done, even with an error, only once nothing reads the rows. Gives checksums as `data`."""

    pairing: str
    rows: list[list[PageRows]]
    target_pages: list[list[int]]
    checksums: bool


class Disconnect(Message, frozen=True, kw_only=True):
    pairing: str


TargetChore = Admit | Expect | Clear | Read | Sum | Fence | Forget
WriterChore = Connect | Prove | Ship | Disconnect
Chore = Survey | TargetChore | WriterChore


class Ask(Message, frozen=True, kw_only=True):
    ticket: int
    chore: Chore


class Done(Struct, frozen=True, kw_only=True, omit_defaults=True):
    error: str = ""
    unreachable: bool = False  # the error may pass
    data: list[bytes] = []
    offers: dict[int, list[Offer]] = {}  # by source rank
    links: dict[int, tuple[str, str]] = {}  # by target rank: the back end, and why
    writes: list[tuple[str, int, float]] = []  # each complete one's back end, bytes and seconds
    stats: dict[str, int] = {}
    revoked: list[str] = []


class RankReply(Message, frozen=True, kw_only=True):
    ticket: int
    rank: int
    done: Done
