"""Who holds each page of one stream, and which unheld pages still cache a prefix."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from protocol.status import PageCounts


class Pages:
    """A page is free, held (by one or more), or cached: unheld, and evicted oldest first."""

    def __init__(self, total: int) -> None:
        self.total = total
        # Told of each prefix that becomes findable (True) or is evicted (False).
        self.watcher: Callable[[bytes, bool], None] | None = None
        self._free = list(reversed(range(total)))
        self._holders = [0] * total
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def counts(self) -> PageCounts:
        free, cached = len(self._free), len(self._cached)
        return PageCounts(self.total, free, cached, held=self.total - free - cached)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def allocate(self, count: int) -> list[int]:
        """The caller has checked that `count` pages are available."""
        pages = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        for page in pages:
            self._holders[page] = 1
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._holders[page]:
                del self._cached[page]
            self._holders[page] += 1

    def release(self, pages: list[int]) -> None:
        # Last first: a prefix is useless without its start, so its end should be evicted sooner.
        for page in reversed(pages):
            if not self._holders[page]:
                raise RuntimeError(f"page {page} was released more often than it was held")
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._prefix_of:
                self._cached[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, prefix: bytes) -> None:
        """Make a full, held page findable. The first page published for a prefix stays."""
        if prefix in self._page_of:
            return
        self._page_of[prefix] = page
        self._prefix_of[page] = prefix
        if self.watcher:
            self.watcher(prefix, True)

    def find(self, prefix: bytes) -> int | None:
        return self._page_of.get(prefix)

    def prefixes(self) -> Iterable[bytes]:
        return self._page_of.keys()

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        prefix = self._prefix_of.pop(page)
        del self._page_of[prefix]
        if self.watcher:
            self.watcher(prefix, False)
        return page
