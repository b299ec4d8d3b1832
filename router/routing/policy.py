"""The routing policies, as pure functions of a request and the workers' loads.

On a prefill worker, the unit of cost is the time that it takes to compute one token.

Requests wait in the router until a healthy pair of workers has room, by tenant, priority and
arrival within each of three lanes. A prompt is *warm* if most of it is cached. Otherwise it is
*short* if it takes one step (`--max-num-batched-tokens`) or may overtake the long prompt under way,
and *long* if not. A request that waits for a prefill worker holds up only its own lane.

- A prefill worker has room in a lane while that holds fewer uncached tokens than two steps plus the
  request's cache credit on that worker.
- A decode worker has room while its batch and its KV pool do. A request takes one place in the
  batch, whatever its `n`.
- A request counts towards its workers' loads from the moment that they are chosen. It stops
  counting on the prefill worker once the decode worker has the prompt's KV.

Among the workers that have room, each policy chooses as follows.

- `least-loaded` takes the prefill worker with the fewest tokens queued ahead of the prompt, and the
  decode worker with the lowest sum of the used shares of its KV pool and its batch.
- `cache-aware` adds to those tokens a quarter of the worker's recent work and a price for evicting
  live conversations, and subtracts the cache credit. It favours a decode worker that holds the
  prompt's prefix, since less KV must then cross.
- `round-robin` takes the workers that were chosen longest ago.

The cache credit is 16 times the tokens that the worker's cache saves, so a conversation stays on
the worker that has its history. The more prompts resume from the same prefix, the lower the factor,
down to 1. A shared system prompt therefore spreads to every worker.

To rank many workers quickly, the router finds each one's cached prefix by binary search. It then
checks the chosen workers block by block, and chooses again if an evicted block makes a hit shorter.

Where a prompt is computed
--------------------------

With `--min-remote-tokens N`, a decode worker computes a prompt that has fewer than N uncached
tokens, and hands off the others. Without it, the router compares two delays, counted in tokens:

- The decode worker: The prompt tokens that wait there, plus (its uncached tokens + 256) x (1 + the
  answers that run on any of its ranks).
- The prefill worker: The queue ahead of the prompt, plus its uncached tokens there, plus 512.

A prompt of several steps counts 8 more answers, for those that begin meanwhile. So a turn skips the
handoff while its decode worker is idle, when only that worker has its history, or when it would
wait behind a long prompt that no more turns may overtake. A request that is placed again after a
failure is always handed off. The decode worker also hands a prompt off if it finds at least twice
as many uncached tokens as the router expected.
"""

import enum
import math
from collections.abc import Callable, Container, Sequence
from functools import cache, partial
from typing import NamedTuple

from protocol.cluster import PolicyName
from router.routing.load import Demand, Lane, WorkerLoad

# A prefill worker is kept this many steps ahead, so that it never waits for the router.
QUEUED_STEPS = 2
# On a decode worker, a token that must be received weighs as much as this many that are held.
RECEIVE_WEIGHT = 4
# Without a price on past work, a quiet cluster would send every shared prefix to one worker.
RECENT_WEIGHT = 0.25
# Computing a conversation's history again delays everyone, and evicts their caches. So a token
# of it weighs as much as this many queued ones.
AFFINITY = 16
# In a cache that is full of live conversations, a new token weighs as much as this many queued.
CROWDING_WEIGHT = 16
# A step with prompt tokens runs without a CUDA graph, which adds about the time of this many
# tokens. So does a handoff.
OVERHEAD_TOKENS = 256
# While a decode worker computes a prompt of several steps, about this many more requests reach it,
# and are delayed too.
LATER_ANSWERS = 8
# A tenant that yields leaves this share of a decode worker's batch and pool to the others.
HEADROOM = 1 / 16


class WorkerShare(NamedTuple):
    """A worker's share of a request, and the tokens that are charged to it."""

    worker: str
    uncached_tokens: int


