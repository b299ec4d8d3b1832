"""The decode worker's part in each handoff: it grants pages, verifies them and releases them."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from decode_worker.context import DecodeContext
from engine.core.sequence import Sequence, SequenceStatus
from hardware.pending import Pending
from protocol.kv_transfer.decode_pairing import DecodePairing
from protocol.kv_transfer.handoff import CHECKSUMS_DIFFER, Action, Effects, Task, TransferRequest
from protocol.kv_transfer.rank_ops import Checksum, RankResult
from protocol.layout import PageRows


@dataclass(slots=True)
class _Granted:
    """The pages of one open attempt, and the sequence that waits for them."""

    sequence: Sequence
    rows: list[list[PageRows]]  # The attempt holds these, so quarantine outlasts the sequence.
    at: float


class KVReceiver:
    """Carries out the handoff machine's tasks for one peer. `emit` takes the resulting effects."""

    def __init__(
        self, context: DecodeContext, pairing: DecodePairing, emit: Callable[[Effects], None]
    ) -> None:
        self.verifying: dict[int, Pending[list[RankResult]]] = {}  # The keys are attempts.
        self._context, self._pairing, self._emit = context, pairing, emit
        self._granted: dict[int, _Granted] = {}

    @property
    def awaiting(self) -> bool:
        """Return whether a sequence still waits for pages from this peer."""
        receiving = SequenceStatus.RECEIVING
        return any(granted.sequence.status is receiving for granted in self._granted.values())

    def grant(self, sequence: Sequence, trace_id: str, now: float) -> None:
        """Ask the peer for the rows that a RECEIVING sequence lacks."""
        cache = self._context.engine.cache
        targets, rows = cache.missing_rows(sequence)
        request = TransferRequest(
            tokens=sequence.tokens[:],
            targets=targets,
            checksums=self._context.config.checksums,
            cache_salt=sequence.cache_salt,
            top_prompt_logprobs=sequence.top_prompt_logprobs,
            trace_id=trace_id,
        )
        grant = self._pairing.handoffs.grant(request, now)
        cache.hold_rows(rows)
        self._granted[grant.attempt] = _Granted(sequence, rows, time.monotonic())
        self._context.counters.grants += 1
        self._emit([grant])

    def abort(self, sequence: Sequence) -> None:
        for attempt, granted in list(self._granted.items()):
            if granted.sequence is sequence:
                self._emit(self._pairing.handoffs.abort(attempt))

    def poll(self) -> None:
        for attempt, pending in list(self.verifying.items()):
            if results := pending.poll():
                del self.verifying[attempt]
                checksums = [sums for result in results for sums in result.data]
                self._emit(self._pairing.handoffs.verified(attempt, checksums))

    def carry_out(self, task: Task) -> None:
        context, counters = self._context, self._context.counters
        granted, ranks = self._granted[task.attempt], context.rank_group
        match task.action:
            case Action.VERIFY if context.config.checksums:
                self.verifying[task.attempt] = ranks.collective_rpc(Checksum(rows=granted.rows))
            case Action.VERIFY:
                self._emit(self._pairing.handoffs.verified(task.attempt, None))
            case Action.ACCEPT:
                assert task.result is not None
                transfer_s = max(0.0, time.monotonic() - granted.at - task.result.prefill_s)
                rank_bytes = context.engine.runner.layout.bytes_of(granted.rows)
                counters.kv_bytes_received += rank_bytes * len(ranks)
                counters.handoffs += 1
                counters.transfer_s += transfer_s
                context.listener.handoff_accepted(granted.sequence, task.result, transfer_s)
            case Action.FAIL:
                counters.handoff_failures += 1
                counters.checksum_failures += task.reason.startswith(CHECKSUMS_DIFFER)
                context.listener.handoff_failed(granted.sequence, task.reason)
            case Action.RELEASE:
                context.engine.cache.release_rows(self._granted.pop(task.attempt).rows)
