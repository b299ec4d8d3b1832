"""The Ray actor of one rank. It loads no torch, so it still answers if the rank hangs or dies."""

import asyncio
import os
from functools import partial
from typing import Any

import msgspec
import psutil
import ray
from msgspec.structs import replace

from deploy.runtime.actor_calls import ActorCalls
from deploy.runtime.messages import VANISHED, Node, ProcessStatus
from deploy.runtime.rank_process import RankProcess
from protocol.cluster import LogFormat

# Ray still reserves GPUs but hides none, because a rank can map a peer's KV pool only if it sees
# that peer's GPU.
KEEP_GPUS_VISIBLE = {
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1",
}
_RELAY_PATIENCE_S = 0.5  # The controller waits longer than this for the relaying actor.
# Ray would run an actor, and so its children, at nice 15, behind every other process on the node.
FULL_PRIORITY = {"RAY_worker_niceness": "0"}


class WorkerActor:
    """Runs one rank as a child process, and passes the controller's messages to it.

    The messages are those of deploy.runtime.messages, as msgpack. A newer controller adopts running
    actors, so this class must keep its module, its name and its methods.
    """

    def __init__(
        self,
        assignment: bytes,
        secret: str,
        log_format: LogFormat,
        env: dict[str, str],
        gpu: int | None = None,
    ) -> None:
        """`gpu` is the rank's own among those that Ray reserved for its worker on this node."""
        self._node = Node(
            id=ray.get_runtime_context().get_node_id(),
            host=ray.util.get_node_ip_address(),
            cores=_usable_cores(),
            reserved_gpu=min(reserved_gpus(), default=None) if gpu is None else gpu,
        )
        greetings = [assignment, msgspec.msgpack.encode(self._node)]
        self._process = RankProcess(greetings, secret, log_format, env)
        self._relay: _Relay | None = None

    def tell(self, desired: bytes) -> bytes:
        return msgspec.msgpack.encode(self._process.tell(desired))

    def tell_all(self, desired: bytes, others: list[str]) -> bytes:
        """Tell this rank and the actors with these names, for the price of one call."""
        self._relay = self._relay or _Relay(others)
        return msgspec.msgpack.encode([self._process.tell(desired), *self._relay.tell(desired)])

    def inspect(self, doomed: bool) -> bytes:
        return msgspec.msgpack.encode(replace(self._process.inspect(doomed), host=self._node.host))

    def stop(self) -> None:
        self._process.stop()


class _Relay:
    """The first actor's calls to the others of its worker."""

    def __init__(self, names: list[str]) -> None:
        self._actors = list(map(_find_actor, names))
        self._calls = ActorCalls(len(names), _RELAY_PATIENCE_S)
        self._loop = asyncio.new_event_loop()

    def tell(self, desired: bytes) -> list[ProcessStatus]:
        calls = {i: partial(a.tell.remote, desired) for i, a in enumerate(self._actors) if a}
        if len(calls) < len(self._actors):
            return [ProcessStatus(ending="" if actor else VANISHED) for actor in self._actors]
        return self._loop.run_until_complete(self._calls.make(calls))


def _find_actor(name: str) -> Any:
    try:
        return ray.get_actor(name)
    except ValueError:
        return None


def reserved_gpus() -> list[int]:
    """Return torch's ordinals, in order, for the GPUs that Ray reserved for this actor or task.

    Ray names a GPU by its entry in the node's list of visible ones, and torch by its position.
    """
    reserved = map(str, ray.get_gpu_ids())
    visible = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    return sorted(map(visible.split(",").index if visible else int, reserved))


def _usable_cores() -> int:
    """Count physical cores, within the container's quota. Hyperthreads do not speed up GEMMs."""
    here = ray.get_runtime_context().get_node_id()
    quota = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)
    limits = [int(quota), psutil.cpu_count(logical=False)]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return min(filter(None, limits), default=1)
