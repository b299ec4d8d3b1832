"""Simulated workers behind the real dispatcher, with a model of the controller."""

import asyncio
import itertools
from array import array
from collections.abc import Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, get_args

from benchmarks.simulator.clock import now
from benchmarks.simulator.faults import Faults
from benchmarks.simulator.network import Network, RouterLink
from benchmarks.simulator.rank_ops import Backend, Fabric, RankOps
from benchmarks.simulator.timing import Timing
from benchmarks.simulator.workers import NEVER_S, Process, RankConfig
from protocol.cluster import PolicyName
from protocol.config import Role
from protocol.group import unproven
from protocol.kv_transfer.adoption import URGENT_AFTER_SHARE
from protocol.prefix import PrefixHashes, short_hashes
from protocol.requests import Delta, Prefilled, SamplingParams
from protocol.status import Membership, WorkerStatus
from router.api.preprocessor import Prompt
from router.config import RouterConfig
from router.errors import ApiError
from router.metrics import Metrics
from router.routing.dispatcher import Dispatcher
from router.routing.fair_share import DEFAULT_TENANT
from router.routing.generation import Generation
from router.routing.misses import MissReason
from worker.worker import PARTING_S

# A drain's times are those of deploy/controller/supervisor.py, which needs Ray.
NOTICE_S, MOVING_S = 1.5, 5.0
T = TypeVar("T")


@dataclass(frozen=True)
class ClusterShape:
    rank: RankConfig
    prefill: int = 1  # These count workers, each of `dp` ranks.
    decode: int = 1
    dp: int = 1
    policy: PolicyName = "cache-aware"
    timing: Timing = field(default_factory=Timing)
    backend: Backend = "mori"
    drain_grace_s: float = 30.0
    membership_interval_s: float = 0.5
    max_retries: int = 1000


@dataclass
class Outcome:
    """What a client saw of one request. It is that request's listener in the dispatcher."""

    prompt_tokens: int
    sent_at: float
    open_choices: int = 1
    cached_tokens: int = 0
    output_tokens: int = 0
    first_token_at: float = 0.0
    ended_at: float = 0.0
    ended: "asyncio.Future[None]" = field(default_factory=asyncio.Future, compare=False)

    def prefilled(self, generation: Generation, event: Prefilled) -> None:
        self.cached_tokens = event.cached_tokens

    def advanced(self, generation: Generation, delta: Delta) -> bool:
        self.first_token_at = self.first_token_at or now()
        self.output_tokens += len(delta.token_ids)
        self.open_choices -= delta.finish_reason is not None
        if not self.open_choices:
            self.ended_at = now()
            self.ended.set_result(None)
        return delta.finish_reason is not None

    def failed(self, error: ApiError) -> None:
        self.ended.set_exception(error)


