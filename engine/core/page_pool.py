"""Reference counts for the pages of one KV group."""

from array import array
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from engine.core.eviction import EvictionQueue
from protocol.status import PageCounts

Pages = Sequence[int]
MANY_PAGES = 256  # For more pages than this, a call of NumPy is quicker than a loop.


class PagePool:
    """Hands out pages, and takes them back when their last reference is dropped.

    A page is free, held (it has references), or cached. A cached page has no reference, but keeps
    its contents for the prefix cache until its room is needed.
    """

    def __init__(
        self, total: int, evict: Callable[[list[bytes]], None], pages_per_block: int
    ) -> None:
        """`evict` must `uncache` every page of the blocks with those hashes."""
        self.total = total
        self._evict, self._pages_per_block = evict, pages_per_block
        self._free = list(reversed(range(total)))
        self._ref_counts = array("i", [0]) * total
        self._evictable = EvictionQueue()
        self._hash_of: dict[int, bytes] = {}
        self._value_of: dict[int, int] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def counts(self) -> PageCounts:
        free, cached = len(self._free), len(self._evictable)
        return PageCounts(self.total, free, cached, held=self.total - free - cached)

    def ref_count(self, page: int) -> int:
        return self._ref_counts[page]

    def count(self, pages: Iterable[int], references: int) -> int:
        return [self._ref_counts[page] for page in pages].count(references)

    def allocate(self, count: int) -> list[int]:
        """The caller has checked that `count` pages are available."""
        while (lacking := count - len(self._free)) > 0:
            # Each victim takes its whole block along, so more than these could be too many.
            victims = self._evictable.next_victims(max(1, lacking // self._pages_per_block))
            self._evict([self._hash_of[page] for page in victims])
        pages = [self._free.pop() for _ in range(count)]
        for page in pages:
            self._ref_counts[page] = 1
        return pages

    def add_refs(self, pages: Pages) -> None:
        if len(pages) > MANY_PAGES:
            pages = self._change_shared(pages, 1)
        for page in pages:
            if not self._ref_counts[page]:
                self._evictable.remove(page)
            self._ref_counts[page] += 1

    def release(self, pages: Pages) -> None:
        if len(pages) > MANY_PAGES:
            pages = self._change_shared(pages, -1)
        # A prefix is useless without its start, so its last page joins the eviction queue first.
        counts = self._ref_counts
        for page in reversed(pages):
            if not (held := counts[page]):
                raise RuntimeError(f"page {page} was released more often than it was held")
            counts[page] = held - 1
            if held > 1:
                continue
            if page in self._hash_of:
                self._evictable.add(page, self._value_of.get(page, 0))
            else:
                self._free.append(page)

    def cached_among(self, pages: Pages) -> set[int]:
        return set(filter(self._hash_of.__contains__, pages))

    def cache(self, pages: Pages, hashes: Iterable[bytes]) -> None:
        """Keep full, held pages after their release, each as part of the block with its hash."""
        self._hash_of.update(zip(pages, hashes, strict=True))

    def uncache(self, pages: Pages) -> None:
        for page in pages:
            del self._hash_of[page]
            self._value_of.pop(page, None)
            if not self._ref_counts[page]:
                self._evictable.remove(page)
                self._free.append(page)

    def value(self, page: int) -> int:
        return self._value_of.get(page, 0)

    def set_value(self, page: int, value: int) -> None:
        """Say what a cached page is worth to the eviction queue. This counts as a use."""
        self._value_of[page] = value
        if not self._ref_counts[page]:
            self._evictable.remove(page)
            self._evictable.add(page, value)

    def _change_shared(self, pages: Pages, change: int) -> list[int]:
        """Add `change` to the counts of the pages that are held before and after. Return the rest.

        The choices of a long prompt have over a million references in all, and can end together.
        """
        listed, counts = np.asarray(pages), np.asarray(self._ref_counts)
        before = counts[listed]
        step = counts.dtype.type(change)  # With a Python integer, `at` is 25 times slower.
        np.add.at(counts, listed, step)  # Unlike `+=`, this counts a repeated page twice.
        rest = listed[np.minimum(before, counts[listed]) <= 0]
        np.subtract.at(counts, rest, step)
        return rest.tolist()
