"""Carries out what the holder's pairing machine asks for: messages, rank ops and tasks."""

import logging
from collections.abc import Callable

from hardware.pending import Pending
from kv_connector.context import WorkerContext
from kv_connector.kv_sender import GrantRefused, KVSender
from protocol.kv_transfer.handoff import Action, Effects, Task, TransferRequest
from protocol.kv_transfer.holder_pairing import HolderPairing
from protocol.kv_transfer.pairing import PairMessage
from protocol.kv_transfer.rank_ops import RankResult
from transport.channel import Address

log = logging.getLogger(__name__)

MAX_OPEN_GRANTS = 8192

# It begins to meet a grant, or raises GrantRefused.
StartSender = Callable[[HolderPairing, TransferRequest], KVSender]


class HolderSession:
    """One pairing with a receiver, and a KVSender for each of its open grants."""

    def __init__(
        self, context: WorkerContext, pairing: HolderPairing, caller: Address, start: StartSender
    ) -> None:
        self.pairing = pairing
        self.senders: dict[int, KVSender] = {}  # The keys are attempts.
        self._context, self._caller, self._start_sender = context, caller, start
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
            if result or (sender.stopped and not sender.writing):
                del self.senders[attempt]
                self.carry_out(pairing.attempt_ended(attempt, result))
                sender.stop()  # The commit goes first, as a long prompt takes ms to release.
        self.carry_out(pairing.tick(now, stalled=was_writing and counters.kv_bytes_sent == sent))

    def carry_out(self, effects: Effects) -> None:
        for effect in effects:
            if isinstance(effect, PairMessage):
                # A message that cannot be queued counts as lost. The receiver asks again.
                self._context.channel.send(self._caller, effect)
            elif not isinstance(effect, Task):
                self._rank_op = self._context.rank_group.collective_rpc(effect)
            elif effect.action is Action.START:
                assert effect.request is not None
                self._start(effect.attempt, effect.request)
            else:
                self.senders[effect.attempt].stop()

    def _start(self, attempt: int, request: TransferRequest) -> None:
        try:
            if len(self.senders) >= MAX_OPEN_GRANTS:
                raise GrantRefused(f"it holds {MAX_OPEN_GRANTS} of this worker's grants")
            self.senders[attempt] = self._start_sender(self.pairing, request)
        except GrantRefused as refusal:
            if request.tokens:  # Refusing a fetch is routine, and its receiver logs that.
                log.warning("refused request %s: %s", request.trace_id, refusal)
            self.carry_out(self.pairing.handoffs.reject(attempt, str(refusal)))
