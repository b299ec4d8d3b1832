"""Keeps every worker running, tells routers about them, and takes the operator's commands.

It holds nothing that its successor cannot read back from Ray.
"""

import asyncio
import logging
import platform
import time
from collections.abc import Coroutine
from typing import Any

import msgspec
import ray

from deploy import control_plane
from deploy.controller.autoscaler import autoscale
from deploy.controller.bundle import Bundle, Incident, public_settings, remember, timestamp
from deploy.controller.placement import Sizes
from deploy.controller.pool_state import PoolState, Slot
from deploy.controller.pools import Nodes, Pools, why_no_switch
from deploy.controller.state_store import StateStore, SupersededError
from deploy.controller.supervisor import POLL_S, WorkerSupervisor
from deploy.logs import log_to_stderr
from deploy.runtime.waiting import wait_for_all
from protocol.admin import Accepted, AdminAction, Scale, parse_command
from protocol.cluster import ROLES, ClusterConfig
from protocol.errors import ConfigError, KvferryError
from protocol.group import abridge, unproven
from protocol.status import ClusterState, Membership, WorkerStatus
from router.version import version

STATE_KEY = "roster"  # Earlier releases stored the PoolState under this name, so it stays.
_ADOPTION_S = 5.0
_NODES_FRESH_S = 0.5
_OVERSEE_S_PER_SLOT = 0.01  # A large cluster is looked over less often.

log = logging.getLogger(__name__)


