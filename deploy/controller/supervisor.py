"""Keeps one slot filled: starts its worker, watches it, drains it and replaces it.

A worker is judged by its own ranks, and never by a peer. If one rank fails, all are replaced.

- A rank that ends or raises an error is noticed at the next poll, five times a second. An error
  waits up to 10 s for a rank that does not answer, whose end may be the cause.
- A stopped rank gets 10 s, or `--worker-stall-timeout-s` if that is less.
- A loop that does not turn gets `--worker-stall-timeout-s`. It turns after every step, and when
  idle, so load does not count.
- A starting worker gets `--startup-stall-timeout-s` without progress. Each tensor, CUDA graph and
  warm-up step counts, so a load may take any time. A rank may load for an hour after another has
  finished.
- A lost node is left to Ray's health checks. Routers notice it sooner, by heartbeats.

Time in which the controller or Ray's head stalls does not count against a worker. The replacement
gets a new id, and its predecessor's memory budget if it lands on the same device. The pause before
it doubles from 0.5 s to 30 s, and starts again after a minute of health.
"""

import asyncio
import logging
import random
import time
import zlib
from collections.abc import Callable

from msgspec.structs import replace

from deploy.controller import placement
from deploy.controller.bundle import Incident
from deploy.controller.pool_state import Slot, new_status
from deploy.controller.pools import Pools
from deploy.controller.watchdog import Watchdog, WorkerFailedError, WorkerLostError, check_alive
from deploy.runtime import messages
from deploy.runtime.messages import STARTING, Assignment, DesiredState, ProcessStatus, RankStatus
from deploy.runtime.reports import read_reports
from deploy.runtime.worker_group import WorkerGroup
from protocol.errors import ConfigError, KvferryError
from protocol.group import combine
from protocol.kv_transfer.adoption import URGENT_AFTER_SHARE
from protocol.status import WorkerStatus
from protocol.wire import PROTOCOL_VERSION
from router.version import version

POLL_S = 0.2
# Settled workers share this many polls a second, and so do the others. That bounds the cost of a
# large cluster, whose statuses are older in return.
_POLLS_PER_S = 16
_POLL_BATCH_S = 0.5
_PENDING_POLL_S = 1.5
_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0
_STABLE_AFTER_S = 60.0  # A worker that stays ready this long clears its slot's back-off.
_STARTUP_ATTEMPTS = 3
_PLACEMENT_S = 3.0  # Ray places a group in less time than this, if it has room.
# This gives every router time to hear of a drain, and its earlier requests time to arrive.
_NOTICE_S = 1.5
_MOVING_S = 5.0  # Routers get this long to move the requests that outlast the grace period.

log = logging.getLogger(__name__)


