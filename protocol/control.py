"""The control plane's gRPC service. Its messages are msgspec structs, so no code is generated."""

import asyncio
import hmac
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Literal

import grpc
import msgspec
from grpc_health.v1 import health, health_pb2_grpc

from protocol.errors import WireError
from protocol.status import Membership

SERVICE = "kvferry.v1.Control"
WATCH_INTERVAL_S = 0.25
_RECONNECT_S = 0.5
_MAX_WATCHERS = 256
_SERVER_OPTIONS = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 64 << 10)]
_CLIENT_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.max_receive_message_length", 64 << 20),
]

log = logging.getLogger(__name__)


class ClusterState(msgspec.Struct, frozen=True, kw_only=True):
    membership: Membership
    # Of the first start-up only: once ready, a cluster replaces what fails.
    phase: Literal["starting", "ready", "failed"] = "starting"
    failure: str = ""


def _authorization(secret: str) -> str:
    # It crosses in the clear, so it must not give away the key of the other planes.
    return "Bearer " + hmac.new(secret.encode(), b"control plane", "sha256").hexdigest()


async def start_server(
    address: str, secret: str, current: Callable[[], ClusterState]
) -> tuple[grpc.aio.Server, int]:
    """Returns the server and its port. Health alone is open to all, as probes carry no secret."""
    expected = _authorization(secret).encode()

    async def stream_states(_: bytes, call: grpc.aio.ServicerContext) -> AsyncIterator[bytes]:
        offered = dict(call.invocation_metadata()).get("authorization", "")
        if not hmac.compare_digest(offered.encode(), expected):
            await call.abort(grpc.StatusCode.UNAUTHENTICATED, "the cluster's secret is required")
        while True:
            yield msgspec.msgpack.encode(current())
            await asyncio.sleep(WATCH_INTERVAL_S)

    methods = {"Watch": grpc.unary_stream_rpc_method_handler(stream_states)}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)],
        options=_SERVER_OPTIONS,
        maximum_concurrent_rpcs=_MAX_WATCHERS,
    )
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    port = server.add_insecure_port(address)
    await server.start()
    return server, port


async def watch(address: str, secret: str) -> AsyncGenerator[ClusterState, None]:
    """Yields the whole state a few times a second, and outlasts the controller's absence."""
    decoder = msgspec.msgpack.Decoder(ClusterState)
    metadata = [("authorization", _authorization(secret))]
    async with grpc.aio.insecure_channel(address, options=_CLIENT_OPTIONS) as channel:
        method = channel.unary_stream(f"/{SERVICE}/Watch", response_deserializer=decoder.decode)
        while True:
            try:
                async for state in method(b"", metadata=metadata, wait_for_ready=True):
                    yield state
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise WireError(f"the controller at {address} refused the secret") from None
                log.warning("lost the controller; requests go to the workers last known")
            await asyncio.sleep(_RECONNECT_S)