class Cluster:
    """Build it on the simulated clock. Its requests never time out."""

    def __init__(self, shape: ClusterShape, faults: Faults | None = None) -> None:
        self.shape, self.model = shape, shape.rank.model
        self.metrics = Metrics()
        self.workers: list[Process] = []  # The controller lists these. Some may have just died.
        self.history: list[Process] = []  # These are all that were ever started.
        self._faults = faults = faults or Faults()
        self._network = Network(faults)
        self._rank_ops: dict[str, RankOps] = {}
        self._fabric = Fabric(shape.backend, shape.timing, faults, self._rank_ops)
        self._numbers = itertools.count()
        self._told: dict[Process, list[str]] = {}  # Each worker last heard of these peers.
        for _ in range(shape.prefill):
            self.start("prefill")
        for _ in range(shape.decode):
            self.start("decode")
        config = RouterConfig(
            folder="",
            served_model_name="",
            policy=shape.policy,
            drain_grace_s=shape.drain_grace_s,
            queue_timeout_s=NEVER_S,
            unavailable_timeout_s=NEVER_S,
            stall_timeout_s=NEVER_S,
            max_retries=shape.max_retries,
        )
        self.dispatcher = Dispatcher(config, partial(RouterLink, self._network), self.metrics, now)

    async def serve(self, clients: Coroutine[Any, Any, T]) -> T:
        """Start the cluster, and run it until `clients` returns or anything raises."""
        loop = asyncio.get_running_loop()
        crash: asyncio.Future[Any] = loop.create_future()

        def raised(_: object, context: dict[str, Any]) -> None:
            if not crash.done():
                crash.set_exception(context["exception"])

        loop.set_exception_handler(raised)
        load = asyncio.create_task(self._once_paired(clients))
        jobs = map(asyncio.create_task, (self._keep_publishing(), self.dispatcher.run_timers()))
        tasks = [crash, load, *jobs]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done, others = [task for task in tasks if task.done()], asyncio.all_tasks()
        others.discard(asyncio.current_task())  # type: ignore[arg-type]
        crash.cancel()
        for worker in self.workers:
            worker.alive = False
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        for ended in done:
            ended.result()
        return load.result()

    def submit(
        self,
        token_ids: list[int],
        max_tokens: int,
        salt: str = "",
        choices: int = 1,
        tenant: str = DEFAULT_TENANT,
    ) -> tuple[Outcome, Generation]:
        hashes = PrefixHashes(self.model.prefix_block, salt, self.model.prefix_rule.lookahead)
        hashes.extend(token_ids, len(token_ids) - 1)
        sampling = SamplingParams(max_tokens=max_tokens)
        prompt = Prompt(array("I", token_ids), sampling, short_hashes(hashes.digests))
        outcome = Outcome(len(token_ids), now(), choices)
        emitted: list[list[int]] = [[] for _ in range(choices)]
        generation = Generation(outcome, 0, prompt, emitted, salt, "", now(), tenant)
        self.dispatcher.submit(generation)
        return outcome, generation

    async def complete(self, token_ids: list[int], max_tokens: int, salt: str = "") -> Outcome:
        outcome, _ = self.submit(token_ids, max_tokens, salt)
        await outcome.ended
        return outcome

    def start(self, role: Role) -> Process:
        id, shape = f"{role}-{next(self._numbers)}", self.shape
        worker = Process(id, role, shape.dp, shape.rank, self._network, self._fabric)
        self._rank_ops.update({rank.ops.address: rank.ops for rank in worker.ranks})
        self.workers.append(worker)
        self.history.append(worker)
        return worker

    async def drain(self, worker: Process, switch_to: Role | None = None) -> bool:
        """Drain a worker, and then stop it or switch its role. Return whether it has switched."""
        began, grace_s = now(), self.shape.drain_grace_s
        while worker.alive:
            status, waited = worker.status(), now() - began
            idle = not (status.running or status.waiting or status.pages.held or status.evacuating)
            if idle and waited > NOTICE_S and switch_to:
                return await self._switch(worker, switch_to)
            if (idle and waited > NOTICE_S) or waited > grace_s + NOTICE_S + MOVING_S:
                break
            for rank in worker.ranks:
                rank.drain()
                rank.evacuate(waited < grace_s + NOTICE_S, waited > URGENT_AFTER_SHARE * grace_s)
            await asyncio.sleep(self.shape.membership_interval_s)
        worker.parting = True
        await asyncio.sleep(PARTING_S)
        worker.kill()
        return False

    def total(self, counter: str) -> int:
        """Add up one of the workers' counters, over all that were ever started."""
        ranks = (rank for worker in self.history for rank in worker.ranks)
        return sum(getattr(rank.loop.counters, counter) for rank in ranks)

    def computed_tokens(self) -> dict[MissReason, float]:
        """Return the router's own count of computed prompt tokens, by reason."""
        sample = self.metrics.registry.get_sample_value
        return {
            reason: sample("kvferry_router_computed_tokens_total", {"reason": reason}) or 0.0
            for reason in get_args(MissReason)
        }

    async def _switch(self, worker: Process, role: Role) -> bool:
        id = f"{role}-{next(self._numbers)}"
        for rank in worker.ranks:
            rank.switch_role(role, id)
        while worker.alive and worker.status().state != "ready":
            await asyncio.sleep(self.shape.membership_interval_s)
        return worker.alive

    async def _once_paired(self, clients: Coroutine[Any, Any, T]) -> T:
        registry = self.dispatcher.registry
        while not registry.ready or unproven(registry.membership.workers, same_rail=False):
            await asyncio.sleep(self.shape.membership_interval_s)
        return await clients

    async def _keep_publishing(self) -> None:
        while True:
            statuses = [worker.status() for worker in self.workers]
            membership = Membership(workers=statuses, unified=not self.shape.prefill)
            self.dispatcher.registry.update(membership)
            for worker, status in zip(self.workers, statuses, strict=True):
                self._tell_of_peers(worker, status, statuses)
            await asyncio.sleep(self.shape.membership_interval_s)
            self.workers = [worker for worker in self.workers if worker.alive]

    def _tell_of_peers(
        self, worker: Process, status: WorkerStatus, peers: list[WorkerStatus]
    ) -> None:
        names = [status.id, *(peer.id for peer in peers)]
        if self._told.get(worker) != names and not self._faults.strikes("late peers"):
            self._told[worker] = names
            for rank in worker.ranks:
                rank.set_peers(peers)
