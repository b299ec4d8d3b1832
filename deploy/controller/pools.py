"""Decides the pools' sizes, which workers leave or are replaced, and each rank's memory."""

import logging
from collections.abc import Callable
from typing import Literal, cast

import msgspec
from msgspec.structs import replace

from deploy.controller import placement
from deploy.controller.budgets import DeviceInfo, check_host_fits, fix_budgets, warn_of_sharing
from deploy.controller.placement import GroupSpec, Resources, Sizes
from deploy.controller.pool_state import PoolState, Slot, build_digest, other
from deploy.runtime.messages import PeerStatus
from protocol.admin import Accepted, Drain
from protocol.cluster import ROLES, ClusterConfig
from protocol.config import BatchLimits, Role
from protocol.errors import ConfigError
from protocol.group import find_worker
from protocol.status import WorkerStatus
from protocol.wire import PROTOCOL_VERSION

# This maps each live node's id to its address and resources.
Nodes = dict[str, tuple[str, Resources]]
# Ray has no room for an unplaced worker. A measuring one has yet to report its free memory.
Stage = Literal["unplaced", "measuring"]

log = logging.getLogger(__name__)


def why_no_switch(config: ClusterConfig) -> str:
    if not (obstacles := config.obstacles_to_switching()):
        return ""
    only_limits = {*obstacles} <= {*BatchLimits.__struct_fields__}
    hint = ". --switchable would allow it" if only_limits else ""
    return f"no worker can switch roles, since the pools differ in {', '.join(obstacles)}{hint}"