class WorkerSupervisor:
    """Runs the life cycle of one slot's workers. It reports events to `Pools`, which decides."""

    def __init__(
        self,
        slot: Slot,
        pools: Pools,
        save: Callable[[], None],
        on_incident: Callable[[Incident], None],
    ) -> None:
        self.slot, self._pools, self._config = slot, pools, pools.config
        self._save, self._on_incident = save, on_incident
        self.group: WorkerGroup | None = None
        # If set, this is why the cluster's first start-up should be given up.
        self.fatal_error = ""
        self.heard = asyncio.Event()
        self._failures = 0
        self._begin()

    async def run(self) -> None:
        """Return when the slot has left its pool."""
        slot = self.slot
        while True:
            try:
                await self._supervise()
            except KvferryError as error:
                await self._recover(error)
            await self.dismiss()
            if not self._pools.on_dismissed(slot):
                return
            slot.status = new_status(slot.role, slot.index)
            slot.identity = slot.role, slot.status.id
            self._begin()

    async def dismiss(self) -> None:
        if self.group:
            await self.group.remove(gently=bool(self._reports))
        self.group, self.slot.group = None, ""

    def _begin(self) -> None:
        self._watchdog = Watchdog(self._config)
        self._reports: list[RankStatus] = []
        self._reserved_at = time.monotonic()
        self._drain_began: float | None = None
        self._publish(self.slot.status)
        if not self.slot.group:
            self._pools.on_stage(self.slot, "measuring")

    async def _supervise(self) -> None:
        """Return when the worker has drained or is not needed, and raise if it fails."""
        slot = self.slot
        if (slot.group and not self._adopt()) or slot.status.state == "failed":
            return
        while not (slot.pending_action and slot.status.state == "starting"):
            if self.group and self.group.started:
                await self._poll(self.group)
                if self._has_drained() and not self._switch():
                    log.info("%s has drained, and stops", slot.status.id)
                    return
            else:
                await self._place()
            if self._reports or slot.status.state == "starting":
                self.heard.set()
            self._watchdog.pause_s = self._pause_s()
            await asyncio.sleep(self._watchdog.pause_s)

    def _pause_s(self) -> float:
        settled = self.slot.settled
        alike = sum(slot.settled == settled for slot in self._pools.state.slots)
        if settled and not self._reports:  # It was just adopted, and routers wait for its pairs.
            return POLL_S
        # Polling a pending group calls Ray's head and blocks the event loop, so it is rare.
        least = _PENDING_POLL_S if self._pools.is_unplaced(self.slot) else POLL_S
        pause = max(least, alike / _POLLS_PER_S)
        if pause < 4 * _POLL_BATCH_S:
            return pause
        # Polls go in small batches. Single ones would each wake Ray's threads, and all at once
        # would give routers one long message.
        pause *= random.uniform(0.75, 1.25)
        return pause - (time.monotonic() + pause) % _POLL_BATCH_S

    def _adopt(self) -> bool:
        slot = self.slot
        assert slot.request
        self.group = WorkerGroup(slot.group, slot.request)
        if self.group.adopt():
            log.info("adopted %s", slot.status.id)
            return True
        if slot.status.state in ("ready", "draining"):
            raise WorkerLostError(f"its process died ({messages.VANISHED})")
        return False

    async def _place(self) -> None:
        slot, pools = self.slot, self._pools
        self._watchdog.check_start(slot.status.detail, slot.status.detail)
        request = pools.request(slot.role)
        if self.group and request != slot.request:  # Nodes have joined, or were cordoned.
            await self.dismiss()
        if not self.group:
            exclusive = request.reserves_gpus or self._config.pool(slot.role).ray_resource
            leavers = (s for s in pools.state.slots if s.leaving and s is not slot)
            if not (exclusive or slot.budgets) and any(not s.awaits_successor for s in leavers):
                self._watchdog.extend_deadline()
                pools.on_stage(slot, None)
                return self._say("waiting for the memory of the workers that leave")
            pools.on_reserving(slot)
            slot.group, slot.request, slot.build = slot.status.id, request, pools.builds[slot.role]
            # The state is saved first, so that Ray never holds a group that the next controller
            # would not know of.
            self._save()
            self.group, self._reserved_at = WorkerGroup(slot.group, request), time.monotonic()
            self.group.reserve(pools.persistent)
        if nodes := self.group.nodes():
            self._start(self.group, nodes)
        elif time.monotonic() - self._reserved_at > _PLACEMENT_S:
            pools.on_stage(slot, "unplaced")
            self._say(f"waiting for Ray to find or add a node with {placement.describe(request)}")
        return None

    def _start(self, group: WorkerGroup, nodes: list[str]) -> None:
        slot, pools = self.slot, self._pools
        pools.on_placed(slot, nodes)
        self._say(STARTING)
        self._save()
        assignments = [
            Assignment(
                worker_id=slot.status.id,
                role=slot.role,
                rank=rank,
                local_rank=None if slot.reserves_gpus else local_rank,
                config=self._config,
                secret=pools.secret,
                version=version(),
            )
            for rank, (_, local_rank) in enumerate(slot.local_ranks)
        ]
        group.start(assignments, self._config.pool(slot.role).env)

    async def _poll(self, group: WorkerGroup) -> None:
        slot = self.slot
        processes = await self._tell(group)
        check_alive(processes, self._config)
        if not (reports := read_reports([each.report for each in processes], self._reports)):
            if slot.status.state == "starting":
                return self._watchdog.check_start(STARTING, STARTING)
            return self._watchdog.check_turns([-1] * len(processes))
        self._reports = reports
        ranks = [report.status for report in self._reports]
        status = combine(ranks)
        if status.state == "failed":
            states = [rank.state for rank in ranks]
            if not status.fatal and self._watchdog.awaits_cause(processes, states):
                return None
            raise (ConfigError if status.fatal else WorkerFailedError)(status.detail)
        if status.state == "starting":
            _check_protocol(ranks)
            stages = [rank.detail for rank in ranks]  # Ranks that are done wait for the slowest.
            self._watchdog.check_start(stages, " or ".join(filter(None, dict.fromkeys(stages))))
        else:
            self._watchdog.check_turns([rank.turns for rank in ranks])
            if self._watchdog.ready_s > _STABLE_AFTER_S:
                self._failures = 0
        before = slot.status
        self._follow_status(status)
        if status.state == "starting":
            self._find_budgets()
        if (before.id, before.state) != (slot.status.id, slot.status.state):
            self._save()
        return None

    async def _tell(self, group: WorkerGroup) -> list[ProcessStatus]:
        slot, reports, desired = self.slot, self._reports, self._desired_state()
        assert slot.request
        # The ranks that send no digest are those of earlier releases, whose actors cannot relay.
        if len(reports) > 1 and reports[0].pairs_digest and slot.status.state != "starting":
            return await group.tell_all(desired)
        if reports and all(report.device for report in reports) and slot.budgets:
            return await group.tell([replace(desired, budget=budget) for budget in slot.budgets])
        return await group.tell([desired] * slot.request.ranks)

    def _desired_state(self) -> DesiredState:
        """Return what is asked of every rank, with the peers only if some rank lacks them."""
        slot, (role, worker_id), reports = self.slot, self.slot.identity, self._reports
        settled = slot.status.id == worker_id and slot.status.state != "starting"
        peers = self._pools.peers_of(slot)
        digest = zlib.crc32(" ".join([worker_id, *(peer.status.id for peer in peers)]).encode())
        behind = settled and any(report.peers_digest != digest for report in reports)
        drain = settled and bool(self._drain_began)
        drained_s, grace_s = self._drained_for(), self._config.drain_grace_s
        return DesiredState(
            worker_id=worker_id,
            role=role,
            rendezvous=reports[0].rendezvous if reports else "",
            drain=drain,
            evacuate=drain and drained_s < grace_s + _NOTICE_S,
            evacuation_is_urgent=drained_s > URGENT_AFTER_SHARE * grace_s,
            peers=[*map(self._pools.as_peer, peers)] if behind else None,
            peers_digest=digest,
            known_pairs=[*{report.pairs_digest for report in reports}],
        )

    def _find_budgets(self) -> None:
        """Get memory budgets. A replacement on the same devices keeps its predecessor's."""
        slot = self.slot
        devices = [report.device for report in self._reports if report.device]
        if len(devices) < len(self._reports):
            return
        if [budget.device.key for budget in slot.budgets] == [device.key for device in devices]:
            self._pools.on_stage(slot, None)
            return
        self._pools.on_measured(slot, devices)
        if slot.budgets:
            self._save()
        else:
            self._watchdog.extend_deadline()

    def _follow_status(self, status: WorkerStatus) -> None:
        slot = self.slot
        self._pools.on_status(slot, status)
        if slot.completes_switch(status):
            log.info("%s has switched its role, and is now %s", slot.status.id, status.id)
            self._drain_began = None
        if slot.pending_action and not slot.awaits_successor and status.state != "starting":
            self._drain_began = self._drain_began or time.monotonic()
            ranks = [replace(rank, state="draining") for rank in status.ranks]
            status = replace(status, state="draining", ranks=ranks)
        self._publish(status)

    def _drained_for(self) -> float:
        return time.monotonic() - self._drain_began if self._drain_began else 0.0

    def _has_drained(self) -> bool:
        if not self._drain_began:
            return False
        waited = self._drained_for()
        overdue = waited - self._config.drain_grace_s - _NOTICE_S - _MOVING_S
        if self.slot.status.id != self.slot.identity[1]:
            if overdue > self._config.worker_stall_timeout_s:
                raise WorkerFailedError("it did not finish its switch of roles")
            return False
        return overdue > 0 or (waited > _NOTICE_S and _is_idle(self.slot.status))

    def _switch(self) -> bool:
        slot = self.slot
        if slot.pending_action != "switch" or not _is_idle(slot.status):
            return False
        slot.identity = slot.role, new_status(slot.role, slot.index).id
        self._save()
        return True

    async def _recover(self, error: KvferryError) -> None:
        slot, pools, fatal = self.slot, self._pools, isinstance(error, ConfigError)
        self._failures += 1
        slot.restarts, slot.last_failure = slot.restarts + 1, str(error)
        if slot.status.state != "starting":  # A worker that was still starting had no requests.
            slot.last_crashed = "" if isinstance(error, WorkerLostError) else slot.status.id
        failed = replace(slot.status, state="failed", detail=str(error), fatal=fatal)
        self._publish(replace(failed, pairs=[], ranks=[]))
        self.heard.set()
        pools.on_stage(slot, None)
        self.fatal_error = ""
        if not pools.state.started:
            if fatal or self._failures >= _STARTUP_ATTEMPTS:
                how = "cannot start" if fatal else f"failed to start {self._failures} times"
                self.fatal_error = f"a {slot.role} worker {how}: {error}"
            elif not slot.budgets:  # The others must not divide its memory among themselves.
                pools.on_stage(slot, "measuring")
        delay = min(_FIRST_BACKOFF_S * 2 ** min(self._failures - 1, 16), _MAX_BACKOFF_S)
        again_at = time.monotonic() + delay
        ranks = await self.group.inspect(doomed=True) if self.group else []
        plan = "" if slot.leaving or self.fatal_error else f", and is replaced in {delay:g} s"
        log.warning("%s failed%s: %s", slot.status.id, plan, error)
        self._on_incident(Incident.now(slot.status, ranks))
        await self.dismiss()
        self._save()
        while not slot.leaving and time.monotonic() < again_at:
            await asyncio.sleep(POLL_S / 2)

    def _say(self, detail: str) -> None:
        self._publish(replace(self.slot.status, detail=detail))

    def _publish(self, status: WorkerStatus) -> None:
        slot = self.slot
        hosts = [*dict.fromkeys(report.device.host for report in self._reports if report.device)]
        nodes = hosts or status.nodes
        node = nodes[0] if nodes else status.node
        past = {name: getattr(slot, name) for name in ("restarts", "last_failure", "last_crashed")}
        slot.status = replace(status, node=node, nodes=nodes, **past)


def _check_protocol(ranks: list[WorkerStatus]) -> None:
    for rank, status in enumerate(ranks):
        if not status.may_speak(PROTOCOL_VERSION):
            raise ConfigError(
                f"rank {rank} speaks protocol version {status.protocol}, and the controller "
                f"{PROTOCOL_VERSION}: install the same kvferry on every node"
            )


def _is_idle(status: WorkerStatus) -> bool:
    return not (status.running or status.waiting or status.pages.held or status.evacuating)
