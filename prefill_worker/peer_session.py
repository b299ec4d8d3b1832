"""Carries out what the prefill worker's pairing machine asks for: messages, rank ops and tasks."""

import logging

from hardware.pending import Pending
from prefill_worker.context import PrefillContext
from prefill_worker.kv_sender import KVSender, validate_grant
from protocol.kv_transfer.handoff import Action, Effects, Task, TransferRequest
from protocol.kv_transfer.pairing import PairMessage
from protocol.kv_transfer.prefill_pairing import PrefillPairing
from protocol.kv_transfer.rank_ops import RankResult
from transport.channel import Address

log = logging.getLogger(__name__)

MAX_OPEN_GRANTS = 8192


class PrefillPeerSession:
    """One pairing with a decode worker, and a KVSender for each prompt that it has granted."""

    def __init__(self, context: PrefillContext, pairing: PrefillPairing, caller: Address) -> None:
        self.pairing = pairing
        self.senders: dict[int, KVSender] = {}  # The keys are attempts.
        self._context, self._caller = context, caller
        self._rank_op: Pending[list[RankResult]] | None = None

    @property
    def writing(self) -> bool:
        return bool(self._rank_op) or any(sender.writing for sender in self.senders.values())

    def receive(self, caller: Address, message: PairMessage, now: float) -> None:
        self._caller = caller
        self.carry_out(self.pairing.receive(message, now))

    def poll(self, now: float) -> None:
        pairing, counters = self.pairing, self._context.counters
        if self._rank_op and (results := self._rank_op.poll()):
            self._rank_op = None
            self.carry_out(pairing.ranks_done(results))
        # A write that starts below is timed from the next turn, since `now` may predate a step.
        was_writing = any(sender.writing for sender in self.senders.values())
        sent = counters.kv_bytes_sent
        for attempt, sender in list(self.senders.items()):
            result = sender.poll()
            if sender.error:
                self.carry_out(pairing.fail(f"a write failed: {sender.error}"))
            if sender.stopped and not sender.writing:
                del self.senders[attempt]
                self.carry_out(pairing.attempt_ended(attempt, result))
        self.carry_out(pairing.tick(now, stalled=was_writing and counters.kv_bytes_sent == sent))

    def carry_out(self, effects: Effects) -> None:
        for effect in effects:
            if isinstance(effect, PairMessage):
                # A message that cannot be queued counts as lost. The decode worker asks again.
                self._context.channel.send(self._caller, effect)
            elif not isinstance(effect, Task):
                self._rank_op = self._context.rank_group.collective_rpc(effect)
            elif effect.action is Action.START:
                assert effect.request is not None
                self._start(effect.attempt, effect.request)
            else:
                self.senders[effect.attempt].stop()

    def _start(self, attempt: int, request: TransferRequest) -> None:
        context, pairing = self._context, self.pairing
        fault = validate_grant(request, context.engine.runner.info, pairing.target)
        if len(self.senders) >= MAX_OPEN_GRANTS:
            fault = f"the prefill worker holds {MAX_OPEN_GRANTS} of this decode worker's prompts"
        if fault:
            log.warning("refused request %s: %s", request.trace_id, fault)
            self.carry_out(pairing.handoffs.reject(attempt, fault))
            return
        log.info("request %s is granted by %s", request.trace_id, pairing.status.peer)
        context.counters.grants += 1
        self.senders[attempt] = KVSender(context, request, pairing.id, pairing.routes)
