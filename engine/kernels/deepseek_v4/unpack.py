"""Unpacks the FP8 rows that a step's prompt chunks read, once for all of their tokens.

Thousands of a prompt's tokens read the same rows. Unpacking inside their kernels repeats that work
for each, and leaves too few registers for a wide tile.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.batch import Batch, Span, upload
from engine.kernels.deepseek_v4.rows import CacheArgs, cache_args, constant, load_rows, locate
from engine.kernels.launch import LaunchTarget, await_inputs, power_of_2, tl, triton
from engine.kernels.operands import KVCache

TILE_ROWS = 16


class Source(NamedTuple):
    """A cache that a kernel reads, with one row for each `ratio` tokens."""

    cache: KVCache
    ratio: int = 1

    def rows(self, span: Span) -> range:
        window = self.cache.window
        first = 0 if window is None else max(0, span.start + 1 - window)
        return range(first, (span.start + span.length) // self.ratio)


class _Copy(NamedTuple):
    """Where some spans' rows of one source go in a buffer of `rows` rows."""

    tiles: Tensor  # This int32 [tile, 3] has a request index, a first row and the span's last.
    offsets: Tensor  # A request's row r goes to offsets[request index] + r.
    rows: int


@triton.jit
def _unpack(
    packed, plain, tiles, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, DEPENDENT: tl.constexpr
):
    await_inputs(DEPENDENT)
    tile = tiles + 3 * tl.program_id(0)
    req_index, last = tl.load(tile), tl.load(tile + 2)
    at, dims = tl.load(tile + 1) + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :]
    slots = locate(packed, req_index, tl.minimum(at, last))
    rows = load_rows(packed, slots, plain.pages.dtype.element_ty, BLOCK_D)
    targets = locate(plain, req_index, at).to(tl.int64)[:, None] * plain.WIDTH + dims
    tl.store(plain.pages + targets, rows, (at <= last)[:, None] & (dims < plain.WIDTH))


def token_ranges(
    target: LaunchTarget,
    batch: Batch,
    sources: Sequence[Source],
    dtype: torch.dtype,
    most_bytes: int,
) -> Iterator[tuple[int, int, list[CacheArgs]]]:
    """Yield ranges of a batch's tokens, each with the caches that its kernel must read.

    Decodes read the pool. Prompt chunks read unpacked copies, as many chunks at a time as fit in
    `most_bytes`. If that is 0, or the pool is not packed, they read the pool too.
    """
    in_pool, tokens = [cache_args(source.cache, batch) for source in sources], len(batch.token_ids)
    if batch.decodes:
        yield 0, batch.decodes, in_pool
    if not (most_bytes and sources[0].cache.format.coarse):
        if batch.decodes < tokens:
            yield batch.decodes, tokens, in_pool
        return
    most_rows = most_bytes // (sources[0].cache.format.width * dtype.itemsize)
    key = "unpack", *(source.cache.kv_group for source in sources)
    for first, end, copies in batch.derive(key, lambda: list(_plan(batch, sources, most_rows))):
        pairs = zip(in_pool, copies, strict=True)
        yield first, end, [_copy(target, packed, copy, dtype) for packed, copy in pairs]


def _plan(
    batch: Batch, sources: Sequence[Source], most_rows: int
) -> Iterator[tuple[int, int, list[_Copy]]]:
    groups: list[list[Span]] = []
    room = 0
    for span in batch.spans[batch.decodes :]:
        needed = sum(len(source.rows(span)) for source in sources)
        if not groups or needed > room:
            groups.append([])
            room = most_rows
        groups[-1].append(span)
        room -= needed
    for spans in groups:
        copies = [_plan_copy(source, spans, batch.token_ids.device) for source in sources]
        yield spans[0].offset, spans[-1].offset + spans[-1].length, copies


def _plan_copy(source: Source, spans: list[Span], device: torch.device) -> _Copy:
    offsets, tiles, total = np.zeros(max(span.req_index for span in spans) + 1), [], 0
    for span in spans:
        rows = source.rows(span)
        offsets[span.req_index] = total - rows.start
        firsts = np.arange(rows.start, rows.stop, TILE_ROWS)
        tiles.append(np.stack(np.broadcast_arrays(span.req_index, firsts, rows.stop - 1), axis=1))
        total += len(rows)
    return _Copy(upload(np.concatenate(tiles), device), upload(offsets, device), total)


def _copy(target: LaunchTarget, packed: CacheArgs, copy: _Copy, dtype: torch.dtype) -> CacheArgs:
    width = packed.WIDTH.value
    rows = copy.offsets.new_empty(max(1, copy.rows), width, dtype=dtype)
    # The copy has neither pages nor packed rows, so its other constants are 0.
    sizes = dict.fromkeys(CacheArgs._fields[2:], 0) | {"ROW_STRIDE": width, "WIDTH": width}
    plain = CacheArgs(rows, copy.offsets, *map(constant, sizes.values()))
    if copy.rows:
        block = max(16, power_of_2(width))
        _unpack[(len(copy.tiles),)](
            packed, plain, copy.tiles, TILE_ROWS, block, **target.options(4)
        )
    return plain
