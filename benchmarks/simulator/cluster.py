"""Simulated workers behind the real dispatcher."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_args

from benchmarks.simulator.clock import now
from benchmarks.simulator.timing import Timing
from benchmarks.simulator.workers import DecodeRank, PrefillRank, Rank, RankConfig, Worker
from protocol.cluster import PolicyName
from protocol.prefix import PrefixHashes, short_hash
from protocol.requests import Delta, Prefilled, SamplingParams
from protocol.status import Membership
from router.api.preprocessor import Prompt
from router.config import RouterConfig
from router.errors import ApiError
from router.metrics import Metrics
from router.routing.dispatcher import Dispatcher
from router.routing.generation import Generation
from router.routing.link import LinkOwner
from router.routing.misses import MissReason

MEMBERSHIP_INTERVAL_S = 0.5
T = TypeVar("T")


@dataclass(frozen=True)
class ClusterShape:
    rank: RankConfig
    prefill: int = 1  # These count workers, each of `dp` ranks.
    decode: int = 1
    dp: int = 1
    policy: PolicyName = "cache-aware"
    timing: Timing = field(default_factory=Timing)


@dataclass
class Outcome:
    """What a client saw of one request. It is that request's listener in the dispatcher."""

    prompt_tokens: int
    sent_at: float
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
        if delta.finish_reason:
            self.ended_at = now()
            self.ended.set_result(None)
        return delta.finish_reason is not None

    def failed(self, error: ApiError) -> None:
        self.ended.set_exception(error)


class Cluster:
    """Build it on the simulated clock. Its requests have no time-outs, and no worker fails."""

    def __init__(self, shape: ClusterShape) -> None:
        self.model = shape.rank.model
        self.metrics = Metrics()
        self.ranks: dict[str, Rank] = {}
        self._workers: list[Worker] = []
        self._unified = not shape.prefill
        prefills: dict[str, PrefillRank] = {}
        for role, count in ("prefill", shape.prefill), ("decode", shape.decode):
            for worker in (Worker(f"{role}-{i}", shape.timing) for i in range(count)):
                self._workers.append(worker)
                for name in (f"{worker.id}.{i}" for i in range(shape.dp)):
                    rank: Rank
                    if role == "prefill":
                        rank = prefills[name] = PrefillRank(name, shape.rank, worker.wake)
                    else:
                        rank = DecodeRank(name, shape.rank, worker.wake, prefills, shape.timing)
                    self.ranks[name] = rank
                    worker.ranks.append(rank)
        config = RouterConfig(folder="", served_model_name="", policy=shape.policy)
        self.dispatcher = Dispatcher(config, self._connect, self.metrics, clock=now)
        self._publish_membership()

    async def serve(self, clients: Coroutine[Any, Any, T]) -> T:
        """Run the cluster until `clients` returns, or anything fails."""
        jobs = (self._keep_publishing(), *(worker.run() for worker in self._workers))
        load = asyncio.create_task(clients)
        tasks = [load, *map(asyncio.create_task, jobs)]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        await asyncio.wait(pending)
        for task in done:
            task.result()
        return load.result()

    async def complete(self, token_ids: list[int], max_tokens: int, salt: str = "") -> Outcome:
        hashes = PrefixHashes(self.model.prefix_block, salt, self.model.prefix_rule.lookahead)
        hashes.extend(token_ids, len(token_ids) - 1)
        sampling = SamplingParams(max_tokens=max_tokens)
        prompt = Prompt(tuple(token_ids), sampling, list(map(short_hash, hashes.digests)))
        outcome = Outcome(len(token_ids), now())
        self.dispatcher.submit(Generation(outcome, 0, prompt, [[]], salt, "", now()))
        await outcome.ended
        return outcome

    def computed_tokens(self) -> dict[MissReason, float]:
        """Return the router's own count of computed prompt tokens, by reason."""
        sample = self.metrics.registry.get_sample_value
        return {
            reason: sample("kvferry_router_computed_tokens_total", {"reason": reason}) or 0.0
            for reason in get_args(MissReason)
        }

    def _connect(self, address: str, router: LinkOwner) -> Rank:
        self.ranks[address].router = router
        return self.ranks[address]

    def _publish_membership(self) -> None:
        statuses = [worker.status() for worker in self._workers]
        self.dispatcher.registry.update(Membership(workers=statuses, unified=self._unified))

    async def _keep_publishing(self) -> None:
        while True:
            await asyncio.sleep(MEMBERSHIP_INTERVAL_S)
            self._publish_membership()
