"""The workers as this router sees them: who can be reached, who is paired, and how loaded."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from typing import Protocol

import msgspec

from protocol.group import stable_name
from protocol.requests import CacheEvents, CommandDone, Outputs, WatchCache
from protocol.status import Membership, ModelInfo, WorkerStatus
from protocol.wire import PROTOCOL_VERSION
from router.metrics import Metrics
from router.routing.commands import WorkerCommands
from router.routing.link import Connect
from router.routing.load import WorkerLoad
from router.routing.load_tracker import apply_cache_events, apply_status

logger = logging.getLogger(__name__)

Clock = Callable[[], float]


class RegistryOwner(Protocol):
    """The calls that the registry makes to the Dispatcher."""

    def handle(self, worker: "WorkerHandle", outputs: Outputs) -> None: ...
    def worker_lost(self, worker: "WorkerHandle") -> None: ...
    def place_waiting(self) -> None: ...


class WorkerHandle:
    """The router's connection to one scheduler, with that scheduler's status and load.

    With data-parallel attention, one worker has several schedulers, and its id is their `group`.
    """

    def __init__(self, registry: "WorkerRegistry", status: WorkerStatus, group: str) -> None:
        self.id = status.id
        self.group = group
        self.draining_since = 0.0  # This is 0 unless the worker is draining.
        self.was_paired = False
        self.status = status
        self.load = WorkerLoad(status.id, group)
        self.commands = WorkerCommands(status.id)
        self._registry = registry
        self.link = registry.connect(status.address, self)
        self.update(status)

    def update(self, status: WorkerStatus) -> None:
        self.status, draining = status, status.state == "draining"
        self.draining_since = (self.draining_since or self._registry.clock()) if draining else 0.0
        apply_status(self.load, status)
        self.was_paired = self.was_paired or bool(self.load.partners)

    def connected(self) -> None:
        self.link.send(WatchCache())
        self._registry.refresh()
        self._registry.owner.place_waiting()

    def disconnected(self) -> None:
        logger.info("lost the connection to %s", self.id)
        apply_cache_events(self.load, CacheEvents(reset=True))
        self.commands.abandon()
        self._registry.refresh()
        self._registry.owner.worker_lost(self)

    def received(self, message: Outputs | CacheEvents | CommandDone) -> None:
        if isinstance(message, Outputs):
            self._registry.owner.handle(self, message)
        elif isinstance(message, CommandDone):
            self.commands.answered(message)
        else:
            apply_cache_events(self.load, message)


class WorkerRegistry:
    """Follows the controller's membership, and keeps a connection to each worker that serves."""

    def __init__(
        self, connect: Connect, owner: RegistryOwner, metrics: Metrics, clock: Clock
    ) -> None:
        self.connect = connect
        self.clock = clock
        self.owner = owner
        self.membership = Membership(workers=[])
        self.updated_at = self.clock()
        self.workers: dict[str, WorkerHandle] = {}
        # These two lists hold the workers that are ready and connected.
        self.decodes: list[WorkerLoad] = []
        self.prefills: list[WorkerLoad] = []
        # Prefixes can be fetched from these, by rail. Draining workers are among them.
        self.holders: dict[int | None, list[WorkerLoad]] = {}
        self.draining: list[WorkerHandle] = []
        self.disconnected: set[str] = set()  # These groups are listed, but cannot be reached.
        self.replacing = False  # The last decode worker was drained, and another is on its way.
        self.ready = False  # Some decode worker has a prefill worker, or needs none.
        self.became_ready = asyncio.Event()
        self.model: ModelInfo | None = None
        self.model_known = asyncio.Event()
        self._context_limits: dict[str, int] = {}  # A role's limit is kept while it restarts.
        self._metrics = metrics
        self._restarts: dict[str, int] = {}  # The keys are stable names.
        self._drained_last = False

    @property
    def was_ready(self) -> bool:
        return self.became_ready.is_set()

    def update(self, membership: Membership) -> None:
        self.updated_at = self.clock()
        if not membership.workers and any(worker.link.up for worker in self.workers.values()):
            return  # The controller is new, and has yet to find the workers.
        if (recounted := _recounted(self.membership, membership)) is None:
            self._take_changes(membership)
        else:
            self.membership = membership
            for status, _ in _schedulers(recounted):
                if worker := self.workers.get(status.id):
                    worker.update(status)
        self.owner.place_waiting()

    def _take_changes(self, membership: Membership) -> None:
        if (foreign := _other_protocols(membership)) - _other_protocols(self.membership):
            text = "workers of protocol version %d get no requests, since this router speaks %d"
            logger.warning(text, max(foreign), PROTOCOL_VERSION)
        self.membership = membership
        self._count_restarts()
        listed = {status.id: (status, group) for status, group in _schedulers(membership.workers)}
        gone = [self.workers.pop(name) for name in list(self.workers) if name not in listed]
        for status, group in listed.values():
            if status.state == "ready" and status.id not in self.workers:
                self.workers[status.id] = WorkerHandle(self, status, group)
            if (worker := self.workers.get(status.id)) and worker.status is not status:
                worker.update(status)
        self._learn_model()
        self.refresh()
        for worker in gone:
            worker.link.close()
            worker.commands.abandon()
            self.owner.worker_lost(worker)

    def refresh(self) -> None:
        """Work out again which workers can be used, after a status or a connection changed."""
        # A worker's ranks die together, so a request must not spend its retries on the others.
        self.disconnected = {worker.group for worker in self.workers.values() if not worker.link.up}
        reachable = [w for w in self.workers.values() if w.group not in self.disconnected]
        usable = [worker for worker in reachable if worker.status.state == "ready"]
        self.decodes = [worker.load for worker in usable if worker.status.role == "decode"]
        self.prefills = [worker.load for worker in usable if worker.status.role == "prefill"]
        self.holders = {}
        for load in (worker.load for worker in reachable if worker.load.min_fetch_tokens):
            self.holders.setdefault(load.rail, []).append(load)
        sources, unified = {load.id for load in self.prefills}, self.membership.unified
        self.ready = any(unified or not sources.isdisjoint(load.partners) for load in self.decodes)
        if self.ready:
            self.became_ready.set()
        self.draining = [worker for worker in self.workers.values() if worker.draining_since]
        states = {status.state for status in self.membership.workers if status.role == "decode"}
        self._drained_last = not self.decodes and (self._drained_last or "draining" in states)
        self.replacing = self._drained_last and not states.isdisjoint(("draining", "starting"))

    def close(self) -> None:
        for worker in self.workers.values():
            worker.link.close()

    def _count_restarts(self) -> None:
        """Count restarts here, since the workers' figures vanish with them or their controller."""
        # A name is listed twice while a worker and its replacement overlap.
        workers = sorted(self.membership.workers, key=lambda status: status.restarts)
        for name, status in {stable_name(status.id): status for status in workers}.items():
            new = status.restarts - self._restarts.get(name, status.restarts)
            self._restarts[name] = status.restarts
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


