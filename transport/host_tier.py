"""One rank's KV pages in host memory, and the copies between them and its pool."""

import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from hardware.checksums import start_checksums
from hardware.memory import Pool
from hardware.pending import Pending
from hardware.platform import free_memory
from protocol.errors import ConfigError, TransportError
from protocol.layout import KVCacheGroup, PageRows, PoolLayout, layout_for_tokens, prefix_block
from transport.local_copy import start_copy
from transport.spans import LENGTH, SOURCE, TARGET, cut, merge, page_spans

if TYPE_CHECKING:
    from torch.cuda import Event

GIB = 1 << 30
# Drivers limit the size of one pinned allocation, and torch rounds each up to a power of two.
CHUNK_BYTES = 1 << 28
# The tier may take this share of the host's free memory. The processes need the rest to grow.
MOST_OF_FREE = 0.9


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
    """Memory for the pages of `layout`, in chunks that are pinned if the pool is on a GPU."""

    def __init__(self, pool: Pool, pool_layout: PoolLayout, layout: PoolLayout) -> None:
        self.layout = layout
        self._pool, self._pool_layout = pool, pool_layout
        self._starts = np.arange(0, layout.scratch_offset, CHUNK_BYTES)
        self._chunks = []
        for start in self._starts.tolist():
            # Other workers on this host may be taking their memory at the same time.
            check_host_has(left := layout.scratch_offset - start, free_memory(None))
            self._chunks.append(_allocate(min(left, CHUNK_BYTES), pool.gpu))
        self._shifts = np.array([chunk.ctypes.data for chunk in self._chunks]) - self._starts
        # Each page's heads had these checksums in the pool, before they were copied here.
        shapes = zip(layout.pages, (group.heads for group in layout.kv_groups), strict=True)
        self._sums = [np.zeros(shape, np.uint64) for shape in shapes]

    async def offload(
        self, rows: list[list[PageRows]], pages: list[list[int]], after: "Event | None"
    ) -> None:
        copy = self._copy(rows, pages, to_host=True, after=after)
        sums = await start_checksums(self._pool, self._pool_layout, rows, after)
        await copy
        for kept, own, found in zip(self._sums, pages, sums, strict=True):
            kept[own] = np.frombuffer(found, np.uint64).reshape(-1, kept.shape[1])

    async def reload(self, rows: list[list[PageRows]], pages: list[list[int]]) -> None:
        await self._copy(rows, pages, to_host=False)
        sums = await start_checksums(self._pool, self._pool_layout, rows)
        if sums != [kept[own].tobytes() for kept, own in zip(self._sums, pages, strict=True)]:
            raise TransportError("the pages from host memory failed their checksums")

    def _copy(
        self,
        rows: list[list[PageRows]],
        pages: list[list[int]],
        to_host: bool,
        after: "Event | None" = None,
    ) -> Pending[float]:
        by_group = [
            page_spans(self._pool_layout, self.layout, index, parts, own)
            for index, (parts, own) in enumerate(zip(rows, pages, strict=True))
        ]
        spans = merge(np.concatenate(by_group))
        spans = cut(spans, spans[:, TARGET], self._starts[1:])
        spans[:, SOURCE] += self._pool.address
        spans[:, TARGET] += self._shifts[spans[:, TARGET] // CHUNK_BYTES]
        ordered = spans if to_host else spans[:, [TARGET, SOURCE, LENGTH]]
        return start_copy(self._pool, ordered, self._chunks, after)


def _allocate(nbytes: int, gpu: int | None) -> np.ndarray:
    """Take the memory now, so that a lack of it shows at start-up."""
    if gpu is None:
        return np.full(nbytes, 0, np.uint8)
    import torch

    try:
        with torch.cuda.device(gpu):
            return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).numpy()
    except RuntimeError as error:
        raise ConfigError(f"cannot pin the memory of --kv-offloading-size: {error}") from error
