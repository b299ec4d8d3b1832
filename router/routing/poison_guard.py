"""Keeps a poison request, one that crashes each worker that it reaches, from emptying a pool.

The retry limit bounds the damage. By default such a request takes down at most 4 workers: the
first, and one for each retry. If it gains 16 tokens on each of them, it earns its retries back and
can take down 10.

The router also tries to leave each pool a ready worker. It cannot tell a poison request from the
others that were on the same worker, so it treats some requests as suspects:

- A request is a suspect if its worker crashed before the request had gained 16 tokens there. It
  waits at most 60 s (`--suspect-wait-s`), and then goes ahead.
- A request is a suspect if two workers have failed under it, by a crash or otherwise. It waits at
  most `--queue-timeout-s`, and then gets 503.

A suspect is not given a pool's last ready worker while the other workers are being replaced. Nor is
it given the only decode worker to stand in for a missing prefill worker. It waits, and other
requests pass it. In detail:

- SIGKILL, SIGSTOP and the loss of a node do not count as crashes. Until the controller has said how
  the worker ended, the request is a suspect: for up to 10 s, or 1.5 s if its answer has begun.
- A suspect is kept off a pool's last worker only if a worker of that pool has failed under it. Once
  a prefill worker has computed its prompt, earlier failures of prefill workers no longer count.
- If no replacement has been loading for 60 s, as after the loss of a node, every suspect goes
  ahead.
- Two suspects that are both on their last attempt never share a worker. So an innocent request that
  has been retried alongside a poison request makes its last attempt apart from it.

Most suspects are innocent, so `--suspect-wait-s` trades their pause against the pool's safety. Set
it above the time that your model takes to load, and one poison request cannot empty these pools:

- If it brings its workers down by a crash, during its prompt or its first 16 tokens, one stays
  ready in a pool of two or more.
- If it brings its workers down later in its answer, or by SIGKILL, as when the host runs out of
  memory, one stays ready in a pool of three or more.

With a shorter wait, both kinds need a pool of three. The second kind can empty a pool of two until
a replacement is ready. After the first failure it looks like every other stream from that worker,
and those streams must continue at once.

These guarantees are for one request. Each prompt of a batch counts as a request of its own, and so
does each time that a client sends it again. A worker that hangs counts as ready until the hang is
noticed, and by then its prompts may have timed out and moved to other workers.
"""

from collections import Counter
from dataclasses import replace

from protocol.cluster import ROLES
from protocol.config import Role
from router.config import RouterConfig
from router.routing.generation import Attempt, Dispatch
from router.routing.load import WorkerLoad
from router.routing.registry import WorkerHandle, WorkerRegistry

# A request is a suspect after this many failures. One says little, as a whole batch shares it.
SUSPECT_AFTER = 2
# A request waits this long for the controller to say whether its worker crashed, since a process
# with a GPU can take seconds to exit. An answer that has begun must not pause for so long.
VERDICT_S, VERDICT_MID_ANSWER_S = 10.0, 1.5
# This exceeds the controller's back-off. If no worker has begun to load by then, none is coming.
REPLACEMENT_S = 60.0

# These are decode workers and prefill workers. The latter are None if no handoff is to be made.
Candidates = tuple[list[WorkerLoad], list[WorkerLoad] | None]