class Placement(NamedTuple):
    """The workers that a policy chose for a request."""

    decode: WorkerShare
    prefill: WorkerShare | None = None
    # The decode worker is expected to compute this many prompt tokens itself. The prefill worker
    # then only stands by, in case the decode worker's cache has changed.
    local_tokens: int = 0


class Wait(enum.Enum):
    """Why a request cannot be placed yet, unless it only lacks room in a prefill worker's Lane."""

    FULL = enum.auto()  # Later requests would take the room that it is waiting for.
    SUSPECT = enum.auto()  # PoisonRequestGuard holds it back, and every request may pass it.


Loads = Sequence[WorkerLoad]
Closed = Container[object]  # Older requests are waiting for these reasons.
Cost = Callable[[WorkerLoad, Demand], float]


class Policy(NamedTuple):
    """The cost functions that rank workers. The cheapest worker that has room is chosen."""

    prefill_cost: Cost
    decode_cost: Cost
    unified_cost: Cost  # This ranks decode workers while there is no prefill worker.


def _last_chosen(load: WorkerLoad, demand: Demand) -> float:
    return load.last_chosen


def _queue(load: WorkerLoad, demand: Demand) -> float:
    """Return the work that would be done before this prompt's."""
    # Of other routers' prompts only the number is known.
    queued = load.tokens + load.foreign_sequences * demand.uncached(load)
    if demand.overtakes(load):  # Of the long prompts, it waits only for the step under way.
        queued += load.step_tokens - sum(work.uncached for work in load.long_prompts.values())
    return queued


def _fullness(load: WorkerLoad, demand: Demand) -> float:
    """Return the sum of the shares of a worker's pool and of its batch that are in use."""
    batch = (load.sequences + load.foreign_sequences) / load.max_sequences
    return load.tokens / load.pool_tokens + batch


def _credit(load: WorkerLoad, demand: Demand) -> float:
    """Return what a worker's cache is worth to this request.

    A prefix that many prompts resume from, such as a system prompt, is worth having on every
    worker. Its credit falls to the tokens that it saves, so that it spreads.
    """
    hit = demand.hit(load)
    resumed = load.resumed.get(demand.hashes[hit - 1], 0) if hit else 0
    return hit * demand.block * max(1.0, AFFINITY / (1 + resumed))


def _crowding(load: WorkerLoad, demand: Demand) -> float:
    """Return the price of the room that a prompt's new tokens take in a worker's cache."""
    return CROWDING_WEIGHT * demand.uncached(load) * load.live_tokens / load.cache_tokens


def _queue_and_misses(load: WorkerLoad, demand: Demand) -> float:
    past = RECENT_WEIGHT * load.recent_tokens
    return _queue(load, demand) + past + _crowding(load, demand) - _credit(load, demand)


def _fullness_and_transfers(load: WorkerLoad, demand: Demand) -> float:
    saved = demand.tokens - demand.to_receive(load)
    return _fullness(load, demand) - RECEIVE_WEIGHT * saved / load.pool_tokens


def _fullness_and_misses(load: WorkerLoad, demand: Demand) -> float:
    misses = _crowding(load, demand) - _credit(load, demand)
    return _fullness(load, demand) + RECEIVE_WEIGHT * misses / load.pool_tokens


POLICIES: dict[PolicyName, Policy] = {
    "round-robin": Policy(_last_chosen, _last_chosen, _last_chosen),
    "least-loaded": Policy(_queue, _fullness, _fullness),
    "cache-aware": Policy(_queue_and_misses, _fullness_and_transfers, _fullness_and_misses),
}


