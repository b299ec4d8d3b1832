"""The router's queue: the order in which requests are tried, and how long they may wait."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from router.config import RouterConfig
from router.errors import ApiError, no_worker_ready
from router.routing.generation import Attempt
from router.routing.load import Lane
from router.routing.poison_guard import PoisonRequestGuard
from router.routing.policy import Closed, Wait
from router.routing.registry import WorkerRegistry


@dataclass
class RequestQueue:
    """Holds the attempts that have no workers yet.

    It is first come, first served, except that retries go first, and that a request which waits
    for room in one Lane of the prefill workers holds up only that lane.
    """

    config: RouterConfig
    registry: WorkerRegistry
    guard: PoisonRequestGuard
    # This starts an attempt without using the closed lanes, or says why it cannot.
    try_start: Callable[[Attempt, Closed], Wait | Lane | None]

    def __post_init__(self) -> None:
        # Each attempt maps to the reason for which it last had to wait.
        self.waiting: OrderedDict[Attempt, Wait | Lane | None] = OrderedDict()
        # Retries that back off, and suspects, hold nobody up. Each maps to when it is tried again.
        self._deferred: dict[Attempt, float] = {}
        # Older attempts wait for these reasons, so newer ones may not take that room.
        self._closed: set[Wait | Lane] = set()
        self._could_serve_at = self.registry.clock()

    def __iter__(self) -> Iterator[Attempt]:
        return iter((*self.waiting, *self._deferred))

    @property
    def unavailable(self) -> bool:
        """Whether the cluster has been unable to serve for longer than requests wait for that."""
        return self.registry.clock() - self._could_serve_at > self.config.unavailable_timeout_s

    def add(self, attempt: Attempt) -> None:
        self.waiting[attempt] = None
        if len(self.waiting) == 1:
            self.start_waiting()
        elif Wait.FULL not in self._closed:
            self._offer(attempt)

    def add_retry(self, attempt: Attempt, delay_s: float = 0.0) -> None:
        """Put an attempt at the front of the queue, at once or after a delay."""
        if delay_s:
            self._deferred[attempt] = attempt.since + delay_s
        else:
            self.waiting[attempt] = None
            self.waiting.move_to_end(attempt, last=False)

    def discard(self, attempt: Attempt) -> None:
        self.waiting.pop(attempt, None)
        self._deferred.pop(attempt, None)

    def start_waiting(self) -> None:
        """Start as many attempts as the workers have room for."""
        self._closed.clear()
        for attempt, reason in list(self.waiting.items()):
            if Wait.FULL in self._closed:
                return
            # Trying the rest of a closed lane would take a lookup on every worker for each.
            if reason not in self._closed:
                self._offer(attempt)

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
            elif now - attempt.since <= limit + self.guard.wait_s(attempt):
                continue  # The time for which a suspect is held does not count against it.
            elif attempt in self._deferred:
                text = f"workers failed under this request, and none was spare for {limit:g} s"
                yield attempt, ApiError(503, text, code="worker_lost")
            else:
                text = f"no worker had room for {limit:g} s"
                yield attempt, ApiError(429, text, code="overloaded")

    def _offer(self, attempt: Attempt) -> None:
        """Try to start an attempt. If it stays in line, note why."""
        reason = self.try_start(attempt, self._closed)
        if reason is None or reason is Wait.SUSPECT:
            del self.waiting[attempt]
            if reason:
                self._deferred[attempt] = 0.0  # The next tick asks the guard again.
        else:
            self.waiting[attempt] = reason
            self._closed.add(reason)
