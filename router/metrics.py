"""The router's Prometheus series."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate, product
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from protocol.cluster import ROLES
from router.routing.misses import MissReason

_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]
_CAUSES = ("worker_lost", "handoff", "overloaded", "stalled")
_STAGES = ("queue", "prefill", "transfer", "first_step")
# The log belongs to the process, and is set up before any router's registry.
DROPPED_LOG_LINES = Counter(
    "kvferry_router_dropped_log_lines", "Lines that the log could not take", registry=None
)


class InterTokenTime(Collector):
    """A histogram without the library's locks, because it is updated for every token."""

    _BOUNDS = tuple(scale / 10**power for power in (3, 2, 1, 0) for scale in (1, 1.5, 2.5, 4, 6))

    def __init__(self) -> None:
        self._counts = [0] * (len(self._BOUNDS) + 1)
        self._sum, self._last, self._last_bucket = 0.0, 0.0, 0

    def observe(self, seconds: float) -> None:
        if seconds != self._last:  # The requests of one batch all have the same gap.
            self._last, self._last_bucket = seconds, bisect_left(self._BOUNDS, seconds)
        self._counts[self._last_bucket] += 1
        self._sum += seconds

    def collect(self) -> Iterator[Metric]:
        bounds = [*map(str, map(float, self._BOUNDS)), "+Inf"]
        yield HistogramMetricFamily(
            "kvferry_router_inter_token_latency_seconds",
            "Time between two arrivals of a prompt's tokens",
            buckets=list(zip(bounds, accumulate(self._counts), strict=True)),
            sum_value=self._sum,
        )


class Metrics:
    """Declares every series that the router exports."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(DROPPED_LOG_LINES)
        self.requests = self._counter(
            "requests",
            "API requests that ended; 499 if the client left",
            route=("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"),
            status=(200, 429, 500, 503),
        )
        self.tenant_requests = self._counter(
            "tenant_requests", "Each tenant's requests that ended", tenant=(), status=()
        )
        self.tenant_tokens = self._counter(
            "tenant_tokens",
            "Each tenant's prompt, cached and generation tokens",
            tenant=(),
            kind=(),
        )
        self.tenant_time_to_first_token = self._histogram(
            "tenant_time_to_first_token", "Each tenant's, counted from arrival", "tenant"
        )
        self.tenants_file_valid = self._gauge(
            "tenants_file_valid", "0 while the tenants file cannot be used, and the last one holds"
        )
        self.buffered_bytes = self._gauge(
            "buffered_bytes", "Memory that counts against --max-buffered-bytes"
        )
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, as in usage")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that nobody computed")
        self.computed_tokens = self._counter(
            "computed_tokens",
            "Prompt tokens that were computed, by why no cache served",
            reason=get_args(MissReason),
        )
        self.computed_prompts = self._counter(
            "computed_prompts", "Prompts, by the role of the worker that computed them", role=ROLES
        )
        self.generation_tokens = self._counter("generation_tokens", "Answer tokens, as in usage")
        self.retries = self._counter("retries", "Prompts that were placed again", cause=_CAUSES)
        self.migrations = self._counter(
            "migrations",
            "Answers that had begun, and were placed again",
            cause=(*_CAUSES, "drained"),
        )
        self.restarts = self._counter(
            "worker_restarts", "Failed workers that were replaced", role=ROLES
        )
        self.fallbacks = self._counter(
            "fallbacks", "Prompts left to a decode worker because no prefill worker was healthy"
        )
        self.queue_time = self._histogram("request_queue_time", "Waiting for a worker with room")
        self.prefill_time = self._histogram(
            "request_prefill_time", "From placement until the decode worker has the prompt"
        )
        self.time_to_first_token = self._histogram("time_to_first_token", "Counted from arrival")
        stages = self._histogram("first_token_stage", "Parts of the time to first token", "stage")
        self.stages = {stage: stages.labels(stage) for stage in _STAGES}
        self.inter_token = InterTokenTime()
        self.registry.register(self.inter_token)
        self.time_per_output_token = self._histogram(
            "request_time_per_output_token", "A request's mean time between tokens"
        )
        self.latency = self._histogram("e2e_request_latency", "From arrival to the last token")
        self.waiting = self._gauge("num_requests_waiting", "Prompts in the router's queue")
        self.running = self._gauge("num_requests_running", "Prompts placed on workers")
        self.ready = self._gauge("ready", "1 while /ready answers 200")
        self.workers = self._gauge("workers", "Workers that are ready and connected", "role")
        self.charged_tokens = self._gauge(
            "charged_tokens", "Tokens that this router counts against workers", "role"
        )
        self.cluster_workers = self._gauge(
            "cluster_workers", "Workers, as the controller last listed them", "role", "state"
        )
        self.membership_age = self._gauge(
            "membership_age_seconds", "Time since the controller was last heard"
        )

    def _counter(self, name: str, meaning: str, **labels: Iterable[object]) -> Counter:
        """Start a series for each label value, as a rate would miss a new series' first event."""
        counter = Counter(f"kvferry_router_{name}", meaning, labels, registry=self.registry)
        for values in product(*labels.values()) if labels else ():
            counter.labels(*values)
        return counter

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"kvferry_router_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        name = f"kvferry_router_{name}_seconds"
        return Histogram(name, meaning, labels, buckets=_SECONDS, registry=self.registry)
