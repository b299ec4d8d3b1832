"""Tests transfers between the GPUs of a Ray cluster's nodes."""

import logging
import os
import secrets
from contextlib import closing
from typing import Any

import msgspec

from deploy.runtime.driver import QUIET_RAY, join_ray
from protocol.cluster import ROLES, ClusterConfig
from protocol.config import TransportConfig
from protocol.errors import KvferryError, TransportError
from transport.child import Child, serve
from transport.peer import TIMEOUT_S
from transport.survey import End, Outcome, survey, used_paths

_CALL_TIMEOUT_S = 300.0


def check_nodes(
    address: str, config: TransportConfig, cluster: ClusterConfig | None, pool_bytes: int
) -> list[Outcome]:
    """Test every path that the cluster would use, or with none every path between two nodes."""
    # A child process makes the actors, because Ray removes them when their creator ends.
    with closing(Child(__name__, TIMEOUT_S)) as driver:
        outcomes = driver.call("check", address, config, cluster, pool_bytes)
    return msgspec.convert(outcomes, list[Outcome])


class _PeerActor:
    """The Ray actor that holds one end of the test transfers, in a child, as a worker's does."""

    def __init__(self, env: dict[str, str]) -> None:
        expanded = {name: os.path.expandvars(value) for name, value in env.items()}
        self._peer = Child("transport.peer", _CALL_TIMEOUT_S, expanded)

    def call(self, method: str, *arguments: Any) -> Any:
        return self._peer.call(method, *arguments)


class _RemotePeer:
    """Starts a _PeerActor on a given node, and calls it as if it were a local child."""

    def __init__(self, node_id: str, env: dict[str, str]) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from deploy.actor import KEEP_GPUS_VISIBLE

        there = NodeAffinitySchedulingStrategy(node_id, soft=False)
        actor_class: Any = ray.remote(_PeerActor)
        self.actor = actor_class.options(
            num_cpus=0, scheduling_strategy=there, runtime_env={"env_vars": KEEP_GPUS_VISIBLE}
        ).remote(env)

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
    """Runs in the child process, where it joins Ray and tests the paths."""

    def check(self, address: str, config: Any, settings: Any, pool_bytes: int) -> list[Outcome]:
        os.environ.update(QUIET_RAY)
        join_ray(address, {"logging_level": logging.ERROR})
        import ray

        cluster = msgspec.convert(settings, ClusterConfig) if settings else None
        nodes = _worker_nodes([node for node in ray.nodes() if node["Alive"]], cluster)
        secret, peers = secrets.token_hex(16), []

        def open_end(end: End) -> _RemotePeer:
            node = nodes[end.node]
            peers.append(peer := _RemotePeer(node["NodeID"], cluster.env if cluster else {}))
            peer.call("open", pool_bytes, end.gpu, config, node["NodeManagerAddress"], secret)
            return peer

        gpus = {name: int(node["Resources"].get("GPU", 0)) for name, node in nodes.items()}
        try:
            return survey(used_paths(gpus, cluster), open_end, pool_bytes)
        finally:
            for peer in peers:
                ray.kill(peer.actor)


def _worker_nodes(nodes: list[Any], cluster: ClusterConfig | None) -> dict[str, Any]:
    """Return the nodes that could take a worker, by their addresses."""
    wanted = {cluster.pool(role).ray_resource for role in ROLES} if cluster else {None}
    if None not in wanted:
        nodes = [node for node in nodes if wanted & node["Resources"].keys()]
    nodes = [node for node in nodes if node["Resources"].get("GPU")] or nodes
    named: dict[str, Any] = {}
    for node in sorted(nodes, key=lambda node: node["NodeManagerAddress"]):
        address = node["NodeManagerAddress"]
        named[f"{address}/{node['NodeID'][:8]}" if address in named else address] = node
    return named


if __name__ == "__main__":
    serve(_Driver())
