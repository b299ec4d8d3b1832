"""The loop of a rank that has a scheduler: it reads messages, steps the engine and replies."""

import time
from collections.abc import Callable
from typing import Protocol

from decode_worker.role import DecodeRole
from engine.core.kv_events import KVEventPublisher
from engine.core.scheduler import EngineOutput
from engine.engine import Engine
from kv_connector.connector import KVConnector
from kv_connector.context import WorkerContext
from prefill_worker.role import PrefillRole
from protocol.config import WorkerConfig
from protocol.group import scheduler_id
from protocol.kv_transfer.rank_ops import RankReply
from protocol.requests import WatchCache
from transport.channel import Address, ZmqChannel
from transport.ranks.rank_group import RankGroup
from worker.admin import AdminCommands

IDLE_WAIT_S = 0.05
# A GPU gives no signal that a socket can wait on, and ZMQ cannot wait less than a millisecond.
GPU_NAP_S = 30e-6
HOST_WAIT_S = 1e-3


class WorkerRole(Protocol):
    """What the loop needs of the prefill role and the decode role."""

    def retire(self) -> None:
        """End all requests, and take no more. The call may be repeated."""

    def before_step(self) -> None: ...

    def may_launch(self, now: float) -> bool: ...

    def advance(self, output: EngineOutput, now: float) -> None: ...


class WorkerLoop:
    """Drives one engine, its connector and its role on a single thread, and publishes KV events."""

    def __init__(
        self,
        config: WorkerConfig,
        engine: Engine,
        rank_group: RankGroup,
        channel: ZmqChannel,
        clock: Callable[[], float],
    ) -> None:
        self.engine = engine
        self.turns = 0
        self.counters = engine.scheduler.counters
        self.channel = channel
        self.rank_group = rank_group
        self._kv_events = KVEventPublisher(engine.cache)
        self._admin = AdminCommands(engine, channel)
        self._watchers: set[Address] = set()
        self._clock = clock
        self._turned_at = clock()
        parts = config.handoff, config.reuse, engine, rank_group, channel, self.counters, clock
        self.connector = KVConnector(WorkerContext("", *parts))
        # After a switch, it still refuses the requests of routers that have not heard of that.
        self._decode_role: DecodeRole | None = None
        self.role = self._attach(config)
        for descriptor in engine.wakers:
            channel.wake_on(descriptor)

    def switch(self, config: WorkerConfig) -> bool:
        """Retire the role. Call this until it returns True, when the new role has taken over.

        Both roles cache a prefix in the same rows under the same block hashes, so the cache stays.
        """
        self.role.retire()
        self.connector.retire(self._clock())
        if not self.connector.retired:
            return False
        self.role = self._attach(config)
        return True

    def run_once(self, wait_s: float = 0.0) -> bool:
        """Wait up to `wait_s` for messages, do the work due, and return whether a step ran."""
        now = self._converse(wait_s)
        self.role.before_step()
        active = self.engine.scheduler.running
        self._charge(len(active), now)
        output = self.engine.step(lambda: self.role.may_launch(now))
        if output.stepped:
            # On a CPU, a sequence can come and go within one turn.
            finished = len(output.prefilled) + sum(bool(last[3]) for last in output.sampled)
            self._charge(len(active) + finished, self._clock())
        self.connector.advance(output, now)
        self.role.advance(output, now)
        if news := self._kv_events.news():
            self._watchers = {to for to in self._watchers if self.channel.send(to, news)}
        self._admin.advance(output.launched, now)
        self.turns += output.stepped or not self.engine.newest_step
        return output.stepped

    def part(self, wait_s: float) -> None:
        """Take a turn with no step, and end all pairs, so that no peer has to fence this worker."""
        self.connector.retire(self._clock())
        self._converse(wait_s)

    def pause(self) -> float:
        """After an idle iteration, sleep briefly if the GPU is busy. Return the next `wait_s`."""
        scheduler = self.engine.scheduler
        if self.engine.newest_step or self.connector.awaits_device:
            if self.engine.runner.pool.gpu is None:
                return HOST_WAIT_S
            time.sleep(GPU_NAP_S)
            return 0.0
        return HOST_WAIT_S if scheduler.running or scheduler.waiting else IDLE_WAIT_S

    def _converse(self, wait_s: float) -> float:
        """Handle the messages and advance the transfers. Return the time."""
        messages = self.channel.receive(wait_s)
        now = self._clock()
        for sender, message in messages:
            if isinstance(message, KVConnector.ACCEPTS):
                self.connector.handle(sender, message, now)
            elif isinstance(message, WatchCache):
                self._watchers.add(sender)
                self.channel.send(sender, self._kv_events.everything())
            elif isinstance(message, AdminCommands.ACCEPTS):
                self._admin.handle(sender, message, now)
            elif isinstance(message, RankReply):
                self.rank_group.receive(message)
            elif self._decode_role:
                self._decode_role.handle(sender, message)
        # Polling comes after the messages, so that one which arrived during a long step counts
        # before any deadline does.
        self.rank_group.poll(now)
        self.connector.poll(now)
        return now

    def _attach(self, config: WorkerConfig) -> WorkerRole:
        self.connector.resume(scheduler_id(config.id, config.engine.parallel))
        role: WorkerRole
        if config.role == "prefill":
            role = PrefillRole(self.connector)
        else:
            role = self._decode_role = DecodeRole(self.connector)
        accepts = KVConnector.ACCEPTS | AdminCommands.ACCEPTS | WatchCache | RankReply
        self.channel.accept(accepts | DecodeRole.ACCEPTS if self._decode_role else accepts)
        return role

    def _charge(self, sequences: int, now: float) -> None:
        """Add the time since the last call to the counters of busy time."""
        elapsed, self._turned_at = now - self._turned_at, now
        if sequences:
            self.counters.busy_s += elapsed
            self.counters.sequence_s += elapsed * sequences
