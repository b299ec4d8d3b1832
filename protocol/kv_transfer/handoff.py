"""The transfer of one prefix's pages, as two state machines with no I/O and no clock of their own.

    receiver (HandoffReceiver)               holder (HandoffSender)
      reserves pages      -- Grant -->         writes into those pages
      verifies its pool   <-- Commit --        once every write is complete

In a handoff, the holder is a prefill worker, which first computes the prompt. In a fetch, it is any
worker that has the prefix cached. The machines do not tell the two apart.

Messages may be lost, repeated or reordered. The receiver alone repeats itself, and the sender
answers from its state. Granted pages are released only after a verified Commit, after Drained
(nothing of this attempt will be written any more), or once the writer is fenced.
"""

import enum
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from protocol.kv_transfer.pairing import PairMessage
from protocol.kv_transfer.rank_ops import RankOp
from protocol.layout import KVCacheGroup, PageRows
from protocol.requests import (
    MAX_LOGPROBS,
    TOKEN_BYTES,
    BroughtTokens,
    Count,
    HeldPrefix,
    PromptLogprobs,
    Seconds,
)

CHECKSUMS_DIFFER = "the received pages failed their checksums"


class TargetRows(Struct, frozen=True):
    """A KV group's rows from `start` to `end`, and the receiver's pages for them, in order.

    For a sliding window, only the pages that `granted_entries` lists are granted.
    """

    start: Count
    end: Count
    pages: list[Count]


