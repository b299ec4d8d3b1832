"""How large each pool should be. Pure functions: no clock, no I/O and no hidden state.

A pool's *pressure* is 1 where it is about to miss a target, and is taken to rise in proportion
to each worker's load. A pool grows above 1, and shrinks only if it would stay below SHRINK_TO.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from deploy.controller.placement import Sizes
from protocol.config import Role

HEADROOM = 0.9  # of a target or a capacity, at which the pressure is 1
GROW_TO = 0.85
SHRINK_TO = 0.8
MOST_GROWTH = 3.0
LEAST_SHRINKAGE = 0.05  # of a pool: less is not worth moving requests for
# Below these, time goes to the requests themselves and not to waiting, so workers would not help.
QUEUEING_BUSY = 0.5
SHARING_SEQUENCES = 2.0
RECOVERING = 0.9  # a backlog whose wait falls to this share in one window is left to clear
WINDOWS_TO_GROW = 2
WINDOWS_TO_SHRINK = 8
WINDOWS_TO_FORGET = 240


@dataclass(frozen=True)
class Goals:
    ttft_s: float
    tpot_s: float
    least: Sizes
    most: Sizes
    share_nodes: bool = True  # then what one pool gives up is of use to the other


@dataclass(frozen=True)
class PoolLoad:
    """Means over one window, and over the pool's ready workers."""

    ready: int = 0
    busy: float = 0.0  # the share of the time
    sequences: float = 0.0  # in a step
    fullness: float = 0.0  # of the batch or of the pages, whichever is fuller
    tokens_per_s: float = 0.0  # of the whole pool


@dataclass(frozen=True)
class Window:
    seconds: float
    ttft_s: float  # the mean, or 0 if no answer began
    tpot_s: float
    pools: Mapping[Role, PoolLoad]
    no_room: bool = False  # a worker that was asked for could not be placed


@dataclass(frozen=True)
class Ceiling:
    """A load at which a pool had to grow. Shrinking back into it is what flapping is made of."""

    tokens_per_s: float  # for each worker
    windows_left: int = WINDOWS_TO_FORGET


@dataclass(frozen=True)
class History:
    windows: tuple[Window, ...] = ()  # since the pools last changed
    ceilings: Mapping[Role, Ceiling] = field(default_factory=dict)


def decide(goals: Goals, sizes: Sizes, window: Window, history: History) -> tuple[Sizes, History]:
    """`sizes` also counts workers that are still to come. Pass the history on to the next call."""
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
    """What to ask for as each is refused: half as many new workers, and at last only switches."""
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
        return sizes  # the other pool's load then says nothing about the traffic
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
    """The size to grow to, or 0."""
    first, last = windows[0], windows[-1]
    least = min(pressure(goals, window, role) for window in windows)
    recovering = first.ttft_s > goals.ttft_s and 0 < last.ttft_s < RECOVERING * first.ttft_s
    if least <= 1 or recovering:
        return 0
    if last.ttft_s > goals.ttft_s:  # a backlog's length tells its age, and its growth the load
        least = min(least, _overload(goals, windows) / HEADROOM)
    growth = min(least / GROW_TO, MOST_GROWTH)
    return min(math.ceil(last.pools[role].ready * growth), goals.most[role])


def _enough(
    goals: Goals, windows: Sequence[Window], role: Role, ceiling: Ceiling | None
) -> int | None:
    """The size that the pool may shrink to, or None if its ready workers are hard pressed."""
    ready = windows[-1].pools[role].ready
    # A pool behind a bottleneck is about to get more work, if there is room to widen that.
    overload = 1.0 if windows[-1].no_room and goals.share_nodes else _overload(goals, windows)
    most = overload * max(pressure(goals, window, role) for window in windows)
    if most > SHRINK_TO:
        return None
    proportional = math.ceil(ready * most / SHRINK_TO)
    # Only half the way, since latency rises faster than load near a pool's limit.
    sizes = [goals.least[role], (ready + proportional) // 2]
    if ceiling and ceiling.tokens_per_s:
        load = overload * max(window.pools[role].tokens_per_s for window in windows)
        sizes.append(min(ready, math.ceil(load / (GROW_TO * ceiling.tokens_per_s))))
    return max(sizes)


def _overload(goals: Goals, windows: Sequence[Window]) -> float:
    """Arrivals over departures. In a queue, each second adds 1 - 1/overload to the wait."""
    before, last = windows[-2:]
    if last.ttft_s <= goals.ttft_s:
        return 1.0
    slope = (last.ttft_s - before.ttft_s) / last.seconds
    return 1 / (1 - min(max(slope, 0.0), 0.9))
