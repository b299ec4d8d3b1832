"""One rank's KV pages in host memory, and the copies between them and its pool.

- Other workers fetch straight from this tier, and verify the same checksums, even with
  `--no-checksums`.
- On `mori` it is registered in regions like the pool, at start-up and after each fence. Some NICs
  hold that much only in transparent huge pages. If one refuses, the worker warns, and copies what
  it sends into a registered buffer.
- A worker's ranks share the size evenly. Under TP, each keeps its own heads, or its own copy of
  DeepSeek-V4's state.
- The memory is taken at start-up, in chunks of 256 MiB that are pinned if the pool is on a GPU. A
  size above 90% of what the node or pod has free is refused. So is one too small for a single
  block.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from hardware.checksums import start_checksums
from hardware.memory import Pool, SideQueue
from hardware.pending import next_poll
from hardware.platform import free_memory
from protocol.errors import ConfigError, TransportError
from protocol.layout import KVCacheGroup, PageRows, PoolLayout, layout_for_tokens, prefix_block
from transport.host_memory import HostMemory
from transport.local_copy import start_copy
from transport.spans import LENGTH, SOURCE, TARGET, page_spans

if TYPE_CHECKING:
    from torch.cuda import Event

GIB = 1 << 30
# The tier may take this share of the host's free memory. The processes need the rest to grow.
MOST_OF_FREE = 0.9
# Copies go in pieces. Offloads queue no more while this much of theirs is under way, since some
# GPUs run several streams on one hardware queue.
PIECE_BYTES = 64 << 20
OFFLOADING_PROGRAMS = 4  # Nobody waits for an offload, so it takes little of the GPU and of PCIe.

Rows = list[list[PageRows]]  # These are each KV group's rows in the pool.
Pages = list[list[int]]  # These are the host's pages for them.


def host_layout(kv_groups: Sequence[KVCacheGroup], nbytes: int) -> PoolLayout:
    """Return the largest layout that fits. No sequence runs there, so its windows are all cache."""

    def layout_for(tokens: int) -> PoolLayout:
        return layout_for_tokens(kv_groups, tokens, max_num_seqs=0, max_num_batched_tokens=0)

    tokens = bisect.bisect_right(range(1, 1 << 40), nbytes, key=lambda n: layout_for(n).nbytes)
    block, sizes = prefix_block(kv_groups), zip(kv_groups, layout_for(tokens).pages, strict=True)
    if tokens < block or any(pages < group.cached_pages_per_block(block) for group, pages in sizes):
        raise ConfigError(
            f"--kv-offloading-size leaves each rank {nbytes / GIB:.3g} GiB, "
            "which is too little for one cached prefix"
        )
    return layout_for(tokens)


def check_host_has(nbytes: int, free: int) -> None:
    if nbytes > MOST_OF_FREE * free:
        raise ConfigError(
            f"--kv-offloading-size needs {nbytes / GIB:,.2f} GiB more on this node or pod, which "
            f"has {free / GIB:,.2f} GiB free. At most {MOST_OF_FREE:.0%} of that may be used"
        )


class HostTier:
    """Holds the pages of `layout`, each with the checksums that it had in the pool."""

    def __init__(self, pool: Pool, pool_layout: PoolLayout, layout: PoolLayout) -> None:
        self.layout = layout
        # Other workers on this host may be taking their memory at the same time.
        self.memory = HostMemory(
            layout.scratch_offset, pool.gpu, lambda left: check_host_has(left, free_memory(None))
        )
        self._pool, self._pool_layout = pool, pool_layout
        self._offloading = SideQueue(pool.gpu, OFFLOADING_PROGRAMS)
        self._offloading_bytes = 0
        shapes = zip(layout.pages, (group.heads for group in layout.kv_groups), strict=True)
        self._sums = [np.zeros(shape, np.uint64) for shape in shapes]

    def checksums(self, pages: Pages) -> list[bytes]:
        return [kept[own].tobytes() for kept, own in zip(self._sums, pages, strict=True)]

    async def offload(self, rows: Rows, pages: Pages, after: "Event | None") -> None:
        for piece in self._pieces(rows, pages):
            while self._offloading_bytes >= PIECE_BYTES:
                await next_poll()
            self._offloading_bytes += (nbytes := self.layout.bytes_of(piece[0]))
            try:
                await self._offload_piece(*piece, after)
            finally:
                self._offloading_bytes -= nbytes

    async def reload(self, rows: Rows, pages: Pages) -> None:
        """Queue all pieces at once, as a prompt waits. Each is summed while the next is copied."""
        pool, queue, started = self._pool, self.memory.reading, []
        for parts, own in self._pieces(rows, pages):
            spans = self._spans(parts, own)[:, [TARGET, SOURCE, LENGTH]]
            start_copy(pool, spans, self.memory, None, queue)
            sums = start_checksums(pool, self._pool_layout, parts, queue.copied(), queue)
            started.append((sums, own))
        # Even after a damaged piece, the pages must be held until the last has been written.
        intact = [await sums == self.checksums(own) for sums, own in started]
        if not all(intact):
            raise TransportError("the pages from host memory failed their checksums")

    async def _offload_piece(self, rows: Rows, pages: Pages, after: "Event | None") -> None:
        pool, queue = self._pool, self._offloading
        copy = start_copy(pool, self._spans(rows, pages), self.memory, after, queue)
        sums = await start_checksums(pool, self._pool_layout, rows, after, queue)
        await copy
        for kept, own, found in zip(self._sums, pages, sums, strict=True):
            kept[own] = np.frombuffer(found, np.uint64).reshape(-1, kept.shape[1])

    def _pieces(self, rows: Rows, pages: Pages) -> Iterator[tuple[Rows, Pages]]:
        for cuts in self.layout.pieces(rows, PIECE_BYTES):
            yield (
                [parts[cut] for parts, cut in zip(rows, cuts, strict=True)],
                [own[cut] for own, cut in zip(pages, cuts, strict=True)],
            )

    def _spans(self, rows: Rows, pages: Pages) -> np.ndarray:
        """Return addresses, from the pool to the host. Unmerged, they share out evenly."""
        by_group = [
            page_spans(self._pool_layout, self.layout, index, parts, own)
            for index, (parts, own) in enumerate(zip(rows, pages, strict=True))
            if parts
        ]
        spans = self.memory.locate(np.concatenate(by_group), TARGET)
        spans[:, SOURCE] += self._pool.address
        return spans
