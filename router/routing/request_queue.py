"""The router's queue: the order in which requests are tried, and how long they may wait."""

import bisect
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from router.config import RouterConfig
from router.errors import ApiError, no_worker_ready
from router.routing.fair_share import FairShare
from router.routing.generation import Attempt, PromptBatch
from router.routing.load import Lane
from router.routing.poison_guard import PoisonRequestGuard
from router.routing.policy import Closed, Wait
from router.routing.registry import WorkerRegistry

# Placing a prompt takes time in proportion to its tokens, plus about that of this many.
PLACEMENT_TOKENS = 2048
# After this many, the event loop gets a turn, so that the streams go on.
TOKENS_PER_TURN = 1 << 17
Reason = Wait | Lane | PromptBatch  # A request waits for one of these.


@dataclass
class RequestQueue:
    """Holds the attempts that have no workers yet, in one line for each tenant.

    The tenant with the least usage is served first. Its line has retries first, and then goes by
    priority and arrival. A request that waits for room in one Lane of the prefill workers holds up
    only that lane, and a prompt that waits for the others of its batch holds up only that batch.
    """

    config: RouterConfig
    registry: WorkerRegistry
    guard: PoisonRequestGuard
    fair_share: FairShare
    # This starts an attempt without using the closed lanes, or says why it cannot. Its last
    # argument says whether the attempt yields to other tenants.
    try_start: Callable[[Attempt, Closed, bool], Reason | None]

    def __post_init__(self) -> None:
        # Each attempt maps to the reason for which it last had to wait.
        self.waiting: dict[Attempt, Reason | None] = {}
        self._lines: defaultdict[str, list[Attempt]] = defaultdict(list)
        self._ranks: dict[Attempt, tuple[int, ...]] = {}  # Each line is sorted by these.
        self._arrivals = itertools.count()
        # Retries that back off, and suspects, hold nobody up. Each maps to when it is tried again.
        self._deferred: dict[Attempt, float] = {}
        # Earlier attempts wait for these reasons, so later ones may not take that room. Those that
        # yield have less room than the others, and so a set of their own.
        self._closed: dict[bool, set[Reason]] = {False: set(), True: set()}
        self._could_serve_at = self.registry.clock()

    def __iter__(self) -> Iterator[Attempt]:
        return iter((*self.waiting, *self._deferred))

    @property
    def unavailable(self) -> bool:
        """Whether the cluster has been unable to serve for longer than requests wait for that."""
        return self.registry.clock() - self._could_serve_at > self.config.unavailable_timeout_s

    def count(self, tenant: str) -> int:
        return len(self._lines.get(tenant, ()))

    def add(self, attempt: Attempt) -> None:
        self._insert(attempt, (1, attempt.generation.priority, next(self._arrivals)))
        if len(self.waiting) == 1:
            self._reopen()
        if Wait.FULL not in self._closed[yields := self._yields(attempt)]:
            self._offer(attempt, yields)

    def add_retry(self, attempt: Attempt, delay_s: float = 0.0) -> None:
        """Put an attempt at the front of its line, at once or after a delay."""
        if delay_s:
            self._deferred[attempt] = attempt.since + delay_s
        else:
            self._insert(attempt, (0, -next(self._arrivals)))

    def discard(self, attempt: Attempt) -> None:
        self._deferred.pop(attempt, None)
        if attempt in self.waiting:
            line = self._lines[tenant := attempt.generation.tenant]
            del line[bisect.bisect_left(line, self._ranks[attempt], key=self._ranks.__getitem__)]
            del self.waiting[attempt], self._ranks[attempt]
            if not line:
                del self._lines[tenant]

    def start_waiting(self) -> bool:
        """Start attempts while the workers have room. Return True if it must go on next turn."""
        self._reopen()
        accounts, tokens = self.fair_share.accounts, 0
        lines = [(accounts[name].usage, name, iter(line[:])) for name, line in self._lines.items()]
        heapq.heapify(lines)
        while lines:
            if tokens >= TOKENS_PER_TURN:
                self._close(Wait.FULL, yields=False)  # No newcomer may pass the rest meanwhile.
                return True
            _, name, line = heapq.heappop(lines)
            if started := self._start_next(line):
                prompt = started.generation.prompt
                tokens += PLACEMENT_TOKENS + len(prompt.token_ids)
                tokens += len(prompt.sampling.allowed_token_ids)
                heapq.heappush(lines, (accounts[name].usage, name, line))
        return False

    def tick(self, now: float) -> None:
        """Note whether the cluster can serve, and bring back the deferred attempts that are due."""
        if self.registry.was_ready and (self.registry.decodes or self.registry.replacing):
            self._could_serve_at = now
        for attempt in [a for a, due in reversed(self._deferred.items()) if due <= now]:
            del self._deferred[attempt]
            self.add_retry(attempt)

    def expired(self, now: float) -> Iterator[tuple[Attempt, ApiError]]:
        """Yield each attempt that has waited too long, with the error for its client."""
        unavailable = self.unavailable
        limit = self.config.unavailable_timeout_s if unavailable else self.config.queue_timeout_s
        for attempt in [a for a in self if now - a.since > limit]:
            if unavailable:
                yield attempt, no_worker_ready(limit)
            elif isinstance(self.waiting.get(attempt), PromptBatch):
                attempt.since = now  # Its request is being served, under the stall deadline.
            elif now - attempt.since <= limit + self.guard.wait_s(attempt):
                continue  # The time for which a suspect is held does not count against it.
            elif attempt in self._deferred:
                text = f"workers failed under this request, and none was spare for {limit:g} s"
                yield attempt, ApiError(503, text, code="worker_lost")
            else:
                text = f"no worker had room for {limit:g} s"
                yield attempt, ApiError(429, text, code="overloaded")

    def _insert(self, attempt: Attempt, rank: tuple[int, ...]) -> None:
        self.waiting[attempt], self._ranks[attempt] = None, rank
        line = self._lines[attempt.generation.tenant]
        bisect.insort(line, attempt, key=self._ranks.__getitem__)

    def _yields(self, attempt: Attempt) -> bool:
        """A retry has been admitted once, and its client may be in the middle of an answer."""
        fair_share = self.fair_share
        if not fair_share.shared or attempt.is_retry:
            return False
        return fair_share.yields(fair_share.accounts[attempt.generation.tenant])

    def _start_next(self, line: Iterator[Attempt]) -> Attempt | None:
        """Start the first of a line's remaining attempts that has room, and return it."""
        for attempt in line:
            closed = self._closed[yields := self._yields(attempt)]
            if Wait.FULL in closed:
                break
            # Trying the rest of a closed lane would take a lookup on every worker for each.
            if self.waiting[attempt] not in closed and self._offer(attempt, yields):
                return attempt
        return None

    def _offer(self, attempt: Attempt, yields: bool) -> bool:
        """Try to start an attempt, and return whether it did. If it stays in line, note why."""
        reason = self.try_start(attempt, self._closed[yields], yields)
        if reason is None or reason is Wait.SUSPECT:
            self.discard(attempt)
            if reason:
                self._deferred[attempt] = 0.0  # The next tick asks the guard again.
        else:
            self.waiting[attempt] = reason
            self._close(reason, yields)
        return reason is None

    def _close(self, reason: Reason, yields: bool) -> None:
        self._closed[True].add(reason)
        self._closed[yields].add(reason)

    def _reopen(self) -> None:
        for closed in self._closed.values():
            closed.clear()
