"""Keeps each WorkerLoad up to date. No other module writes to one."""

from collections import OrderedDict

from protocol.requests import CacheEvents
from protocol.status import WorkerStatus
from router.routing.load import Demand, WorkerLoad
from router.routing.policy import Placement

# A pool is tight once more than this share of its pages is in use.
TIGHT_POOL = 0.8
# Past work counts half after each prefill worker has had about this many more prompts.
RECENT_PROMPTS = 16
# The most recent conversations count as live, up to this share of all the workers' caches.
LIVE_SHARE = 0.75

_Key = tuple[str, int]  # A conversation is known by its worker and its last block's hash.


def apply_status(load: WorkerLoad, status: WorkerStatus) -> None:
    load.step_tokens = max(1, status.max_num_batched_tokens)
    load.max_sequences = max(1, status.max_num_seqs)
    load.pool_tokens = max(1, status.kv_cache_tokens)
    load.cache_tokens = max(load.pool_tokens, status.kv_offloading_tokens)
    load.pool_is_tight = status.pages.held > TIGHT_POOL * status.pages.total
    load.min_remote_tokens = status.min_remote_tokens
    load.min_fetch_tokens = status.min_fetch_tokens
    load.rail = status.dp_rank if status.same_rail else None
    if status.role == "decode" and status.pairs is not load.pairs:
        load.pairs, load.partners = status.pairs, {p.peer for p in status.pairs if p.healthy}
    load.foreign_sequences = max(0, status.running + status.waiting - max(load.peaks))
    load.peaks.append(load.sequences)


def apply_cache_events(load: WorkerLoad, events: CacheEvents) -> None:
    if events.reset:
        load.cached, load.windows, load.resumed = set(), set(), {}
        load.offloaded, load.offloaded_windows = set(), set()
    _mirror(load, load.cached, load.windows, events)
    if events.host:
        _mirror(load, load.offloaded, load.offloaded_windows, events.host)


def _mirror(load: WorkerLoad, blocks: set[int], windows: set[int], events: CacheEvents) -> None:
    blocks.difference_update(events.evicted)
    blocks.update(events.stored)
    windows.difference_update(events.evicted_windows)
    windows.update(events.stored_windows)
    for block_hash in load.resumed.keys() & (events.evicted + events.evicted_windows):
        del load.resumed[block_hash]


class Charge:
    """What one attempt adds to its workers' loads, from its construction until its release."""

    def __init__(
        self,
        placement: Placement,
        demand: Demand,
        choices: int,
        decode: WorkerLoad,
        prefill: WorkerLoad | None,
    ) -> None:
        self.decode = decode
        self.local_tokens = placement.local_tokens
        self._tokens, self._choices = placement.decode.uncached_tokens, choices
        _add(decode, self._tokens, choices)
        decode.requests += 1
        decode.local_tokens += self.local_tokens
        # A prefill worker that only stands by is not charged, nor one whose part is done.
        self.prefill = None if self.local_tokens else prefill
        self.prefill_tokens = placement.prefill.uncached_tokens if placement.prefill else 0
        if load := self.prefill:
            self._lane, work = demand.lane(load), demand.work(load)
            if demand.overtakes(load):
                load.overtaken += work.delay_to(next(iter(load.long_prompts.values())))
            elif work.uncached > load.step_tokens:
                load.long_prompts[self] = work
            _add(load, self.prefill_tokens, 1)
            self._yielding_tokens = self.prefill_tokens if demand.yields else 0
            load.by_lane[self._lane] += self.prefill_tokens
            load.yielding[self._lane] += self._yielding_tokens

    def add_tokens(self, count: int) -> None:
        self._tokens += count
        self.decode.tokens += count

    def release_prompt(self) -> None:
        """Release the work of computing the prompt. A second call does nothing."""
        self.decode.local_tokens -= self.local_tokens
        if load := self.prefill:
            _add(load, -self.prefill_tokens, -1)
            load.by_lane[self._lane] -= self.prefill_tokens
            load.yielding[self._lane] -= self._yielding_tokens
            if next(iter(load.long_prompts), None) is self:
                load.overtaken = 0.0
            load.long_prompts.pop(self, None)
        self.local_tokens, self.prefill = 0, None

    def release_choice(self) -> None:
        self._choices -= 1
        self.decode.sequences -= 1

    def release(self) -> None:
        self.release_prompt()
        _add(self.decode, -self._tokens, -self._choices)
        self.decode.requests -= 1


def _add(load: WorkerLoad, tokens: int, sequences: int) -> None:
    load.tokens += tokens
    load.sequences += sequences
    load.peaks[-1] = max(load.peaks[-1], load.sequences)


class LoadTracker:
    """Records what outlasts a request: each worker's recent work and its live conversations.

    Each worker evicts on its own, so one that has more than its share of the recent conversations
    loses some, while another still holds those that ended long ago.
    """

    def __init__(self) -> None:
        self._prompts_since_decay = 0
        # The least recently used conversation comes first.
        self._conversations: OrderedDict[_Key, tuple[WorkerLoad, int]] = OrderedDict()
        self._live_tokens = 0

    def add(self, charge: Charge, demand: Demand, request_id: int, pool: list[WorkerLoad]) -> None:
        """Record a placement. `pool` holds the workers that usually compute prompts."""
        load = charge.prefill or charge.decode
        load.last_chosen = charge.decode.last_chosen = request_id
        if (point := demand.resume_point(load)) is not None:
            load.resumed[point] = load.resumed.get(point, 0) + 1
        if charge.prefill:
            load.recent_tokens += charge.prefill_tokens
            self._decay_recent_work(pool)
        if demand.hashes and load in pool:
            # This turn takes the place of the one that it continues or repeats.
            keys = ((load.id, block_hash) for block_hash in reversed(demand.hashes))
            if earlier := next(filter(self._conversations.__contains__, keys), None):
                self._forget(earlier)
            self._conversations[load.id, demand.hashes[-1]] = load, demand.tokens
            load.live_tokens += demand.tokens
            self._live_tokens += demand.tokens
            limit = LIVE_SHARE * sum(worker.cache_tokens for worker in pool)
            while self._live_tokens > limit:
                self._forget(next(iter(self._conversations)))

    def _decay_recent_work(self, prefills: list[WorkerLoad]) -> None:
        self._prompts_since_decay += 1
        if self._prompts_since_decay >= RECENT_PROMPTS * len(prefills):
            self._prompts_since_decay = 0
            for load in prefills:
                load.recent_tokens /= 2

    def _forget(self, key: _Key) -> None:
        load, tokens = self._conversations.pop(key)
        load.live_tokens -= tokens
        self._live_tokens -= tokens
