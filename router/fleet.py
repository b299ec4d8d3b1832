"""The workers as this router sees them: who can be reached, who is paired, and how loaded."""

import asyncio
import logging
from collections import deque
from typing import Protocol

import msgspec
import zmq

from protocol.requests import CacheEvents, Outputs, WatchCache
from protocol.status import Membership, ModelInfo, WorkerStatus
from protocol.wire import Codec
from router.link import Link
from router.policy import Load

logger = logging.getLogger(__name__)

TIGHT_POOL = 0.8
_STALE_UPDATES = 5  # a status may be as old as this many updates


class FleetOwner(Protocol):
    def handle(self, worker: "Worker", outputs: Outputs) -> None: ...
    def worker_lost(self, worker: "Worker") -> None: ...
    def place_waiting(self) -> None: ...


class Worker:
    def __init__(self, fleet: "Fleet", status: WorkerStatus) -> None:
        self.id = status.id
        self.status = status
        self.load = Load(status.id)
        self._fleet = fleet
        self._peaks = deque([0], maxlen=_STALE_UPDATES)  # of this router's own sequences
        self.link = Link(fleet.context, fleet.codec, status.address, self)

    def update(self, status: WorkerStatus) -> None:
        self.status, load = status, self.load
        load.step_tokens = max(1, status.max_num_batched_tokens)
        load.max_sequences = max(1, status.max_num_seqs)
        load.pool_tokens = max(1, status.kv_cache_tokens)
        load.pool_is_tight = status.pages.held > TIGHT_POOL * status.pages.total
        load.partners = {pair.peer for pair in status.pairs if pair.healthy}
        load.foreign_sequences = max(0, status.running + status.waiting - max(self._peaks))
        self._peaks.append(load.sequences)

    def charge(self, tokens: int, sequences: int) -> None:
        self.load.tokens += tokens
        self.load.sequences += sequences
        self._peaks[-1] = max(self._peaks[-1], self.load.sequences)

    def connected(self) -> None:
        if self._fleet.watches_caches:
            self.link.send(WatchCache())
        self._fleet.survey()
        self._fleet.owner.place_waiting()

    def disconnected(self) -> None:
        logger.info("lost the connection to %s", self.id)
        self.load.cached.clear()
        self._fleet.survey()
        self._fleet.owner.worker_lost(self)

    def received(self, message: Outputs | CacheEvents) -> None:
        if isinstance(message, Outputs):
            self._fleet.owner.handle(self, message)
            return
        if message.reset:
            self.load.cached.clear()
        self.load.cached.difference_update(message.evicted)
        self.load.cached.update(message.stored)


class Fleet:
    def __init__(self, secret: str, watches_caches: bool, owner: FleetOwner) -> None:
        self.context: zmq.Context = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 1 << 14)
        self.codec = Codec(secret, Outputs | CacheEvents)
        self.watches_caches = watches_caches
        self.owner = owner
        self.membership = Membership(workers=[])
        self.workers: dict[str, Worker] = {}
        # Those that are ready and connected.
        self.decodes: list[Load] = []
        self.prefills: list[Load] = []
        self.ready = False
        self.was_ready = False
        self.model: ModelInfo | None = None
        self.model_known = asyncio.Event()
        self._context_limits: dict[str, int] = {}  # by role, kept while its workers restart

    def update(self, membership: Membership) -> None:
        self.membership = membership
        listed = {status.id: status for status in membership.workers if status.state != "failed"}
        gone = [self.workers.pop(name) for name in self.workers.keys() - listed.keys()]
        for status in listed.values():
            if status.state == "ready" and status.id not in self.workers:
                self.workers[status.id] = Worker(self, status)
            if status.id in self.workers:
                self.workers[status.id].update(status)
        self._learn_model()
        self.survey()
        for worker in gone:
            worker.link.close()
            self.owner.worker_lost(worker)
        self.owner.place_waiting()

    def survey(self) -> None:
        usable = [w for w in self.workers.values() if w.link.up and w.status.state == "ready"]
        self.decodes = [worker.load for worker in usable if worker.status.role == "decode"]
        self.prefills = [worker.load for worker in usable if worker.status.role == "prefill"]
        sources = {load.id for load in self.prefills}
        self.ready = any(
            self.membership.unified or not sources.isdisjoint(load.partners)
            for load in self.decodes
        )
        self.was_ready |= self.ready

    def close(self) -> None:
        for worker in self.workers.values():
            worker.link.close()
        self.context.destroy(linger=0)

    def _learn_model(self) -> None:
        limits: dict[str, int] = {}
        model = None
        for status in self.membership.workers:
            if status.state == "ready" and status.model:
                model = status.model
                known = limits.get(status.role, model.max_model_len)
                limits[status.role] = min(known, model.max_model_len)
        if model:
            self._context_limits |= limits
            limit = min(self._context_limits.values())
            self.model = msgspec.structs.replace(model, max_model_len=limit)
            self.model_known.set()
