"""Where a request should go. Pure functions of the request and the workers' loads."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from protocol.cluster import PolicyName

# A prefill worker is kept this many steps ahead, so that it never waits for the router.
QUEUED_STEPS = 2
# On a decode worker, a token that must be fetched weighs as much as this many that are held.
FETCH_WEIGHT = 4
# Without a price on past work, a quiet cluster would send every shared prefix to one worker.
RECENT_WEIGHT = 0.25


@dataclass(slots=True)
class Load:
    """What a router knows about one worker."""

    id: str
    step_tokens: int = 1
    max_sequences: int = 1
    pool_tokens: int = 1
    pool_is_tight: bool = False  # by its own report, which counts shared pages once
    partners: Collection[str] = ()  # the prefill workers that a decode worker has proven
    cached: set[int] = field(default_factory=set)
    # Charged at selection, and released when the leg ends.
    tokens: int = 0
    sequences: int = 0
    foreign_sequences: int = 0  # those of other routers
    recent_tokens: float = 0.0
    last_chosen: int = 0


class Demand(NamedTuple):
    tokens: int
    sequences: int = 1
    hashes: Sequence[int] = ()
    block: int = 1
    avoid: str | None = None  # a worker that has just failed this request


class Leg(NamedTuple):
    worker: str
    uncached_tokens: int


Cost = Callable[[Load, Demand, int], float]  # the last argument is the uncached tokens


class Policy(NamedTuple):
    prefill_cost: Cost
    decode_cost: Cost


def _turn(load: Load, demand: Demand, uncached: int) -> float:
    return load.last_chosen


def _queue(load: Load, demand: Demand, uncached: int) -> float:
    # Of other routers' prompts only the number is known.
    return load.tokens + load.foreign_sequences * demand.tokens


def _fullness(load: Load, demand: Demand, uncached: int) -> float:
    batch = (load.sequences + load.foreign_sequences) / load.max_sequences
    return load.tokens / load.pool_tokens + batch


def _queue_and_misses(load: Load, demand: Demand, uncached: int) -> float:
    return _queue(load, demand, uncached) + uncached + RECENT_WEIGHT * load.recent_tokens


def _fullness_and_misses(load: Load, demand: Demand, uncached: int) -> float:
    saved = demand.tokens - uncached
    return _fullness(load, demand, uncached) - FETCH_WEIGHT * saved / load.pool_tokens


POLICIES: dict[PolicyName, Policy] = {
    "round-robin": Policy(_turn, _turn),
    "least-loaded": Policy(_queue, _fullness),
    "cache-aware": Policy(_queue_and_misses, _fullness_and_misses),
}


def uncached_tokens(load: Load, demand: Demand) -> int:
    hashes, cached = demand.hashes, load.cached
    if not hashes or hashes[0] not in cached:
        return demand.tokens
    # Caches evict a prefix's end first, so the blocks that are present come first.
    blocks = bisect_left(hashes, True, key=lambda name: name not in cached)
    return demand.tokens - blocks * demand.block


def _prefill_has_room(load: Load, demand: Demand, uncached: int) -> bool:
    # A longer queue is worth joining by as many tokens as its worker's cache saves.
    return load.tokens < QUEUED_STEPS * load.step_tokens + demand.tokens - uncached


def _decode_has_room(load: Load, demand: Demand, uncached: int) -> bool:
    return not load.sequences or (
        load.sequences + demand.sequences <= load.max_sequences
        and (load.tokens + uncached <= load.pool_tokens or not load.pool_is_tight)
    )


def _ranked(
    loads: Sequence[Load], demand: Demand, has_room: Callable[[Load, Demand, int], bool], cost: Cost
) -> list[tuple[Load, int]]:
    rows = []
    for i, load in enumerate(loads):
        uncached = uncached_tokens(load, demand)
        if has_room(load, demand, uncached):
            price = cost(load, demand, uncached)
            rows.append((load.id == demand.avoid, price, load.last_chosen, i, uncached))
    return [(loads[row[3]], row[4]) for row in sorted(rows)]


def place(
    policy: Policy, demand: Demand, decodes: Sequence[Load], prefills: Sequence[Load] | None
) -> tuple[Leg, Leg | None] | None:
    """The decode and prefill legs, or None to wait. Without `prefills`, decode workers do both."""
    sources = _ranked(prefills or (), demand, _prefill_has_room, policy.prefill_cost)
    if prefills is not None and not sources:
        return None
    for decode, to_fetch in _ranked(decodes, demand, _decode_has_room, policy.decode_cost):
        if prefills is None:
            return Leg(decode.id, to_fetch), None
        for prefill, to_compute in sources:
            if prefill.id in decode.partners:
                return Leg(decode.id, to_fetch), Leg(prefill.id, to_compute)
    return None
