"""The Ray actor that keeps every worker running, and tells routers about them."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from dataclasses import dataclass
from typing import Any

import ray
from msgspec.structs import replace
from ray.actor import ActorHandle
from ray.exceptions import RayActorError, RayError, RayTaskError

from deploy.actor import KEEP_GPUS_VISIBLE, STOP_TIMEOUT_S, WorkerActor
from deploy.budgets import Budget, Site, fix_budgets
from deploy.logs import log_to_stderr
from protocol import control
from protocol.cluster import ROLES, ClusterConfig
from protocol.config import Role
from protocol.control import ClusterState
from protocol.errors import ConfigError, KvferryError
from protocol.status import Membership, WorkerStatus

_POLL_S = 0.2
_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0
_STABLE_AFTER_S = 60.0  # a worker that stays ready this long clears its slot's back-off
_STARTUP_ATTEMPTS = 3
# Enough to keep workers off a head that offers no CPU, and little enough for all to fit a laptop.
_CPU_RESERVATION = 0.01

log = logging.getLogger(__name__)


class WorkerFailedError(KvferryError):
    """Another start may well succeed."""


@dataclass(eq=False)
class Slot:
    """One place in a pool, held by one worker after another."""

    role: Role
    index: int
    status: WorkerStatus
    actor: ActorHandle | None = None
    site: Site | None = None
    budget: Budget | None = None
    progressed_at: float = 0.0
    failures: int = 0


class Controller:
    def __init__(self, config: ClusterConfig, secret: str) -> None:
        log_to_stderr("controller")
        self._config, self._secret = config, secret
        self._slots = [
            Slot(role, index, _newcomer(role, index))
            for role in ROLES
            for index in range(config.pool(role).workers)
        ]
        self._started = False
        self._failure = ""
        self._surveyed = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> str:
        """Returns the control plane's address. The first router runs on this node too."""
        host, port = self._config.control_endpoint
        self._server, port = await control.start_server(f"{host}:{port}", self._secret, self._state)
        self._tasks = [asyncio.create_task(self._keep_filled(slot)) for slot in self._slots]
        self._tasks.append(asyncio.create_task(self._await_pairs()))
        return f"{host}:{port}"

    async def run(self) -> None:
        """Never returns. Raises a bug of ours, which would otherwise leave a slot unattended."""
        await asyncio.gather(*self._tasks)
        await asyncio.Future()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*map(_dismiss, self._slots))

    def _state(self) -> ClusterState:
        membership = Membership(
            workers=[slot.status for slot in self._slots], unified=self._config.prefill.workers == 0
        )
        if self._failure:
            return ClusterState(membership=membership, phase="failed", failure=self._failure)
        return ClusterState(membership=membership, phase="ready" if self._started else "starting")

    async def _keep_filled(self, slot: Slot) -> None:
        while True:
            try:
                await self._run_worker(slot)
            except KvferryError as error:
                slot.status = replace(slot.status, state="failed", detail=str(error), pairs=[])
                slot.failures += 1
                if not self._started and isinstance(error, ConfigError):
                    return self._end_startup(f"a {slot.role} worker cannot start: {error}")
                if not self._started and slot.failures == _STARTUP_ATTEMPTS:
                    return self._end_startup(
                        f"a {slot.role} worker failed to start {slot.failures} times: {error}"
                    )
            delay = min(_FIRST_BACKOFF_S * 2 ** min(slot.failures - 1, 16), _MAX_BACKOFF_S)
            log.warning(
                "%s failed, and is replaced in %g s: %s", slot.status.id, delay, slot.status.detail
            )
            await _dismiss(slot)
            await asyncio.sleep(delay)
            slot.status = _newcomer(slot.role, slot.index)

    async def _run_worker(self, slot: Slot) -> None:
        """Starts a worker and relays between it and its peers, until it fails."""
        slot.progressed_at = time.monotonic()
        actor, shared_card = self._create_actor(slot)
        slot.actor = actor
        slot.site = await self._call(slot, actor.survey.remote(shared_card))
        budget = await self._budget(slot)
        known_peers: list[str] = []
        turned_at = time.monotonic()
        while True:
            peers = self._ready("decode" if slot.role == "prefill" else "prefill")
            peer_ids = [peer.id for peer in peers]
            tell = slot.status.state == "ready" and peer_ids != known_peers
            status = await self._call(slot, actor.report.remote(budget, peers if tell else None))
            if tell:
                known_peers = peer_ids
            if status.state == "failed":
                raise (ConfigError if status.fatal else WorkerFailedError)(status.detail)
            if (status.state, status.detail) != (slot.status.state, slot.status.detail):
                slot.progressed_at = time.monotonic()
            if slot.status.state != "ready" or status.turns != slot.status.turns:
                turned_at = time.monotonic()
            elif time.monotonic() - turned_at > self._config.worker_stall_timeout_s:
                raise self._stalled(slot)
            slot.status = status
            if status.state == "ready" and time.monotonic() - slot.progressed_at > _STABLE_AFTER_S:
                slot.failures = 0
            await asyncio.sleep(_POLL_S)

    def _create_actor(self, slot: Slot) -> tuple[ActorHandle, int | None]:
        """Also returns which card to take, where Ray does not reserve a whole one."""
        gpus, shared_card = claim_gpu(
            self._slots.index(slot),
            len(self._slots),
            [] if self._config.device == "cpu" else _gpus(),
        )
        if gpus and shared_card is None:
            slot.status = replace(slot.status, detail="starting its process on a free GPU")
        options = {
            "name": slot.status.id,
            "lifetime": "detached",
            "num_cpus": _CPU_RESERVATION,
            "num_gpus": gpus,
            "scheduling_strategy": "DEFAULT" if gpus else "SPREAD",
            "runtime_env": {"env_vars": KEEP_GPUS_VISIBLE | self._config.pool(slot.role).env},
        }
        actor_class: Any = ray.remote(WorkerActor)
        arguments = (slot.status.id, slot.role, self._config, self._secret)
        return actor_class.options(**options).remote(*arguments), shared_card

    async def _call(self, slot: Slot, reply: ray.ObjectRef) -> Any:
        if slot.status.state == "ready":
            patience = self._config.worker_stall_timeout_s
        else:
            patience = slot.progressed_at + self._config.startup_stall_timeout_s - time.monotonic()
        try:
            return await asyncio.wait_for(reply, patience)
        except asyncio.TimeoutError:
            raise self._stalled(slot) from None
        except RayTaskError as error:
            if isinstance(error.cause, KvferryError):
                raise error.cause from None
            log.error("%s: %s", slot.status.id, error)
            raise WorkerFailedError(repr(error.cause)) from None
        except RayError as error:
            raise WorkerFailedError(cause_of(error)) from None

    def _stalled(self, slot: Slot) -> KvferryError:
        if slot.status.state == "ready":
            return WorkerFailedError(
                f"it hung for {self._config.worker_stall_timeout_s:g} s (--worker-stall-timeout-s)"
            )
        return ConfigError(
            f"it made no progress for {self._config.startup_stall_timeout_s:g} s "
            f"(--startup-stall-timeout-s) while {slot.status.detail or slot.status.state}"
        )

    async def _budget(self, slot: Slot) -> Budget:
        """Nobody loads until all have measured. A replacement on the same device inherits."""
        if all(other.site for other in self._slots):
            self._surveyed.set()
        await self._surveyed.wait()
        slot.progressed_at = time.monotonic()
        sites = [other.site for other in self._slots if other.site]
        if slot.budget is None or slot.budget.device != sites[self._slots.index(slot)].device:
            pools = [self._config.pool(other.role) for other in self._slots]
            budgets = fix_budgets(list(zip(pools, sites, strict=True)))
            for other, budget in zip(self._slots, budgets, strict=True):
                if other is slot or other.budget is None:
                    other.budget = budget
        assert slot.budget
        return slot.budget

    async def _await_pairs(self) -> None:
        """Start-up ends when every decode worker has verified a transfer from every prefill one."""
        since = time.monotonic()
        while not self._failure:
            await asyncio.sleep(_POLL_S / 2)
            workers = [slot.status for slot in self._slots]
            for worker in workers:
                for pair in worker.pairs:
                    if pair.refused:
                        return self._end_startup(
                            f"{worker.id} cannot work with {pair.peer}: {pair.detail}"
                        )
            if any(worker.state != "ready" for worker in workers):
                since = time.monotonic()
                continue
            unproven = [
                (prefill, decode)
                for decode in self._ready("decode")
                for prefill in self._ready("prefill")
                if not any(pair.peer == prefill.id and pair.healthy for pair in decode.pairs)
            ]
            if not unproven:
                self._started = True
                return None
            if time.monotonic() - since > self._config.startup_stall_timeout_s:
                prefill, decode = unproven[0]
                problem = f"no transfer from {prefill.id} reached {decode.id}"
                details = [pair.detail for pair in decode.pairs if pair.peer == prefill.id]
                self._end_startup(": ".join([problem, *details]))
        return None

    def _ready(self, role: Role) -> list[WorkerStatus]:
        statuses = (slot.status for slot in self._slots if slot.role == role)
        return [status for status in statuses if status.state == "ready"]

    def _end_startup(self, reason: str) -> None:
        self._failure = self._failure or reason


