"""What every route shares: the API key, the request id, deadlines, and the shape of errors."""

import asyncio
import logging
import re
import secrets
import time
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from protocol.admin import ADMIN_PREFIX
from router.api.capacity import BODY_BYTES, MemoryBudget, MemoryHold
from router.api.connections import SilentConnections
from router.api.context import REQUEST_CONTEXT, RequestContext
from router.api.request_log import RequestLog
from router.config import RouterConfig
from router.errors import ApiError, internal_error, invalid
from router.shutdown import Shutdown
from router.tenants.directory import TenantDirectory, key_digest

logger = logging.getLogger(__name__)

OPEN_ROUTES = {"/health", "/ready", "/accepting", "/metrics", "/metrics/targets", "/version"}
ANTHROPIC_PREFIX = "/v1/messages"
CLIENT_LEFT = 499  # This is nginx's status for a client that disconnected before its response.
_REQUEST_ID = re.compile(r"[!-~]{1,128}")


def json_response(payload: Any, status: int = 200) -> web.Response:
    """Bytes are taken to be JSON already."""
    body = payload if isinstance(payload, bytes) else msgspec.json.encode(payload)
    return web.Response(body=body, status=status, content_type="application/json")


def speaks_anthropic(request: web.Request) -> bool:
    """Anthropic's clients also name themselves by a header, on routes that the APIs share."""
    if request.path.startswith("/v1/models"):
        return "anthropic-version" in request.headers
    return request.path.startswith(ANTHROPIC_PREFIX)


def id_headers(request: web.Request) -> dict[str, str]:
    names = ["X-Request-Id", "Request-Id"] if speaks_anthropic(request) else ["X-Request-Id"]
    return dict.fromkeys(names, REQUEST_CONTEXT.get().trace_id)


async def read_body(request: web.Request, config: RouterConfig) -> bytes:
    """Read a body, for which the request then holds BODY_BYTES times its size."""
    try:
        if request.content.is_eof():
            return await _read(request, config.max_body_bytes)
        return await asyncio.wait_for(
            _read(request, config.max_body_bytes), config.client_timeout_s
        )
    except web.RequestPayloadError:
        raise ApiError(400, "the body's encoding is broken") from None
    except asyncio.TimeoutError:
        raise ApiError(408, f"the body took over {config.client_timeout_s:g} s") from None


async def _read(request: web.Request, limit: int) -> bytes:
    memory, body, held = REQUEST_CONTEXT.get().memory, bytearray(), 0
    while True:
        # A declared length is judged before any of it is read. A compressed body outgrows its own.
        if (size := max(len(body), request.content_length or 0)) > limit:
            raise ApiError(413, f"the body is over the limit of {limit} bytes")
        if size > held:
            memory.admit(BODY_BYTES * (size - held))
            held = size
        if not (chunk := await request.content.readany()):
            return bytes(body)
        body += chunk


@dataclass
class RequestMiddleware:
    """Wraps every route: finds the tenant, applies its limits, and delivers and logs the reply."""

    config: RouterConfig
    tenants: TenantDirectory
    budget: MemoryBudget
    log: RequestLog
    connections: SilentConnections
    shutdown: Shutdown

    @web.middleware
    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("X-Request-Id", "")
        trace_id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)
        context = RequestContext(trace_id, time.monotonic(), MemoryHold(self.budget))
        REQUEST_CONTEXT.set(context)
        status, is_open = CLIENT_LEFT, request.path in OPEN_ROUTES
        self.connections.heard(request)
        self.shutdown.request_began()
        try:
            try:
                response = await (handler(request) if is_open else self._guard(request, handler))
            except ConnectionError:
                return web.Response(status=CLIENT_LEFT)
            except Exception as error:
                context.error = as_api_error(request, error)
                response = _error_response(request, context.error)
            status = response.status
            await _deliver(request, response, self.config.client_timeout_s)
            return response
        finally:
            context.memory.release()
            self.shutdown.request_ended()
            if not is_open:
                self.log.record(request, status, context)

    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        context, admin_key = REQUEST_CONTEXT.get(), self.config.admin_key
        # Admin routes check their own credentials, and their commands watch /v1/cluster.
        is_admin = request.path.startswith(ADMIN_PREFIX) or (
            request.path == "/v1/cluster" and has_key(request, admin_key)
        )
        if not is_admin:
            context.tenant = self.tenants.find(offered_keys(request))
            context.tenant_name = context.tenant.name
            context.memory.tenant = context.tenant.name if self.tenants.shared else ""
            self.shutdown.check(request)
        if (request.headers.get("X-Request-Id") or context.trace_id) != context.trace_id:
            raise invalid("X-Request-Id", "must be 1 to 128 visible ASCII characters")
        if is_admin or request.method != "POST":
            return await handler(request)
        with context.tenant.serving():
            return await handler(request)


def without_request_bytes(record: logging.LogRecord) -> bool:
    """Filter aiohttp's log, which quotes any line that it cannot parse. That may hold a key."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, (HttpProcessingError, web.RequestPayloadError)):
        record.msg, record.args, record.exc_info = "refused malformed HTTP", (), None
    return True


def offered_keys(request: web.Request) -> list[str]:
    """Anthropic's clients send either header, or both."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return [token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")]


def has_key(request: web.Request, key: str | None) -> bool:
    return bool(key) and key_digest(key or "") in map(key_digest, offered_keys(request))


def as_api_error(request: web.Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error.with_traceback(None)  # Its frames would keep the body, in a reference cycle.
    if isinstance(error, web.HTTPException):
        return ApiError(error.status, f"{error.reason}: {request.method} {request.path[:200]!a}")
    logger.error("request %s failed", REQUEST_CONTEXT.get().trace_id, exc_info=error)
    return internal_error()


def _error_response(request: web.Request, error: ApiError) -> web.Response:
    trace_id = REQUEST_CONTEXT.get().trace_id
    body = error.anthropic_body(trace_id) if speaks_anthropic(request) else error.body()
    response = json_response(body, error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(error.retry_after_s)
    if error.code in ("worker_lost", "handoff", "stalled"):
        # The official clients would send it twice more, and it may be what broke the workers.
        response.headers["X-Should-Retry"] = "false"
    if error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def _deliver(request: web.Request, response: web.StreamResponse, timeout_s: float) -> None:
    """Send with a deadline, since aiohttp waits for ever on a client that stops reading."""
    if request.transport is None:
        return
    deadline = asyncio.get_running_loop().call_later(timeout_s, request.transport.abort)
    try:
        if not response.prepared:
            response.headers.update(id_headers(request))
            await response.prepare(request)
        await response.write_eof()
    except ConnectionError:
        pass  # The client has disconnected, so there is nobody to tell.
    finally:
        deadline.cancel()
