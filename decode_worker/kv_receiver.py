"""Carries out the receiver's side of each handoff within one pairing."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from engine.core.sequence import Sequence, SequenceStatus
from engine.engine import Engine
from protocol.config import HandoffConfig
from protocol.kv_transfer.handoff import (
    CHECKSUMS_DIFFER,
    Action,
    Commit,
    Drained,
    Effects,
    Receiver,
    Task,
    TransferRequest,
    TransferResult,
    Working,
)
from protocol.kv_transfer.rank_ops import Sum
from protocol.layout import PageRows
from protocol.requests import Message
from protocol.status import WorkerCounters
from transport.ranks.rank_group import Errand, RankGroup


class Owner(Protocol):
    def handoff_accepted(
        self, sequence: Sequence, receipt: TransferResult, transfer_s: float
    ) -> None: ...

    def handoff_failed(self, sequence: Sequence, reason: str) -> None: ...


@dataclass(slots=True)
class _Granted:
    sequence: Sequence
    rows: list[list[PageRows]]  # held here, so they stay in quarantine after the sequence ends
    at: float


class KVReceiver:
    def __init__(
        self,
        pairing: str,
        engine: Engine,
        rank_group: RankGroup,
        config: HandoffConfig,
        counters: WorkerCounters,
        owner: Owner,
        send: Callable[[Message], object],
    ) -> None:
        self.receiver = Receiver(pairing, config.repeat_s)
        self._engine = engine
        self._rank_group = rank_group
        self._config = config
        self._counters = counters
        self._owner = owner
        self._send = send
        self._granted: dict[int, _Granted] = {}
        self._verifying: dict[int, Errand] = {}

    @property
    def verifying(self) -> bool:
        return bool(self._verifying)

    @property
    def awaiting(self) -> bool:
        return any(
            granted.sequence.status is SequenceStatus.RECEIVING
            for granted in self._granted.values()
        )

    def grant(self, sequence: Sequence, trace_id: str, now: float) -> None:
        """Ask for the rows that a RECEIVING sequence lacks."""
        cache = self._engine.cache
        targets, rows = cache.missing_rows(sequence)
        order = TransferRequest(
            tokens=sequence.tokens[:],
            targets=targets,
            checksums=self._config.checksums,
            cache_salt=sequence.cache_salt,
            top_prompt_logprobs=sequence.top_prompt_logprobs,
            trace_id=trace_id,
        )
        grant = self.receiver.grant(order, now)
        cache.hold_rows(rows)
        self._granted[grant.attempt] = _Granted(sequence, rows, time.monotonic())
        self._counters.grants += 1
        self._send(grant)

    def abort(self, sequence: Sequence) -> None:
        for attempt, granted in list(self._granted.items()):
            if granted.sequence is sequence:
                self.carry_out(self.receiver.abort(attempt))

    def receive(self, message: Working | Commit | Drained, now: float) -> None:
        self.carry_out(self.receiver.receive(message, now))

    def poll(self, now: float) -> None:
        for attempt, errand in list(self._verifying.items()):
            if results := errand.poll():
                del self._verifying[attempt]
                checksums = [sums for done in results for sums in done.data]
                self.carry_out(self.receiver.verified(attempt, checksums))
        self.carry_out(self.receiver.tick(now))

    def carry_out(self, effects: Effects) -> None:
        for effect in effects:
            if not isinstance(effect, Task):
                self._send(effect)
                continue
            granted = self._granted[effect.attempt]
            match effect.duty:
                case Action.VERIFY:
                    self._verify(effect.attempt, granted)
                case Action.ACCEPT:
                    assert effect.receipt is not None
                    self._accept(granted, effect.receipt)
                case Action.FAIL:
                    self._counters.handoff_failures += 1
                    self._counters.checksum_failures += effect.reason.startswith(CHECKSUMS_DIFFER)
                    self._owner.handoff_failed(granted.sequence, effect.reason)
                case Action.RELEASE:
                    self._engine.cache.release_rows(self._granted.pop(effect.attempt).rows)

    def _accept(self, granted: _Granted, receipt: TransferResult) -> None:
        transfer_s = max(0.0, time.monotonic() - granted.at - receipt.prefill_s)
        each_rank = self._engine.runner.layout.bytes_of(granted.rows)
        self._counters.kv_bytes_received += each_rank * len(self._rank_group)
        self._counters.handoffs += 1
        self._counters.transfer_s += transfer_s
        self._owner.handoff_accepted(granted.sequence, receipt, transfer_s)

    def _verify(self, attempt: int, granted: _Granted) -> None:
        if self._config.checksums:
            self._verifying[attempt] = self._rank_group.ask(Sum(rows=granted.rows))
        else:
            self.carry_out(self.receiver.verified(attempt, None))
