"""The prefill role: computes prompts for the decode workers that pair with it. It never samples."""

import logging
import secrets

from engine.core.scheduler import EngineOutput
from engine.engine import Engine
from prefill_worker.context import PrefillContext
from prefill_worker.peer_session import PrefillPeerSession
from protocol.config import HandoffConfig
from protocol.kv_transfer.handoff import Abort, Grant, Query
from protocol.kv_transfer.pairing import PROBE_BYTES, Close, Closed, Hello, Open, PairMessage, Probe
from protocol.kv_transfer.prefill_pairing import PrefillIdentity, PrefillPairing, PrefillState
from protocol.status import PairStatus, WorkerCounters, WorkerStatus
from transport.channel import Address, ZmqChannel
from transport.ranks.rank_group import RankGroup

log = logging.getLogger(__name__)

# A closed pairing can still tell a slow peer that it drained, and refuse its late messages.
REMEMBERED_PAIRINGS = 1024
RETIRING = "the prefill worker is changing its role"


class PrefillRole:
    """Routes each decode worker's messages to its peer session. It is a `WorkerRole`."""

    ACCEPTS = Hello | Open | Probe | Close | Grant | Query | Abort

    def __init__(
        self,
        config: HandoffConfig,
        engine: Engine,
        rank_group: RankGroup,
        channel: ZmqChannel,
        counters: WorkerCounters,
    ) -> None:
        self._config = config
        self._context = PrefillContext(engine, rank_group, channel, counters)
        writers = [member.writer for member in rank_group.members]
        pattern = secrets.token_bytes(PROBE_BYTES)
        self._identity = PrefillIdentity(engine.fingerprint, engine.runner.layout, writers, pattern)
        self._live: dict[str, PrefillPeerSession] = {}  # Both are keyed by the pairing's id.
        self._closed: dict[str, PrefillPeerSession] = {}
        self._peers: set[str] = set()
        self._retiring = False

    @property
    def retired(self) -> bool:
        return self._retiring and not self._live

    @property
    def awaits_device(self) -> bool:
        return any(session.writing for session in self._live.values())

    def pairs(self) -> list[PairStatus]:
        return [session.pairing.status for session in self._live.values()]

    def set_peers(self, peers: list[WorkerStatus], now: float) -> None:
        # A Hello can come before the controller names its sender, so only a departure counts.
        present = {peer.id for peer in peers}
        departed, self._peers = self._peers - present, present
        for session in self._live.values():
            if session.pairing.status.peer in departed:
                session.carry_out(session.pairing.close("it left the cluster"))

    def retire(self, now: float) -> None:
        self._retiring = True
        for session in self._live.values():
            session.carry_out(session.pairing.drain(RETIRING))

    def handle(self, sender: Address, message: PairMessage, now: float) -> None:
        session = self._live.get(message.pairing) or self._closed.get(message.pairing)
        if session is None and isinstance(message, Hello) and not self._retiring:
            session = self._open_session(sender, message)
        if session is not None:
            session.receive(sender, message, now)
        else:
            reason = RETIRING if self._retiring else "no such pairing"
            unknown = Closed(pairing=message.pairing, reason=reason, drained=False)
            self._context.channel.send(sender, unknown)

    def poll(self, now: float) -> None:
        """This runs before the engine's step, so that a commit does not wait behind a launch."""
        for id, session in list(self._live.items()):
            session.poll(now)
            if (pairing := session.pairing).state is PrefillState.CLOSED:
                log.info(
                    "the pairing with %s has ended: %s", pairing.status.peer, pairing.status.detail
                )
                self._closed[id] = self._live.pop(id)
        while len(self._closed) > REMEMBERED_PAIRINGS:
            del self._closed[next(iter(self._closed))]

    def may_launch(self, now: float) -> bool:
        """Launching a long step takes tens of ms, so while the GPU has work a commit goes first."""
        senders = (sender for session in self._live.values() for sender in session.senders.values())
        return not (self._context.engine.newest_step and any(each.computed for each in senders))

    def advance(self, output: EngineOutput, now: float) -> None:
        if output.stepped or output.prefilled:
            self.poll(now)

    def _open_session(self, sender: Address, hello: Hello) -> PrefillPeerSession | None:
        """Only a decode worker's newest pairing is accepted, and it closes the earlier ones."""
        known = (*self._live.values(), *self._closed.values())
        earlier = [session for session in known if session.pairing.hello.decode == hello.decode]
        if any(session.pairing.hello.generation >= hello.generation for session in earlier):
            return None
        for session in earlier:
            session.carry_out(session.pairing.close("it paired again"))
        pairing = PrefillPairing(hello, self._identity, self._config)
        self._live[hello.pairing] = PrefillPeerSession(self._context, pairing, sender)
        return self._live[hello.pairing]
