"""A worker's one thread: messages in, a turn of the engine, messages out."""

import time
from typing import Any, Protocol

from decode_worker.role import DecodeRole
from engine.cache_feed import CacheFeed
from engine.engine import Engine
from engine.scheduler import Progress
from prefill_worker.role import PrefillRole
from protocol.config import WorkerConfig
from protocol.requests import WatchCache
from protocol.status import PairStatus, Traffic, WorkerStatus
from transport.endpoint import Endpoint
from transport.mailbox import Address, Mailbox

IDLE_WAIT_S = 0.05
# A GPU gives no signal that a socket can wait on, and ZMQ cannot wait less than a millisecond.
GPU_NAP_S = 30e-6
HOST_WAIT_S = 1e-3


class Role(Protocol):
    traffic: Traffic

    @property
    def awaits_device(self) -> bool:
        """Whether something is under way whose end no message will announce."""

    def pairs(self) -> list[PairStatus]: ...

    def set_peers(self, peers: list[WorkerStatus], now: float) -> None: ...

    def handle(self, sender: Address, message: Any, now: float) -> None: ...

    def poll(self, now: float) -> None: ...

    def may_launch(self, now: float) -> bool: ...

    def advance(self, progress: Progress, now: float) -> None: ...


class WorkerLoop:
    def __init__(
        self, config: WorkerConfig, secret: str, engine: Engine, endpoint: Endpoint
    ) -> None:
        self.engine = engine
        self.turns = 0
        self.role: Role
        if config.role == "prefill":
            self.mailbox = Mailbox(config.host, secret, PrefillRole.ACCEPTS | WatchCache)
            self.role = PrefillRole(config.handoff, engine, endpoint, self.mailbox)
        else:
            self.mailbox = Mailbox(config.host, secret, DecodeRole.ACCEPTS | WatchCache)
            self.role = DecodeRole(config.id, config.handoff, engine, endpoint, self.mailbox)
        self._feed = CacheFeed(engine.cache)
        self._watchers: set[Address] = set()

    def turn(self, wait_s: float = 0.0) -> bool:
        """Returns whether the engine moved. Waits up to `wait_s` for a message first."""
        messages = self.mailbox.receive(wait_s)
        now = time.monotonic()
        for sender, message in messages:
            if isinstance(message, WatchCache):
                self._watchers.add(sender)
                self.mailbox.send(sender, self._feed.everything())
            else:
                self.role.handle(sender, message, now)
        # After the messages: what came during a long step must count before any deadline does.
        self.role.poll(now)
        progress = self.engine.turn(lambda: self.role.may_launch(now))
        self.role.advance(progress, now)
        if news := self._feed.news():
            self._watchers = {to for to in self._watchers if self.mailbox.send(to, news)}
        self.turns += progress.stepped or not self.engine.newest_step
        return progress.stepped

    def pause(self) -> float:
        """After a turn that moved nothing: naps if it must, and gives the next turn's `wait_s`."""
        scheduler = self.engine.scheduler
        if self.engine.newest_step or self.role.awaits_device:
            if self.engine.runner.pool.gpu is None:
                return HOST_WAIT_S
            time.sleep(GPU_NAP_S)
            return 0.0
        return HOST_WAIT_S if scheduler.active or scheduler.waiting else IDLE_WAIT_S
