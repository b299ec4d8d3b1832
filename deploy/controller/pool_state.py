"""The slots of both pools. They are stored in Ray, and the next controller reads them back."""

import hashlib
import itertools
import secrets
from typing import Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from deploy.controller.budgets import Budget
from deploy.controller.placement import GroupSpec, Sizes
from deploy.runtime.messages import STARTING
from protocol.cluster import ROLES, ClusterConfig
from protocol.config import BatchLimits, ReuseConfig, Role
from protocol.group import with_pairs
from protocol.status import STORES_ONLY, WorkerStatus
from router.version import version

_MOST_STORED_PAIRS = 256


class Slot(Struct, eq=False, kw_only=True):
    """One place in a pool, which one worker after another fills.

    Each field has one writer. `Pools` decides `role`, `index`, `pending_action`,
    `awaits_successor`, `local_ranks` and `budgets`. The slot's `WorkerSupervisor` records the rest.
    Slots are stored in Ray and read by later releases, so a renamed field keeps its stored name.
    """

    role: Role  # During a switch of roles, the worker still has the other one.
    index: int
    status: WorkerStatus
    # This is the role and id that the worker has, or has been told to switch to.
    identity: tuple[Role, str] = field(name="named")
    # Setting this drains the worker, and the action is taken once it has drained.
    pending_action: Literal["leave", "replace", "switch"] | None = field(default=None, name="fate")
    awaits_successor: bool = False  # The drain is put off until another worker can serve.
    build: str = ""  # This is the `build_digest` of the settings that the worker started with.
    group: str = ""  # This names the worker's placement group in Ray, while it has one.
    request: GroupSpec | None = None
    # Each rank has a node, and a number that is unique on that node and selects its GPU.
    local_ranks: list[tuple[str, int]] = field(default_factory=list, name="seats")
    budgets: list[Budget] = []
    restarts: int = 0
    last_failure: str = ""
    last_crashed: str = ""

    @classmethod
    def new(cls, role: Role, index: int) -> "Slot":
        status = new_status(role, index)
        return cls(role=role, index=index, status=status, identity=(role, status.id))

    @property
    def nodes(self) -> set[str]:
        return {node for node, _ in self.local_ranks}

    @property
    def leaving(self) -> bool:
        return self.pending_action == "leave"

    @property
    def settled(self) -> bool:
        return self.status.state == "ready" and not self.pending_action

    def completes_switch(self, status: WorkerStatus) -> bool:
        """Return whether `status` is the first report under the id that a switch gave out."""
        return status.id == self.identity[1] != self.status.id

    @property
    def reserves_gpus(self) -> bool:
        return bool(self.request and self.request.reserves_gpus)


class PoolState(Struct, kw_only=True):
    """Everything that a controller knows about the pools. It is changed only through `Pools`."""

    slots: list[Slot] = []
    configured: Sizes = {}  # These are the sizes in the settings, kept to notice when they change.
    gpu_reservation: float = 0
    cordoned: list[str] = []  # These nodes, by Ray's ids, take no new workers.
    started: bool = False
    unified: bool = False

    def pool(self, role: Role) -> list[Slot]:
        return [slot for slot in self.slots if slot.role == role and not slot.leaving]

    def sizes(self) -> Sizes:
        return {role: len(self.pool(role)) for role in ROLES}

    def serving(self, role: Role) -> list[Slot]:
        """Return the slots of a role's ready and draining workers.

        A draining worker's handoffs would be cut off if its peers forgot it.
        """
        slots = (slot for slot in self.slots if slot.status.role == role)
        return [slot for slot in slots if slot.status.state in ("ready", "draining")]

    def for_storing(self) -> "PoolState":
        """Leave out long lists of pairs, which the next controller gets from the workers."""
        slots = [
            replace(slot, status=with_pairs(slot.status, lambda _: []))
            if len(slot.status.pairs) > _MOST_STORED_PAIRS
            else slot
            for slot in self.slots
        ]
        return replace(self, slots=slots)

    def surplus(self, sizes: Sizes) -> list[Slot]:
        """Return the slots beyond `sizes`, choosing first the unready and then the newest."""
        pools = {r: sorted(self.pool(r), key=lambda s: (s.settled, -s.index)) for r in ROLES}
        return [s for role, pool in pools.items() for s in pool[: max(0, len(pool) - sizes[role])]]

    def switchable(self, sizes: Sizes, builds: dict[Role, str]) -> list[Slot]:
        """Return the surplus slots whose workers can join the other pool without a restart."""
        lacking = max(sizes[role] - len(self.pool(role)) for role in ROLES)
        return [
            slot
            for slot in self.surplus(sizes)
            if slot.status.state in ("ready", "draining")
            and slot.pending_action != "replace"
            and slot.build == builds[other(slot.role)]
            and slot.status.kernels.get("drafts") != STORES_ONLY
        ][: max(0, lacking)]

    def resize(self, sizes: Sizes, builds: dict[Role, str]) -> None:
        switching = self.switchable(sizes, builds)
        for slot in self.surplus(sizes):
            if slot in switching:
                role = other(slot.role)
                slot.role, slot.index, slot.pending_action = role, self._free_index(role), "switch"
            else:
                slot.pending_action = "leave"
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

    def assign_local_ranks(self, slot: Slot, nodes: list[str]) -> None:
        """Number a worker's ranks on their nodes. A replacement there keeps the same GPUs."""
        if [node for node, _ in slot.local_ranks] == nodes:
            return
        slot.local_ranks = []
        for node in nodes:
            taken = {local_rank for each in self.slots for local_rank in each.local_ranks}
            free = next(n for n in itertools.count() if (node, n) not in taken)
            slot.local_ranks.append((node, free))

    def _sort(self) -> None:
        self.slots.sort(key=lambda slot: (ROLES.index(slot.role), slot.index))

    def _free_index(self, role: Role) -> int:
        taken = {slot.index for slot in self.slots if slot.role == role}
        return next(index for index in itertools.count() if index not in taken)


def other(role: Role) -> Role:
    return "decode" if role == "prefill" else "prefill"


def new_status(role: Role, index: int) -> WorkerStatus:
    """Return the status of a worker that is about to start, with a new id."""
    worker_id = f"{role}-{index}-{secrets.token_hex(4)}"
    return WorkerStatus(id=worker_id, role=role, state="starting", detail=STARTING)


def build_digest(config: ClusterConfig, role: Role, secret: str) -> str:
    """Return a digest of every setting that a worker starts with, except its role."""
    pool = replace(config.pool(role), workers=0, min_workers=None, max_workers=None)
    worker = replace(config.worker("", role, "", folder=config.model), role="decode")
    if worker.limits_by_role:  # The limits of both roles then stand in for its own.
        own = dict.fromkeys(BatchLimits.__struct_fields__)
        pool, worker = replace(pool, **own), replace(worker, engine=replace(worker.engine, **own))
    if worker.reuse == ReuseConfig():  # Earlier releases had no such settings in their digests.
        worker = replace(worker, reuse=msgspec.UNSET)
    pool = replace(pool, kv_offloading_size=msgspec.UNSET)  # It is among the worker's settings.
    pool = replace(pool, ranks_per_node=pool.ranks_per_node or msgspec.UNSET)
    settings = [pool, worker, config.revision, config.log_format, secret, version()]
    if config.tokenizer_revision:
        settings.append(config.tokenizer_revision)
    return hashlib.sha256(msgspec.json.encode(settings, order="deterministic")).hexdigest()