def place(
    policy: Policy, demand: Demand, decodes: Loads, prefills: Loads | None, closed: Closed = ()
) -> Placement | Wait | Lane:
    """Choose a request's workers. Without `prefills`, decode workers do both parts.

    The request may not take room in a lane that is `closed`, since older ones wait for that.

    Matching every block on every worker is too slow, so workers are ranked by estimated hits. If a
    chosen worker's real hit differs, the choice is made again from real hits alone.
    """
    everyone = (*decodes, *(prefills or ()))
    estimate = demand.estimate(everyone)
    placement = _choose(policy, estimate, decodes, prefills, closed)
    if not isinstance(placement, Placement):
        return placement
    names = {share.worker for share in (placement.decode, placement.prefill) if share}
    if all(demand.match(load) == estimate.match(load) for load in everyone if load.id in names):
        return placement
    return _choose(policy, demand, decodes, prefills, closed)


def _choose(
    policy: Policy, demand: Demand, decodes: Loads, prefills: Loads | None, closed: Closed
) -> Placement | Wait | Lane:
    roomy = [load for load in decodes if _decode_has_room(load, demand)]
    if not roomy:
        return Wait.FULL
    if prefills is None:
        decode = _ranked(roomy, demand, policy.unified_cost)[0]
        uncached = demand.uncached(decode)
        return Placement(WorkerShare(decode.id, uncached), local_tokens=uncached)
    sources = _ranked(prefills, demand, policy.prefill_cost)
    has_room = cache(partial(_prefill_has_room, demand=demand, closed=closed))
    for decode in _ranked(roomy, demand, policy.decode_cost):
        partners = [load for load in sources if load.id in decode.partners]
        if not partners:
            continue
        prefill = next(filter(has_room, partners), partners[0])
        share = WorkerShare(decode.id, demand.to_receive(decode))
        if _is_cheaper_locally(demand, decode, prefill, decodes):
            return Placement(share, WorkerShare(prefill.id, 0), demand.uncached(decode))
        if has_room(prefill):
            return Placement(share, WorkerShare(prefill.id, demand.to_compute(prefill)))
    return demand.lane(sources[0]) if sources else Wait.FULL


def _ranked(loads: Loads, demand: Demand, cost: Cost) -> list[WorkerLoad]:
    return sorted(loads, key=lambda w: (w.id == demand.avoid, cost(w, demand), w.last_chosen))


def _prefill_has_room(load: WorkerLoad, demand: Demand, closed: Closed) -> bool:
    # A longer queue is worth joining by as much as its worker's cache is worth.
    lane, room = demand.lane(load), QUEUED_STEPS * load.step_tokens + _credit(load, demand)
    ahead = load.by_lane[lane] - (0 if demand.yields else load.yielding[lane])
    return lane not in closed and ahead < room


def _decode_has_room(load: WorkerLoad, demand: Demand) -> bool:
    """A request needs one place in the batch, since its extra choices yield theirs to others."""
    places, tokens = load.max_sequences, load.pool_tokens
    if demand.yields:
        places -= math.ceil(HEADROOM * places) + load.foreign_sequences
        tokens -= math.ceil(HEADROOM * tokens)
    return not load.requests or (
        load.requests < places
        and (not load.pool_is_tight or load.tokens + demand.to_receive(load) <= tokens)
    )


def _is_cheaper_locally(
    demand: Demand, decode: WorkerLoad, prefill: WorkerLoad, decodes: Loads
) -> bool:
    """Compare the delay that each place causes, summed over the requests that suffer it."""
    # A retry is always handed off, since its prompt may be what broke its last worker.
    if decode.min_remote_tokens is not None or demand.avoid:
        return False
    in_step = [load for load in decodes if load.group == decode.group]
    answers = sum(load.sequences + load.foreign_sequences for load in in_step)
    if (uncached := demand.uncached(decode)) > decode.step_tokens:
        answers += LATER_ANSWERS
    local = decode.local_tokens + (uncached + OVERHEAD_TOKENS) * (1 + answers)
    return local < _queue(prefill, demand) + demand.to_compute(prefill) + 2 * OVERHEAD_TOKENS
