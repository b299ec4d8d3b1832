"""Position-keyed sums of a pool's rows: 64 bits for each page and KV head.

Every 32-bit word is multiplied by two odd keys, one for its layer and part and one for its place
in the sequence. An odd key cannot turn a flipped bit into a multiple of 2^64. Page ids and head
numbers play no part, so both ends of a transfer get the same sums wherever they keep the rows.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from hardware.copies import upload
from hardware.memory import GpuPool, HostPool, Pool
from protocol.errors import WireError
from protocol.layout import KVCacheGroup, PageRows, PoolLayout

if TYPE_CHECKING:
    import torch

_twin_thread = ThreadPoolExecutor(1, "checksums")


class PendingChecksums:
    def __init__(self, done: Callable[[], bool], sums: Callable[[], list[bytes]]) -> None:
        self._done, self._sums = done, sums

    def poll(self) -> list[bytes] | None:
        """For each KV group, 8 bytes for each listed page and head. None until they are ready."""
        return self._sums() if self._done() else None


def start_checksums(
    pool: Pool,
    layout: PoolLayout,
    rows: Sequence[Sequence[PageRows]],
    after: "torch.cuda.Event | None" = None,
) -> PendingChecksums:
    """Sum the rows that `rows[s]` lists for KV group s, once `after` has happened."""
    tables = [row_table(layout, index, listed) for index, listed in enumerate(rows)]
    work = list(zip(layout.kv_groups, tables, strict=True))
    if isinstance(pool, GpuPool) and "checksum" not in pool.twins:
        return _start_kernels(pool, work, after)
    future = _twin_thread.submit(_run_twin, pool, work, after)
    return PendingChecksums(future.done, future.result)


def row_table(layout: PoolLayout, index: int, rows: Sequence[PageRows]) -> np.ndarray:
    """For each page: the offset of its first listed row in plane 0, that row, and the count."""
    kv_group = layout.kv_groups[index]
    try:
        table = np.fromiter(itertools.chain.from_iterable(rows), np.int64).reshape(-1, 3)
    except OverflowError as error:
        raise WireError(f"a page or row of KV group {kv_group.name} is out of range") from error
    pages, first_rows, counts = table.T
    within = first_rows % kv_group.rows_per_page
    bad = (pages < 0) | (pages >= layout.pages[index]) | (first_rows < 0)
    bad |= (counts <= 0) | (counts > kv_group.rows_per_page - within)
    if bad.any():
        raise WireError(
            f"{rows[int(bad.argmax())]} is out of range: KV group {kv_group.name} has "
            f"{layout.pages[index]} pages of {kv_group.rows_per_page} rows"
        )
    table[:, 0] = layout.offset(index) + pages * kv_group.page_bytes + within * kv_group.row_bytes
    return table


def page_shape(kv_group: KVCacheGroup) -> tuple[int, int, int, int]:
    return (
        kv_group.heads,
        kv_group.layers * kv_group.parts,
        kv_group.rows_per_page,
        kv_group.row_bytes // 4,
    )


def warm_up_checksums(pool: GpuPool) -> None:
    """Compile both variants of the kernel, which serve every layout."""
    for row_bytes in (4, 16):
        kv_group = KVCacheGroup(
            name="", heads=1, layers=1, parts=1, row_bytes=row_bytes, rows_per_page=1
        )
        start_checksums(pool, PoolLayout((kv_group,), (1,)), [[PageRows(0, 0, 1)]])
    pool.checksum_stream.synchronize()


def _start_kernels(
    pool: GpuPool, work: list[tuple[KVCacheGroup, np.ndarray]], after: "torch.cuda.Event | None"
) -> PendingChecksums:
    import torch

    from hardware import kernels

    results = []
    with pool.working_on(pool.checksum_stream):
        if after is not None:
            pool.checksum_stream.wait_event(after)
        for kv_group, table in work:
            sums = torch.empty(len(table) * kv_group.heads, dtype=torch.int64, device="cuda")
            if len(table):
                table[:, 0] += pool.address
                kernels.launch_checksums(upload(table), sums, page_shape(kv_group))
            results.append(sums.to("cpu", non_blocking=True))
        done = pool.checksum_stream.record_event()
    return PendingChecksums(done.query, lambda: [sums.numpy().tobytes() for sums in results])


def _run_twin(
    pool: Pool, work: list[tuple[KVCacheGroup, np.ndarray]], after: "torch.cuda.Event | None"
) -> list[bytes]:
    if after is not None:
        after.synchronize()
    return [_sum_stream(pool, kv_group, table) for kv_group, table in work]


def _sum_stream(pool: Pool, kv_group: KVCacheGroup, table: np.ndarray) -> bytes:
    heads, planes, _, row_words = page_shape(kv_group)
    plane_keys = _mix(-2 - np.arange(planes)) & 0xFFFFFFFF | 1
    sums = np.empty((len(table), heads), np.uint64)
    for page, (offset, first_row, rows) in enumerate(table.tolist()):
        word_keys = _mix(np.arange(first_row * row_words, (first_row + rows) * row_words)) | 1
        words = _listed_words(pool, kv_group, offset, rows)
        sums[page] = np.einsum("pw,w->p", words, word_keys).reshape(heads, planes) @ plane_keys
    return sums.tobytes()


def _listed_words(pool: Pool, kv_group: KVCacheGroup, offset: int, rows: int) -> np.ndarray:
    """One page's listed rows on the host, as [plane, word]."""
    shape = kv_group.planes, rows * kv_group.row_bytes
    strides = kv_group.rows_per_page * kv_group.row_bytes, 1
    if isinstance(pool, HostPool):
        return np.ndarray(shape, np.uint8, pool.array, offset, strides).view(np.uint32)
    assert isinstance(pool, GpuPool)
    with pool.working_on(pool.checksum_stream):
        return pool.tensor.as_strided(shape, strides, offset).cpu().numpy().view(np.uint32)


def _mix(index: np.ndarray) -> np.ndarray:
    mixed = (index.astype(np.uint64) + 1) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 32)) * 0x5851F42D4C957F2D
    return mixed ^ (mixed >> 32)