def _other_protocols(membership: Membership) -> set[int]:
    return {w.protocol for w in membership.workers if not w.may_speak(PROTOCOL_VERSION)}


def _recounted(old: Membership, new: Membership) -> list[WorkerStatus] | None:
    """Return the workers with new figures, or None if more has changed, which is rare."""
    if (old.unified, len(old.workers)) != (new.unified, len(new.workers)):
        return None
    changed = [(a, b) for a, b in zip(old.workers, new.workers, strict=True) if a is not b]
    same = all(_outline(a) == _outline(b) for a, b in changed)
    return [worker for _, worker in changed] if same else None


def _outline(worker: WorkerStatus) -> object:
    """Return all that the registry's own lists depend on."""
    schedulers = [
        (each.id, each.role, each.state, each.pairs, each.min_fetch_tokens, each.same_rail)
        for each in worker.schedulers
    ]
    return worker.id, worker.state, worker.restarts, worker.protocol, worker.model, schedulers


def _schedulers(workers: list[WorkerStatus]) -> Iterator[tuple[WorkerStatus, str]]:
    """Yield each scheduler with its worker's id. If the worker is not ready, neither is it."""
    for worker in workers:
        usable = worker.state != "failed" and worker.may_speak(PROTOCOL_VERSION)
        for status in worker.schedulers if usable else ():
            if worker.state not in ("ready", status.state):
                status = msgspec.structs.replace(status, state=worker.state)
            yield status, worker.id
