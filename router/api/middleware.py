"""What every route shares: the API key, the request id, deadlines, and the shape of errors."""

import asyncio
import hmac
import logging
import re
import secrets
import time
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from protocol.admin import ADMIN_PREFIX
from router.config import RouterConfig
from router.errors import ApiError, internal_error, invalid
from router.metrics import Metrics
from router.shutdown import Shutdown

logger = logging.getLogger(__name__)

OPEN_ROUTES = {"/health", "/ready", "/accepting", "/metrics", "/metrics/targets", "/version"}
ANTHROPIC_PREFIX = "/v1/messages"
RETRY_AFTER_S = 1
CLIENT_LEFT = 499  # This is nginx's status for a client that disconnected before its response.
_REQUEST_ID = re.compile(r"[!-~]{1,128}")


@dataclass
class RequestContext:
    """What the middleware and a route both know about the request that is being served."""

    trace_id: str
    arrived_at: float
    error: ApiError | None = None  # A stream can still fail after its status has been sent.


REQUEST_CONTEXT: ContextVar[RequestContext] = ContextVar("context")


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
    too_large = f"the body is over the limit of {config.max_body_bytes} bytes"
    if (request.content_length or 0) > config.max_body_bytes:
        raise ApiError(413, too_large)
    try:
        if request.content.is_eof():
            return await request.read()
        return await asyncio.wait_for(request.read(), config.client_timeout_s)
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(413, too_large) from None
    except web.RequestPayloadError:
        raise ApiError(400, "the body's encoding is broken") from None
    except asyncio.TimeoutError:
        raise ApiError(408, f"the body took over {config.client_timeout_s:g} s") from None


def request_middleware(config: RouterConfig, metrics: Metrics, shutdown: Shutdown) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("X-Request-Id", "")
        trace_id = given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)
        REQUEST_CONTEXT.set(context := RequestContext(trace_id, time.monotonic()))
        status = CLIENT_LEFT
        shutdown.request_began()
        try:
            try:
                if request.path not in OPEN_ROUTES:
                    # Admin routes check their own credentials.
                    if not request.path.startswith(ADMIN_PREFIX):
                        check_key(request, config.api_key)
                        shutdown.check(request)
                    if given and given != trace_id:
                        raise invalid("X-Request-Id", "must be 1 to 128 visible ASCII characters")
                response = await handler(request)
            except ConnectionError:
                return web.Response(status=CLIENT_LEFT)
            except Exception as error:
                context.error = _as_api_error(request, error)
                response = _error_response(request, context.error)
            status = response.status
            await _deliver(request, response, config.client_timeout_s)
            return response
        finally:
            shutdown.request_ended()
            if request.path not in OPEN_ROUTES:
                _record(request, status, metrics)

    return middleware


def without_request_bytes(record: logging.LogRecord) -> bool:
    """Filter aiohttp's log, which quotes any line that it cannot parse. That may hold a key."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, (HttpProcessingError, web.RequestPayloadError)):
        record.msg, record.args, record.exc_info = "refused malformed HTTP", (), None
    return True


def check_key(request: web.Request, key: str | None) -> None:
    if not key:
        return
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    # Anthropic's clients send either header, or both.
    offered = token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")
    encoded = (given.encode(errors="surrogateescape") for given in offered)
    if not any(hmac.compare_digest(given, key.encode()) for given in encoded):
        raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")


def _as_api_error(request: web.Request, error: Exception) -> ApiError:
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
        response.headers["Retry-After"] = str(RETRY_AFTER_S)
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


def _record(request: web.Request, status: int, metrics: Metrics) -> None:
    resource = request.match_info.route.resource
    route = resource.canonical if resource else "other"
    context = REQUEST_CONTEXT.get()
    if error := context.error:
        status = error.status
    metrics.requests.labels(route, status).inc()
    if error and status >= 500:  # The messages of other errors may quote the request.
        logger.warning("request %s: %s %d: %s", context.trace_id, route, status, error)
    elif request.method == "POST":
        elapsed = time.monotonic() - context.arrived_at
        logger.info("request %s: %s %d in %.3f s", context.trace_id, route, status, elapsed)