class Pools:
    """Makes every decision about the slots, and does no I/O.

    Commands and the autoscaler call `scale` and `drain`. Supervisors report what became of their
    workers through the `on_` methods, and carry out each slot's `pending_action`.
    """

    def __init__(
        self,
        config: ClusterConfig,
        secret: str,
        state: PoolState,
        nodes: Callable[[], Nodes],
        persistent: bool = False,
    ) -> None:
        self.persistent = persistent  # If so, workers outlive the command that started them.
        self.config, self.secret, self.state, self._nodes = config, secret, state, nodes
        self.builds = {role: build_digest(config, role, secret) for role in ROLES}
        self._stages: dict[Slot, Stage | None] = {}
        self._measured: dict[Slot, list[DeviceInfo]] = {}  # These slots wait for their budgets.
        self._as_peer: dict[Slot, tuple[tuple[str, str], msgspec.Raw]] = {}

    def follow_settings(self) -> None:
        """Apply the configured sizes. A size set by `scale` holds until the settings change."""
        state, sizes = self.state, self.state.sizes()
        for role in ROLES:
            pool = self.config.pool(role)
            if state.configured.get(role) != pool.workers:
                sizes[role] = state.configured[role] = pool.workers
            sizes[role] = max(sizes[role], pool.min_workers or 0)
            sizes[role] = min(sizes[role], pool.max_workers or sizes[role])
        if not state.slots or any(map(self.is_outdated, state.slots)):
            state.gpu_reservation = placement.gpu_reservation(self.config, sizes, self._usable())
        state.resize(sizes, self.builds)

    def request(self, role: Role) -> GroupSpec:
        # A pool that ran on GPUs waits for more. Where Ray sees none, torch may still find some.
        seen = any("GPU" in resources for _, resources in self._nodes().values()) or any(
            "GPU" in slot.request.bundle for slot in self.state.slots if slot.request
        )
        due = placement.may_grow(self.config, role) or self.config.pool(role).ray_resource
        on_gpus = seen or (due and self.config.device == "cuda")
        gpu = self.state.gpu_reservation if on_gpus else 0
        return placement.request(self.config.pool(role), gpu, self._usable(), self._cordoned())

    def peers_of(self, slot: Slot) -> list[Slot]:
        """Return those that a slot's worker may pair with. None has another protocol version."""
        role = slot.identity[0]
        peers = self.state.serving(other(role))
        if slot.status.min_fetch_tokens is not None:
            peers += self.state.serving(role)
        return [peer for peer in peers if peer.status.may_speak(slot.status.protocol)]

    def as_peer(self, slot: Slot) -> WorkerStatus:
        """Return what a worker's peers are told of it. That is encoded once for all of them."""
        key, known = (slot.status.id, slot.status.state), self._as_peer.get(slot)
        if not known or known[0] != key:
            encoded = msgspec.msgpack.encode(PeerStatus.of(slot.status))
            known = self._as_peer[slot] = key, msgspec.Raw(encoded)
        return cast(WorkerStatus, known[1])

    def check_placeable(self, sizes: Sizes) -> None:
        fixed = [role for role in ROLES if not placement.may_grow(self.config, role)]
        try:
            placement.check_fits({r: self.request(r) for r in fixed}, sizes, self._usable())
        except ConfigError as error:
            hint = ". If Ray's autoscaler can add nodes, say how far with --max-workers"
            raise ConfigError(f"{error}{hint if self.config.ray_address else ''}") from None

    def scale(self, sizes: Sizes) -> Accepted:
        pools = {role: replace(getattr(self.config, role), workers=sizes[role]) for role in ROLES}
        replace(self.config, **pools).__post_init__()  # This checks the same bounds as at start-up.
        before = self.state.sizes()
        switching = self.state.switchable(sizes, self.builds)
        growing = [role for role in ROLES if sizes[role] > before[role]]
        added = {role: sizes[role] - before[role] - len(switching) for role in growing}
        leaving = [slot for slot in self.state.surplus(sizes) if slot not in switching]
        if any(added.values()):
            self._check_memory(added, leaving)
            self.check_placeable(sizes)
        notes = [f"{slot.status.id} switches to {growing[0]}" for slot in switching]
        notes += [f"{slot.status.id} leaves" for slot in leaving]
        notes += [f"{n} more for {role} start" for role, n in added.items() if n]
        if leaving and any(added.values()) and (why_not := why_no_switch(self.config)):
            notes.append(why_not)
        self.state.resize(sizes, self.builds)
        for note in notes:
            log.info("scaling to %d prefill and %d decode: %s", *sizes.values(), note)
        return Accepted(sizes=sizes, notes=notes)

    def drain(self, command: Drain) -> Accepted:
        if (command.worker is None) == (command.node is None):
            raise ConfigError("name either a worker or a --node")
        if command.node is None:
            return self._drain_worker(command)
        nodes = [node for node, (address, _) in self._nodes().items() if address == command.node]
        if not nodes:
            known = ", ".join(sorted({address for address, _ in self._nodes().values()}))
            raise ConfigError(f"Ray has no node at {command.node}, only at {known}")
        if not self.config.ray_address:
            raise ConfigError("this cluster has a single node: drain a worker by its id instead")
        others = [node for node in self._cordoned() if node not in nodes]
        self.state.cordoned = others if command.undo else others + nodes
        note = f"{command.node} takes {'workers again' if command.undo else 'no more workers'}"
        log.info(note)
        placed = [s for s in self.state.slots if s.group and not self.is_unplaced(s)]
        there = [] if command.undo else [s for s in placed if s.nodes.intersection(nodes)]
        for slot in there:
            slot.awaits_successor = False  # Its node may be about to shut down.
            if not slot.leaving:
                slot.pending_action = "leave"
                self.state.add(slot.role)
        draining = [slot.status.id for slot in there]
        return Accepted(sizes=self.state.sizes(), draining=draining, notes=[note])

    def renew_one(self) -> bool:
        """Begin to replace workers whose settings are outdated, and return whether any was marked.

        A worker that is still starting is replaced at once. Ready ones are replaced one at a time,
        and only while all others are ready. Those of another protocol version go together, since
        they serve no router of this one.
        """
        outdated = list(filter(self.is_outdated, self.state.slots))
        if outdated and all(slot.settled for slot in self.state.slots):
            foreign = [slot for slot in outdated if not slot.status.may_speak(PROTOCOL_VERSION)]
            for slot in foreign or outdated[:1]:
                self._retire(slot)
                log.info("%s has other settings or another version, and is renewed", slot.status.id)
            return True
        starting = [s for s in outdated if s.status.state == "starting" and not s.pending_action]
        for slot in starting:
            slot.pending_action = "replace"
        return bool(starting)

    def end_unified(self) -> bool:
        """Leave unified mode once a prefill worker has a verified pair. Return whether it did."""
        pairs = (pair for slot in self.state.pool("prefill") for pair in slot.status.pairs)
        if ends := self.state.unified and any(pair.healthy for pair in pairs):
            self.state.unified = False
        return ends

    def mark_started(self) -> None:
        self.state.started = True

    def on_stage(self, slot: Slot, stage: Stage | None) -> None:
        """Note how far a slot's new worker has come. With None, nobody has to wait for it."""
        self._stages[slot] = stage
        self._measured.pop(slot, None)

    def on_reserving(self, slot: Slot) -> None:
        """Forget the slot's budgets if its next worker has other settings than its last."""
        if slot.build != self.builds[slot.role]:
            slot.budgets = []

    def on_placed(self, slot: Slot, nodes: list[str]) -> None:
        self.on_stage(slot, "measuring")
        self.state.assign_local_ranks(slot, nodes)

    def on_measured(self, slot: Slot, devices: list[DeviceInfo]) -> None:
        """Give a worker its budgets if that is possible yet. Until then, repeat the call."""
        self.on_stage(slot, None)
        slot.budgets, self._measured[slot] = [], devices
        self._grant_budgets(slot)

    def on_status(self, slot: Slot, status: WorkerStatus) -> None:
        """Update a slot's pending action from a report, before that becomes `slot.status`."""
        if slot.completes_switch(status):
            if slot.pending_action == "switch" and status.role == slot.role:
                slot.pending_action = None
        elif status.state == "draining":  # A worker also drains by itself, after SIGTERM.
            slot.pending_action, slot.awaits_successor = slot.pending_action or "replace", False
        if slot.awaits_successor and self.is_relieved(slot):
            slot.awaits_successor = False

    def on_dismissed(self, slot: Slot) -> bool:
        """Carry out the pending action of a slot whose worker is gone. Return whether it stays."""
        if not slot.leaving:
            slot.pending_action = None
            return True
        self.state.slots.remove(slot)
        self._stages.pop(slot, None)
        self._measured.pop(slot, None)
        self._as_peer.pop(slot, None)
        return False

    def is_unplaced(self, slot: Slot) -> bool:
        return self._stages.get(slot) == "unplaced"

    def is_outdated(self, slot: Slot) -> bool:
        same_build = slot.build == self.builds[slot.identity[0]]
        return bool(slot.group) and not (same_build and slot.status.may_speak(PROTOCOL_VERSION))

    def is_relieved(self, slot: Slot) -> bool:
        """Return whether a pool's last worker may drain: its successor is ready or not coming."""
        successors = self.state.pool(slot.role)
        if any(each.status.state == "ready" for each in successors):
            return True
        # If Ray may add a node, the worker waits until a successor's wait for that node times out.
        patient = placement.may_grow(self.config, slot.role)
        return all(
            (self.is_unplaced(each) and (each.restarts or not patient))
            # An outdated worker stays for as long as the new settings fail.
            or (each.status.state == "failed" and not self.is_outdated(slot))
            for each in successors
        )

    def _grant_budgets(self, asker: Slot) -> None:
        """Give out budgets on the asker's nodes, once every worker that starts there has measured.

        Workers that are not placed yet might land there, so they are waited for too. A slow
        download on one node holds up no other node.
        """
        near = [s for s in self._measured if s.nodes & asker.nodes]
        nodes = {node for slot in near for node in slot.nodes}
        measuring = (slot for slot, stage in self._stages.items() if stage == "measuring")
        if any(s.nodes & nodes or not s.local_ranks for s in measuring):
            return
        ranks = [(self.config.pool(s.role), device) for s in near for device in self._measured[s]]
        # Ray gives a whole GPU to one rank, so another's budget there is that of a dead worker.
        cards = {device.key for s in near if s.reserves_gpus for device in self._measured[s]}
        for slot in self.state.slots:
            if slot.reserves_gpus and any(b.device.key in cards for b in slot.budgets):
                slot.budgets = []
        held = [budget for slot in self.state.slots for budget in slot.budgets]
        budgets = fix_budgets(ranks, held)
        warn_of_sharing(budgets, held)
        for slot in near:
            count = len(self._measured.pop(slot))
            slot.budgets, budgets = budgets[:count], budgets[count:]

    def _drain_worker(self, command: Drain) -> Accepted:
        if command.undo:
            raise ConfigError("--undo is for a --node: a drained worker is replaced")
        ids = {slot.status.id: slot for slot in self.state.slots}
        slot = ids[find_worker(command.worker or "", [s.status for s in ids.values()]).id]
        if not slot.pending_action:
            self._retire(slot)
        note = f"it is the last ready {slot.role} worker, and serves until its successor can"
        notes = [note] if slot.awaits_successor else []
        return Accepted(sizes=self.state.sizes(), draining=[slot.status.id], notes=notes)

    def _retire(self, slot: Slot) -> None:
        """Replace a slot's worker. A pool's last ready one first gets a successor, if there is
        room.
        """
        ready = [each for each in self.state.pool(slot.role) if each.settled]
        if ready == [slot] and self.config.max_surge and self._has_room_for_one_more(slot.role):
            slot.pending_action, slot.awaits_successor = "leave", True
            self.state.add(slot.role)
        else:
            slot.pending_action = "replace"

    def _has_room_for_one_more(self, role: Role) -> bool:
        sizes = self.state.sizes()
        sizes[role] += 1
        if placement.may_grow(self.config, role):
            return sizes[role] <= (self.config.pool(role).max_workers or 0)
        try:
            self.check_placeable(sizes)
            devices = self._check_memory({role: 1}, [])
        except ConfigError:
            return False
        # A successor that shared a GPU would keep its small budget for good.
        cards = {b.device.key for s in self.state.slots for b in s.budgets}
        return not any(device.gpu is not None and device.key in cards for device in devices)

    def _check_memory(self, added: Sizes, leaving: list[Slot]) -> list[DeviceInfo]:
        """Refuse new workers that would not fit in memory, and return the devices they would use.

        Those are known beforehand only on a single host, so a joined Ray cluster is not checked.
        """
        if self.config.ray_address:
            return []
        ranks = {role: n * self.config.pool(role).ranks for role, n in added.items()}
        tiers = {role: self.config.pool(role).kv_offloading_size or 0.0 for role in ROLES}
        freed = sum(tiers[slot.role] for slot in leaving)
        check_host_fits(sum(ranks.values()), sum(n * tiers[r] for r, n in added.items()) - freed)
        pools = [self.config.pool(role) for role, n in ranks.items() for _ in range(n)]
        staying = [s for s in self.state.slots if s not in leaving and not s.leaving]
        held = [budget for slot in staying for budget in slot.budgets]
        if not held:
            return []
        taken = {n for slot in staying for _, n in slot.local_ranks}
        free = [n for n in range(len(taken) + len(pools)) if n not in taken]
        like = held[0].device
        devices = [replace(like, gpu=None if like.gpu is None else n % like.gpus) for n in free]
        fix_budgets(list(zip(pools, devices, strict=False)), held)
        return devices[: len(pools)]

    def _cordoned(self) -> list[str]:
        return [node for node in self._nodes() if node in self.state.cordoned]

    def _usable(self) -> list[Resources]:
        nodes = self._nodes().items()
        return [resources for node, (_, resources) in nodes if node not in self.state.cordoned]
