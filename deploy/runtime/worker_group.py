"""One worker as Ray holds it: a placement group, and an actor for each rank.

Both are named and outlive a controller, so the next one finds them.
"""

import asyncio
import contextlib
from functools import partial
from typing import Any

import msgspec
import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from deploy.actor import FULL_PRIORITY, KEEP_GPUS_VISIBLE, WorkerActor, reserved_gpus
from deploy.controller.placement import GroupSpec
from deploy.runtime.actor_calls import ActorCalls, describe_loss, has_vanished
from deploy.runtime.messages import Assignment, CrashReport, DesiredState, ProcessStatus
from deploy.runtime.rank_process import EXIT_TIMEOUT_S, STOP_TIMEOUT_S
from deploy.runtime.waiting import wait_for_all

_PATIENCE_S = 1.0
_INSPECT_TIMEOUT_S = 8.0
# The class is registered only once, because Ray's head keeps every copy for good.
_ACTOR_CLASS: Any = ray.remote(WorkerActor)
_RESERVED_GPUS: Any = ray.remote(reserved_gpus)


class WorkerGroup:
    """Creates, finds, calls and removes one worker's placement group and actors."""

    def __init__(self, name: str, request: GroupSpec) -> None:
        self._name, self._request = _qualified(name), request
        self._actors: list[Any] = []
        self._bundles: list[int] = []  # Once the group is placed, this is each rank's bundle.
        self._actor_names = [f"{self._name}/{rank}" for rank in range(request.ranks)]
        self._calls = ActorCalls(request.ranks, _PATIENCE_S)

    @property
    def started(self) -> bool:
        return bool(self._actors)

    def reserve(self, persistent: bool) -> None:
        """Ask Ray for the placement group. While it is pending, Ray's autoscaler may add nodes.

        Unless it is persistent, Ray removes it and its actors when the driver ends in any way.
        """
        request = self._request
        elsewhere = {"ray.io/node-id": f"!in({','.join(request.avoid)})"}
        each = request.ranks_per_node or 1
        count = request.ranks // each
        several = "STRICT_SPREAD" if request.ranks_per_node else "PACK"
        ray.util.placement_group(
            [{name: each * amount for name, amount in request.bundle.items()}] * count,
            strategy="STRICT_PACK" if request.one_node else several,
            name=self._name,
            lifetime="detached" if persistent else None,
            bundle_label_selector=[elsewhere] * count if request.avoid else None,  # type: ignore[arg-type]
        )

    def nodes(self) -> list[str]:
        """Return each rank's node, or an empty list while Ray has found no room.

        A node's ranks are consecutive, so that tensor parallelism stays within it where it can.
        """
        table = ray.util.placement_group_table(group) if (group := self._group()) else {}
        if table.get("state") != "CREATED":
            return []
        nodes, each = table["bundles_to_node_id"], self._request.ranks_per_node or 1
        self._bundles = sorted([*nodes] * each, key=lambda bundle: (nodes[bundle], bundle))
        return [nodes[bundle] for bundle in self._bundles]

    def start(self, assignments: list[Assignment], env: dict[str, str]) -> None:
        # Ray shows a runtime_env in `ps` and in its listings, so the actor gets only what it needs
        # for its imports.
        path = {name: value for name, value in env.items() if name == "PYTHONPATH"}
        resources = dict(self._request.bundle)
        options = {
            "lifetime": "detached",
            "num_cpus": resources.pop("CPU"),
            "num_gpus": resources.pop("GPU", 0),
            "resources": resources,
            "runtime_env": {"env_vars": KEEP_GPUS_VISIBLE | FULL_PRIORITY | path},
        }
        group = self._group()
        assert group
        gpus = self._gpus_in_order(group, options["runtime_env"])
        for rank, assignment in enumerate(assignments):
            actor = _ACTOR_CLASS.options(
                name=self._actor_names[rank],
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, self._bundles[rank]),
                **options,
            )
            encoded, log_format = msgspec.msgpack.encode(assignment), assignment.config.log_format
            # Ray's head keeps an actor's arguments and gives them to whoever looks it up by name.
            # So those with secrets go by reference.
            hidden, secret, variables = map(ray.put, (encoded, assignment.secret, env))
            self._actors.append(actor.remote(hidden, secret, log_format, variables, gpus[rank]))

    def adopt(self) -> bool:
        """Find the actors that an earlier controller started, and return whether all are there."""
        for name in self._actor_names:
            with contextlib.suppress(ValueError):
                self._actors.append(ray.get_actor(name))
        return len(self._actors) == self._request.ranks

    async def tell(self, desired_states: list[DesiredState]) -> list[ProcessStatus]:
        """Send each rank its desired state. A slow actor keeps its last status."""
        encoded = zip(self._actors, map(msgspec.msgpack.encode, desired_states), strict=True)
        calls = [partial(actor.tell.remote, desired) for actor, desired in encoded]
        return await self._calls.make(dict(enumerate(calls)))

    async def tell_all(self, desired: DesiredState) -> list[ProcessStatus]:
        """Send all ranks one state through the first. A call of Ray's costs more than its data."""
        encoded, others = msgspec.msgpack.encode(desired), self._actor_names[1:]
        call = partial(self._actors[0].tell_all.remote, encoded, others)
        return await self._calls.make({0: call})

    async def inspect(self, doomed: bool) -> list[CrashReport]:
        async def one(actor: ActorHandle) -> CrashReport:
            try:
                call: Any = actor.inspect.remote(doomed)
                answer = await asyncio.wait_for(call, _INSPECT_TIMEOUT_S)
            except asyncio.TimeoutError:
                return CrashReport(process="its Ray actor does not answer")
            except RayError as error:
                return CrashReport(process=describe_loss(error))
            return msgspec.msgpack.decode(answer, type=CrashReport)

        return await asyncio.gather(*map(one, self._actors))

    async def remove(self, gently: bool) -> None:
        self._calls.cancel()
        if gently:
            stops = (actor.stop.remote() for actor in self._actors)
            await wait_for_all(stops, STOP_TIMEOUT_S + EXIT_TIMEOUT_S + 1)
        for actor in self._actors:
            ray.kill(actor)
        self._actors = []
        if group := self._group():
            ray.util.remove_placement_group(group)

    def _gpus_in_order(self, group: PlacementGroup, runtime_env: object) -> list[Any]:
        """Return a reference to each rank's GPU, or None where its bundle has only one.

        Ray hands a bundle's GPUs to whichever actor starts first, but `same_rail` and `doctor`
        count on their order. So a task lists them, and the actors start once it has ended.
        """
        each = self._request.ranks_per_node
        if each < 2 or not self._request.reserves_gpus:
            return [None] * self._request.ranks
        gpus = []
        for bundle in self._bundles[::each]:
            there = PlacementGroupSchedulingStrategy(group, bundle)
            options = {"scheduling_strategy": there, "runtime_env": runtime_env, "num_cpus": 0}
            gpus += _RESERVED_GPUS.options(num_gpus=each, num_returns=each, **options).remote()
        return gpus

    def _group(self) -> PlacementGroup | None:
        try:
            return ray.util.get_placement_group(self._name)
        except ValueError:
            return None


def remove_all_groups() -> None:
    """Remove this namespace's placement groups, and with them their actors."""
    for table in ray.util.placement_group_table().values():
        if table["name"].startswith(_qualified("")) and table["state"] != "REMOVED":
            with contextlib.suppress(ValueError):
                ray.util.remove_placement_group(ray.util.get_placement_group(table["name"]))


def cause_of(error: RayError) -> str:
    """Shorten Ray's guesses about a vanished process, but keep its reason for a failed start."""
    return "its process died" if has_vanished(error) else str(error)


def _qualified(name: str) -> str:
    """Put the namespace before a name, because Ray lists all namespaces' groups together."""
    return f"{ray.get_runtime_context().namespace}/{name}"
