"""A worker as a receiver: its sessions with the holders that write into its pool."""

import itertools
import logging
import math
from collections.abc import Collection

from kv_connector.context import RETIRING, WorkerContext
from kv_connector.receiver_session import ReceiverSession
from protocol.kv_transfer.handoff import Commit, Drained, Working
from protocol.kv_transfer.pairing import PROBE_SLOTS, Closed, Linked, PairMessage, ProbeAck, Welcome
from protocol.kv_transfer.receiver_pairing import ReceiverState
from protocol.status import WorkerStatus

log = logging.getLogger(__name__)

# A pair that serves only fetches is made for its first one, and ends this long after its last.
IDLE_PAIR_S = 600.0
MAX_PAIRS_ON_DEMAND = 256


class Receiver:
    """Keeps a decode worker paired with every prefill worker, and makes other pairs on demand."""

    ACCEPTS = Welcome | Linked | ProbeAck | Closed | Working | Commit | Drained

    def __init__(self, context: WorkerContext) -> None:
        self.sessions: dict[str, ReceiverSession] = {}  # The keys are the peers' ids.
        self.retiring = False
        self.interrupted: set[str] = set()  # A fence has cut these peers off, or is about to.
        self._context = context
        self._generations = itertools.count(1)
        self._peers: dict[str, WorkerStatus] = {}  # The controller last named these.
        self._wanted_until: dict[str, float] = {}  # A session ends once its time has passed.

    def set_peers(self, peers: list[WorkerStatus], lasting: Collection[str], now: float) -> None:
        """`lasting` names those of the peers to stay paired with."""
        self._peers = {peer.id: peer for peer in peers}
        for departed in [peer for peer in self.sessions if peer not in self._peers]:
            self._wanted_until[departed] = -math.inf
            self.sessions[departed].close("it left the cluster", now, fence_now=True)
        for peer in () if self.retiring else lasting:
            if peer in self.sessions or self._open(peer, on_demand=False):
                self._wanted_until[peer] = math.inf

    def session_on_demand(self, peer: str, now: float) -> ReceiverSession | None:
        """Return the session with a peer, which may have yet to pair, if there can be one."""
        if peer not in self._peers or self.retiring:
            return None
        if peer not in self.sessions:
            made = sum(session.on_demand for session in self.sessions.values())
            if made >= MAX_PAIRS_ON_DEMAND or not self._open(peer, on_demand=True):
                return None
        self._wanted_until[peer] = max(self._wanted_until.get(peer, now), now + IDLE_PAIR_S)
        return self.sessions[peer]

    def retire(self, now: float) -> None:
        self.retiring = True
        for peer, session in self.sessions.items():
            self._wanted_until[peer] = -math.inf
            session.close(RETIRING, now)

    def resume(self) -> None:
        """Wait for the new role's peers, since only they say which pairs are to last."""
        self.retiring, self._peers = False, {}

    def handle(self, message: PairMessage, now: float) -> None:
        for session in self.sessions.values():
            if session.pairing.id == message.pairing:
                session.receive(message, now)

    def poll(self, now: float) -> None:
        rebuilding = False
        for peer, session in list(self.sessions.items()):
            pairing = session.pairing
            if pairing.is_idle(now):
                continue  # There is a session for each prefill scheduler, and most are idle.
            if unwanted := now > self._wanted_until[peer]:
                session.close("no fetch has needed it of late", now)
            session.poll(now)
            rebuilding |= session.rebuilds
            if unwanted and pairing.state is ReceiverState.RESTING:
                # A pairing rests only once nothing can write the pages that it granted.
                self._context.channel.hang_up(session.address)
                del self.sessions[peer], self._wanted_until[peer]
            elif pairing.may_greet(now):
                session.greet(next(self._generations), now)
        if (revoked := self._context.rank_group.revoked()) or rebuilding or self.interrupted:
            self._interrupt(revoked, rebuilding, now)

    def _interrupt(self, revoked: list[str], rebuilding: bool, now: float) -> None:
        """Close the revoked pairs. A holder may see its writes fail before the rebuild is over."""
        earlier, self.interrupted = self.interrupted, set()
        for peer, session in self.sessions.items():
            pairing = session.pairing
            still_down = peer in earlier and not pairing.status.healthy
            if rebuilding or still_down or pairing.id in revoked:
                self.interrupted.add(peer)
            if pairing.id in revoked:
                # One rank has shut the writer out, and the others must follow at once. On mori, a
                # later fence would cut the pairs that had recovered, and each would do the same.
                session.close("its access to the pool was revoked", now, fence_now=True)

    def _open(self, peer: str, on_demand: bool) -> bool:
        taken = {session.pairing.probe_slot for session in self.sessions.values()}
        slot = next((slot for slot in range(1, PROBE_SLOTS) if slot not in taken), None)
        if slot is None:
            log.error("cannot pair with %s: %d pairs are the limit", peer, PROBE_SLOTS - 1)
            return False
        self.sessions[peer] = ReceiverSession(self._context, self._peers[peer], slot, on_demand)
        return True
