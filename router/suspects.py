"""Where a request may go again, given that it may be what broke its workers."""

import time
from dataclasses import replace

from protocol.cluster import ROLES
from protocol.config import Role
from router.fleet import Fleet
from router.generation import Attempt
from router.policy import Load

# One failure says nothing, as every request on that worker shares it.
SUSPECT_AFTER = 2
# Longer than the controller's back-off. If no worker has begun to load by then, none is coming.
REPLACEMENT_S = 60.0

Candidates = tuple[list[Load], list[Load] | None]  # decode workers, and prefill ones if any is used


class Suspects:
    def __init__(self, fleet: Fleet, max_retries: int) -> None:
        self._fleet = fleet
        self._max_retries = max_retries
        self._running: set[Attempt] = set()
        self._loading_at = dict.fromkeys(ROLES, 0.0)  # when a worker was last seen to

    def candidates(self, attempt: Attempt, with_prefill: bool) -> Candidates | None:
        """None if it must stand aside for now."""
        decodes, prefills = self._fleet.decodes, self._fleet.prefills if with_prefill else None
        if not attempt.moved:
            return decodes, prefills
        decodes, prefills = self._with_siblings(attempt, decodes, prefills)
        if len(attempt.generation.blamed) < SUSPECT_AFTER:
            return decodes, prefills
        spare = {role: self._must_spare(role, attempt.since) for role in ROLES}
        if spare["decode"] or (with_prefill and spare["prefill"]):
            return None
        if attempt.is_last_chance(self._max_retries):
            taken = self._taken_by_others(attempt)
            decodes = [load for load in decodes if load.id not in taken]
            prefills = prefills and [load for load in prefills if load.id not in taken]
        return (decodes, prefills) if decodes and prefills != [] else None

    def placed(self, attempt: Attempt) -> None:
        if len(attempt.generation.blamed) >= SUSPECT_AFTER:
            self._running.add(attempt)

    def released(self, attempt: Attempt) -> None:
        self._running.discard(attempt)

    def _with_siblings(
        self, attempt: Attempt, decodes: list[Load], prefills: list[Load] | None
    ) -> Candidates:
        """A prompt's choices stay together, or one attempt could reach every worker."""
        siblings = attempt.generation.attempts
        for load in (sibling.decode.load for sibling in siblings if sibling.decode):
            if load.id != attempt.avoid and self._fleet.can_serve(load):
                used = {other.source.id for other in siblings if other.source} - {attempt.avoid}
                same = [p for p in prefills or () if p.id in used and p.id in load.partners]
                # They have room, as they were one request.
                sources = [replace(p, tokens=0) for p in same]
                return [replace(load, sequences=0)], sources or prefills
        return decodes, prefills

    def _must_spare(self, role: Role, waiting_since: float) -> bool:
        """Whether the pool is down to one worker, while others are on their way."""
        fleet, now = self._fleet, time.monotonic()
        pool = [status for status in fleet.membership.workers if status.role == role]
        if any(status.state == "starting" and status.pid for status in pool):
            self._loading_at[role] = now
        if len(pool) < 2 or now - max(waiting_since, self._loading_at[role]) > REPLACEMENT_S:
            return False
        if role == "decode":
            serving = list(filter(fleet.can_serve, fleet.decodes))
        else:
            serving = [p for p in fleet.prefills if any(p.id in d.partners for d in fleet.decodes)]
        return len({fleet.workers[load.id].group for load in serving}) < 2

    def _taken_by_others(self, attempt: Attempt) -> set[str]:
        """The ranks that would die with another request that has no retry left."""
        groups = {
            worker.group
            for other in self._running
            if other.generation is not attempt.generation
            and other.is_last_chance(self._max_retries)
            for worker in (other.decode, other.prefill)
            if worker
        }
        return {worker.id for worker in self._fleet.workers.values() if worker.group in groups}
