"""Runs a whole cluster: Ray and its actors in other processes, and the router in this one.

`kvferry serve` replaces a controller that dies or raises an error. It also kills and replaces one
whose event loop has not turned for 30 s (180 s while it starts), not counting stalls of Ray's head.

Its successor adopts the running workers, and goes on with any drain or switch. It reads the sizes,
budgets, cordons and incidents from Ray's head, and routers reconnect by themselves.
"""

import asyncio
import contextlib
import errno
import functools
import os
import secrets
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

from deploy import control_plane
from deploy.download import fetch_tokenizer
from deploy.runtime.launcher import DriverHandle, LaunchSpec, launch
from protocol.addresses import split_address
from protocol.admin import SECRET_VARIABLE, AdminAction
from protocol.cluster import ClusterConfig, derive
from protocol.errors import ConfigError, KvferryError
from protocol.status import ClusterState, Membership
from router.config import RouterConfig
from router.server import serve

SHORTEST_SECRET = 16
ROUTER_CONNECTS_S = 5.0


def cluster_secret(config: ClusterConfig) -> str:
    """Return a new random secret, or the operator's if separate routers must know it too."""
    if not config.control_address:
        return secrets.token_hex(32)
    if len(secret := os.environ.get(SECRET_VARIABLE, "")) < SHORTEST_SECRET:
        raise ConfigError(
            f"--control-address needs the variable {SECRET_VARIABLE}, with the same "
            f"{SHORTEST_SECRET} or more characters for the controller and each router"
        )
    return secret


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(f"port {port} on {host} is taken: choose another {flag}") from None
        raise ConfigError(f"cannot listen on {host}, port {port}: {error}") from None


def check_control_port(config: ClusterConfig) -> None:
    if config.control_address:
        flag = "--control-address"
        listen(*split_address(config.control_address, flag), flag).close()


async def run_cluster(
    config: ClusterConfig,
    folder: Path,
    listener: socket.socket,
    on_state: Callable[[ClusterState], None],
    on_log: Callable[[str], None],
    stopping: asyncio.Event,
) -> None:
    """Serve until stopped. `config` and `folder` come from `download.pin_model`."""
    secret = cluster_secret(config)
    check_control_port(config)
    router_config = _router_config(config, folder)
    latest: asyncio.Queue[ClusterState] = asyncio.Queue(1)

    async def follow(driver: DriverHandle) -> None:
        address = await driver.control_address
        async with contextlib.aclosing(control_plane.watch(address, secret)) as states:
            async for state in states:
                if state.phase == "failed":
                    raise KvferryError(state.failure)
                await latest.put(state)

    router_ready = asyncio.Event()

    async def membership() -> AsyncIterator[Membership]:
        announced = False
        while True:
            state = await latest.get()
            yield state.membership
            if state.phase == "ready" and not announced:
                # The router has only just begun to connect, and "ready" must be true of it too.
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(router_ready.wait(), ROUTER_CONNECTS_S)
                announced = True
            on_state(state)

    async with launch(LaunchSpec(config.without_keys(), secret), on_log) as driver:

        async def relay(action: AdminAction, command: bytes) -> bytes:
            if not driver.control_address.done():
                raise KvferryError("the controller has not started yet")
            return await control_plane.call(
                driver.control_address.result(), secret, action, command
            )

        routing = serve(
            router_config, secret, listener, membership(), relay, stopping, router_ready
        )
        await _until_one_ends(driver.watch(), follow(driver), routing)


async def run_router(
    config: ClusterConfig, folder: Path, listener: socket.socket, stopping: asyncio.Event
) -> None:
    """Run one more router for a cluster that runs elsewhere, until stopped."""
    assert config.control_address
    secret = cluster_secret(config)
    router_config = _router_config(config, folder)
    relay = functools.partial(control_plane.call, config.control_address, secret)
    async with contextlib.aclosing(control_plane.watch(config.control_address, secret)) as states:
        membership = (state.membership async for state in states)
        await serve(router_config, secret, listener, membership, relay, stopping)


def _router_config(config: ClusterConfig, folder: Path) -> RouterConfig:
    tokenizer = fetch_tokenizer(config) or folder
    return derive(RouterConfig, config, folder=str(folder), tokenizer=str(tokenizer))


async def _until_one_ends(*jobs: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await next(asyncio.as_completed(tasks))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