def claim_gpu(position: int, workers: int, gpus_by_node: list[int]) -> tuple[float, int | None]:
    """How much of a GPU to reserve, and the card to take unless Ray picks it.

    A single host with too few cards deals them out in turn, so a replacement gets the same one.
    """
    if not gpus_by_node:
        return 0, position  # torch may still find GPUs that Ray has no library to detect
    if len(gpus_by_node) > 1 or gpus_by_node[0] >= workers:
        return 1, None
    sharers = math.ceil(workers / gpus_by_node[0])
    return math.floor(1e4 / sharers) / 1e4, position % gpus_by_node[0]


def cause_of(error: RayError) -> str:
    """Ray guesses at length why a process vanished, but knows why one never started."""
    vanished = isinstance(error, RayActorError) and not error.actor_init_failed
    return "its process died" if vanished else str(error)


def _gpus() -> list[int]:
    counts = (int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"])
    return [count for count in counts if count]


def _newcomer(role: Role, index: int) -> WorkerStatus:
    worker_id = f"{role}-{index}-{secrets.token_hex(4)}"
    return WorkerStatus(id=worker_id, role=role, state="starting", detail="starting its process")


async def _dismiss(slot: Slot) -> None:
    if actor := slot.actor:
        if slot.status.pid:  # or it is still importing, and holds nothing
            with contextlib.suppress(RayError, asyncio.TimeoutError):
                await asyncio.wait_for(actor.stop.remote(), STOP_TIMEOUT_S + 1)
        ray.kill(actor)
        slot.actor = None
