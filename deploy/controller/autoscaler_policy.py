"""Decides how large each pool should be, in pure functions with no clock, I/O or hidden state.

A pool's *pressure* is 1 where it is about to miss a target, and is taken to rise in proportion to
each worker's load. A pool grows above 1, and shrinks only if it would stay below SHRINK_TO.

Pressure is 1 at nine tenths of a target or of the capacity. Prefill's is the larger of its busy
share and TTFT. Decode's is the larger of TPOT and how full its batches or pages are, and TTFT
counts too when prompts wait for a decode worker with room.

A pool grows after 2 windows in a row above 1, unless a backlog is already clearing: to a pressure
of 0.85, and by at most 3 times. The other pool's spare workers switch roles first. A pool shrinks
after 8 windows without a change: half the way, and by at least 5%.

- A worker switches roles only if the pools' settings allow it. Otherwise it leaves, and a new one
  starts.
- A missed target adds no workers while those that run have no queue. One request's own prompt or
  step then takes too long, which more workers would not change.
- For 240 windows, a pool does not shrink back to a load at which it had to grow.
- A worker that Ray has no room for stays `starting`. That is what makes Ray's own autoscaler add a
  node, where it is on. Meanwhile the other pool gives up what it can spare, unless the two have
  different `--ray-resource`s.
- If a size is refused, as on one host with no GPU left, it logs why, and takes the switches and as
  many new workers as are granted.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from deploy.controller.placement import Sizes
from protocol.config import Role

HEADROOM = 0.9  # The pressure is 1 at this share of a target or a capacity.
GROW_TO = 0.85
SHRINK_TO = 0.8
MOST_GROWTH = 3.0
LEAST_SHRINKAGE = 0.05  # Shrinking a pool by a smaller share is not worth moving requests for.
# Below these, time goes to the requests themselves and not to waiting, so workers would not help.
QUEUEING_BUSY = 0.5
SHARING_SEQUENCES = 2.0
RECOVERING = 0.9  # A backlog is left to clear if its wait falls to this share in one window.
WINDOWS_TO_GROW = 2
WINDOWS_TO_SHRINK = 8
WINDOWS_TO_FORGET = 240


@dataclass(frozen=True)
class Goals:
    """The latency targets, and the least and most workers of each pool."""

    ttft_s: float
    tpot_s: float
    least: Sizes
    most: Sizes
    share_nodes: bool = True  # If so, one pool can use what the other gives up.


@dataclass(frozen=True)
class PoolLoad:
    """A pool's load, as means over one window and over its ready workers."""

    ready: int = 0
    busy: float = 0.0  # A worker had sequences to compute for this share of the time.
    sequences: float = 0.0  # A step had this many sequences.
    fullness: float = 0.0  # This share of the batch or of the pages was in use, whichever is more.
    tokens_per_s: float = 0.0  # This is the whole pool's throughput.


@dataclass(frozen=True)
class Window:
    """The cluster's latency and load during one period of observation."""

    seconds: float
    ttft_s: float  # This is the mean, or 0 if no answer began.
    tpot_s: float
    pools: Mapping[Role, PoolLoad]
    no_room: bool = False  # A worker that was asked for could not be placed.


@dataclass(frozen=True)
class Ceiling:
    """A load at which a pool had to grow. Shrinking back to that load would make the pool flap."""

    tokens_per_s: float  # This is one worker's throughput.
    windows_left: int = WINDOWS_TO_FORGET


@dataclass(frozen=True)
class History:
    """What one decision hands on to the next."""

    windows: tuple[Window, ...] = ()  # These are the windows since the pools last changed.
    ceilings: Mapping[Role, Ceiling] = field(default_factory=dict)


def decide(goals: Goals, sizes: Sizes, window: Window, history: History) -> tuple[Sizes, History]:
    """Return the wanted sizes, and the next call's history. `sizes` counts starting workers too."""
    history = _remember(history, window)
    wanted = {role: min(max(n, goals.least[role]), goals.most[role]) for role, n in sizes.items()}
    if wanted == sizes and len(history.windows) >= WINDOWS_TO_GROW:
        wanted = _resized(goals, sizes, history)
    if wanted == sizes:
        return sizes, history
    ceilings = {
        role: Ceiling(pool.tokens_per_s / pool.ready)
        for role, pool in window.pools.items()
        if wanted[role] > sizes[role] and pressure(goals, window, role) > 1
    }
    return wanted, History(ceilings={**history.ceilings, **ceilings})


