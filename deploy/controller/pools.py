"""Decides what the pools may become: their sizes, who leaves, and everyone's memory."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from deploy.controller import placement
from deploy.controller.budgets import Site, check_host_fits, fix_budgets, warn_of_sharing
from deploy.controller.placement import Request, Resources, Sizes
from deploy.controller.pool_state import PoolState, Slot, build_of
from protocol.admin import Accepted, Drain
from protocol.cluster import ROLES, ClusterConfig
from protocol.config import BatchLimits, Role
from protocol.errors import ConfigError

# The live nodes by their ids, each with its address and resources.
Nodes = dict[str, tuple[str, Resources]]

log = logging.getLogger(__name__)


def why_no_switch(config: ClusterConfig) -> str:
    if not (obstacles := config.obstacles_to_switching()):
        return ""
    hint = (
        ". --switchable would allow it" if {*obstacles} <= {*BatchLimits.__struct_fields__} else ""
    )
    return f"no worker can switch roles, since the pools differ in {', '.join(obstacles)}{hint}"


class Pools:
    def __init__(
        self,
        config: ClusterConfig,
        secret: str,
        pool_state: PoolState,
        nodes: Callable[[], Nodes],
        persistent: bool = False,
    ) -> None:
        self.persistent = persistent  # whether the workers outlive the command that started them
        self.config, self.secret, self.pool_state, self._nodes = config, secret, pool_state, nodes
        self.builds = {role: build_of(config, role, secret) for role in ROLES}
        self.measuring: set[Slot] = set()
        self.measured: dict[Slot, list[Site]] = {}  # and without a budget
        self.unplaced: set[Slot] = set()  # Ray has no room for them now

    def follow_settings(self) -> None:
        """A size that was scaled holds until the settings name another."""
        pool_state, sizes = self.pool_state, self.pool_state.sizes()
        for role in ROLES:
            pool = self.config.pool(role)
            if pool_state.configured.get(role) != pool.workers:
                sizes[role] = pool_state.configured[role] = pool.workers
            sizes[role] = max(sizes[role], pool.min_workers or 0)
            sizes[role] = min(sizes[role], pool.max_workers or sizes[role])
        if not pool_state.slots or any(map(self.is_outdated, pool_state.slots)):
            pool_state.gpu_reservation = placement.gpu_reservation(
                self.config, sizes, self._usable()
            )
        pool_state.resize(sizes, self.builds)

    def request(self, role: Role) -> Request:
        avoid = [node for node in self._nodes() if node in self.pool_state.cordoned]
        # A pool that ran on GPUs waits for more. Where Ray sees none, torch may still find some.
        seen = any("GPU" in resources for _, resources in self._nodes().values()) or any(
            "GPU" in slot.request.bundle for slot in self.pool_state.slots if slot.request
        )
        due = placement.may_grow(self.config, role) or self.config.pool(role).ray_resource
        on_gpus = seen or (due and self.config.device == "cuda")
        gpu = self.pool_state.gpu_reservation if on_gpus else 0
        return placement.request(self.config.pool(role), gpu, self._usable(), avoid)

    def check_placeable(self, sizes: Sizes) -> None:
        fixed = [role for role in ROLES if not placement.may_grow(self.config, role)]
        try:
            placement.check_fits(
                {role: self.request(role) for role in fixed}, sizes, self._usable()
            )
        except ConfigError as error:
            hint = ". If Ray's autoscaler can add nodes, say how far with --max-workers"
            raise ConfigError(f"{error}{hint if self.config.ray_address else ''}") from None

    def scale(self, sizes: Sizes) -> Accepted:
        pools = {role: replace(getattr(self.config, role), workers=sizes[role]) for role in ROLES}
        replace(self.config, **pools).__post_init__()  # the same bounds as at start-up
        before = self.pool_state.sizes()
        switching = self.pool_state.switchable(sizes, self.builds)
        growing = [role for role in ROLES if sizes[role] > before[role]]
        added = {role: sizes[role] - before[role] - len(switching) for role in growing}
        leaving = [slot for slot in self.pool_state.surplus(sizes) if slot not in switching]
        if any(added.values()):
            self._check_memory(added, leaving)
            self.check_placeable(sizes)
        notes = [f"{slot.status.id} switches to {growing[0]}" for slot in switching]
        notes += [f"{slot.status.id} leaves" for slot in leaving]
        notes += [f"{n} more for {role} start" for role, n in added.items() if n]
        if leaving and any(added.values()) and (why_not := why_no_switch(self.config)):
            notes.append(why_not)
        self.pool_state.resize(sizes, self.builds)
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
        others = [node for node in self._nodes() if node in self.pool_state.cordoned]
        others = [node for node in others if node not in nodes]
        self.pool_state.cordoned = others if command.undo else others + nodes
        note = f"{command.node} takes {'workers again' if command.undo else 'no more workers'}"
        log.info(note)
        there = [s for s in self.pool_state.slots if s.nodes.intersection(nodes)]
        there = [slot for slot in there if slot.group and slot not in self.unplaced]
        for slot in [] if command.undo else there:
            slot.awaits_successor = False  # its node may be about to end
            if slot.fate != "leave":
                slot.fate = "leave"
                self.pool_state.add(slot.role)
        draining = [] if command.undo else [slot.status.id for slot in there]
        return Accepted(sizes=self.pool_state.sizes(), draining=draining, notes=[note])

    def renew_one(self) -> None:
        """Replaces a worker that was started with other settings, once all is well."""
        slots = self.pool_state.slots
        for slot in filter(self.is_outdated, slots):
            if slot.status.state == "starting" and not slot.fate:
                slot.fate = "replace"
        if all(slot.status.state == "ready" and not slot.fate for slot in slots):
            for slot in list(filter(self.is_outdated, slots))[:1]:
                log.info("%s has other settings or another version, and is renewed", slot.status.id)
                self._retire(slot)

    def is_outdated(self, slot: Slot) -> bool:
        return bool(slot.group) and slot.build != self.builds[slot.named[0]]

    def is_relieved(self, slot: Slot) -> bool:
        """Whether the last of a pool has a successor, or waits for one in vain."""
        successors = self.pool_state.pool(slot.role)
        if any(other.status.state == "ready" for other in successors):
            return True
        patient = placement.may_grow(self.config, slot.role)  # until a wait for a node times out
        return all(
            (other in self.unplaced and (other.restarts or not patient))
            # An outdated worker stays for as long as the new settings fail.
            or (other.status.state == "failed" and not self.is_outdated(slot))
            for other in successors
        )

    def grant_budgets(self, asker: Slot) -> None:
        """Nobody loads until all who are starting on its nodes, or may land there, have measured.

        A slow download on one node thus holds up no other.
        """
        near = [s for s in self.measured if s.nodes & asker.nodes]
        nodes = {node for slot in near for node in slot.nodes}
        if any(s.nodes & nodes or not s.seats for s in self.measuring):
            return
        ranks = [(self.config.pool(s.role), site) for s in near for site in self.measured[s]]
        # Ray gives a whole GPU to one rank, so another's budget there is that of a dead worker.
        cards = {site.device for s in near if s.reserves_gpus for site in self.measured[s]}
        for slot in self.pool_state.slots:
            if slot.reserves_gpus and any(b.site.device in cards for b in slot.budgets):
                slot.budgets = []
        held = [budget for slot in self.pool_state.slots for budget in slot.budgets]
        budgets = fix_budgets(ranks, held)
        warn_of_sharing(budgets, held)
        for slot in near:
            count = len(self.measured.pop(slot))
            slot.budgets, budgets = budgets[:count], budgets[count:]

    def _drain_worker(self, command: Drain) -> Accepted:
        if command.undo:
            raise ConfigError("--undo is for a --node: a drained worker is replaced")
        ids = {slot.status.id: slot for slot in self.pool_state.slots}
        if command.worker not in ids:
            raise ConfigError(f"there is no worker {command.worker}, only {', '.join(ids)}")
        slot = ids[command.worker]
        if not slot.fate:
            self._retire(slot)
        notes = []
        if slot.awaits_successor:
            notes = [f"it is the last ready {slot.role} worker, and serves until its successor can"]
        return Accepted(sizes=self.pool_state.sizes(), draining=[slot.status.id], notes=notes)

    def _retire(self, slot: Slot) -> None:
        ready = [
            s for s in self.pool_state.pool(slot.role) if s.status.state == "ready" and not s.fate
        ]
        if ready == [slot] and self._has_room_for_one_more(slot.role):
            slot.fate, slot.awaits_successor = "leave", True
            self.pool_state.add(slot.role)
        else:
            slot.fate = "replace"

    def _has_room_for_one_more(self, role: Role) -> bool:
        sizes = self.pool_state.sizes()
        sizes[role] += 1
        if placement.may_grow(self.config, role):
            return sizes[role] <= (self.config.pool(role).max_workers or 0)
        try:
            self.check_placeable(sizes)
            sites = self._check_memory({role: 1}, [])
        except ConfigError:
            return False
        # A successor that shared a card would keep its small budget for good.
        cards = {b.site.device for s in self.pool_state.slots for b in s.budgets}
        return not any(site.gpu is not None and site.device in cards for site in sites)

    def _check_memory(self, added: Sizes, leaving: list[Slot]) -> list[Site]:
        """On a single host, where new ranks land is known before they start. Returns that."""
        if self.config.ray_address:
            return []
        ranks = {role: n * self.config.pool(role).ranks for role, n in added.items()}
        check_host_fits(sum(ranks.values()))
        pools = [self.config.pool(role) for role, n in ranks.items() for _ in range(n)]
        staying = [s for s in self.pool_state.slots if s not in leaving and s.fate != "leave"]
        held = [budget for slot in staying for budget in slot.budgets]
        if not held:
            return []
        taken = {seat for slot in staying for _, seat in slot.seats}
        seats = [seat for seat in range(len(taken) + len(pools)) if seat not in taken]
        like = held[0].site
        sites = [
            replace(like, gpu=None if like.gpu is None else seat % like.gpus) for seat in seats
        ]
        fix_budgets(list(zip(pools, sites, strict=False)), held)
        return sites[: len(pools)]

    def _usable(self) -> list[Resources]:
        nodes = self._nodes().items()
        return [resources for node, (_, resources) in nodes if node not in self.pool_state.cordoned]