class Controller:
    """Runs a supervisor for each slot, saves the pools' state, and serves the control plane."""

    def __init__(self, config: ClusterConfig, secret: str, persistent: bool = False) -> None:
        """A `persistent` controller never gives up on start-up, since nodes may still join."""
        log_to_stderr("controller", config.log_format)
        self._config, self._secret, self._persistent = config, secret, persistent
        self._supervisors: dict[Slot, WorkerSupervisor] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure = ""
        self._unpaired_since = time.monotonic()
        self._nodes_seen: tuple[float, Nodes] = (-_NODES_FRESH_S, {})

    async def start(self, address: str) -> str:
        """Adopt the running workers, and only then serve. Return the address, with its port."""
        self._crashed: asyncio.Future[None] = asyncio.Future()
        self._store = StateStore()
        self._pool_state = state = self._store.read(STATE_KEY, PoolState) or PoolState()
        self._incidents = self._store.read("incidents", list[Incident]) or []
        self._pools = Pools(self._config, self._secret, state, self._nodes, self._persistent)
        self._pools.follow_settings()
        try:
            self._pools.check_placeable(self._pool_state.sizes())
        except ConfigError as error:
            if not (self._persistent or self._pool_state.started):
                raise
            log.warning("waiting for nodes to join. %s", error)
        if self._config.expects_switches and (why_not := why_no_switch(self._config)):
            log.warning(why_not)
        self._changed()
        adopted = (each.heard.wait() for slot, each in self._supervisors.items() if slot.group)
        await wait_for_all(adopted, _ADOPTION_S)
        self._server, port = await control_plane.start_server(
            address, self._secret, self._state, self._command
        )
        self._spawn(self._oversee())
        return f"{address.rpartition(':')[0]}:{port}"

    async def run(self) -> None:
        """Wait for ever, but raise if a task crashes, which would leave a slot unsupervised."""
        try:
            await self._crashed
        except SupersededError:
            raise KvferryError("another controller has taken over this cluster") from None

    async def ping(self) -> None:
        """Return at once, which shows the driver that the event loop runs."""

    async def leave(self) -> None:
        """Stop the controller, and leave the workers running."""
        for task in self._tasks:
            task.cancel()
        await self._server.stop(None)

    async def stop(self) -> None:
        """Stop the controller and remove its workers."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(supervisor.dismiss() for supervisor in self._supervisors.values()))

    def _state(self) -> ClusterState:
        workers = [slot.status for slot in self._pool_state.slots]
        membership = Membership(workers=workers, unified=self._pool_state.unified)
        if self._failure:
            return ClusterState(membership=membership, phase="failed", failure=self._failure)
        started = self._pool_state.started
        return ClusterState(membership=membership, phase="ready" if started else "starting")

    async def _command(self, action: AdminAction, body: bytes) -> bytes:
        if action == "bundle":
            return msgspec.json.encode(await self._bundle())
        command = parse_command(action, body)
        if isinstance(command, Scale):
            asked = {role: n for role in ROLES if (n := getattr(command, role)) is not None}
            answer = await self._resize(self._pool_state.sizes() | asked)
            if self._config.autoscale:
                answer.notes.append("the autoscaler is on, and may change these sizes")
        else:
            answer = self._pools.drain(command)
            self._changed()
        return msgspec.json.encode(answer)

    async def _resize(self, sizes: Sizes) -> Accepted:
        answer = self._pools.scale({role: sizes[role] for role in ROLES})
        self._changed()
        return answer

    async def _bundle(self) -> Bundle:
        groups = {slot.status.id: s.group for slot, s in self._supervisors.items() if s.group}
        ranks = await asyncio.gather(*(group.inspect(doomed=False) for group in groups.values()))
        nodes, python = self._nodes(), platform.python_version()
        return Bundle(
            time=timestamp(),
            versions={"kvferry": version(), "ray": ray.__version__, "python": python},
            settings=public_settings(self._config),
            cordoned=[nodes[node][0] for node in self._pool_state.cordoned if node in nodes],
            workers=abridge(self._state().membership.workers),
            ranks=dict(zip(groups, ranks, strict=True)),
            incidents=self._incidents,
        )

    async def _oversee(self) -> None:
        scaling = False
        while not self._failure:
            self._store.check_owned()
            if not self._pool_state.started:
                self._follow_startup()
            elif self._config.autoscale and not scaling:
                self._spawn(autoscale(self._config, self._members, self._resize))
                scaling = True
            if self._pools.end_unified():
                self._save()
            if self._pools.renew_one():
                self._changed()
            await asyncio.sleep(max(POLL_S, len(self._supervisors) * _OVERSEE_S_PER_SLOT))

    def _members(self) -> list[WorkerStatus]:
        slots = self._pool_state.slots
        return [s.status for s in slots if not s.leaving or s.status.state == "draining"]

    def _follow_startup(self) -> None:
        """End start-up once every decode worker has verified a transfer from each peer."""
        workers = [slot.status for slot in self._pool_state.slots]
        problems = [s.fatal_error for s in self._supervisors.values() if s.fatal_error]
        # Most schedulers share one list of pairs, which is looked through only once.
        lists = {id(each.pairs): (w, each.pairs) for w in workers for each in w.schedulers}
        problems += [
            f"{worker.id} cannot work with {pair.peer}: {pair.detail}"
            for worker, pairs in lists.values()
            for pair in pairs
            if pair.refused
        ]
        if any(worker.state != "ready" for worker in workers):
            self._unpaired_since = time.monotonic()
        elif not (missing := unproven(workers, self._config.same_rail)):
            self._pools.mark_started()
            if self._persistent:
                log.info("all %d workers are ready, and paired", len(workers))
            return self._save()
        elif time.monotonic() - self._unpaired_since > self._config.startup_stall_timeout_s:
            prefill, decode = missing[0]
            details = [pair.detail for pair in decode.pairs if pair.peer == prefill.id]
            problem = f"no transfer from {prefill.id} reached {decode.id}"
            problems.append(": ".join([problem, *details]))
        if problems and not self._persistent:
            self._failure = problems[0]
        return None

    def _changed(self) -> None:
        """Save the state, and start a supervisor for each new slot."""
        self._save()
        for slot in self._pool_state.slots:
            if slot not in self._supervisors:
                supervisor = WorkerSupervisor(slot, self._pools, self._save, self._note)
                self._supervisors[slot] = supervisor
                self._spawn(self._supervise(slot))

    async def _supervise(self, slot: Slot) -> None:
        await self._supervisors[slot].run()
        del self._supervisors[slot]
        self._save()

    def _save(self) -> None:
        self._store.write(STATE_KEY, self._pool_state.for_storing())

    def _note(self, incident: Incident) -> None:
        self._incidents = remember(self._incidents, incident)
        self._store.write("incidents", self._incidents)

    def _nodes(self) -> Nodes:
        if time.monotonic() - self._nodes_seen[0] > _NODES_FRESH_S:
            alive = [node for node in ray.nodes() if node["Alive"]]
            nodes = {n["NodeID"]: (n["NodeManagerAddress"], n["Resources"]) for n in alive}
            self._nodes_seen = time.monotonic(), nodes
        return self._nodes_seen[1]

    def _spawn(self, job: Coroutine[Any, Any, None]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if error and not self._crashed.done():
                self._crashed.set_exception(error)

        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(ended)
