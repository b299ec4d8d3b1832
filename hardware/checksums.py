"""Position-keyed sums of a pool's rows: 64 bits for each page and KV head.

Every 32-bit word is multiplied by two odd keys, one for its layer and part and one for its place
in the sequence. An odd key cannot turn a flipped bit into a multiple of 2^64. Page ids and head
numbers play no part, so both ends of a transfer get the same sums wherever they keep the rows.

Each end sums on its pool's own device, into 64 bits for each page and KV head. Moved or missing
rows change a sum except by rare chance. The sums detect faults, not forgery.
"""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import astuple

from hardware.copies import upload
from hardware.memory import GpuPool, HostPool, Pool, SideQueue
from hardware.pending import Pending
from protocol.errors import WireError
from protocol.layout import KVCacheGroup, PageRows, PoolLayout

if TYPE_CHECKING:
    import torch

_reference_thread = ThreadPoolExecutor(1, "checksums")
_NO_ROWS = np.empty((0, 3), np.int64)


def start_checksums(
    pool: Pool,
    layout: PoolLayout,
    rows: Sequence[Sequence[PageRows]],
    after: "torch.cuda.Event | None" = None,
    queue: SideQueue | None = None,
) -> Pending[list[bytes]]:
    """Sum the rows that `rows[g]` lists for KV group g, once `after` has happened.

    For each KV group, the result has 8 bytes for each listed page and head.
    """
    tables = [row_table(layout, i, listed) if listed else _NO_ROWS for i, listed in enumerate(rows)]
    work = list(zip(layout.kv_groups, tables, strict=True))
    if isinstance(pool, GpuPool) and "checksum" not in pool.use_reference:
        return _start_kernels(pool, work, after, (queue or pool).checksum_stream)
    thread = queue.thread if queue else _reference_thread
    future = thread.submit(_run_reference, pool, work, after)
    return Pending(future.done, future.result)


def row_table(layout: PoolLayout, index: int, rows: Sequence[PageRows]) -> np.ndarray:
    """Return (byte offset of the first listed row in plane 0, that row, row count) by page."""
    group = layout.kv_groups[index]
    try:
        fields = itertools.chain.from_iterable(map(astuple, rows))
        table = np.fromiter(fields, np.int64).reshape(-1, 3)
    except OverflowError as error:
        raise WireError(f"a page or row of KV group {group.name} is out of range") from error
    pages, first_rows, counts = table.T
    within = first_rows % group.rows_per_page
    bad = (pages < 0) | (pages >= layout.pages[index]) | (first_rows < 0)
    bad |= (counts <= 0) | (counts > group.rows_per_page - within)
    if bad.any():
        raise WireError(
            f"{rows[int(bad.argmax())]} is out of range: KV group {group.name} has "
            f"{layout.pages[index]} pages of {group.rows_per_page} rows"
        )
    table[:, 0] = layout.offset(index) + pages * group.page_bytes + within * group.row_bytes
    return table


def page_shape(group: KVCacheGroup) -> tuple[int, int, int, int]:
    """Return a page's heads, planes (layers times parts) per head, rows, and words per row."""
    return group.heads, group.layers * group.parts, group.rows_per_page, group.row_bytes // 4


def warm_up_checksums(pool: GpuPool) -> None:
    """Compile both variants of the kernel, which serve every layout."""
    for row_bytes in (4, 16):
        group = KVCacheGroup(
            name="", heads=1, layers=1, parts=1, row_bytes=row_bytes, rows_per_page=1
        )
        start_checksums(pool, PoolLayout((group,), (1,)), [[PageRows(0, 0, 1)]])
    pool.checksum_stream.synchronize()


def _start_kernels(
    pool: GpuPool,
    work: list[tuple[KVCacheGroup, np.ndarray]],
    after: "torch.cuda.Event | None",
    stream: "torch.cuda.Stream",
) -> Pending[list[bytes]]:
    import torch

    from hardware import kernels

    results = [torch.empty(0, dtype=torch.int64)] * len(work)
    with pool.working_on(stream):
        if after is not None:
            stream.wait_event(after)
        for index, (group, table) in enumerate(work):
            if len(table):
                sums = torch.empty(len(table) * group.heads, dtype=torch.int64, device="cuda")
                table[:, 0] += pool.address
                kernels.launch_checksums(upload(table), sums, page_shape(group))
                results[index] = sums.to("cpu", non_blocking=True)
        done = stream.record_event()
    return Pending(done.query, lambda: [sums.numpy().tobytes() for sums in results])


def _run_reference(
    pool: Pool, work: list[tuple[KVCacheGroup, np.ndarray]], after: "torch.cuda.Event | None"
) -> list[bytes]:
    if after is not None:
        after.synchronize()
    return [_sum_group(pool, group, table) for group, table in work]


def _sum_group(pool: Pool, group: KVCacheGroup, table: np.ndarray) -> bytes:
    heads, planes, _, row_words = page_shape(group)
    plane_keys = _mix(-2 - np.arange(planes)) & 0xFFFFFFFF | 1
    sums = np.empty((len(table), heads), np.uint64)
    for page, (offset, first_row, rows) in enumerate(table.tolist()):
        word_keys = _mix(np.arange(first_row * row_words, (first_row + rows) * row_words)) | 1
        words = _listed_words(pool, group, offset, rows)
        sums[page] = np.einsum("pw,w->p", words, word_keys).reshape(heads, planes) @ plane_keys
        # NumPy drops the GIL too briefly for a waiting thread to take it, and yet each drop
        # restarts that thread's timer. So the worker's loop could wait until the last page.
        if page % 64 == 63:
            time.sleep(1e-5)
    return sums.tobytes()


def _listed_words(pool: Pool, group: KVCacheGroup, offset: int, rows: int) -> np.ndarray:
    """Return one page's listed rows on the host, as [plane, word]."""
    shape = group.planes, rows * group.row_bytes
    strides = group.rows_per_page * group.row_bytes, 1
    if isinstance(pool, HostPool):
        return np.ndarray(shape, np.uint8, pool.array, offset, strides).view(np.uint32)
    assert isinstance(pool, GpuPool)
    with pool.working_on(pool.checksum_stream):
        return pool.tensor.as_strided(shape, strides, offset).cpu().numpy().view(np.uint32)


def _mix(index: np.ndarray) -> np.ndarray:
    mixed = (index.astype(np.uint64) + 1) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 32)) * 0x5851F42D4C957F2D
    return mixed ^ (mixed >> 32)
