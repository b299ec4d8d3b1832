"""The control plane's gRPC service. Its messages are msgspec structs, so no code is generated.

It has the methods `Watch`, `Nodes`, `Scale`, `Drain` and `Bundle` of `kvferry.v1.Control`. All
demand the cluster's secret, and take at most 64 KiB. The standard health service beside them is
open. Without `--control-address`, it is on loopback and the secret is new at each start.
"""

import asyncio
import contextlib
import functools
import hmac
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Literal, get_args

import grpc
import msgspec
from grpc_health.v1 import health, health_pb2_grpc

from deploy.state_updates import StateUpdate, UpdateReader, UpdateWriter
from protocol.admin import AdminAction, Relay
from protocol.errors import ConfigError, UnreachableError, WireError
from protocol.status import ClusterState

SERVICE = "kvferry.v1.Control"
WATCH_INTERVAL_S = 0.25
_RECONNECT_S = 0.5
_CALL_TIMEOUT_S = 20.0  # This is long enough for a controller to restart.
_LOOK_TIMEOUT_S = 10.0
_MAX_WATCHERS = 256
_UPDATES = b"updates"  # A watcher of an earlier release does not ask for these.
_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", 64 << 10),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
]
_CLIENT_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    # A controller whose node is lost closes no connection, so the client pings it.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.max_receive_message_length", 64 << 20),
]

log = logging.getLogger(__name__)


def _authorization(secret: str) -> str:
    # The token is sent unencrypted, so it must not reveal the secret, which other ports use too.
    key = secret.encode(errors="surrogateescape")
    return "Bearer " + hmac.new(key, b"control plane", "sha256").hexdigest()


async def start_server(
    address: str, secret: str, current: Callable[[], ClusterState], on_command: Relay | None = None
) -> tuple[grpc.aio.Server, int]:
    """Return the server and its port. Only health checks need no secret, since probes have none."""
    expected = _authorization(secret).encode()

    async def authenticate(call: grpc.aio.ServicerContext) -> None:
        offered = dict(call.invocation_metadata()).get("authorization", "")
        if not hmac.compare_digest(offered.encode(), expected):
            await call.abort(grpc.StatusCode.UNAUTHENTICATED, "the cluster's secret is required")

    async def command(action: AdminAction, body: bytes, call: grpc.aio.ServicerContext) -> bytes:
        await authenticate(call)
        assert on_command
        try:
            return await on_command(action, body)
        except ConfigError as error:
            return await call.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error)[:2000])

    @functools.lru_cache(1)
    def encoded(_interval: int) -> bytes:
        """Encode the state once per interval for all who want it whole."""
        return msgspec.msgpack.encode(current())

    async def stream_states(wish: bytes, call: grpc.aio.ServicerContext) -> AsyncIterator[bytes]:
        await authenticate(call)
        writer = UpdateWriter()
        while True:
            if wish == _UPDATES:
                yield msgspec.msgpack.encode(writer.write(current()))
            else:
                yield encoded(int(time.monotonic() / WATCH_INTERVAL_S))
            await asyncio.sleep(WATCH_INTERVAL_S - time.monotonic() % WATCH_INTERVAL_S)

    async def list_nodes(_: bytes, call: grpc.aio.ServicerContext) -> bytes:
        await authenticate(call)
        ready = (worker for worker in current().membership.workers if worker.state == "ready")
        return msgspec.json.encode({node for worker in ready for node in worker.nodes})

    methods = {
        "Watch": grpc.unary_stream_rpc_method_handler(stream_states),
        "Nodes": grpc.unary_unary_rpc_method_handler(list_nodes),
    }
    for action in get_args(AdminAction) if on_command else ():
        handler = functools.partial(command, action)
        methods[action.title()] = grpc.unary_unary_rpc_method_handler(handler)
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)],
        options=_SERVER_OPTIONS,
        maximum_concurrent_rpcs=_MAX_WATCHERS,
    )
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise ConfigError(f"the control plane cannot listen on {address}") from None
    await server.start()
    return server, port


async def call(
    address: str,
    secret: str,
    action: AdminAction | Literal["nodes"],
    command: bytes,
    timeout_s: float = _CALL_TIMEOUT_S,
) -> bytes:
    """Send a command's JSON to the controller, and return the answer's JSON."""
    metadata = [("authorization", _authorization(secret))]
    async with grpc.aio.insecure_channel(address, options=_CLIENT_OPTIONS) as channel:
        method = channel.unary_unary(f"/{SERVICE}/{action.title()}")
        try:
            return await method(command, metadata=metadata, timeout=timeout_s, wait_for_ready=True)
        except grpc.aio.AioRpcError as error:
            code, details = error.code(), error.details()
    if code == grpc.StatusCode.UNAUTHENTICATED:
        raise WireError(f"the controller at {address} refused the secret")
    if code in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.RESOURCE_EXHAUSTED):
        raise ConfigError(details)
    raise UnreachableError(f"the controller at {address} did not answer: {details}")


async def ready_nodes(address: str, secret: str) -> set[str]:
    """Return the addresses of the nodes with a ready worker. Every pod asks, so it is cheap."""
    answer = await call(address, secret, "nodes", b"", _LOOK_TIMEOUT_S)
    return msgspec.json.decode(answer, type=set[str])


async def get_state(address: str, secret: str) -> ClusterState:
    async with contextlib.aclosing(watch(address, secret)) as states:
        try:
            return await asyncio.wait_for(anext(states), _LOOK_TIMEOUT_S)
        except asyncio.TimeoutError:
            raise UnreachableError(f"no controller answers at {address}") from None


async def watch(address: str, secret: str) -> AsyncGenerator[ClusterState, None]:
    """Yield the whole state a few times a second, and reconnect if the controller goes away."""
    decoder = msgspec.msgpack.Decoder(StateUpdate)
    metadata = [("authorization", _authorization(secret))]
    async with grpc.aio.insecure_channel(address, options=_CLIENT_OPTIONS) as channel:
        method = channel.unary_stream(f"/{SERVICE}/Watch", response_deserializer=decoder.decode)
        while True:
            reader = UpdateReader()
            try:
                async for update in method(_UPDATES, metadata=metadata, wait_for_ready=True):
                    yield reader.read(update)
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise WireError(f"the controller at {address} refused the secret") from None
                log.warning("lost the controller; requests go to the workers last known")
            await asyncio.sleep(_RECONNECT_S)
