"""Records each request that has ended: in the metrics, in one log line, and in a trace."""

import logging
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aiohttp import web

from router.api.context import Outcome, RequestContext
from router.errors import ApiError
from router.metrics import Metrics

if TYPE_CHECKING:
    from router.tracing import Tracer

logger = logging.getLogger(__name__)

Fields = dict[str, str | int | float]


@dataclass
class RequestLog:
    """Nothing that it records holds a key, a salt, or the text of a prompt or an answer."""

    metrics: Metrics
    tracer: "Tracer | None"

    def record(self, request: web.Request, status: int, context: RequestContext) -> None:
        resource = request.match_info.route.resource
        route = resource.canonical if resource else "other"
        fields: Fields = {}
        if context.tenant_name:
            fields["tenant"] = context.tenant_name
        if context.outcome:
            fields |= _times_and_workers(context.outcome) | context.outcome.tokens
        if error := context.error:
            status = error.status
            fields |= _cause(request, error)
        self.metrics.requests.labels(route, status).inc()
        if context.tenant_name:
            self.metrics.tenant_requests.labels(context.tenant_name, status).inc()
        if not (error or request.method == "POST"):
            return
        if self.tracer:
            self.tracer.export(request, route, status, context, fields)
        logger.log(
            logging.WARNING if status >= 500 else logging.INFO,
            "request %s: %s %d in %.3f s%s",
            *(context.trace_id, route, status, time.monotonic() - context.arrived_at),
            "".join(f" {name}={_spelled(value)}" for name, value in fields.items()),
            extra={"fields": {"request_id": context.trace_id, "status": status} | fields},
        )


def _times_and_workers(outcome: Outcome) -> Fields:
    stages = outcome.stages
    fields: Fields = {
        f"{name}_s": round(
            sum(stage.end - stage.start for stage in stages if stage.name == name), 4
        )
        for name in ("queue", "prefill", "handoff", "decode")
    }
    if outcome.first_token_s is not None:
        fields["first_token_s"] = round(outcome.first_token_s, 4)
    for name in "prefill", "decode":
        if workers := dict.fromkeys(stage.worker for stage in stages if stage.name == name):
            fields[f"{name}_worker"] = ",".join(workers)
    return fields


def _cause(request: web.Request, error: ApiError) -> Fields:
    fields: Fields = {"code": error.code} if error.code else {}
    if error.param:
        fields["field"] = error.param[:200]
    elif error.status == 400:
        fields["field"] = "body"
    elif error.status in (401, 404, 405):
        fields["path"] = f"{request.method} {request.path[:200]}"
    else:  # The messages of the errors above may quote the request.
        fields["reason"] = str(error)
    return fields


def _spelled(value: str | float) -> str:
    """Quote any text that could pass for further fields, or for another line."""
    text = str(value)
    is_plain = text.isascii() and text.isprintable() and not {" ", "=", "'"}.intersection(text)
    return text if is_plain else ascii(text)