class PoisonRequestGuard:
    """Records which workers failed under each request, and narrows where a suspect may go."""

    def __init__(self, config: RouterConfig, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._max_retries, self._wait_s = config.max_retries, config.suspect_wait_s
        self._running_suspects: set[Dispatch] = set()
        self._loading_at = dict.fromkeys(ROLES, 0.0)  # A worker was last seen loading then.

    def started(self, dispatch: Dispatch) -> None:
        if _failed_repeatedly(dispatch.attempt):
            self._running_suspects.add(dispatch)

    def released(self, dispatch: Dispatch) -> None:
        self._running_suspects.discard(dispatch)

    def prefilled(self, dispatch: Dispatch) -> None:
        """Once a prefill worker has computed a prompt, it is not what broke the earlier ones."""
        blame = dispatch.attempt.generation.blame
        if dispatch.prefill and blame.workers:
            blame.workers = {
                name: role for name, role in blame.workers.items() if role != "prefill"
            }
            blame.failed_early = blame.failed_early if blame.failed_early in blame.workers else ""

    def failed(self, attempt: Attempt, culprit: WorkerHandle | None) -> None:
        """Record that an attempt is being replaced. `culprit` is None if no worker broke."""
        blame = attempt.generation.blame
        if culprit:
            blame.workers[culprit.group], blame.failed_early = culprit.status.role, culprit.group
        if attempt.progressed:
            blame.failed_early = ""

    def candidates(self, attempt: Attempt, with_prefill: bool, now: float) -> Candidates | None:
        """Return the workers that an attempt may use, or None if it must be deferred."""
        decodes = self._registry.decodes
        prefills = self._registry.prefills if with_prefill else None
        if not attempt.is_retry:
            return decodes, prefills
        decodes, prefills = self._with_siblings(attempt, prefills) or (decodes, prefills)
        repeated = _failed_repeatedly(attempt)
        suspect = repeated or self._may_have_crashed(attempt, now)
        if suspect and self._must_wait(attempt, with_prefill, now):
            return None
        if repeated and attempt.is_last_chance(self._max_retries):
            taken = self._taken_by_others(attempt)
            decodes = [load for load in decodes if load.group not in taken]
            prefills = prefills and [load for load in prefills if load.group not in taken]
        return None if repeated and (not decodes or prefills == []) else (decodes, prefills)

    def wait_s(self, attempt: Attempt) -> float:
        """Return how long a single crash may hold an attempt back. Most are innocent of it."""
        once = attempt.generation.blame.failed_early and not _failed_repeatedly(attempt)
        return self._wait_s if once else 0.0

    def _with_siblings(
        self, attempt: Attempt, prefills: list[WorkerLoad] | None
    ) -> Candidates | None:
        """Keep a prompt's choices on one pair, or one round of retries could reach every worker."""
        siblings = [other.dispatch for other in attempt.generation.attempts if other.dispatch]
        used = {other.prefill.id for other in siblings if other.prefill} - {attempt.avoid}
        for load in (sibling.decode.load for sibling in siblings):
            if load.id != attempt.avoid and self._can_serve(load):
                same = [p for p in prefills or () if p.id in used and p.id in load.partners]
                # These copies show room, because the choices were admitted as one request.
                sources = [replace(p, tokens=0, by_lane=Counter()) for p in same]
                return [replace(load, requests=0)], sources or prefills
        return None

    def _can_serve(self, decode: WorkerLoad) -> bool:
        registry = self._registry
        paired = any(prefill.id in decode.partners for prefill in registry.prefills)
        alone = registry.membership.unified or not registry.ready
        return (paired or alone) and decode in registry.decodes

    def _may_have_crashed(self, attempt: Attempt, now: float) -> bool:
        """Whether its worker failed early, by a crash or for a reason that is not yet known."""
        group, waited = attempt.generation.blame.failed_early, now - attempt.since
        if waited >= self.wait_s(attempt):
            return False
        if any(status.last_crashed == group for status in self._registry.membership.workers):
            return True
        patience = VERDICT_MID_ANSWER_S if attempt.emitted else VERDICT_S
        return group in self._registry.disconnected and waited < patience

    def _must_wait(self, attempt: Attempt, with_prefill: bool, now: float) -> bool:
        """Whether it would endanger a pool's last worker, although it can wait for another."""
        registry, harmed = self._registry, attempt.generation.blame.workers.values()
        falls_back = not (with_prefill or registry.membership.unified)
        if _is_one_worker([load for load in registry.decodes if self._can_serve(load)]):
            if (falls_back or "decode" in harmed) and self._expects("decode", 2, attempt, now):
                return True
            if falls_back and self._expects("prefill", 1, attempt, now):
                return True
        if not with_prefill or "prefill" not in harmed:
            return False
        paired = [p for p in registry.prefills if any(p.id in d.partners for d in registry.decodes)]
        return _is_one_worker(paired) and self._expects("prefill", 2, attempt, now)

    def _expects(self, role: Role, workers: int, attempt: Attempt, now: float) -> bool:
        """Whether a pool should have that many workers, and the missing ones are on their way."""
        pool = [status for status in self._registry.membership.workers if status.role == role]
        if any(status.state == "starting" and status.pid for status in pool):
            self._loading_at[role] = now
        waited = now - max(attempt.since, self._loading_at[role])
        return len(pool) >= workers and waited <= REPLACEMENT_S

    def _taken_by_others(self, attempt: Attempt) -> set[str]:
        """Return the groups that run another suspect on its last try. A crash would end both."""
        return {
            load.group
            for other in self._running_suspects
            if other.attempt.generation is not attempt.generation
            and other.attempt.is_last_chance(self._max_retries)
            for load in filter(None, (other.charge.decode, other.charge.prefill))
        }


def _failed_repeatedly(attempt: Attempt) -> bool:
    return len(attempt.generation.blame.workers) >= SUSPECT_AFTER


def _is_one_worker(loads: list[WorkerLoad]) -> bool:
    return len({load.group for load in loads}) < 2
