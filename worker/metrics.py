"""A worker's Prometheus series, read from its last status so that a scrape never slows the loop."""

import socket
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from protocol.status import WorkerStatus

PREFIX = "kvferry_worker_"
COUNTERS = {
    "prompt_tokens_computed": "Prompt tokens computed here, also after a preemption",
    "prompt_tokens": "Tokens of the prompts served here, wherever they were computed",
    "cached_tokens": "Of those, the tokens that nobody computed",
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
    "handoffs": "Handoffs received and verified",
}
# By the status's field, whose name does not spell its unit out.
SECONDS = {
    "busy_s": "Time with sequences to compute",
    "transfer_s": "Time that received handoffs took beyond computing their prompts",
}
NO_RDMA = {"regions": 0, "region_bytes": 0}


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
        for name, meaning in SECONDS.items():
            yield CounterMetricFamily(
                f"{PREFIX}{name.removesuffix('_s')}_seconds", meaning, getattr(status, name)
            )
        meaning = "KV bytes written to decode workers"
        yield _counter("written_bytes", meaning, "transport", status.bytes_by_transport)
        meaning = "Time for which a link had a write in flight, summed over links"
        yield _counter("write_seconds", meaning, "transport", status.write_s_by_transport)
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
        meaning = "Pairs that carry no traffic, since they are unproven or have failed"
        down = sum(not pair.healthy for pair in status.pairs)
        yield GaugeMetricFamily(PREFIX + "unhealthy_pairs", meaning, down)
        for name, value in (NO_RDMA | self._transport()).items():
            yield GaugeMetricFamily(f"{PREFIX}transport_{name}", name.replace("_", " "), value)
        kernels = GaugeMetricFamily(
            PREFIX + "kernel_info",
            "The kernel behind each operation",
            labels=["operation", "kernel"],
        )
        for operation, kernel in status.kernels.items():
            kernels.add_metric([operation, kernel], 1)
        yield kernels


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    return _fill(GaugeMetricFamily(PREFIX + name, meaning, labels=[label]), values)


def _counter(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    return _fill(CounterMetricFamily(PREFIX + name, meaning, labels=[label]), values)


def _fill(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]) -> Metric:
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
        with suppress(OSError):  # wakes its thread, which would sleep for half a second more
            server.socket.shutdown(socket.SHUT_RDWR)
        server.shutdown()
        server.server_close()
