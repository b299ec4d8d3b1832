"""The accounts of the tier in host memory: which blocks it has, and in which of its pages.

A sequence's blocks are copied there when it ends. So the device can evict them at any later time,
with nothing to wait for. The tier has the same structure and order of eviction as the device's.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

from engine.core.conversations import EndedSequence
from engine.core.prefix_cache import CachedBlocks, PrefixCache
from engine.core.retention import ResumePoints
from protocol.layout import PageRows, PoolLayout, prefix_block, prefix_rule


@dataclass(slots=True, eq=False)
class Offload:
    """One sequence's copy to the host. The lists of pages and rows go by KV group."""

    sequence: EndedSequence
    rows: list[list[PageRows]]  # These are on the device.
    host_pages: list[list[int]]
    blocks: list[tuple[CachedBlocks, bytes, tuple[int, ...]]]  # The host's cache gains these.
    held: list[list[int]]  # These are the host's pages of the whole prefix, old and new.


class HostCache:
    """Plans copies to the host, and caches their blocks once they are complete."""

    def __init__(self, layout: PoolLayout, device: PrefixCache) -> None:
        self.prefixes = PrefixCache(layout)
        self.offloads: list[Offload] = []  # These have begun and not ended.
        self._device, self._kv_groups = device, layout.kv_groups
        self._block = prefix_block(layout.kv_groups)
        # These are on their way. Each choice of a request would otherwise copy the prompt again.
        self._copying: set[tuple[CachedBlocks, bytes]] = set()
        self._resume_points: ResumePoints | None = None
        if prefix_rule(layout.kv_groups).window_blocks:
            self._resume_points = ResumePoints(layout.kv_groups, self.prefixes.windows)

    def begin_offload(self, sequence: EndedSequence) -> Offload:
        """Find room for the blocks that the host lacks. Of their windows, it takes those of value.

        The pages at both ends are held until `end_offload`.
        """
        host, device, hashes = self.prefixes, self._device, sequence.hashes
        held: list[list[int]] = [[] for _ in host.pools]
        offload = Offload(sequence, [[] for _ in held], [[] for _ in held], [], held)
        # The blocks that it has are held first, or the new ones could evict them.
        had = list(takewhile(host.full.pages_of.__contains__, hashes))
        for index in host.full.slices:
            held[index] += host.full.pages(index, had)
            host.pools[index].add_refs(held[index])
        blocks = len(had) if host.full.slices else len(hashes)
        while blocks < len(hashes) and self._add(offload, host.full, device.full, blocks):
            blocks += 1
        for block in reversed(range(blocks)):  # If room is short, the latest window matters most.
            if device.windows.value(hashes[block]):
                self._add(offload, host.windows, device.windows, block)
        device.hold_rows(offload.rows)
        self.offloads.append(offload)
        return offload

    def end_offload(self, offload: Offload, copied: bool) -> None:
        for part, block_hash, pages in offload.blocks:
            if copied and (part, block_hash) in self._copying:
                part.store(block_hash, pages)
            self._copying.discard((part, block_hash))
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
        self._copying.clear()
        self.prefixes.clear()

    def forget(self, hashes: Iterable[bytes]) -> None:
        for block_hash in hashes:
            self.prefixes.evict(block_hash)

    def _add(self, offload: Offload, host: CachedBlocks, device: CachedBlocks, block: int) -> bool:
        """Add one part of a block to a copy, if need be. Return whether the host will have it."""
        block_hash, pools = offload.sequence.hashes[block], self.prefixes.pools
        if (host, block_hash) in self._copying:
            return True
        if block_hash in host.pages_of:
            for index in host.slices:
                pools[index].add_refs(had := host.pages(index, [block_hash]))
                offload.held[index] += had
            return True
        sizes = {index: place.stop - place.start for index, place in host.slices.items()}
        if block_hash not in device.pages_of or any(pools[i].available < sizes[i] for i in sizes):
            return False
        pages: list[int] = []
        for index, size in sizes.items():
            group, new = self._kv_groups[index], pools[index].allocate(size)
            first = (block + 1) * self._block // group.page_tokens - size
            offload.rows[index] += (
                PageRows(page, entry * group.rows_per_page, group.rows_per_page)
                for entry, page in enumerate(device.pages(index, [block_hash]), first)
            )
            offload.host_pages[index] += new
            offload.held[index] += new
            pages += new
        self._copying.add((host, block_hash))
        offload.blocks.append((host, block_hash, tuple(pages)))
        return True
