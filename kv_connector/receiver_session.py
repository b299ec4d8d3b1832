"""Carries out what the receiver's pairing machine asks for: messages, rank ops and tasks."""

import logging
from urllib.parse import urlsplit

from hardware.pending import Pending
from kv_connector.context import WorkerContext
from kv_connector.kv_receiver import KVReceiver
from protocol.kv_transfer.handoff import Effects, Task
from protocol.kv_transfer.pairing import Hello, PairMessage
from protocol.kv_transfer.rank_ops import RankResult
from protocol.kv_transfer.receiver_pairing import ReceiverPairing, ReceiverState
from protocol.status import WorkerStatus

log = logging.getLogger(__name__)


class ReceiverSession:
    """A receiver's socket to one holder, and the pairings and transfers on it."""

    def __init__(
        self, context: WorkerContext, peer: WorkerStatus, probe_slot: int, on_demand: bool
    ) -> None:
        engine = context.engine
        self.pairing = ReceiverPairing(
            peer.id, probe_slot, engine.runner.layout.pages, context.config
        )
        ranks, host = context.rank_group, urlsplit(peer.address).hostname or ""
        # The holder then sees a worker of one rank, and the followers copy what it writes there.
        leader_only = ranks.followers_copy and not ranks.transfer_worker.endpoint.may_map(host)
        self._tp = 1 if leader_only else len(ranks)
        self._start_op = ranks.leader_rpc if leader_only else ranks.collective_rpc
        self.kv_receiver = KVReceiver(context, self.pairing, self._carry_out, leader_only)
        self.on_demand = on_demand
        self.shares_card = bool(peer.card) and peer.card == engine.card
        self.address = context.channel.dial(peer.address)
        self._context = context
        self._rank_op: Pending[list[RankResult]] | None = None
        self._on_mori = False
        self._logged = self._first_status = self.pairing.status

    @property
    def is_new(self) -> bool:
        """Return whether its first pairing has neither succeeded nor failed yet."""
        return self.pairing.status is self._first_status

    @property
    def rebuilds(self) -> bool:
        """Return whether its fence is under way, and is one that cuts off the other pairs too."""
        return self._on_mori and self.pairing.state is ReceiverState.FENCING

    def greet(self, generation: int, now: float) -> None:
        context = self._context
        hello = Hello(
            pairing=f"{context.id}/{generation}",
            receiver=context.id,
            holder=self.pairing.status.peer,
            on_demand=self.on_demand,
            generation=generation,
            fingerprint=context.engine.fingerprint,
            tp=self._tp,
            heads=tuple(group.heads for group in context.engine.cache.kv_groups),
        )
        self._carry_out(self.pairing.greet(hello, now))

    def receive(self, message: PairMessage, now: float) -> None:
        self._carry_out(self.pairing.receive(message, now))

    def close(self, reason: str, now: float, fence_now: bool = False) -> None:
        self._carry_out(self.pairing.close(reason, now, fence_now=fence_now))

    def poll(self, now: float) -> None:
        self.kv_receiver.poll()
        self._poll_ranks(now)
        self._carry_out(self.pairing.tick(now))
        self._poll_ranks(now)  # With one rank, most ops finish as soon as they start.

    def _poll_ranks(self, now: float) -> None:
        while self._rank_op and (results := self._rank_op.poll()):
            self._rank_op = None
            self._carry_out(self.pairing.ranks_done(results, now))

    def _carry_out(self, effects: Effects) -> None:
        status = self.pairing.status
        if status.healthy and not self._logged.healthy:
            self._on_mori = "mori" in (status.transport or "")
            log.info("paired with %s over %s: %s", status.peer, status.transport, status.detail)
        elif status.detail != self._logged.detail:
            log.warning("the pair with %s is down: %s", status.peer, status.detail)
        self._logged = status
        for effect in effects:
            if isinstance(effect, Task):
                self.kv_receiver.carry_out(effect)
            elif isinstance(effect, PairMessage):
                # A message that cannot be queued counts as lost, which the protocol allows for.
                self._context.channel.send(self.address, effect)
            else:
                self._rank_op = self._start_op(effect)
