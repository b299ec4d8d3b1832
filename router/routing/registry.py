"""The workers as this router sees them: who can be reached, who is paired, and how loaded."""

import asyncio
import logging
import re
import time
from collections import deque
from collections.abc import Iterator
from typing import Protocol

import msgspec

from protocol.requests import CacheEvents, Outputs, WatchCache
from protocol.status import Membership, ModelInfo, WorkerStatus
from router.metrics import Metrics
from router.routing.link import Connect
from router.routing.load import WorkerLoad

logger = logging.getLogger(__name__)

TIGHT_POOL = 0.8
_STALE_UPDATES = 5  # a status may be as old as this many updates
_NEW_AT_EACH_START = re.compile(r"(?<=\d)-[0-9a-f]+(?=(\.\d+)?$)")


def place_of(worker_id: str) -> str:
    """decode-0-7f3a.1 is decode-0.1, as its successors will be."""
    return _NEW_AT_EACH_START.sub("", worker_id)


class RegistryOwner(Protocol):
    def handle(self, worker: "WorkerHandle", outputs: Outputs) -> None: ...
    def worker_lost(self, worker: "WorkerHandle") -> None: ...
    def place_waiting(self) -> None: ...


class WorkerHandle:
    """One scheduler. With data-parallel attention, a worker of the membership has several."""

    def __init__(self, registry: "WorkerRegistry", status: WorkerStatus, group: str) -> None:
        self.id = status.id
        self.group = group
        self.draining_since = 0.0
        self.status = status
        self.load = WorkerLoad(status.id, group)
        self._registry = registry
        self._peaks = deque([0], maxlen=_STALE_UPDATES)  # of this router's own sequences
        self.link = registry.connect(status.address, self)

    def update(self, status: WorkerStatus) -> None:
        self.status, load = status, self.load
        draining = status.state == "draining"
        self.draining_since = (self.draining_since or time.monotonic()) if draining else 0.0
        load.step_tokens = max(1, status.max_num_batched_tokens)
        load.max_sequences = max(1, status.max_num_seqs)
        load.pool_tokens = max(1, status.kv_cache_tokens)
        load.pool_is_tight = status.pages.held > TIGHT_POOL * status.pages.total
        load.min_remote_tokens = status.min_remote_tokens
        load.partners = {pair.peer for pair in status.pairs if pair.healthy}
        load.foreign_sequences = max(0, status.running + status.waiting - max(self._peaks))
        self._peaks.append(load.sequences)

    def charge(self, tokens: int, sequences: int, requests: int = 0) -> None:
        self.load.requests += requests
        self.load.tokens += tokens
        self.load.sequences += sequences
        self._peaks[-1] = max(self._peaks[-1], self.load.sequences)

    def connected(self) -> None:
        self.link.send(WatchCache())
        self._registry.survey()
        self._registry.owner.place_waiting()

    def disconnected(self) -> None:
        logger.info("lost the connection to %s", self.id)
        self.load.apply(CacheEvents(reset=True))
        self._registry.survey()
        self._registry.owner.worker_lost(self)

    def received(self, message: Outputs | CacheEvents) -> None:
        if isinstance(message, Outputs):
            self._registry.owner.handle(self, message)
        else:
            self.load.apply(message)


class WorkerRegistry:
    def __init__(self, connect: Connect, owner: RegistryOwner, metrics: Metrics) -> None:
        self.connect = connect
        self.owner = owner
        self.membership = Membership(workers=[])
        self.updated_at = time.monotonic()
        self.workers: dict[str, WorkerHandle] = {}
        # Those that are ready and connected.
        self.decodes: list[WorkerLoad] = []
        self.prefills: list[WorkerLoad] = []
        self.draining: list[WorkerHandle] = []
        self.broken: set[str] = set()  # groups that are listed as serving, but are not connected
        self.replacing = False  # the last decode worker was drained, and another is on its way
        self.ready = False
        self.was_ready = False
        self.model: ModelInfo | None = None
        self.model_known = asyncio.Event()
        self._context_limits: dict[str, int] = {}  # by role, kept while its workers restart
        self._metrics = metrics
        self._restarts: dict[str, int] = {}  # by place
        self._drained_last = False

    def update(self, membership: Membership) -> None:
        self.updated_at = time.monotonic()
        if not membership.workers and any(worker.link.up for worker in self.workers.values()):
            return  # a new controller, which has yet to find them
        self.membership = membership
        self._count_restarts()
        listed = {status.id: (status, group) for status, group in _schedulers(membership)}
        gone = [self.workers.pop(name) for name in self.workers.keys() - listed.keys()]
        for status, group in listed.values():
            if status.state == "ready" and status.id not in self.workers:
                self.workers[status.id] = WorkerHandle(self, status, group)
            if status.id in self.workers:
                self.workers[status.id].update(status)
        self._learn_model()
        self.survey()
        for worker in gone:
            worker.link.close()
            self.owner.worker_lost(worker)
        self.owner.place_waiting()

    def survey(self) -> None:
        # Ranks die together, and a request must not spend its retries on one's siblings.
        self.broken = {worker.group for worker in self.workers.values() if not worker.link.up}
        usable = [
            worker
            for worker in self.workers.values()
            if worker.group not in self.broken and worker.status.state == "ready"
        ]
        self.decodes = [worker.load for worker in usable if worker.status.role == "decode"]
        self.prefills = [worker.load for worker in usable if worker.status.role == "prefill"]
        sources = {load.id for load in self.prefills}
        self.ready = any(
            self.membership.unified or not sources.isdisjoint(load.partners)
            for load in self.decodes
        )
        self.was_ready |= self.ready
        self.draining = [worker for worker in self.workers.values() if worker.draining_since]
        states = {status.state for status in self.membership.workers if status.role == "decode"}
        self._drained_last = not self.decodes and (self._drained_last or "draining" in states)
        self.replacing = self._drained_last and not states.isdisjoint(("draining", "starting"))

    def can_serve(self, decode: WorkerLoad) -> bool:
        paired = any(prefill.id in decode.partners for prefill in self.prefills)
        alone = self.membership.unified or not self.ready
        return (paired or alone) and any(load is decode for load in self.decodes)

    def close(self) -> None:
        for worker in self.workers.values():
            worker.link.close()

    def _count_restarts(self) -> None:
        """Counted here, since the workers' own figures vanish with them or their controller."""
        # A place may be listed twice, while one worker hands it to the next.
        workers = sorted(self.membership.workers, key=lambda status: status.restarts)
        for place, status in {place_of(status.id): status for status in workers}.items():
            new = status.restarts - self._restarts.get(place, status.restarts)
            self._restarts[place] = status.restarts
            if new > 0:
                self._metrics.restarts.labels(status.role).inc(new)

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


def _schedulers(membership: Membership) -> Iterator[tuple[WorkerStatus, str]]:
    """Each with its worker's id, and its worker's state unless that is ready."""
    for worker in membership.workers:
        for status in worker.schedulers if worker.state != "failed" else ():
            if worker.state not in ("ready", status.state):
                status = msgspec.structs.replace(status, state=worker.state)
            yield status, worker.id
