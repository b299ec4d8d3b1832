"""The order in which cached pages are evicted."""

import heapq
import itertools
from collections import OrderedDict


class EvictionQueue:
    """The cached pages that nobody holds. Those without a value go first, in LRU order.

    The others follow GreedyDual: a page's priority is its value plus the priority of the last page
    that was evicted before it joined. So a valuable page outlasts many cheap ones, but not forever.
    """

    def __init__(self) -> None:
        self._lru: OrderedDict[int, None] = OrderedDict()
        self._entries: dict[int, tuple[int, int, int]] = {}  # Each is (priority, order, page).
        self._heap: list[tuple[int, int, int]] = []  # It also keeps entries that were removed.
        self._floor = 0
        self._order = itertools.count()

    def __len__(self) -> int:
        return len(self._lru) + len(self._entries)

    def add(self, page: int, value: int) -> None:
        if not value:
            self._lru[page] = None
            return
        if len(self._heap) > 2 * len(self._entries):
            self._heap = sorted(self._entries.values())
        self._entries[page] = (self._floor + value, next(self._order), page)
        heapq.heappush(self._heap, self._entries[page])

    def remove(self, page: int) -> None:
        if self._entries.pop(page, None) is None:
            del self._lru[page]

    def next_victims(self, most: int) -> list[int]:
        """Choose at least one page to evict now, and at most `most`. The caller removes them."""
        if self._lru:
            return list(itertools.islice(self._lru, most))
        while self._entries.get(self._heap[0][-1]) is not self._heap[0]:
            heapq.heappop(self._heap)
        self._floor, _, page = self._heap[0]
        return [page]
