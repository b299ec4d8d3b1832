"""The receiver's part in each transfer: it grants pages, verifies them and releases them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from engine.core.sequence import Sequence, SequenceStatus
from hardware.pending import Pending
from kv_connector.context import WorkerContext
from protocol.kv_transfer.handoff import (
    CHECKSUMS_DIFFER,
    Action,
    Effects,
    Task,
    TransferRequest,
    TransferResult,
)
from protocol.kv_transfer.rank_ops import Checksum, CopyFromLeader, RankResult, first_error
from protocol.kv_transfer.receiver_pairing import ReceiverPairing
from protocol.layout import PageRows


class TransferListener(Protocol):
    """Hears how a transfer ends, unless it aborted that transfer itself."""

    def transfer_accepted(
        self, sequence: Sequence, result: TransferResult, nbytes: int
    ) -> None: ...

    def transfer_failed(self, sequence: Sequence, reason: str) -> None: ...


@dataclass(slots=True)
class _Granted:
    """The pages of one open attempt, and the sequence that waits for them."""

    sequence: Sequence
    rows: list[list[PageRows]]  # The attempt holds these, so quarantine outlasts the sequence.
    listener: TransferListener
    is_handoff: bool


class KVReceiver:
    """Carries out the handoff machine's tasks for one peer. `emit` takes the resulting effects."""

    def __init__(
        self,
        context: WorkerContext,
        pairing: ReceiverPairing,
        emit: Callable[[Effects], None],
        leader_only: bool,
    ) -> None:
        """With `leader_only`, the peer writes to our first rank alone."""
        self._leader_only = leader_only
        self.verifying: dict[int, Pending[list[RankResult]]] = {}  # The keys are attempts.
        self._context, self._pairing, self._emit = context, pairing, emit
        self._granted: dict[int, _Granted] = {}

    @property
    def awaits_prompt(self) -> bool:
        """Return whether a sequence still waits for this peer to compute its prompt."""
        return any(
            granted.is_handoff and granted.sequence.status is SequenceStatus.RECEIVING
            for granted in self._granted.values()
        )

    def grant(
        self, sequence: Sequence, request: TransferRequest, listener: TransferListener, now: float
    ) -> None:
        """Ask the peer for the rows that a RECEIVING sequence lacks, as `request`'s targets."""
        cache = self._context.engine.cache
        targets, rows = cache.missing_rows(sequence)
        request = replace(request, targets=targets, checksums=self._context.config.checksums)
        grant = self._pairing.handoffs.grant(request, now)
        cache.hold_rows(rows)
        self._granted[grant.attempt] = _Granted(sequence, rows, listener, bool(request.tokens))
        self._emit([grant])

    def abort(self, sequence: Sequence) -> None:
        for attempt, granted in list(self._granted.items()):
            if granted.sequence is sequence:
                self._emit(self._pairing.handoffs.abort(attempt))

    def poll(self) -> None:
        for attempt, pending in list(self.verifying.items()):
            if results := pending.poll():
                del self.verifying[attempt]
                self._emit(self._verdict(attempt, results))

    def carry_out(self, task: Task) -> None:
        context, counters = self._context, self._context.counters
        granted, ranks = self._granted[task.attempt], context.rank_group
        # Pages from a host tier come with checksums, whether or not we asked.
        summed = context.config.checksums or bool(task.result and task.result.checksums)
        match task.action:
            case Action.VERIFY if self._leader_only:
                copy = CopyFromLeader(rows=granted.rows, checksums=summed)
                self.verifying[task.attempt] = ranks.collective_rpc(copy)
            case Action.VERIFY if summed:
                self.verifying[task.attempt] = ranks.collective_rpc(Checksum(rows=granted.rows))
            case Action.VERIFY:
                self._emit(self._pairing.handoffs.verified(task.attempt, None))
            case Action.ACCEPT:
                assert task.result is not None
                copies = 1 if self._leader_only else len(ranks)
                nbytes = copies * context.engine.runner.layout.bytes_of(granted.rows)
                counters.kv_bytes_received += nbytes
                granted.listener.transfer_accepted(granted.sequence, task.result, nbytes)
            case Action.FAIL:
                counters.checksum_failures += task.reason.startswith(CHECKSUMS_DIFFER)
                granted.listener.transfer_failed(granted.sequence, task.reason)
            case Action.RELEASE:
                context.engine.cache.release_rows(self._granted.pop(task.attempt).rows)

    def _verdict(self, attempt: int, results: list[RankResult]) -> Effects:
        if error := first_error(results):
            return self._pairing.handoffs.unverified(attempt, error)
        if self._leader_only and all(each.data == results[0].data for each in results):
            results = results[:1]  # The commit has the sums of one rank, which all must find.
        checksums = [sums for result in results for sums in result.data]
        return self._pairing.handoffs.verified(attempt, checksums)
