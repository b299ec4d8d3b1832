"""Tells a dead or hung worker from a busy one. It goes by the worker's ranks, never its peers."""

import time
from collections.abc import Sequence

from deploy.runtime.messages import VANISHED, ProcessStatus
from protocol.cluster import ClusterConfig
from protocol.errors import ConfigError, KvferryError
from protocol.status import WorkerState

_LONGEST_LOOK_S = 2.0  # A poll takes less time, unless the controller itself was held up.
STOPPED_S = 10.0  # A process that a signal has stopped is certainly not just busy.
_EXIT_S = 10.0  # A process with a GPU hangs up on its peers seconds before it has ended.


class WorkerFailedError(KvferryError):
    """A worker failed in a way that a restart may well cure."""


class WorkerLostError(WorkerFailedError):
    """Something outside ended the worker, so its requests are not to blame."""


def check_alive(ranks: Sequence[ProcessStatus], config: ClusterConfig) -> None:
    limit = min(STOPPED_S, config.worker_stall_timeout_s)
    # A rank that is killed may make the others crash.
    killed = any(seen.ending in ("SIGKILL", VANISHED) for seen in ranks)
    for rank, seen in enumerate(ranks):
        who = f"rank {rank}: " if len(ranks) > 1 else ""
        if seen.ending:
            kind = WorkerLostError if killed else WorkerFailedError
            raise kind(f"{who}its process died ({seen.ending})")
        if seen.stopped_s > limit:
            raise WorkerLostError(f"{who}it hung for {limit:g} s, stopped by a signal")


class Watchdog:
    """Raises an error when one worker stops making progress, at start-up or while it serves.

    Its clock advances only a little between two polls. So a stall of the controller or of Ray's
    head, after which the reports are stale, does not count against the worker.
    """

    def __init__(self, config: ClusterConfig) -> None:
        self._config = config
        self._stage: object = None
        self._looked_at = time.monotonic()
        self._now = self._progressed_at = 0.0
        # This holds each rank's count of loop iterations, and when that last changed.
        self._turns: dict[int, tuple[int, float]] = {}
        self._failed_at: float | None = None
        self.pause_s = 0.0  # The supervisor means to wait this long before its next poll.

    @property
    def ready_s(self) -> float:
        return self._now - self._progressed_at

    def extend_deadline(self) -> None:
        """Restart the deadline while the worker waits for others, which have their own."""
        self._progressed_at = self._now

    def check_start(self, stage: object, detail: str) -> None:
        now = self._look()
        if stage != self._stage:
            self._stage, self._progressed_at = stage, now
        elif now - self._progressed_at > self._config.startup_stall_timeout_s:
            raise ConfigError(
                f"it made no progress for {self._config.startup_stall_timeout_s:g} s "
                f"(--startup-stall-timeout-s) while {detail or 'starting'}"
            )

    def check_turns(self, turns: Sequence[int]) -> None:
        """Check that each rank's loop still runs. Its count rises with steps, and while idle."""
        now, limit = self._look(), self._config.worker_stall_timeout_s
        if not self._turns:
            self._progressed_at = now
        for rank, count in enumerate(turns):
            if rank not in self._turns or self._turns[rank][0] != count:
                self._turns[rank] = count, now
            elif now - self._turns[rank][1] > limit:
                # No rank is blamed: the others stop too, and only the stacks show who began.
                raise WorkerFailedError(f"it hung for {limit:g} s (--worker-stall-timeout-s)")

    def awaits_cause(self, ranks: Sequence[ProcessStatus], states: Sequence[WorkerState]) -> bool:
        """Return whether to wait, since the failed ranks may only have lost one that is exiting."""
        now = self._look()
        self._failed_at = now if self._failed_at is None else self._failed_at
        others = (seen for seen, state in zip(ranks, states, strict=True) if state != "failed")
        return any(seen.silent for seen in others) and now - self._failed_at < _EXIT_S

    def _look(self) -> float:
        before, self._looked_at = self._looked_at, time.monotonic()
        self._now += min(self._looked_at - before, self.pause_s + _LONGEST_LOOK_S)
        return self._now
