"""The routes behind `kvferry scale`, `drain` and `status --bundle`, and who may call them."""

import functools
import hmac
import ipaddress
import logging
from typing import get_args

from aiohttp import web

from protocol.admin import ADMIN_HEADER, ADMIN_PREFIX, SECRET_VARIABLE, Action, Relay, admin_token
from protocol.errors import ConfigError, KvferryError
from router.config import RouterConfig
from router.errors import ApiError
from router.middleware import check_key, read_body

logger = logging.getLogger(__name__)

_SIGNS_OF_A_GO_BETWEEN = ("Forwarded", "Via", "X-Forwarded-For", "X-Real-IP", "Origin")


def admin_routes(config: RouterConfig, secret: str, relay: Relay) -> list[web.RouteDef]:
    async def handle(action: Action, request: web.Request) -> web.Response:
        _authorize(request, config, secret)
        command = await read_body(request, config)
        logger.info("%s was asked for from %s", action, request.remote)
        try:
            answer = await relay(action, command)
        except KvferryError as error:
            raise ApiError(400 if isinstance(error, ConfigError) else 503, str(error)) from None
        return web.Response(body=answer, content_type="application/json")

    return [web.post(ADMIN_PREFIX + a, functools.partial(handle, a)) for a in get_args(Action)]


def _authorize(request: web.Request, config: RouterConfig, secret: str) -> None:
    given = request.headers.get(ADMIN_HEADER, "").encode(errors="surrogateescape")
    if config.control_address:  # then the operator chose the secret
        if not hmac.compare_digest(given, admin_token(secret).encode()):
            message = f"this needs the variable {SECRET_VARIABLE}, with the cluster's value"
            raise ApiError(403, message, code="forbidden")
    elif given and _is_direct_and_local(request):
        check_key(request, config.api_key)
    else:
        message = (
            "this router takes commands only from kvferry on its own machine, over loopback; "
            f"to allow others, start it with --control-address and {SECRET_VARIABLE}"
        )
        raise ApiError(403, message, code="forbidden")


def _is_direct_and_local(request: web.Request) -> bool:
    """A proxy or a browser on this machine also calls from loopback, but for someone else."""
    if any(name in request.headers for name in _SIGNS_OF_A_GO_BETWEEN):
        return False
    try:
        caller = ipaddress.ip_address(request.remote or "")
        named = request.url.host or ""
        if named == "localhost":
            return caller.is_loopback
        host = ipaddress.ip_address(named)
    except ValueError:
        return False
    return caller.is_loopback and (host.is_loopback or host.is_unspecified)
