"""The inputs of placement: each worker's load and cache, and what a request asks for."""

import enum
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from protocol.overtaking import PromptWork
from protocol.prefix import Match, PrefixRule
from protocol.requests import HeldPrefix
from protocol.status import PairStatus

# A worker's status may be as old as this many of its updates.
_STALE_UPDATES = 5


class Lane(enum.Enum):
    """A kind of prompt. Each has its own room on a prefill worker, so none shuts another out."""

    WARM = enum.auto()  # Most of it is cached there, or will be fetched.
    SHORT = enum.auto()  # It takes one step at most, or may overtake the long prompt there.
    LONG = enum.auto()


@dataclass(eq=False, slots=True)
class WorkerLoad:
    """What a router knows about one worker. Only load_tracker.py writes to it."""

    id: str
    group: str = ""  # Data-parallel ranks of one worker share this, and take their steps together.
    step_tokens: int = 1
    max_sequences: int = 1
    pool_tokens: int = 1
    cache_tokens: int = 1  # Its pool holds this many, or its tier in host memory if that is larger.
    pool_is_tight: bool = False  # This is the worker's own report, which counts shared pages once.
    min_remote_tokens: int | None = None  # A decode worker with its own setting follows that.
    partners: Collection[str] = ()  # A decode worker has verified its pairs with these workers.
    pairs: Sequence[PairStatus] = ()  # They were read from this list, which rarely changes.
    min_fetch_tokens: int | None = None  # With None, it neither fetches nor lets others fetch.
    rail: int | None = None  # It reaches only the workers that have the same value here.

    # These mirror its prefix cache: the blocks' full-attention state, and their sliding windows.
    cached: set[int] = field(default_factory=set)
    windows: set[int] = field(default_factory=set)
    # These do the same for its tier in host memory.
    offloaded: set[int] = field(default_factory=set)
    offloaded_windows: set[int] = field(default_factory=set)
    # This counts the prompts that resumed after each block.
    resumed: dict[int, int] = field(default_factory=dict)

    # These are charged when a request is placed, and released when the worker's part is done.
    tokens: int = 0
    by_lane: Counter[Lane] = field(default_factory=Counter)  # This divides up a prefill worker's.
    yielding: Counter[Lane] = field(default_factory=Counter)  # These are some of `by_lane`.
    # A prefill worker computes these prompts, which take several steps each, one after another.
    long_prompts: dict[object, PromptWork] = field(default_factory=dict)
    overtaken: float = 0.0  # Short prompts have delayed the first of them by this much.
    local_tokens: int = 0  # A decode worker has yet to compute these prompt tokens itself.
    requests: int = 0
    sequences: int = 0

    # These are the most sequences that this router had there, between each two recent updates.
    peaks: deque[int] = field(default_factory=lambda: deque([0], maxlen=_STALE_UPDATES))
    foreign_sequences: int = 0  # The worker reports this many more, which other routers sent.
    live_tokens: int = 0  # The live conversations that it prefills have this many tokens in all.
    recent_tokens: float = 0.0  # This is a decaying sum of the prompt tokens that it was given.
    last_chosen: int = 0  # This is the id of the last request that it was given.


