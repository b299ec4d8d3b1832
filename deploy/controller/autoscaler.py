"""Turns the workers' counters into windows of load, and resizes the pools as the policy says."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from statistics import fmean

from deploy.controller import autoscaler_policy as policy
from deploy.controller.autoscaler_policy import Goals, History, PoolLoad, Window
from deploy.controller.placement import Sizes
from protocol.cluster import ROLES, ClusterConfig
from protocol.config import Role
from protocol.errors import KvferryError
from protocol.status import WorkerStatus

# An interval is one scheduler's status at the start and at the end of a window.
Interval = tuple[WorkerStatus, WorkerStatus]

log = logging.getLogger(__name__)


async def autoscale(
    config: ClusterConfig,
    workers: Callable[[], Sequence[WorkerStatus]],
    resize: Callable[[Sizes], Awaitable[object]],
) -> None:
    """Run until cancelled. `workers` lists the worker of every slot, whatever its state."""
    goals, history, refused = goals_of(config), History(), False
    while True:
        before, began = list(workers()), time.monotonic()
        await asyncio.sleep(config.autoscale_window_s)
        after = workers()
        if any(worker.state == "draining" for worker in after):
            continue  # It may be leaving or switching roles, so the pools' sizes are unclear.
        sizes = {role: sum(worker.role == role for worker in after) for role in ROLES}
        window = measure(before, after, time.monotonic() - began)
        window = replace(window, no_room=window.no_room or refused)
        wanted, history = policy.decide(goals, sizes, window, history)
        refusals = []
        for step in policy.smaller_steps(sizes, wanted):
            try:
                await resize(step)
            except KvferryError as error:
                refusals.append(error)
            else:
                log.info("autoscaling %s", _explain(sizes, step, window))
                break
        if refusals:
            wish = _explain(sizes, wanted, window)
            log.warning("the autoscaler wanted %s: %s", wish, refusals[0])
        if wanted != sizes:
            refused = bool(refusals)


def goals_of(config: ClusterConfig) -> Goals:
    """Read the targets and bounds. A pool never empties, since it could then not show demand."""
    assert config.ttft_target_s and config.tpot_target_s
    pools = {role: config.pool(role) for role in ROLES}
    return Goals(
        ttft_s=config.ttft_target_s,
        tpot_s=config.tpot_target_s,
        least={role: pool.workers and (pool.min_workers or 1) for role, pool in pools.items()},
        most={role: pool.workers and (pool.max_workers or 1) for role, pool in pools.items()},
        share_nodes=pools["prefill"].ray_resource == pools["decode"].ray_resource,
    )


def measure(
    before: Sequence[WorkerStatus], after: Sequence[WorkerStatus], seconds: float
) -> Window:
    """Measure a window, over the workers that were ready in the same role at both of its ends."""
    earlier = {(worker.id, worker.role): worker for worker in before if worker.state == "ready"}
    intervals: dict[Role, list[Interval]] = {role: [] for role in ROLES}
    ready = dict.fromkeys(ROLES, 0)
    for worker in after:
        if worker.state == "ready" and (was := earlier.get((worker.id, worker.role))):
            intervals[worker.role] += zip(was.schedulers, worker.schedulers, strict=False)
            ready[worker.role] += 1
    decode = intervals["decode"]
    return Window(
        seconds=seconds,
        ttft_s=_ratio(decode, "first_token_s", "first_tokens"),
        tpot_s=_ratio(decode, "sequence_s", "tokens_generated"),
        pools={role: _load(role, ready[role], intervals[role], seconds) for role in ROLES},
        no_room=bool(_unplaced(before) & _unplaced(after)),
    )


def _unplaced(workers: Sequence[WorkerStatus]) -> set[str]:
    return {worker.id for worker in workers if worker.state == "starting" and not worker.pid}


def _load(role: Role, ready: int, intervals: list[Interval], seconds: float) -> PoolLoad:
    if not intervals:
        return PoolLoad()
    places = sum(now.max_num_seqs for _, now in intervals)
    pages = fmean(s.pages.held / max(1, s.pages.total) for ends in intervals for s in ends)
    work = "prompt_tokens_computed" if role == "prefill" else "tokens_generated"
    return PoolLoad(
        ready=ready,
        busy=_rise(intervals, "busy_s") / seconds / len(intervals),
        sequences=_ratio(intervals, "sequence_s", "busy_s"),
        fullness=max(pages, _rise(intervals, "sequence_s") / seconds / max(1, places)),
        tokens_per_s=_rise(intervals, work) / seconds,
    )


def _rise(intervals: list[Interval], counter: str) -> float:
    return sum(max(0.0, getattr(now, counter) - getattr(was, counter)) for was, now in intervals)


def _ratio(intervals: list[Interval], counter: str, per: str) -> float:
    count = _rise(intervals, per)
    return _rise(intervals, counter) / count if count else 0.0


def _explain(sizes: Sizes, wanted: Sizes, window: Window) -> str:
    changes = (f"{role} from {sizes[role]} to {wanted[role]}" for role in ROLES)
    return (
        f"{' and '.join(changes)}: TTFT {window.ttft_s:.3g} s, TPOT {window.tpot_s:.3g} s, "
        f"prefill {window.pools['prefill'].busy:.0%} busy, "
        f"decode {window.pools['decode'].fullness:.0%} full"
    )
