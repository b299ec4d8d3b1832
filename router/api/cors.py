"""Lets web pages from the allowed origins call the API (cross-origin resource sharing, CORS)."""

from aiohttp import web
from aiohttp.typedefs import Handler

from protocol.admin import ADMIN_PREFIX
from router.api.middleware import json_response
from router.config import RouterConfig
from router.errors import ApiError

# The official clients read these to decide on a retry, and to report an error.
_EXPOSED_HEADERS = "X-Request-Id, Request-Id, Retry-After, X-Should-Retry"
_PREFLIGHT_CACHE_S = 600


def allow_origins(app: web.Application, config: RouterConfig) -> None:
    """Answer browsers' preflights, and mark every reply that their pages may read."""
    origins = {origin.lower().rstrip("/") for origin in config.allowed_origins}

    def is_allowed(request: web.Request) -> bool:
        origin = request.headers.get("Origin", "")
        listed = origin.isascii() and origin and ("*" in origins or origin.lower() in origins)
        return bool(listed) and not request.path.startswith(ADMIN_PREFIX)

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return await handler(request)
        if not is_allowed(request):
            refusal = ApiError(403, "--allowed-origins does not open this route to this origin")
            return json_response(refusal.body(), refusal.status)
        # The headers are repeated, because a wildcard would not cover Authorization.
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": asked if asked.isascii() else "",
            "Access-Control-Max-Age": str(_PREFLIGHT_CACHE_S),
        }
        return web.Response(status=204, headers=headers)

    async def mark(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if is_allowed(request):
            response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = _EXPOSED_HEADERS
            if config.allow_credentials:
                response.headers["Access-Control-Allow-Credentials"] = "true"

    if origins:
        app.middlewares.insert(0, answer_preflight)  # A preflight carries no API key.
        app.on_response_prepare.append(mark)
