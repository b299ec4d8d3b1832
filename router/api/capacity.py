"""Bounds what requests hold in the router: memory, and places in its queue.

Both follow one rule: nobody may hold more than is still free afterwards. So whoever has much is
refused while there is room for whoever has little.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator

from router.errors import ApiError
from router.routing.request_queue import RequestQueue

# These estimate the bytes that Python keeps for each byte, value and container of a JSON body.
BODY_BYTES, VALUE_BYTES, CONTAINER_BYTES = 2, 48, 128
PROMPT_TOKEN_BYTES = 12  # This covers a token, its copy in a frame, and a share of a block hash.


def parsed_size(raw: bytes) -> int:
    containers = raw.count(b"[") + raw.count(b"{")
    return BODY_BYTES * len(raw) + VALUE_BYTES * raw.count(b",") + CONTAINER_BYTES * containers


class MemoryBudget:
    """The bytes that bodies, prompts and unsent replies hold, against --max-buffered-bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        self.by_tenant: Counter[str] = Counter()


class MemoryHold:
    """One request's part of the MemoryBudget."""

    def __init__(self, budget: MemoryBudget) -> None:
        self.tenant = ""  # This is set only if other tenants share the router.
        self._budget = budget
        self._bytes = 0

    def admit(self, more: int) -> None:
        """Take memory for a request that has not begun. All of its tenant's requests count."""
        self._take(more, self._budget.by_tenant[self.tenant] if self.tenant else self._bytes)

    def grow(self, more: int) -> None:
        """Take memory for a reply.

        Its own counts in full, so that large replies are cut short before small ones. A quarter of
        the rest of its tenant's counts too, so that many small ones leave a fifth to other tenants.
        """
        rest = self._budget.by_tenant[self.tenant] - self._bytes if self.tenant else 0
        self._take(more, self._bytes + rest // 4)

    def release(self, less: int | None = None) -> None:
        """Give some memory back, or by default all."""
        self._add(-(self._bytes if less is None else less))

    def _take(self, more: int, held: int) -> None:
        budget = self._budget
        if 2 * (self._bytes + more) > budget.limit:
            problem = f"this request needs over half of the router's {budget.limit} bytes"
            raise ApiError(413, f"{problem} (--max-buffered-bytes)")
        if held + more > budget.limit - budget.total - more:
            problem = "the router's memory for bodies and replies is full (--max-buffered-bytes)"
            raise ApiError(429, problem, code="overloaded")
        self._add(more)

    def _add(self, change: int) -> None:
        self._bytes += change
        self._budget.total += change
        self._budget.by_tenant[self.tenant] += change


class QueuePlaces:
    """Holds places in the queue for the prompts that are on their way to it."""

    def __init__(self, queue: RequestQueue) -> None:
        self._queue, self._limit = queue, queue.config.max_queued_requests
        self._total = 0
        self._by_tenant: Counter[str] = Counter()

    @contextlib.contextmanager
    def held(self, tenant: str, prompts: int = 1) -> Iterator[None]:
        free = self._limit - self._total - len(self._queue.waiting) - prompts
        if free < 0:
            problem = f"the router's queue of {self._limit} prompts is full"
            raise ApiError(429, problem, code="overloaded")
        own = self._by_tenant[tenant] + self._queue.count(tenant)
        if self._queue.fair_share.shared and own > free:
            problem = f"the tenant {tenant} has filled its share of the router's queue"
            raise ApiError(429, problem, code="overloaded")
        self._total += prompts
        self._by_tenant[tenant] += prompts
        try:
            yield
        finally:
            self._total -= prompts
            self._by_tenant[tenant] -= prompts