class TransferRequest(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a grant asks for. A handoff names `tokens`, and a fetch names `block_hashes`."""

    # This is the whole prompt, in TOKEN_BYTES for each id. The sender computes all but the last.
    tokens: bytes = b""
    targets: list[TargetRows]  # There is one for each KV group.
    checksums: bool = True
    cache_salt: str = ""
    top_prompt_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    trace_id: str = ""
    held_prefix: HeldPrefix | None = None  # The sender may fetch this before it computes.
    priority: int = 0
    # These name every block up to a resume point. The sender has them cached, or refuses.
    block_hashes: list[bytes] = []

    def __post_init__(self) -> None:
        if len(self.tokens) % TOKEN_BYTES:
            raise ValueError(f"{len(self.tokens)} bytes are no whole number of token ids")

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES


class TransferResult(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a commit claims."""

    written: list[tuple[int, int]]  # Each KV group was written from a start row to an end row.
    checksums: list[bytes] | None = None  # They go by the receiver's rank, then by KV group.
    cached_tokens: Count = 0
    brought: BroughtTokens = BroughtTokens()
    prefill_s: Seconds = 0.0  # It runs from the grant's arrival to the end of the last step.
    prompt_logprobs: PromptLogprobs | None = None


class AttemptMessage(PairMessage, frozen=True, kw_only=True):
    """The base of the messages about one handoff."""

    attempt: int  # An attempt is one grant's handoff. Attempts are numbered within a pairing.


class Grant(AttemptMessage, frozen=True, kw_only=True):
    """Lets the sender write into the named pages, until it commits or drains."""

    request: TransferRequest
    oldest_open: int  # The sender may forget earlier attempts, and must refuse their grants.


class Query(AttemptMessage, frozen=True, kw_only=True):
    """Asks how an attempt stands. The answer is Working, Commit or Drained."""


class Abort(AttemptMessage, frozen=True, kw_only=True):
    """Asks the sender to stop writing, and to confirm that with Drained."""

    # These blocks of a fetch failed their checksums, so the holder's copy may have gone bad.
    damaged: tuple[bytes, ...] = ()


class Working(AttemptMessage, frozen=True, kw_only=True):
    """Says that the sender is alive, and still computing or writing."""


class Commit(AttemptMessage, frozen=True, kw_only=True):
    """Says that every write of the attempt is complete."""

    result: TransferResult


class Drained(AttemptMessage, frozen=True, kw_only=True):
    """Says that nothing of the attempt will be written any more, and that no commit follows."""

    reason: str


class Action(enum.Enum):
    """What a machine needs its worker to do."""

    VERIFY = enum.auto()  # Checksum the granted rows in our own pool, and call `verified`.
    ACCEPT = enum.auto()  # The pages are readable.
    FAIL = enum.auto()  # The pages will never be readable.
    RELEASE = enum.auto()  # Nothing can write the pages any more, and the attempt is over.
    START = enum.auto()  # Fill the granted pages and call `written`, or call `reject`.
    STOP = enum.auto()  # Start no more writes, and call `drained` once the last is complete.


class Task(NamedTuple):
    """An action on one attempt. FAIL carries a reason, ACCEPT a result, and START a request."""

    action: Action
    attempt: int
    reason: str = ""
    result: TransferResult | None = None
    request: TransferRequest | None = None


# A worker carries these out in order: it sends messages, does tasks, and runs ops on its ranks.
Effects = list[PairMessage | Task | RankOp]


def granted_entries(kv_group: KVCacheGroup, start: int, tokens: int, block: int) -> list[int]:
    """Return the page-table entries to transfer for `tokens` tokens, from row `start` on.

    They hold the rows that the next token reads. For a sliding window they also hold the window at
    the last block boundary, from which a later request with the same prefix can resume.
    """
    size, end = kv_group.rows_per_page, kv_group.live_rows(tokens).stop
    if start >= end:
        return []
    first = start // size
    behind = [entry for entry in kv_group.resume_pages(tokens, block) if entry >= first]
    return [*behind, *range(max(first, kv_group.first_live_page(tokens)), -(-end // size))]


def granted_rows(kv_group: KVCacheGroup, target: TargetRows, entries: list[int]) -> list[PageRows]:
    """Return a target's rows in the receiver's pool, cut at the page edges."""
    size = kv_group.rows_per_page
    pages = zip(target.pages, entries, strict=True)
    rows = [PageRows(page, entry * size, size) for page, entry in pages]
    if rows and rows[-1].end_row > target.end:  # Entries ascend, so only the last can be partial.
        rows[-1] = replace(rows[-1], rows=target.end - rows[-1].first_row)
    return rows


class Receiving(enum.Enum):
    """How an attempt stands at the receiver."""

    GRANTED = enum.auto()  # The sender may be writing.
    VERIFYING = enum.auto()  # It has committed, and our checksums are running.
    ABANDONED = enum.auto()  # We aborted while the checksums were still reading the pages.
    QUARANTINED = enum.auto()  # Nobody wants the pages, but a write may still land in them.


@dataclass(slots=True)
class _Incoming:
    """The receiver's record of an open attempt."""

    request: TransferRequest
    asked_at: float
    silent_since: float | None = None  # The oldest unanswered repeat was sent then.
    state: Receiving = Receiving.GRANTED
    result: TransferResult | None = None


class HandoffReceiver:
    """The receiver's end of one pairing. It holds an attempt until its RELEASE."""

    def __init__(self, pairing: str, repeat_s: float) -> None:
        self._pairing = pairing
        self._repeat_s = repeat_s
        self._open: dict[int, _Incoming] = {}
        self._next_attempt = 0

    def __len__(self) -> int:
        return len(self._open)

    def unanswered_since(self, now: float) -> float:
        """Silence counts from a question, so that our own long step is not blamed on the peer."""
        times = (incoming.silent_since for incoming in self._open.values())
        return min((time for time in times if time is not None), default=now)

    def grant(self, request: TransferRequest, now: float) -> Grant:
        attempt = self._next_attempt
        self._next_attempt += 1
        self._open[attempt] = _Incoming(request, asked_at=now)
        oldest = next(iter(self._open))
        return Grant(pairing=self._pairing, attempt=attempt, request=request, oldest_open=oldest)

    def receive(self, message: Working | Commit | Drained, now: float) -> Effects:
        attempt = message.attempt
        incoming = self._open.get(attempt)
        if incoming is None:
            return []
        incoming.silent_since = None
        match incoming.state, message:
            case Receiving.GRANTED, Commit(result=result):
                if gap := _gap(incoming.request, result):
                    return [Task(Action.FAIL, attempt, gap), *self._quarantine(attempt)]
                incoming.state, incoming.result = Receiving.VERIFYING, result
                return [Task(Action.VERIFY, attempt, result=result)]
            case Receiving.GRANTED, Drained(reason=reason):
                return [Task(Action.FAIL, attempt, reason), *self._release(attempt)]
            case Receiving.QUARANTINED, Drained():
                return self._release(attempt)
        return []

    def verified(self, attempt: int, checksums: list[bytes] | None) -> Effects:
        """`checksums` are of the receiver's own memory, or None if there are none to compare."""
        incoming = self._open[attempt]
        assert incoming.result is not None
        wanted = incoming.state is Receiving.VERIFYING
        expected = incoming.result.checksums
        if (incoming.request.checksums or expected is not None) and checksums != expected:
            # The commit was wrong, so it cannot be trusted that the writes have ended either.
            where = _ranks_that_differ(incoming.request, expected, checksums)
            damaged = tuple(incoming.request.block_hashes)
            return self.unverified(attempt, CHECKSUMS_DIFFER + where, damaged)
        acceptance = Task(Action.ACCEPT, attempt, result=incoming.result)
        return ([acceptance] if wanted else []) + self._release(attempt)

    def unverified(self, attempt: int, reason: str, damaged: tuple[bytes, ...] = ()) -> Effects:
        """End a verification that found other checksums, or that one of our ranks failed."""
        wanted = self._open[attempt].state is Receiving.VERIFYING
        failure: Effects = [Task(Action.FAIL, attempt, reason)] if wanted else []
        return failure + self._quarantine(attempt, damaged)

    def abort(self, attempt: int) -> Effects:
        incoming = self._open.get(attempt)
        if incoming and incoming.state is Receiving.GRANTED:
            return self._quarantine(attempt)
        if incoming and incoming.state is Receiving.VERIFYING:
            incoming.state = Receiving.ABANDONED
        return []

    def tick(self, now: float) -> Effects:
        """Repeat what is unanswered. Time alone never releases a page."""
        effects: Effects = []
        for attempt, incoming in self._open.items():
            if now - incoming.asked_at < self._repeat_s:
                continue
            incoming.asked_at = now
            if incoming.silent_since is None:
                incoming.silent_since = now
            if incoming.state is Receiving.GRANTED:
                effects.append(Query(pairing=self._pairing, attempt=attempt))
            elif incoming.state is Receiving.QUARANTINED:
                effects.append(Abort(pairing=self._pairing, attempt=attempt))
        return effects

    def break_off(self, reason: str) -> Effects:
        """The pairing is lost. Attempts that are already committed may still be verified."""
        effects: Effects = []
        for attempt in self._in_state(Receiving.GRANTED):
            effects += [Task(Action.FAIL, attempt, reason), *self._quarantine(attempt)]
        return effects

    def fenced(self) -> Effects:
        """Call this after `break_off`, once no write of this pairing can land any more."""
        quarantined = self._in_state(Receiving.QUARANTINED)
        return [effect for attempt in quarantined for effect in self._release(attempt)]

    def _in_state(self, state: Receiving) -> list[int]:
        return [attempt for attempt, incoming in self._open.items() if incoming.state is state]

    def _quarantine(self, attempt: int, damaged: tuple[bytes, ...] = ()) -> Effects:
        self._open[attempt].state = Receiving.QUARANTINED
        return [Abort(pairing=self._pairing, attempt=attempt, damaged=damaged)]

    def _release(self, attempt: int) -> Effects:
        del self._open[attempt]
        return [Task(Action.RELEASE, attempt)]


def _gap(request: TransferRequest, result: TransferResult) -> str | None:
    """Return what a commit lacks. Checksums cover what was sent, and miss what was not."""
    reserved = [(target.start, target.end) for target in request.targets]
    if result.written != reserved:
        return f"the commit covers rows {result.written}, but {reserved} were reserved"
    if request.top_prompt_logprobs is not None and (
        len(result.prompt_logprobs or ()) != request.prompt_length - 1
    ):
        return "the commit lacks the prompt's logprobs"
    return None


def _ranks_that_differ(
    request: TransferRequest, claimed: list[bytes] | None, found: list[bytes] | None
) -> str:
    pairs, kv_groups = list(zip(claimed or (), found or (), strict=False)), len(request.targets)
    ranks = {index // kv_groups for index, (one, other) in enumerate(pairs) if one != other}
    return f" on rank {', '.join(map(str, sorted(ranks)))}" if len(pairs) > kv_groups else ""


class Sending(enum.Enum):
    """How an attempt stands at the holder."""

    WORKING = enum.auto()  # The prompt is being computed and written.
    DRAINING = enum.auto()  # No write starts, but some may be in flight.
    COMMITTED = enum.auto()  # Everything is written.
    CLOSED = enum.auto()  # Nothing more will be written, and there is no commit.


_UNFINISHED = Sending.WORKING, Sending.DRAINING


@dataclass(slots=True)
class _Outgoing:
    """The sender's record of an attempt, from which it answers repeated questions."""

    state: Sending
    reason: str = "aborted"
    result: TransferResult | None = None


class HandoffSender:
    """The holder's end of one pairing. Each attempt starts at most once."""

    def __init__(self, pairing: str) -> None:
        self._pairing = pairing
        self._attempts: dict[int, _Outgoing] = {}
        self._oldest_open = 0

    def receive(self, message: Grant | Query | Abort) -> Effects:
        attempt = message.attempt
        if isinstance(message, Grant):
            self._forget_before(message.oldest_open)
        outgoing = self._attempts.get(attempt)
        if outgoing is None:
            if attempt < self._oldest_open:
                return []
            if isinstance(message, Grant):
                self._attempts[attempt] = _Outgoing(Sending.WORKING)
                return [Task(Action.START, attempt, request=message.request)]
            # This message overtook its grant, or the grant is lost. Either way, refuse it later.
            outgoing = _Outgoing(Sending.CLOSED, "the grant never arrived")
            self._attempts[attempt] = outgoing
        match outgoing.state, message:
            case Sending.WORKING, Abort():
                outgoing.state = Sending.DRAINING
                return [Task(Action.STOP, attempt)]
            case Sending.COMMITTED, Abort():
                outgoing.state, outgoing.result = Sending.CLOSED, None
        return self._report(attempt)

    def written(self, attempt: int, result: TransferResult) -> Effects:
        """Every write of an attempt that was not stopped is complete."""
        self._attempts[attempt] = _Outgoing(Sending.COMMITTED, result=result)
        return self._report(attempt)

    def reject(self, attempt: int, reason: str) -> Effects:
        """The request cannot be met, and nothing was written for it."""
        self._attempts[attempt] = _Outgoing(Sending.CLOSED, reason)
        return self._report(attempt)

    def drained(self, attempt: int) -> Effects:
        """The last write of an attempt that was stopped, or that we gave up, is complete."""
        self._attempts[attempt].state = Sending.CLOSED
        return self._report(attempt)

    def unfinished(self) -> list[int]:
        """Return the attempts that may still write."""
        return [attempt for attempt, each in self._attempts.items() if each.state in _UNFINISHED]

    def break_off(self) -> Effects:
        """The pairing is ending, so every attempt must stop."""
        return [Task(Action.STOP, attempt) for attempt in self.unfinished()]

    def _report(self, attempt: int) -> Effects:
        outgoing = self._attempts[attempt]
        if outgoing.result is not None:
            return [Commit(pairing=self._pairing, attempt=attempt, result=outgoing.result)]
        if outgoing.state is Sending.CLOSED:
            return [Drained(pairing=self._pairing, attempt=attempt, reason=outgoing.reason)]
        return [Working(pairing=self._pairing, attempt=attempt)]

    def _forget_before(self, oldest_open: int) -> None:
        self._oldest_open = max(self._oldest_open, oldest_open)
        self._attempts = {
            attempt: outgoing
            for attempt, outgoing in self._attempts.items()
            if attempt >= self._oldest_open or outgoing.state in _UNFINISHED
        }
