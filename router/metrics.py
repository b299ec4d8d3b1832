"""The router's Prometheus series. None is touched per token."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = [scale * 10.0**power for power in range(-3, 3) for scale in (1, 2.5, 5)]


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.requests = self._counter(
            "requests", "API requests that ended; 499 if the client left", "route", "status"
        )
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, as in usage")
        self.cached_tokens = self._counter("cached_tokens", "Prompt tokens that nobody computed")
        self.generation_tokens = self._counter("generation_tokens", "Answer tokens, as in usage")
        self.retries = self._counter("retries", "Prompts that were placed again", "cause")
        for cause in ("worker_lost", "handoff", "overloaded", "stalled"):
            self.retries.labels(cause)
        self.fallbacks = self._counter(
            "fallbacks", "Prompts left to a decode worker because no prefill worker was healthy"
        )
        self.queue_time = self._histogram("request_queue_time", "Waiting for a worker with room")
        self.prefill_time = self._histogram(
            "request_prefill_time", "From placement until the decode worker has the prompt"
        )
        self.time_to_first_token = self._histogram("time_to_first_token", "Counted from arrival")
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

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"kvferry_router_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"kvferry_router_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"kvferry_router_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry
        )
