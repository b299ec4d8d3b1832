"""Finds cached pages by the hash of the block that they belong to.

A cached block has two parts, which are kept and evicted apart: its pages in the full-attention KV
groups, and its pages in the sliding windows. Each part is cached in all of its groups or in none.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import chain, filterfalse
from operator import contains

from engine.core.page_pool import PagePool, Pages
from protocol.layout import PageRows, PoolLayout, prefix_block, prefix_rule
from protocol.prefix import Match

Blocks = dict[bytes, tuple[int, ...]]  # This maps block hashes to pages.


class CachedBlocks:
    """One part of every cached block: the pages of the KV groups that are evicted together."""

    def __init__(self) -> None:
        # Each block's pages are in one flat tuple, which the garbage collector does not visit.
        self.pages_of: Blocks = {}
        self.slices: dict[int, slice] = {}  # This is each KV group's place in that tuple.
        # These are told of the blocks that are stored (True) or evicted (False).
        self.watchers: list[Callable[[Collection[bytes], bool], None]] = []
        self._pools: list[PagePool] = []  # This is the pool of each page in the tuple.

    def add_group(self, kv_group: int, pool: PagePool, pages_per_block: int) -> None:
        if pages_per_block:
            self.slices[kv_group] = slice(len(self._pools), len(self._pools) + pages_per_block)
            self._pools += [pool] * pages_per_block

    def pages(self, kv_group: int, hashes: Iterable[bytes]) -> list[int]:
        """Return one KV group's pages of these blocks, which must all be cached."""
        own, pages_of = self.slices.get(kv_group, slice(0)), self.pages_of
        return [page for block_hash in hashes for page in pages_of[block_hash][own]]

    def store(self, blocks: Blocks, replace_unused: bool = False) -> None:
        """Cache blocks from full pages that the caller holds.

        With `replace_unused`, they take the place of an older copy that nobody holds. That copy
        would be evicted before the blocks that follow it, and make them useless.
        """
        # Choices that part within a block share its first pages. A page can belong to one block
        # only, or evicting one would free it under the other.
        taken = [pool.cached_among(pages) for pool, pages in self._by_place(blocks.values())]
        if any(taken):
            blocks = {
                name: own for name, own in blocks.items() if not any(map(contains, taken, own))
            }
        known = self.pages_of.__contains__
        new = {name: blocks[name] for name in filterfalse(known, blocks)}
        if replace_unused and len(new) < len(blocks):
            unused = [name for name in filter(known, blocks) if not self._is_held(name)]
            self._unlink(unused)
            self._link({name: blocks[name] for name in unused})
        self._link(new)
        for watcher in self.watchers:
            watcher(new, True)

    def evict(self, hashes: Iterable[bytes]) -> None:
        """Evict those of these blocks that are cached. A block may be named more than once."""
        if cached := dict.fromkeys(filter(self.pages_of.__contains__, hashes)):
            self._unlink(cached)
            for watcher in self.watchers:
                watcher(cached, False)

    def value(self, block_hash: bytes) -> int:
        """Return what a block is worth to the eviction queue, which is 0 if it is not cached."""
        pages = self.pages_of.get(block_hash)
        return self._pools[0].value(pages[0]) if pages else 0

    def set_value(self, block_hash: bytes, value: int) -> None:
        for pool, page in zip(self._pools, self.pages_of[block_hash], strict=True):
            pool.set_value(page, value)

    def _is_held(self, block_hash: bytes) -> bool:
        return any(map(PagePool.ref_count, self._pools, self.pages_of[block_hash]))

    def _by_place(self, blocks: Iterable[tuple[int, ...]]) -> Iterator[tuple[PagePool, Pages]]:
        """Yield the blocks' first pages with their pool, then their second pages, and so on.

        A prompt can have 16,000 blocks, and every stream would wait for a call for each page.
        """
        pages, size = list(chain.from_iterable(blocks)), len(self._pools)
        return ((pool, pages[place::size]) for place, pool in enumerate(self._pools))

    def _link(self, blocks: Blocks) -> None:
        self.pages_of.update(blocks)
        for pool, pages in self._by_place(blocks.values()):
            pool.cache(pages, blocks)

    def _unlink(self, hashes: Iterable[bytes]) -> None:
        for pool, pages in self._by_place(map(self.pages_of.pop, hashes)):
            pool.uncache(pages)


class PrefixCache:
    """Both parts of the cached blocks, and the page pools that they live in."""

    def __init__(self, layout: PoolLayout) -> None:
        self.full = CachedBlocks()
        self.windows = CachedBlocks()
        self.pools: list[PagePool] = []
        self._rule = prefix_rule(layout.kv_groups)
        # Room is counted in the KV group that holds the most tokens.
        sizes = [g.page_tokens * n for g, n in zip(layout.kv_groups, layout.pages, strict=True)]
        self._longest = sizes.index(max(sizes))
        self._page_tokens = layout.kv_groups[self._longest].page_tokens
        block = prefix_block(layout.kv_groups)
        for index, (kv_group, total) in enumerate(zip(layout.kv_groups, layout.pages, strict=True)):
            part = self.full if kv_group.keep_tokens is None else self.windows
            evict = self.evict if part is self.full else part.evict
            pages_per_block = kv_group.cached_pages_per_block(block)
            self.pools.append(PagePool(total, evict, pages_per_block))
            part.add_group(index, self.pools[-1], pages_per_block)

    def match(self, hashes: Sequence[bytes]) -> Match:
        return self._rule.match(hashes, self.full.pages_of, self.windows.pages_of)

    def resume_pages(self, hashes: Sequence[bytes]) -> list[list[int]] | None:
        """Return each KV group's pages for resuming after these blocks, or None if any is gone.

        Each list is in the order of the tokens, and ends with the last block's last page.
        """
        if self.match(hashes).hit < len(hashes):
            return None
        window = hashes[max(0, len(hashes) - self._rule.window_blocks) :]
        return [
            self.full.pages(index, hashes)
            if index in self.full.slices
            else self.windows.pages(index, window)
            for index in range(len(self.pools))
        ]

    def room(self, evictable_share: float) -> int:
        """Return the tokens that fit in the free pages and in this share of the cached ones."""
        pages = self.pools[self._longest].counts()
        return int(pages.free + evictable_share * pages.cached) * self._page_tokens

    def hold(self, cached: list[list[int]], spare: int = 0) -> bool:
        """Keep each KV group's cached pages from eviction, if that leaves `spare` in each."""
        groups = list(zip(self.pools, cached, strict=True))
        taken = [(pool, pool.count(pages, references=0)) for pool, pages in groups]
        if any(count and count + spare > pool.available for pool, count in taken):
            return False
        for pool, pages in groups:
            pool.add_refs(pages)
        return True

    def release(self, held: list[list[int]]) -> None:
        for pool, pages in zip(self.pools, held, strict=True):
            pool.release(pages)

    def clear(self) -> None:
        """Evict every block. Pages that are held stay with their holders."""
        self.evict([*self.full.pages_of, *self.windows.pages_of])

    def hold_rows(self, rows: Iterable[list[PageRows]]) -> None:
        for pool, listed in zip(self.pools, rows, strict=True):
            pool.add_refs([part.page for part in listed])

    def release_rows(self, rows: Iterable[list[PageRows]]) -> None:
        for pool, listed in zip(self.pools, rows, strict=True):
            pool.release([part.page for part in listed])

    def evict(self, hashes: Collection[bytes]) -> None:
        """Nothing can resume from a window once the block under it is gone."""
        self.full.evict(hashes)
        self.windows.evict(hashes)
