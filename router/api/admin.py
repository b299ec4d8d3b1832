"""The routes behind the operator's commands, and who may call them."""

import asyncio
import functools
import hmac
import ipaddress
import logging
from dataclasses import dataclass
from typing import get_args

from aiohttp import web

from protocol import admin
from protocol.admin import (
    ADMIN_PREFIX,
    SECRET_VARIABLE,
    WORKER_ANSWER_S,
    AdminAction,
    Relay,
    WorkerAction,
)
from protocol.errors import ConfigError, KvferryError, UnreachableError
from protocol.group import find_worker, is_called
from protocol.requests import ResetCache, StartProfile
from router.admin_auth import admin_token, user_token
from router.api.middleware import has_key, json_response, read_body
from router.config import RouterConfig
from router.errors import ApiError, wrong_key
from router.routing.registry import WorkerHandle, WorkerRegistry

logger = logging.getLogger(__name__)


@dataclass
class AdminRoutes:
    """Passes each command on: to the controller by `relay`, or straight to the workers."""

    config: RouterConfig
    secret: str
    registry: WorkerRegistry
    relay: Relay | None

    def routes(self) -> list[web.RouteDef]:
        actions = [*get_args(WorkerAction), *(get_args(AdminAction) if self.relay else ())]
        return [web.post(ADMIN_PREFIX + a, functools.partial(self._handle, a)) for a in actions]

    async def _handle(
        self, action: AdminAction | WorkerAction, request: web.Request
    ) -> web.Response:
        _authorize(request, self.config, self.secret)
        body = await read_body(request, self.config)
        logger.info("%s was asked for from %s", action, request.remote)
        try:
            if action == "reset_prefix_cache":
                return await self._reset(
                    admin.parse_as(admin.ResetPrefixCache, action, body or b"{}")
                )
            if action == "profile":
                return await self._profile(admin.parse_as(admin.Profile, action, body))
            assert self.relay
            return json_response(await self.relay(action, body))
        except KvferryError as error:
            raise ApiError(400 if isinstance(error, ConfigError) else 503, str(error)) from None

    async def _reset(self, command: admin.ResetPrefixCache) -> web.Response:
        workers = self._schedulers(command.worker)
        answers = (
            each.commands.ask(each.link, lambda id: ResetCache(command_id=id), WORKER_ANSWER_S)
            for each in workers
        )
        # One worker's failure does not keep the command from the others.
        results = await asyncio.gather(*answers, return_exceptions=True)
        if failures := [str(result) for result in results if isinstance(result, Exception)]:
            raise UnreachableError("; ".join(failures))
        return json_response(admin.CacheWasReset(workers=[each.id for each in workers]))

    async def _profile(self, command: admin.Profile) -> web.Response:
        worker, *others = self._schedulers(command.worker)
        if others:
            raise ConfigError(f"{command.worker} has several ranks: name one, such as {worker.id}")
        done = await worker.commands.ask(
            worker.link,
            lambda id: StartProfile(command_id=id, steps=command.steps, seconds=command.seconds),
            command.seconds + WORKER_ANSWER_S,
        )
        return web.Response(body=done.trace, content_type="application/gzip")

    def _schedulers(self, name: str | None) -> list[WorkerHandle]:
        """Return the schedulers that a name stands for, or without one, all."""
        found = list(self.registry.workers.values())
        if name is not None:
            worker = find_worker(name, self.registry.membership.workers)
            found = [each for each in found if each.group == worker.id]
            found = [each for each in found if is_called(each.status, name)] or found
        if not found:
            raise UnreachableError(f"{name} is not ready" if name else "no worker is ready")
        return found


def _authorize(request: web.Request, config: RouterConfig, secret: str) -> None:
    if has_key(request, config.admin_key):
        return
    if config.control_address and _has_token(request, admin.ADMIN_HEADER, admin_token(secret)):
        return  # In that case the operator chose the secret.
    if config.admin_key:
        raise wrong_key("admin")
    if config.control_address:
        message = f"this needs the variable {SECRET_VARIABLE}, with the cluster's value"
        raise ApiError(403, message, code="forbidden")
    if not (_is_local(request) and _has_token(request, admin.USER_HEADER, user_token())):
        message = (
            "this router takes commands only over loopback, from the user that started it, who "
            "must be able to write ~/.cache/kvferry/admin_token; to allow others, start it with "
            f"--admin-key, or with --control-address and {SECRET_VARIABLE}"
        )
        raise ApiError(403, message, code="forbidden")
    if config.api_key and not has_key(request, config.api_key):
        raise wrong_key()


def _has_token(request: web.Request, header: str, token: str) -> bool:
    given = request.headers.get(header, "").encode(errors="surrogateescape")
    return bool(token) and hmac.compare_digest(given, token.encode())


def _is_local(request: web.Request) -> bool:
    return request.remote is not None and ipaddress.ip_address(request.remote).is_loopback
