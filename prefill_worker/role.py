"""The prefill role: computes prompts for the decode workers that pair with it. It never samples."""

import secrets

from engine.core.scheduler import EngineOutput
from engine.engine import Engine
from prefill_worker.peer_session import Home, Pairing
from protocol.config import HandoffConfig
from protocol.kv_transfer.handoff import Abort, Grant, Query
from protocol.kv_transfer.pairing import (
    PROOF_BYTES,
    Challenge,
    Hello,
    Open,
    PairMessage,
    Part,
    Parted,
)
from protocol.status import PairStatus, WorkerCounters, WorkerStatus
from transport.channel import Address, ZmqChannel
from transport.ranks.rank_group import RankGroup

# A pairing that is over can still tell a slow peer that it drained, and refuse its late messages.
REMEMBERED_PAIRINGS = 1024
RETIRING = "the prefill worker is changing its role"


class PrefillRole:
    ACCEPTS = Hello | Open | Challenge | Part | Grant | Query | Abort

    def __init__(
        self,
        config: HandoffConfig,
        engine: Engine,
        rank_group: RankGroup,
        channel: ZmqChannel,
        counters: WorkerCounters,
    ) -> None:
        pattern = secrets.token_bytes(PROOF_BYTES)
        self._home = Home(config, engine, rank_group, channel, counters, pattern)
        self._live: dict[str, Pairing] = {}
        self._over: dict[str, Pairing] = {}
        self._peers: set[str] = set()
        self._retiring = False

    @property
    def retired(self) -> bool:
        return self._retiring and not self._live

    @property
    def awaits_device(self) -> bool:
        return any(pairing.writing for pairing in self._live.values())

    def pairs(self) -> list[PairStatus]:
        return [pairing.status() for pairing in self._live.values()]

    def set_peers(self, peers: list[WorkerStatus], now: float) -> None:
        # A Hello can come before the news of its sender, so only a departure counts.
        present = {peer.id for peer in peers}
        departed, self._peers = self._peers - present, present
        for pairing in self._live.values():
            if pairing.decode in departed:
                pairing.part("it left the cluster")

    def retire(self, now: float) -> None:
        self._retiring = True
        for pairing in self._live.values():
            pairing.wind_down(RETIRING)

    def handle(self, sender: Address, message: PairMessage, now: float) -> None:
        pairing = self._live.get(message.pairing) or self._over.get(message.pairing)
        if pairing is None and isinstance(message, Hello) and not self._retiring:
            pairing = self._pair(sender, message, now)
        if pairing is not None:
            pairing.receive(sender, message, now)
        else:
            reason = RETIRING if self._retiring else "no such pairing"
            stranger = Parted(pairing=message.pairing, reason=reason, drained=False)
            self._home.channel.send(sender, stranger)

    def poll(self, now: float) -> None:
        """Before the engine's turn, so that a commit does not wait behind a launch."""
        for pairing in list(self._live.values()):
            pairing.poll(now)
            if pairing.over:
                self._over[pairing.id] = self._live.pop(pairing.id)
        while len(self._over) > REMEMBERED_PAIRINGS:
            del self._over[next(iter(self._over))]

    def may_launch(self, now: float) -> bool:
        """Queueing a long step takes tens of ms. While the GPU has work, a commit goes first."""
        commit_is_near = any(pairing.commit_is_near for pairing in self._live.values())
        return not (commit_is_near and self._home.engine.newest_step)

    def advance(self, output: EngineOutput, now: float) -> None:
        if output.stepped or output.prefilled:
            self.poll(now)

    def _pair(self, sender: Address, hello: Hello, now: float) -> Pairing | None:
        known = (*self._live.values(), *self._over.values())
        earlier = [pairing for pairing in known if pairing.decode == hello.decode]
        if any(pairing.generation >= hello.generation for pairing in earlier):
            return None
        for pairing in earlier:
            pairing.part("it paired again")
        self._live[hello.pairing] = Pairing(self._home, hello, sender, now)
        return self._live[hello.pairing]
