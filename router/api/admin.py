"""The routes behind `kvferry scale`, `drain` and `status --bundle`, and who may call them."""

import functools
import hmac
import ipaddress
import logging
from typing import get_args

from aiohttp import web

from protocol import admin
from protocol.admin import ADMIN_PREFIX, SECRET_VARIABLE, AdminAction, Relay
from protocol.errors import ConfigError, KvferryError
from router.admin_auth import admin_token, user_token
from router.api.middleware import check_key, json_response, read_body
from router.config import RouterConfig
from router.errors import ApiError

logger = logging.getLogger(__name__)


def admin_routes(config: RouterConfig, secret: str, relay: Relay) -> list[web.RouteDef]:
    async def handle(action: AdminAction, request: web.Request) -> web.Response:
        _authorize(request, config, secret)
        command = await read_body(request, config)
        logger.info("%s was asked for from %s", action, request.remote)
        try:
            return json_response(await relay(action, command))
        except KvferryError as error:
            raise ApiError(400 if isinstance(error, ConfigError) else 503, str(error)) from None

    return [web.post(ADMIN_PREFIX + a, functools.partial(handle, a)) for a in get_args(AdminAction)]


def _authorize(request: web.Request, config: RouterConfig, secret: str) -> None:
    if config.control_address:  # In that case the operator chose the secret.
        if not _has_token(request, admin.ADMIN_HEADER, admin_token(secret)):
            message = f"this needs the variable {SECRET_VARIABLE}, with the cluster's value"
            raise ApiError(403, message, code="forbidden")
    elif _is_local(request) and _has_token(request, admin.USER_HEADER, user_token()):
        check_key(request, config.api_key)
    else:
        message = (
            "this router takes commands only over loopback, from the user that started it, who "
            "must be able to write ~/.cache/kvferry/admin_token; "
            f"to allow others, start it with --control-address and {SECRET_VARIABLE}"
        )
        raise ApiError(403, message, code="forbidden")


def _has_token(request: web.Request, header: str, token: str) -> bool:
    given = request.headers.get(header, "").encode(errors="surrogateescape")
    return bool(token) and hmac.compare_digest(given, token.encode())


def _is_local(request: web.Request) -> bool:
    return request.remote is not None and ipaddress.ip_address(request.remote).is_loopback