@dataclass(slots=True)
class Demand:
    """What one request needs at one moment.

    It remembers its cache lookups, so each attempt to place a request builds a new one.
    """

    tokens: int
    hashes: Sequence[int] = ()
    block: int = 1  # Each hash covers this many tokens.
    rule: PrefixRule = field(default_factory=PrefixRule)
    avoid: str | None = None  # This worker has just failed the request.
    yields: bool = False  # Its tenant must leave room for others.
    # On each rail, this is the longest prefix that could be fetched. Estimates share it.
    held: dict[int | None, HeldPrefix] = field(default_factory=dict)
    _matches: dict[str, Match] = field(default_factory=dict, init=False)
    _host_hits: dict[str, int] = field(default_factory=dict)  # Estimates share these too.
    _estimate: "Demand | None" = field(default=None, init=False)

    def estimate(self, loads: Iterable[WorkerLoad]) -> "Demand":
        """Return a copy whose matches on these workers were found by binary search.

        A cache can hold a block whose earlier blocks were evicted, and the search may jump over
        such a gap. So an estimated hit is never too short, but it may be too long.
        """
        estimate = self._estimate = self._estimate or replace(self)
        hashes, backwards, known = self.hashes, self.hashes[::-1], estimate._matches
        rule = PrefixRule(window_blocks=self.rule.window_blocks, full_attention=False)
        for load in [load for load in loads if self.rule.full_attention and load.id not in known]:
            end = len(hashes) - bisect_left(backwards, True, key=load.cached.__contains__)
            hit = rule.match(hashes[:end], (), load.windows).hit if rule.window_blocks else end
            known[load.id] = Match(end, hit)
        return estimate

    def match(self, load: WorkerLoad) -> Match:
        if load.id not in self._matches:
            self._matches[load.id] = self.rule.match(self.hashes, load.cached, load.windows)
        return self._matches[load.id]

    def hit(self, load: WorkerLoad) -> int:
        """Return the blocks that a worker can reuse, from its pool or from its host memory."""
        if not (load.offloaded or load.offloaded_windows):
            return self.match(load).hit
        if load.id not in self._host_hits:
            on_host = self.rule.match(self.hashes, load.offloaded, load.offloaded_windows)
            self._host_hits[load.id] = on_host.hit
        return max(self.match(load).hit, self._host_hits[load.id])

    def cached(self, load: WorkerLoad) -> int:
        """Return the tokens that the worker need not compute."""
        return self.hit(load) * self.block

    def best_hit(self, loads: Collection[WorkerLoad]) -> HeldPrefix:
        """Return the first of these with the longest hit, which may be 0 tokens."""
        best, estimate = HeldPrefix("", 0), self.estimate(loads)
        for load in loads:
            if estimate.cached(load) > best.tokens and self.cached(load) > best.tokens:
                best = HeldPrefix(load.id, self.cached(load))
        return best

    def find_holders(
        self, rails: Mapping[int | None, Collection[WorkerLoad]], but: str | None = None
    ) -> None:
        """Fill in `held`, from any of these workers `but` one."""
        for rail, loads in rails.items():
            self.held[rail] = self.best_hit([load for load in loads if load.id != but])

    def uncached(self, load: WorkerLoad) -> int:
        return self.tokens - self.cached(load)

    def to_compute(self, load: WorkerLoad) -> int:
        """Return the tokens that a worker is left with once it has fetched what it would."""
        held, least = self.held.get(load.rail), load.min_fetch_tokens
        if held and least and held.tokens - self.cached(load) >= least:
            return self.tokens - held.tokens
        return self.uncached(load)

    def to_receive(self, load: WorkerLoad) -> int:
        """Return the tokens that a handoff must bring. It always brings the sliding windows."""
        return self.tokens - self.match(load).blocks * self.block

    def resume_point(self, load: WorkerLoad) -> int | None:
        """Return the hash of the last block that the worker can reuse."""
        hit = self.hit(load)
        return self.hashes[hit - 1] if hit else None

    def work(self, load: WorkerLoad) -> PromptWork:
        return PromptWork(self.tokens, self.to_compute(load))

    def overtakes(self, load: WorkerLoad) -> bool:
        """Whether a prefill worker's scheduler would put it ahead of the long prompts there."""
        if (oldest := next(iter(load.long_prompts.values()), None)) is None:
            return False
        return self.work(load).may_overtake(oldest, load.overtaken, load.step_tokens)

    def lane(self, load: WorkerLoad) -> Lane:
        if 2 * (uncached := self.to_compute(load)) <= self.tokens:
            return Lane.WARM
        return Lane.SHORT if uncached <= load.step_tokens or self.overtakes(load) else Lane.LONG
