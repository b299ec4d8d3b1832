"""The routes for probes, for Prometheus and for the version. None needs the API key."""

from typing import get_args
from urllib.parse import urlsplit

import prometheus_client
from aiohttp import web

from protocol.cluster import ROLES
from protocol.group import stable_name
from protocol.status import WorkerState
from router.api.middleware import json_response
from router.errors import ApiError, shutting_down
from router.metrics import Metrics
from router.routing.dispatcher import Dispatcher
from router.shutdown import Shutdown
from router.version import version


class MonitoringRoutes:
    """Answers health probes and Prometheus's scrapes from the Dispatcher's state."""

    def __init__(self, dispatcher: Dispatcher, metrics: Metrics, shutdown: Shutdown) -> None:
        self._dispatcher = dispatcher
        self._registry = dispatcher.registry
        self._metrics = metrics
        self._shutdown = shutdown
        self._version = version()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self.health),
            web.get("/ready", self.ready),
            web.get("/accepting", self.accepting),
            web.get("/metrics", self.metrics),
            web.get("/metrics/targets", self.targets),
            web.get("/version", self.version),
        ]

    async def health(self, request: web.Request) -> web.Response:
        return json_response({"status": "live"})

    async def version(self, request: web.Request) -> web.Response:
        return json_response({"version": self._version})

    async def ready(self, request: web.Request) -> web.Response:
        return self._probe_response(self._registry.ready, "ready")

    async def accepting(self, request: web.Request) -> web.Response:
        """Fail until the cluster is first ready, or when this router alone cannot reach it.

        A cluster that has lost its workers passes, since no other router would do better.
        """
        registry = self._registry
        listed = any(w.role == "decode" and w.state == "ready" for w in registry.membership.workers)
        cut_off = listed and not registry.decodes and self._dispatcher.queue.unavailable
        return self._probe_response(registry.was_ready and not cut_off, "accepting")

    async def metrics(self, request: web.Request) -> web.Response:
        metrics, registry = self._metrics, self._registry
        metrics.waiting.set(len(list(self._dispatcher.queue)))
        metrics.running.set(len(self._dispatcher.running))
        metrics.ready.set(registry.ready and not self._shutdown.begun)
        for role, loads in zip(ROLES, (registry.prefills, registry.decodes), strict=True):
            metrics.workers.labels(role).set(len(loads))
            metrics.charged_tokens.labels(role).set(sum(load.tokens for load in loads))
            states = [worker.state for worker in registry.membership.workers if worker.role == role]
            for state in get_args(WorkerState):
                metrics.cluster_workers.labels(role, state).set(states.count(state))
        metrics.membership_age.set(registry.clock() - registry.updated_at)
        return web.Response(
            body=prometheus_client.generate_latest(metrics.registry),
            headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"},
        )

    async def targets(self, request: web.Request) -> web.Response:
        """List workers for Prometheus's HTTP discovery, under names that restarts do not change."""
        groups = {}
        # While a worker and its replacement overlap, the one that is ready gets their name.
        for worker in sorted(self._registry.membership.workers, key=lambda w: w.state == "ready"):
            for scheduler in worker.schedulers:
                if worker.state != "failed" and scheduler.metrics_url:
                    name = stable_name(scheduler.id)
                    groups[name] = {
                        "targets": [urlsplit(scheduler.metrics_url).netloc],
                        "labels": {"instance": name, "role": worker.role},
                    }
        return json_response(list(groups.values()))

    def _probe_response(self, holds: bool, status: str) -> web.Response:
        if self._shutdown.begun:
            raise shutting_down()
        if not holds:
            gap = "prefill worker is paired" if self._registry.decodes else "decode worker is ready"
            raise ApiError(503, f"no {gap}", code="unavailable")
        return json_response({"status": status})
