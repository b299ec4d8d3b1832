"""A worker's Prometheus metrics. They come from its last status, so a scrape never slows it."""

import re
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, get_args

from msgspec.structs import asdict, fields
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from protocol.status import WorkerCounters, WorkerStatus

PREFIX = "kvferry_worker_"
NO_RDMA = {"regions": 0, "region_bytes": 0}
TRANSPORT_FIGURES = {
    "regions": "Regions registered with the RDMA NIC",
    "region_bytes": "The size of the largest region",
    "writers": "Peers that may write into this pool",
    "tcp_connections": "Those peers' connections on tcp",
}


class StatusCollector(Collector):
    """Turns a worker's status and its transport's statistics into Prometheus metrics."""

    def __init__(
        self, status: Callable[[], WorkerStatus], transport: Callable[[], dict[str, int]]
    ) -> None:
        self._status = status
        self._transport = transport

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for field in fields(WorkerCounters):
            meta, value = get_args(field.type)[1], getattr(status, field.name)
            name = meta.title or re.sub("_s$", "_seconds", field.name)
            if isinstance(value, dict):
                label = field.name.partition("_by_")[2]
                yield _labelled(name, meta.description, label, value, CounterMetricFamily)
            else:
                yield CounterMetricFamily(PREFIX + name, meta.description, value)
        if status.drafted_steps:
            meaning = "Tokens that a step with drafts has yielded on average, since the start"
            length = 1 + status.accepted_drafts / status.drafted_steps
            yield GaugeMetricFamily(PREFIX + "mean_accepted_length", meaning, length)
        pages = {state: n for state, n in asdict(status.pages).items() if state != "total"}
        yield _labelled("pages", "KV pages that are free, cached or held", "state", pages)
        sequences = {"running": status.running, "waiting": status.waiting}
        yield _labelled("sequences", "Sequences, running or waiting", "state", sequences)
        pairs = Counter(pair.transport or "none" for pair in status.pairs if pair.healthy)
        yield _labelled("healthy_pairs", "Pairs with a verified last transfer", "transport", pairs)
        meaning = "Pairs that carry no traffic, since they are unproven or have failed"
        down = sum(not pair.healthy for pair in status.pairs)
        yield GaugeMetricFamily(PREFIX + "unhealthy_pairs", meaning, down)
        for name, value in (NO_RDMA | self._transport()).items():
            yield GaugeMetricFamily(f"{PREFIX}transport_{name}", TRANSPORT_FIGURES[name], value)
        meaning = "The kernel behind each operation"
        kernels = GaugeMetricFamily(PREFIX + "kernel_info", meaning, labels=["operation", "kernel"])
        for operation, kernel in status.kernels.items():
            kernels.add_metric([operation, kernel], 1)
        yield kernels


def _labelled(
    name: str, meaning: str, label: str, values: Mapping[str, float], kind: Any = GaugeMetricFamily
) -> Metric:
    family = kind(PREFIX + name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


@contextmanager
def serve_metrics(
    host: str, status: Callable[[], WorkerStatus], transport: Callable[[], dict[str, int]]
) -> Iterator[str]:
    """Serve metrics and yield their URL. They hold no request's data, so no secret is asked."""
    registry = CollectorRegistry()
    registry.register(StatusCollector(status, transport))
    server, _ = start_http_server(0, host, registry)
    try:
        yield f"http://{host}:{server.server_port}/metrics"
    finally:
        with suppress(OSError):  # This wakes the server's thread, which would sleep for 0.5 s.
            server.socket.shutdown(socket.SHUT_RDWR)
        server.shutdown()
        server.server_close()
