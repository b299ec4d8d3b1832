"""Exports one OpenTelemetry trace for each request.

The router writes the workers' spans too, from the durations that they report. So a worker needs no
way to the collector, its clock need not agree with ours, and a trace is whole when a worker dies.
"""

import os
import time
from collections.abc import Mapping

from aiohttp import web
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporter
from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from protocol.errors import ConfigError
from router.api.context import RequestContext

PROTOCOL_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


class Tracer:
    """Hands spans to a thread that sends them. If the collector is away, they are dropped."""

    def __init__(self, endpoint: str, model: str) -> None:
        self._model = model
        self._processor = BatchSpanProcessor(_exporter(endpoint))
        self._tracers = {role: self._tracer(role) for role in ("router", "prefill", "decode")}

    def export(
        self,
        request: web.Request,
        route: str,
        status: int,
        context: RequestContext,
        fields: Mapping[str, str | int | float],
    ) -> None:
        epoch_ns = time.time_ns() - time.monotonic_ns()

        def at(moment: float) -> int:
            return epoch_ns + round(moment * 1e9)

        attributes = {
            "http.request.method": request.method,
            "http.route": route,
            "http.response.status_code": status,
            "gen_ai.request.model": self._model,
            "kvferry.request_id": context.trace_id,
        }
        root = self._tracers["router"].start_span(
            f"{request.method} {route}",
            TraceContextTextMapPropagator().extract(request.headers),
            trace.SpanKind.SERVER,
            attributes | {f"kvferry.{name}": value for name, value in fields.items()},  # type: ignore[arg-type]
            start_time=at(context.arrived_at),
        )
        if status >= 500:
            root.set_status(trace.StatusCode.ERROR)
        parent = trace.set_span_in_context(root)
        for name, start, end, worker in context.outcome.stages if context.outcome else ():
            role = "prefill" if worker.startswith("prefill") else "decode" if worker else "router"
            span = self._tracers[role].start_span(name, parent, start_time=at(start))
            if worker:
                span.set_attribute("kvferry.worker", worker)
            span.end(at(end))
        root.end(at(time.monotonic()))

    def close(self) -> None:
        """Send what is left. It blocks, up to the exporter's time-out."""
        self._processor.shutdown()

    def _tracer(self, role: str) -> trace.Tracer:
        resource = Resource.create({"service.name": f"kvferry-{role}"})
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(self._processor)
        return provider.get_tracer("kvferry")


def _exporter(endpoint: str) -> SpanExporter:
    """As in vLLM, OpenTelemetry's variable chooses the protocol, and the default is gRPC."""
    protocol = os.environ.get(PROTOCOL_VARIABLE, "grpc")
    if protocol == "grpc":
        return grpc_exporter.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"))
    if protocol == "http/protobuf" and endpoint.startswith(("http://", "https://")):
        return http_exporter.OTLPSpanExporter(endpoint)
    raise ConfigError(
        f"{PROTOCOL_VARIABLE} must be grpc, or http/protobuf with an --otlp-traces-endpoint "
        "such as http://localhost:4318/v1/traces"
    )
