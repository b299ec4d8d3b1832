"""A worker's Prometheus series, read from its last status so that a scrape never slows the loop."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from protocol.status import WorkerStatus

PREFIX = "kvferry_worker_"
COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens computed here, also after a preemption",
    "tokens_generated": "Tokens sampled",
    "preemptions": "Sequences that gave up their pages to an older one",
    "drafted_steps": "Steps of a sequence in which drafts were verified",
    "accepted_drafts": "Drafts that equalled the draw",
    "grants": "Grants issued by a decode worker, or accepted by a prefill worker",
    "kv_bytes_sent": "KV bytes written into decode workers' pools",
    "kv_bytes_received": "KV bytes received and verified",
    "handoff_failures": "Handoffs that gave no readable pages",
    "checksum_failures": "Handoffs whose pages failed their checksums",
    "refused_frames": "Frames that were malformed, or lacked the cluster's secret",
}


class _StatusCollector(Collector):
    def __init__(
        self, status: Callable[[], WorkerStatus], transport: Callable[[], dict[str, int]]
    ) -> None:
        self._status = status
        self._transport = transport

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for name, meaning in COUNTERS.items():
            yield CounterMetricFamily(PREFIX + name, meaning, getattr(status, name))
        if status.drafted_steps:
            meaning = "Tokens that a step with drafts has yielded on average, since the start"
            length = 1 + status.accepted_drafts / status.drafted_steps
            yield GaugeMetricFamily(PREFIX + "mean_accepted_length", meaning, length)
        pages = {state: n for state, n in asdict(status.pages).items() if state != "total"}
        yield _gauge("pages", "KV pages", "state", pages)
        sequences = {"running": status.running, "waiting": status.waiting}
        yield _gauge("sequences", "Sequences", "state", sequences)
        pairs = Counter(pair.transport or "none" for pair in status.pairs if pair.healthy)
        yield _gauge("healthy_pairs", "Pairs whose last transfer was verified", "transport", pairs)
        for name, value in self._transport().items():
            yield GaugeMetricFamily(f"{PREFIX}transport_{name}", name.replace("_", " "), value)
        kernels = GaugeMetricFamily(
            PREFIX + "kernel_info",
            "The kernel behind each operation",
            labels=["operation", "kernel"],
        )
        for operation, kernel in status.kernels.items():
            kernels.add_metric([operation, kernel], 1)
        yield kernels


def _gauge(name: str, meaning: str, label: str, values: dict[str, int]) -> Metric:
    family = GaugeMetricFamily(PREFIX + name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


@contextmanager
def serve_metrics(
    host: str, status: Callable[[], WorkerStatus], transport: Callable[[], dict[str, int]]
) -> Iterator[str]:
    """Gives the URL. The port is read-only and holds no request's data, so it asks no secret."""
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status, transport))
    server, _ = start_http_server(0, host, registry)
    try:
        yield f"http://{host}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()
