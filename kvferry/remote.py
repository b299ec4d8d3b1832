"""How a command reaches a running cluster: through a router, or on the control plane."""

import asyncio
import http.client
import json
import os
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
import typer
from msgspec.structs import replace

from hardware.network import is_loopback
from kvferry.options import key_header, server_root
from protocol.addresses import check_control_address
from protocol.admin import (
    ADMIN_PREFIX,
    SECRET_VARIABLE,
    USER_HEADER,
    WORKER_ANSWER_S,
    AdminAction,
    WorkerAction,
)
from protocol.errors import ConfigError, KvferryError, UnreachableError
from protocol.group import abridge
from protocol.status import Membership
from router.admin_auth import admin_headers

_TIMEOUT_S = 10.0
_COMMAND_TIMEOUT_S = 60.0
ControlAddress = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help=f"The controller, for --url. Needs {SECRET_VARIABLE}."),
]


@dataclass(frozen=True)
class AdminClient:
    """Reads a cluster's workers and sends it commands, by a router's URL or the controller's
    address.
    """

    url: str
    api_key: str | None = None
    control_address: str | None = None

    def membership(self) -> Membership:
        if self.control_address:
            from deploy import control_plane

            state = asyncio.run(control_plane.get_state(self.control_address, self._secret()))
            return replace(state.membership, workers=abridge(state.membership.workers))
        try:
            return msgspec.json.decode(self._fetch("/v1/cluster"), type=Membership)
        except msgspec.DecodeError as error:
            raise KvferryError(f"{self.url} is not a kvferry router: {error}") from None

    def send(self, action: AdminAction, command: bytes) -> bytes:
        if self.control_address:
            from deploy import control_plane

            call = control_plane.call(self.control_address, self._secret(), action, command)
            return asyncio.run(call)
        return self._fetch(ADMIN_PREFIX + action, command, _COMMAND_TIMEOUT_S)

    def ask_workers(self, action: WorkerAction, command: bytes) -> bytes:
        return self._fetch(ADMIN_PREFIX + action, command, 2 * WORKER_ANSWER_S)

    def _secret(self) -> str:
        check_control_address(self.control_address or "")
        if not (secret := os.environ.get(SECRET_VARIABLE)):
            raise ConfigError(f"--control-address needs the cluster's {SECRET_VARIABLE}")
        return secret

    def _fetch(
        self, path: str, command: bytes | None = None, timeout_s: float = _TIMEOUT_S
    ) -> bytes:
        url, headers = self.url, key_header(self.api_key)
        if command:
            headers |= admin_headers() | {"Content-Type": "application/json"}
            host = urlsplit(server_root(url)).hostname or ""
            if not (host in ("0.0.0.0", "::") or is_loopback(host)):
                # Another machine cannot use this token, and could command this machine's routers
                # with it.
                del headers[USER_HEADER]
        request = urllib.request.Request(server_root(url) + path, command, headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=timeout_s) as got:
                return got.read()
        except urllib.error.HTTPError as error:
            if error.code == 401:
                flag = "--admin-key" if "admin key" in _message(error) else "--api-key"
                raise KvferryError(f"{url} needs its {flag}") from None
            unexplained = f"{url} answered {error.code} to {path}: is it kvferry?"
            explained = command and error.code != 404 and _message(error)
            raise KvferryError(explained or unexplained) from None
        except OSError as error:
            reason = getattr(error, "reason", error)
            raise UnreachableError(f"nothing answers at {url}: {reason}") from None
        except http.client.HTTPException as error:
            raise KvferryError(f"{url} is not a kvferry router: {error}") from None


def _message(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException):
        return ""
