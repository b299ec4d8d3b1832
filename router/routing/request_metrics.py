"""Records how long each stage of a request took, and why its prompt's tokens were computed."""

from collections.abc import Iterable

from msgspec.structs import replace

from protocol.config import Role
from protocol.requests import BroughtTokens, Prefilled
from router.metrics import Metrics
from router.routing.generation import Attempt, Dispatch
from router.routing.load import Demand
from router.routing.misses import CacheSurvey, SeenPrefixes
from router.routing.registry import WorkerHandle, WorkerRegistry
from router.routing.timeline import Visit


class RequestMetrics:
    """Turns a request's milestones into Prometheus samples, and into its `cached_tokens`."""

    def __init__(self, metrics: Metrics, registry: WorkerRegistry) -> None:
        self._metrics = metrics
        self._registry = registry
        self._seen = SeenPrefixes()

    def placed(
        self,
        attempt: Attempt,
        demand: Demand,
        workers: Iterable[WorkerHandle],
        holder: WorkerHandle | None,
        now: float,
    ) -> CacheSurvey:
        """Record a placement, and return what the caches hold of the prompt at this moment."""
        self._metrics.queue_time.observe(now - attempt.since)
        self._metrics.fallbacks.inc(not self._registry.ready)
        loads = {worker.status.role: worker.load for worker in workers}
        prefill = loads["prefill"].id if "prefill" in loads else None
        attempt.generation.timeline.visits.append(Visit(now, loads["decode"].id, prefill))
        before = attempt.generation.cached_before
        sources = [*loads.values(), *([holder.load] if holder else [])]
        returned = any(load.id in before for load in sources)
        hits = [before.setdefault(load.id, demand.cached(load)) for load in sources]
        return CacheSurvey(
            reusable={role: demand.cached(load) for role, load in loads.items()},
            matched={role: demand.tokens - demand.to_receive(load) for role, load in loads.items()},
            elsewhere=demand.best_hit(self._registry.prefills + self._registry.decodes).tokens,
            seen=self._seen.longest(demand.hashes) * demand.block,
            cached_limit=max(hits) if returned else demand.tokens,
        )

    def prefilled(self, dispatch: Dispatch, event: Prefilled, now: float) -> Prefilled:
        """Record that a prompt has been computed, and return the event as its client sees it."""
        metrics, generation = self._metrics, dispatch.attempt.generation
        placed_s = now - dispatch.attempt.since
        metrics.prefill_time.observe(placed_s)
        if generation.prefilled:
            return event
        prefill_s = placed_s if event.prefill_s is None else event.prefill_s
        transfer_s = event.transfer_s or 0.0
        # Time spent neither computing nor moving the prompt is queueing, wherever it was spent.
        queue_s = max(0.0, now - generation.arrived_at - prefill_s - transfer_s)
        for stage, seconds in ("queue", queue_s), ("prefill", prefill_s), ("transfer", transfer_s):
            metrics.stages[stage].observe(seconds)

        prompt, caches = generation.prompt, dispatch.caches
        cached = min(event.cached_tokens, caches.cached_limit)
        role: Role = "prefill" if dispatch.prefill and event.prefill_s is not None else "decode"
        timeline = generation.timeline
        source = dispatch.prefill.id if dispatch.prefill and role == "prefill" else None
        timeline.prefilled = Visit(now, dispatch.decode.id, source)
        timeline.prefill_s, timeline.handoff_s = prefill_s, transfer_s
        host = min(event.brought.host, cached)
        timeline.brought = BroughtTokens(host, min(event.brought.peer, cached - host))
        metrics.computed_prompts.labels(role).inc()
        for reason, tokens in caches.explain(role, cached, len(prompt.token_ids)):
            metrics.computed_tokens.labels(reason).inc(tokens)
        if self._registry.model and dispatch.decode.status.prefix_caching:
            self._seen.add(prompt.hashes, cached // self._registry.model.prefix_block)
        return replace(event, cached_tokens=cached)

    def first_token(self, since_prefilled_s: float) -> None:
        self._metrics.stages["first_step"].observe(since_prefilled_s)
