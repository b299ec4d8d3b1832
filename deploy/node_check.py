"""Tests transfers between the nodes of a Ray cluster: each writes a pool into the next."""

import logging
import os
import secrets
from contextlib import closing
from typing import Any

import msgspec

from deploy.runtime.driver import QUIET_RAY, join_ray
from protocol.config import TransportConfig
from protocol.errors import KvferryError, TransportError
from transport.check import failure
from transport.child import Child, serve
from transport.peer import TIMEOUT_S, CheckPeer, measure

_CALL_TIMEOUT_S = 300.0


def check_nodes(address: str, config: TransportConfig, pool_bytes: int) -> list[dict[str, Any]]:
    """Return a `transport.check` report for each pair of nodes, plus `writer` and `target`."""
    # A child process makes the actors, because Ray removes them when their creator ends.
    with closing(Child(__name__, TIMEOUT_S)) as driver:
        return driver.call("check", address, config, pool_bytes)


class _PeerActor:
    """The Ray actor that holds one end of a test transfer on a node."""

    def __init__(self) -> None:
        self._peer = CheckPeer()

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._peer, method)(*arguments)


class _RemotePeer:
    """Starts a _PeerActor on a given node, and calls it as if it were a local child."""

    def __init__(self, node: dict[str, Any]) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        actor_class: Any = ray.remote(_PeerActor)
        self.actor = actor_class.options(num_cpus=0, scheduling_strategy=there).remote()

    def call(self, method: str, *arguments: Any) -> Any:
        import ray
        from ray.exceptions import RayError, RayTaskError

        try:
            return ray.get(self.actor.call.remote(method, *arguments), timeout=_CALL_TIMEOUT_S)
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, KvferryError):
                raise error.cause from None
            raise TransportError(f"{method} failed on its node: {error}") from None


class _Driver:
    """Runs in the child process, where it joins Ray and tests each pair of nodes."""

    def check(self, address: str, config: Any, pool_bytes: int) -> list[dict[str, Any]]:
        os.environ.update(QUIET_RAY)
        join_ray(address, {"logging_level": logging.ERROR})
        import ray

        nodes = [node for node in ray.nodes() if node["Alive"]]
        nodes = [node for node in nodes if node["Resources"].get("GPU")] or nodes
        nodes.sort(key=lambda node: node["NodeManagerAddress"])
        settings = msgspec.convert(config, TransportConfig)
        return [
            {"writer": writer["NodeManagerAddress"], "target": target["NodeManagerAddress"]}
            | _check_pair([writer, target], settings, pool_bytes)
            for writer, target in zip(nodes, nodes[1:] + nodes[:1], strict=True)
            if writer is not target
        ]


def _check_pair(
    nodes: list[dict[str, Any]], config: TransportConfig, pool_bytes: int
) -> dict[str, Any]:
    import ray

    secret, peers = secrets.token_hex(16), [_RemotePeer(node) for node in nodes]
    try:
        for peer, node in zip(peers, nodes, strict=True):
            gpu = 0 if node["Resources"].get("GPU") else None
            peer.call("open", pool_bytes, gpu, config, node["NodeManagerAddress"], secret)
        return measure(peers[0], peers[1], pool_bytes)
    except KvferryError as error:
        return failure(error)
    finally:
        for peer in peers:
            ray.kill(peer.actor)


if __name__ == "__main__":
    serve(_Driver())
