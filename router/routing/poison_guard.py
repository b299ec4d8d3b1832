"""Where a request may go again, given that it may be what broke its workers."""

import time
from dataclasses import replace

from protocol.cluster import ROLES
from protocol.config import Role
from router.config import RouterConfig
from router.routing.generation import Attempt
from router.routing.load import WorkerLoad
from router.routing.registry import WorkerRegistry

# One failure says little, as every request on that worker shares it.
SUSPECT_AFTER = 2
# For the controller to say how a worker ended. A process with a GPU can take seconds to exit,
# for which an answer that has begun does not pause.
VERDICT_S, VERDICT_MID_ANSWER_S = 10.0, 1.5
# Longer than the controller's back-off. If no worker has begun to load by then, none is coming.
REPLACEMENT_S = 60.0

Candidates = tuple[
    list[WorkerLoad], list[WorkerLoad] | None
]  # decode workers, and prefill ones if any is used


class PoisonRequestGuard:
    def __init__(self, registry: WorkerRegistry, config: RouterConfig) -> None:
        self._registry = registry
        self._max_retries, self._wait_s = config.max_retries, config.suspect_wait_s
        self._running: set[Attempt] = set()
        self._loading_at = dict.fromkeys(ROLES, 0.0)  # when a worker was last seen to

    def candidates(self, attempt: Attempt, with_prefill: bool) -> Candidates | None:
        """None if it must stand aside for now."""
        decodes, prefills = (
            self._registry.decodes,
            self._registry.prefills if with_prefill else None,
        )
        if not attempt.moved:
            return decodes, prefills
        decodes, prefills = self._with_siblings(attempt, decodes, prefills)
        repeated = len(attempt.generation.blamed) >= SUSPECT_AFTER
        if (repeated or self._may_have_crashed(attempt)) and self._must_wait(attempt, with_prefill):
            return None
        if not repeated:
            return decodes, prefills
        if attempt.is_last_chance(self._max_retries):
            taken = self._taken_by_others(attempt)
            decodes = [load for load in decodes if load.id not in taken]
            prefills = prefills and [load for load in prefills if load.id not in taken]
        return (decodes, prefills) if decodes and prefills != [] else None

    def wait_s(self, attempt: Attempt) -> float:
        """How long one crash may hold it. Most are innocent, so they go ahead after that."""
        generation = attempt.generation
        return self._wait_s if generation.new_on and len(generation.blamed) < SUSPECT_AFTER else 0.0

    def placed(self, attempt: Attempt) -> None:
        if len(attempt.generation.blamed) >= SUSPECT_AFTER:
            self._running.add(attempt)

    def released(self, attempt: Attempt) -> None:
        self._running.discard(attempt)

    def _with_siblings(
        self, attempt: Attempt, decodes: list[WorkerLoad], prefills: list[WorkerLoad] | None
    ) -> Candidates:
        """A prompt's choices stay together, or one attempt could reach every worker."""
        siblings = attempt.generation.attempts
        for load in (sibling.decode.load for sibling in siblings if sibling.decode):
            if load.id != attempt.avoid and self._registry.can_serve(load):
                used = {other.source.id for other in siblings if other.source} - {attempt.avoid}
                same = [p for p in prefills or () if p.id in used and p.id in load.partners]
                # They have room, as they were one request.
                sources = [replace(p, tokens=0, cold_tokens=0) for p in same]
                return [replace(load, requests=0)], sources or prefills
        return decodes, prefills

    def _may_have_crashed(self, attempt: Attempt) -> bool:
        """Whether it was new on a worker that crashed, or that is gone for a reason yet unknown."""
        group, waited = attempt.generation.new_on, time.monotonic() - attempt.since
        if waited >= self.wait_s(attempt):
            return False
        if any(status.last_crashed == group for status in self._registry.membership.workers):
            return True
        patience = VERDICT_MID_ANSWER_S if attempt.emitted else VERDICT_S
        return group in self._registry.broken and waited < patience

    def _must_wait(self, attempt: Attempt, with_prefill: bool) -> bool:
        """Whether it would endanger a pool's last worker, although it can wait for another."""
        registry, since, harmed = self._registry, attempt.since, attempt.generation.blamed.values()
        falls_back = not (with_prefill or registry.membership.unified)
        if self._is_one_worker(list(filter(registry.can_serve, registry.decodes))):
            if (falls_back or "decode" in harmed) and self._expects("decode", 2, since):
                return True
            if falls_back and self._expects("prefill", 1, since):
                return True
        if not with_prefill or "prefill" not in harmed:
            return False
        prefills = [
            p for p in registry.prefills if any(p.id in d.partners for d in registry.decodes)
        ]
        return self._is_one_worker(prefills) and self._expects("prefill", 2, since)

    def _is_one_worker(self, loads: list[WorkerLoad]) -> bool:
        return len({self._registry.workers[load.id].group for load in loads}) < 2

    def _expects(self, role: Role, workers: int, waiting_since: float) -> bool:
        """Whether a pool has that many places, and its empty ones are being filled."""
        now = time.monotonic()
        pool = [status for status in self._registry.membership.workers if status.role == role]
        if any(status.state == "starting" and status.pid for status in pool):
            self._loading_at[role] = now
        waited = now - max(waiting_since, self._loading_at[role])
        return len(pool) >= workers and waited <= REPLACEMENT_S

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
        return {worker.id for worker in self._registry.workers.values() if worker.group in groups}