def smaller_steps(sizes: Sizes, wanted: Sizes) -> Iterator[Sizes]:
    """Yield the sizes to try in turn: half as many new workers each time, then only switches."""
    while wanted != sizes:
        yield wanted
        if (added := sum(wanted.values()) - sum(sizes.values())) <= 0:
            return
        wanted = dict(wanted)
        for _ in range(added - added // 2):
            wanted[max(wanted, key=lambda role: wanted[role] - sizes[role])] -= 1


def pressure(goals: Goals, window: Window, role: Role) -> float:
    prefill, decode = window.pools["prefill"], window.pools["decode"]
    late = window.ttft_s / (HEADROOM * goals.ttft_s)
    # Prompts also wait in the router for a decode worker with room.
    decode_holds_prompts_up = decode.fullness > HEADROOM or not goals.most["prefill"]
    if role == "prefill":
        queueing = 0.0 if decode_holds_prompts_up else min(late, prefill.busy / QUEUEING_BUSY)
        return max(prefill.busy / HEADROOM, queueing)
    slow = max(window.tpot_s / (HEADROOM * goals.tpot_s), late if decode_holds_prompts_up else 0.0)
    return max(decode.fullness / HEADROOM, min(slow, decode.sequences / SHARING_SEQUENCES))


def _remember(history: History, window: Window) -> History:
    def ready(window: Window) -> list[int]:
        return [pool.ready for pool in window.pools.values()]

    comparable = history.windows and ready(history.windows[-1]) == ready(window)
    windows = (*history.windows, window)[-WINDOWS_TO_SHRINK:] if comparable else (window,)
    ceilings = {
        role: replace(ceiling, windows_left=ceiling.windows_left - 1)
        for role, ceiling in history.ceilings.items()
        if ceiling.windows_left
    }
    return History(windows, ceilings)


def _resized(goals: Goals, sizes: Sizes, history: History) -> Sizes:
    recent = history.windows[-WINDOWS_TO_GROW:]
    if any(sizes[role] and not pool.ready for role, pool in recent[-1].pools.items()):
        # While one pool has no ready worker, the other's load says nothing about demand.
        return sizes
    needed = {role: _needed(goals, recent, role) for role in sizes}
    lacking = sum(max(0, needed[role] - pool.ready) for role, pool in recent[-1].pools.items())

    def spare(role: Role, windows: Sequence[Window]) -> int:
        enough = _enough(goals, windows, role, history.ceilings.get(role))
        surplus = 0 if needed[role] or enough is None else sizes[role] - enough
        return surplus if surplus >= LEAST_SHRINKAGE * sizes[role] else 0

    if lacking and not goals.share_nodes and any(needed[role] > sizes[role] for role in sizes):
        return {role: max(size, needed[role]) for role, size in sizes.items()}
    if lacking and goals.share_nodes:
        # What one pool gives up goes to the other: by a switch of roles, or by freeing a GPU.
        return {
            role: max(size, needed[role]) - min(spare(role, recent), lacking)
            for role, size in sizes.items()
        }
    if len(history.windows) < WINDOWS_TO_SHRINK:
        return sizes
    return {role: size - spare(role, history.windows) for role, size in sizes.items()}


def _needed(goals: Goals, windows: Sequence[Window], role: Role) -> int:
    """Return the size to grow to, or 0 if the pool need not grow."""
    first, last = windows[0], windows[-1]
    least = min(pressure(goals, window, role) for window in windows)
    recovering = first.ttft_s > goals.ttft_s and 0 < last.ttft_s < RECOVERING * first.ttft_s
    if least <= 1 or recovering:
        return 0
    # A backlog's length only shows its age. Its growth shows the load.
    if last.ttft_s > goals.ttft_s:
        least = min(least, _overload(goals, windows) / HEADROOM)
    growth = min(least / GROW_TO, MOST_GROWTH)
    return min(math.ceil(last.pools[role].ready * growth), goals.most[role])


def _enough(
    goals: Goals, windows: Sequence[Window], role: Role, ceiling: Ceiling | None
) -> int | None:
    """Return the size that the pool may shrink to, or None if its pressure is too high."""
    ready = windows[-1].pools[role].ready
    # A pool behind a bottleneck is about to get more work, if there is room to widen that.
    overload = 1.0 if windows[-1].no_room and goals.share_nodes else _overload(goals, windows)
    most = overload * max(pressure(goals, window, role) for window in windows)
    if most > SHRINK_TO:
        return None
    proportional = math.ceil(ready * most / SHRINK_TO)
    # The pool shrinks only half the way, since latency rises faster than load near its limit.
    sizes = [goals.least[role], (ready + proportional) // 2]
    if ceiling and ceiling.tokens_per_s:
        load = overload * max(window.pools[role].tokens_per_s for window in windows)
        sizes.append(min(ready, math.ceil(load / (GROW_TO * ceiling.tokens_per_s))))
    return max(sizes)


def _overload(goals: Goals, windows: Sequence[Window]) -> float:
    """Estimate arrivals over departures. Each second adds 1 - 1/overload to a queue's wait."""
    before, last = windows[-2:]
    if last.ttft_s <= goals.ttft_s:
        return 1.0
    slope = (last.ttft_s - before.ttft_s) / last.seconds
    return 1 / (1 - min(max(slope, 0.0), 0.9))
