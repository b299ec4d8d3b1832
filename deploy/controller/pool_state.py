"""The places in both pools, and what is to become of each. A successor reads it back."""

import hashlib
import itertools
import secrets
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from deploy.controller.budgets import Budget
from deploy.controller.placement import Request, Sizes
from deploy.runtime.messages import STARTING, version
from protocol.cluster import ROLES, ClusterConfig
from protocol.config import BatchLimits, Role
from protocol.status import WorkerStatus


class Slot(Struct, eq=False, kw_only=True):
    """One place in a pool, held by one worker after another."""

    role: Role  # its worker has the other one until a switch is over
    index: int
    status: WorkerStatus
    named: tuple[Role, str]  # the role and id that its worker has, or was told to take
    # What follows once its worker has drained.
    fate: Literal["leave", "replace", "switch"] | None = None
    awaits_successor: bool = False
    build: str = ""  # the digest of its worker's settings
    group: str = ""  # the name of its worker in Ray
    request: Request | None = None
    seats: list[tuple[str, int]] = []  # each rank's node, and its turn for that node's cards
    budgets: list[Budget] = []
    restarts: int = 0
    last_failure: str = ""
    last_crashed: str = ""

    @classmethod
    def new(cls, role: Role, index: int) -> "Slot":
        status = newcomer(role, index)
        return cls(role=role, index=index, status=status, named=(role, status.id))

    @property
    def nodes(self) -> set[str]:
        return {node for node, _ in self.seats}

    @property
    def reserves_gpus(self) -> bool:
        return bool(self.request and self.request.reserves_gpus)


class PoolState(Struct, kw_only=True):
    slots: list[Slot] = []
    configured: Sizes = {}  # the sizes in the settings, to tell when those change
    gpu_reservation: float = 0
    cordoned: list[str] = []  # Ray's ids of nodes
    started: bool = False
    unified: bool = False

    def pool(self, role: Role) -> list[Slot]:
        return [slot for slot in self.slots if slot.role == role and slot.fate != "leave"]

    def sizes(self) -> Sizes:
        return {role: len(self.pool(role)) for role in ROLES}

    def serving(self, role: Role) -> list[WorkerStatus]:
        """With the draining, whose handoffs would be cut off if their peers forgot them."""
        statuses = (slot.status for slot in self.slots if slot.status.role == role)
        return [status for status in statuses if status.state in ("ready", "draining")]

    def surplus(self, sizes: Sizes) -> list[Slot]:
        """Those whose loss costs least: not ready, or else the newest."""

        def worth(slot: Slot) -> tuple[bool, int]:
            return slot.status.state == "ready" and not slot.fate, -slot.index

        pools = {role: sorted(self.pool(role), key=worth) for role in ROLES}
        return [s for role, pool in pools.items() for s in pool[: max(0, len(pool) - sizes[role])]]

    def switchable(self, sizes: Sizes, builds: dict[Role, str]) -> list[Slot]:
        """Of the surplus, those that the other pool can take as they are."""
        lacking = max(sizes[role] - len(self.pool(role)) for role in ROLES)
        return [
            slot
            for slot in self.surplus(sizes)
            if slot.status.state in ("ready", "draining")
            and slot.fate != "replace"
            and slot.build == builds[other(slot.role)]
        ][: max(0, lacking)]

    def resize(self, sizes: Sizes, builds: dict[Role, str]) -> None:
        switching = self.switchable(sizes, builds)
        for slot in self.surplus(sizes):
            if slot in switching:
                role = other(slot.role)
                slot.role, slot.index, slot.fate = role, self._free_index(role), "switch"
            else:
                slot.fate = "leave"
        for role in ROLES:
            for _ in range(sizes[role] - len(self.pool(role))):
                self.add(role)
        self._sort()
        if not sizes["prefill"]:
            self.unified = True
            for slot in self.slots:
                slot.awaits_successor &= slot.role == "decode"

    def add(self, role: Role) -> None:
        self.slots.append(Slot.new(role, self._free_index(role)))
        self._sort()

    def seat(self, slot: Slot, nodes: list[str]) -> None:
        """A replacement on the same node gets the same cards."""
        if [node for node, _ in slot.seats] == nodes:
            return
        slot.seats = []
        for node in nodes:
            taken = {seat for each in self.slots for seat in each.seats}
            slot.seats.append(next((node, n) for n in itertools.count() if (node, n) not in taken))

    def _sort(self) -> None:
        self.slots.sort(key=lambda slot: (ROLES.index(slot.role), slot.index))

    def _free_index(self, role: Role) -> int:
        taken = {slot.index for slot in self.slots if slot.role == role}
        return next(index for index in itertools.count() if index not in taken)


def other(role: Role) -> Role:
    return "decode" if role == "prefill" else "prefill"


def newcomer(role: Role, index: int) -> WorkerStatus:
    worker_id = f"{role}-{index}-{secrets.token_hex(4)}"
    return WorkerStatus(id=worker_id, role=role, state="starting", detail=STARTING)


def build_of(config: ClusterConfig, role: Role, secret: str) -> str:
    """A digest of all that a worker is started with, except its role."""
    pool = replace(config.pool(role), workers=0, min_workers=None, max_workers=None)
    worker = replace(config.worker("", role, "", folder=config.model), role="decode")
    if worker.limits_by_role:  # those of both roles stand for its own
        own = dict.fromkeys(BatchLimits.__struct_fields__)
        pool, worker = replace(pool, **own), replace(worker, engine=replace(worker.engine, **own))
    settings = [pool, worker, config.revision, config.log_format, secret, version()]
    return hashlib.sha256(msgspec.json.encode(settings, order="deterministic")).hexdigest()
