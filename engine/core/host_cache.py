"""The accounts of the tier in host memory: which blocks it has, and in which of its pages.

A sequence's blocks are copied there when it ends. So the device can evict them at any later time,
with nothing to wait for. The tier has the same structure and order of eviction as the device's.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat

from engine.core.conversations import EndedSequence
from engine.core.prefix_cache import Blocks, CachedBlocks, PrefixCache
from engine.core.retention import ResumePoints
from protocol.layout import PageRows, PoolLayout, prefix_block, prefix_rule


@dataclass(slots=True, eq=False)
class Offload:
    """One sequence's copy to the host. The lists of pages and rows go by KV group."""

    sequence: EndedSequence
    rows: list[list[PageRows]]  # These are on the device.
    host_pages: list[list[int]]
    # The host's cache gains these blocks, each with its pages.
    blocks: dict[CachedBlocks, Blocks]
    held: list[list[int]]  # These are the host's pages of the whole prefix, old and new.


class HostCache:
    """Plans copies to the host, and caches their blocks once they are complete."""

    def __init__(self, layout: PoolLayout, device: PrefixCache) -> None:
        self.prefixes = PrefixCache(layout)
        self.offloads: list[Offload] = []  # These have begun and not ended.
        self._device, self._kv_groups = device, layout.kv_groups
        self._block = prefix_block(layout.kv_groups)
        # These are on their way. Each choice of a request would otherwise copy the prompt again.
        self._copying = {part: set[bytes]() for part in (self.prefixes.full, self.prefixes.windows)}
        self._resume_points: ResumePoints | None = None
        if prefix_rule(layout.kv_groups).window_blocks:
            self._resume_points = ResumePoints(layout.kv_groups, self.prefixes.windows)

    def begin_offload(self, sequence: EndedSequence) -> Offload:
        """Find room for the blocks that the host lacks. Of their windows, it takes those of value.

        The pages at both ends are held until `end_offload`.
        """
        host, device, hashes = self.prefixes, self._device, sequence.hashes
        held: list[list[int]] = [[] for _ in host.pools]
        offload = Offload(sequence, [[] for _ in held], [[] for _ in held], {}, held)
        blocks = range(len(hashes))
        if host.full.slices:
            blocks = self._add(offload, host.full, device.full, blocks)
        if host.windows.slices:
            for block in reversed(blocks):  # If room is short, the latest window matters most.
                if device.windows.value(hashes[block]):
                    self._add(offload, host.windows, device.windows, range(block, block + 1))
        device.hold_rows(offload.rows)
        self.offloads.append(offload)
        return offload

    def end_offload(self, offload: Offload, copied: bool) -> None:
        for part, blocks in offload.blocks.items():
            copying = self._copying[part]
            if copied:
                part.store({name: pages for name, pages in blocks.items() if name in copying})
            copying.difference_update(blocks)
        if self._resume_points:
            hashes, matched, prompt_end = offload.sequence
            for point, block_hash in enumerate(hashes, 1):
                if block_hash in self.prefixes.windows.pages_of:
                    self._resume_points.reached(hashes, point, matched, prompt_end)
        self.prefixes.release(offload.held)
        self._device.release_rows(offload.rows)
        self.offloads.remove(offload)

    def clear(self) -> None:
        """Forget every block, those that are on their way included."""
        for copying in self._copying.values():
            copying.clear()
        self.prefixes.clear()

    def forget(self, hashes: Collection[bytes]) -> None:
        self.prefixes.evict(hashes)

    def _add(
        self, offload: Offload, host: CachedBlocks, device: CachedBlocks, blocks: range
    ) -> range:
        """Add one part of these blocks to a copy, if need be. Return those that the host will have.

        It stops at the first block that the device lacks, or for which there is no room.
        """
        hashes, pools, copying = offload.sequence.hashes, self.prefixes.pools, self._copying[host]
        # The blocks that it has are held first, or the new ones could evict them.
        had = list(filter(host.pages_of.__contains__, hashes[blocks.start : blocks.stop]))
        for index in host.slices:
            pools[index].add_refs(pages := host.pages(index, had))
            offload.held[index] += pages
        sizes = {index: place.stop - place.start for index, place in host.slices.items()}
        room = min(pools[index].available // size for index, size in sizes.items())
        new: dict[bytes, int] = {}
        for block in blocks:
            if (block_hash := hashes[block]) in host.pages_of or block_hash in copying:
                continue
            if len(new) == room or block_hash not in device.pages_of:
                blocks = range(blocks.start, block)
                break
            new[block_hash] = block
        columns: list[list[int]] = []  # Each has the page at one place in every new block.
        for index, size in sizes.items():
            offload.rows[index] += self._rows(index, size, new.values(), device.pages(index, new))
            offload.host_pages[index] += (pages := pools[index].allocate(size * len(new)))
            offload.held[index] += pages
            columns += (pages[offset::size] for offset in range(size))
        if new:
            copying.update(new)
            gained = offload.blocks.setdefault(host, {})
            gained.update(zip(new, zip(*columns, strict=True), strict=True))
        return blocks

    def _rows(
        self, index: int, size: int, blocks: Iterable[int], pages: list[int]
    ) -> Iterator[PageRows]:
        """Name the rows of a KV group's `pages`, which are the last `size` of each block."""
        group = self._kv_groups[index]
        rows, stride = group.rows_per_page, self._block // group.page_tokens
        starts = [((block + 1) * stride - n) * rows for block in blocks for n in range(size, 0, -1)]
        return map(PageRows, pages, starts, repeat(rows))
