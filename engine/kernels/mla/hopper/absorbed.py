"""The absorbed form, for 64 heads at a time. Its splits are planned as the portable kernel's.

Four warps load a tile of rows, four score it, and two groups of four add up its values. So the
matrix units work on one tile while the next ones are loaded.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.kernels.deepseek_v4.rows import CacheArgs
from engine.kernels.launch import await_inputs
from engine.kernels.mla.hopper.loading import (
    BLOCK,
    LATENT,
    LOADING_THREADS,
    ROTATED,
    copy_rows,
    load_queries,
)
from engine.kernels.mla.hopper.pipeline import describe, gl, gluon, new_event, publish
from engine.kernels.mla.hopper.scoring import score
from engine.kernels.mla.hopper.values import add_bfloat16, add_fp8
from engine.kernels.mla.splits import read_entry, rows_seen

WARPS = 4  # These add up the first half of the values. The kernel starts the others itself.


class Tiles(NamedTuple):
    """What a program keeps in shared memory."""

    queries: Any  # These are [term, head, channel], and the terms add up to the queries.
    rope_queries: Any
    rows: Any
    rope_keys: Any  # Once a tile is scored, its softmax weights take the place of these.
    alphas: Any  # These rescale the sums so far.
    head_factors: Any  # At first these scale FP8 queries, and in the end they normalize the sums.


class Operands(NamedTuple):
    """Where a program's first head lies in each tensor."""

    queries: Any
    rope_queries: Any
    out: Any
    partials: Any


class Events(NamedTuple):
    """The first and the last happen once, and the others in each turn."""

    queries_loaded: Any
    loaded: Any
    scored: Any
    free: Any
    all_scored: Any


class Split(NamedTuple):
    """A program's heads, and its tiles of rows, which are `stride` apart."""

    first_head: Any
    heads: Any  # The run has this many from `first_head` on, which may be more than a tile.
    first: Any
    end: Any
    stride: Any
    turns: Any
    is_whole: Any  # No other program has any of these heads' rows.


def suits(latent_queries: Tensor, rope_queries: Tensor) -> bool:
    """Say whether they have DeepSeek's widths, in rows that can be copied 16 bytes at a time."""
    published = (latent_queries.shape[2], rope_queries.shape[2]) == (LATENT.value, ROTATED.value)
    return published and rope_queries.stride(1) % 8 == rope_queries.storage_offset() % 8 == 0


def describe_pool(cache: CacheArgs, consecutive: bool, round_queries: bool) -> tuple[Any, Any]:
    """Describe a row's latent and rotated channels to TMA, or return two Nones to gather them.

    TMA is faster only where all is in FP8, and only if it loads a whole tile from one page.
    """
    all_fp8 = cache.COARSE.value and round_queries
    if not (all_fp8 and consecutive and cache.PAGE_ROWS.value % BLOCK.value == 0):
        return None, None
    pages = cache.pages.view(torch.bfloat16)
    slots = (len(pages) - 1) * cache.PAGE_STRIDE.value + cache.PAGE_ROWS.value
    rows = pages.as_strided((slots, pages.shape[-1]), (pages.shape[-1], 1))
    latent, rotated = rows.tensor_split([-ROTATED.value], dim=1)
    return describe(latent, BLOCK.value), describe(rotated, BLOCK.value)


@gluon.jit
def _allocate_tiles(dtype: gl.constexpr, ROUND_QUERIES: gl.constexpr):
    BITS: gl.constexpr = dtype.primitive_bitwidth
    TERMS: gl.constexpr = 1 if BITS == 16 or ROUND_QUERIES else 2
    # Four buffers fit only beside queries of 8 bits, and counting to three would take a register.
    BUFFERS: gl.constexpr = 4 if TERMS * BITS == 8 else 2
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    in_order: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    return Tiles(
        gl.allocate_shared_memory(dtype, [TERMS, BLOCK, LATENT], gl.NVMMASharedLayout(128, BITS)),
        gl.allocate_shared_memory(gl.bfloat16, [BLOCK, ROTATED], swizzled),
        gl.allocate_shared_memory(gl.bfloat16, [BUFFERS, BLOCK, LATENT * BITS // 16], swizzled),
        gl.allocate_shared_memory(gl.bfloat16, [BUFFERS, BLOCK, ROTATED], swizzled),
        gl.allocate_shared_memory(gl.float32, [BUFFERS, BLOCK], in_order),
        gl.allocate_shared_memory(gl.float32, [BLOCK], in_order),
    )


@gluon.jit
def _accumulate(tiles, events, split, operands, ROPE_STRIDE: gl.constexpr, GROUP: gl.constexpr):
    """Each of two groups loads half of the heads' queries, and adds up half of the channels."""
    queries, rope_queries, out, partials = operands
    load_queries(tiles, split, queries, rope_queries, ROPE_STRIDE, GROUP * BLOCK // 2)
    publish(events.queries_loaded, 0)
    if tiles.queries.dtype == gl.bfloat16:
        add_bfloat16(tiles, events, split, out, partials, GROUP * LATENT // 2)
    else:
        add_fp8(tiles, events, split, out, partials, GROUP * LATENT // 2)


@gluon.jit
def hopper_mla(
    queries,
    rope_queries,
    cache,
    latent_desc,
    rope_desc,
    chosen,
    req_indices,
    positions,
    run_lengths,
    plan,
    out,
    partials,
    lse,
    HEADS: gl.constexpr,
    LONGEST: gl.constexpr,
    ROPE_STRIDE: gl.constexpr,
    TOP_K: gl.constexpr,
    SCALE: gl.constexpr,
    ROUND_QUERIES: gl.constexpr,
    DEPENDENT: gl.constexpr,
):
    PARTS: gl.constexpr = (LONGEST * HEADS + BLOCK - 1) // BLOCK
    await_inputs(DEPENDENT)
    token, place, splits = read_entry(plan, gl.program_id(0) // PARTS)
    if splits == 0:
        return
    token, first_head = token.to(gl.int64), gl.program_id(0) % PARTS * BLOCK
    first_end = rows_seen(gl.load(positions + token), TOP_K)
    req_index = gl.load(req_indices + token)
    length = gl.to_tensor(1) if run_lengths is None else gl.load(run_lengths + token)
    if first_head >= length * HEADS:
        return
    first, end, stride = place * BLOCK, first_end + length - 1, splits * BLOCK
    turns = gl.cdiv(end - first, stride)
    split = Split(first_head, length * HEADS - first_head, first, end, stride, turns, splits == 1)

    if chosen is not None:
        chosen += token * TOP_K
    head = token * HEADS + first_head
    partial = gl.program_id(0) // PARTS * (LONGEST * HEADS) + first_head
    lse += partial
    operands = Operands(
        queries + head * LATENT,
        rope_queries + head * ROPE_STRIDE,
        out + head * LATENT,
        partials + partial * LATENT,
    )
    tiles = _allocate_tiles(cache.pages.dtype.element_ty, ROUND_QUERIES)
    BUFFERS: gl.constexpr = tiles.rows.shape[0]
    BY_TMA: gl.constexpr = latent_desc is not None
    events = Events(
        new_event(1, SIGNALS=2),
        new_event(BUFFERS, 1 if BY_TMA else LOADING_THREADS),
        new_event(BUFFERS),
        new_event(BUFFERS, SIGNALS=2),
        new_event(1),
    )
    gl.nvidia.hopper.fence_async_shared()  # TMA must see the new barriers.
    gl.warp_specialize(
        [
            (_accumulate, (tiles, events, split, operands, ROPE_STRIDE, 0)),
            (_accumulate, (tiles, events, split, operands, ROPE_STRIDE, 1)),
            (score, (tiles, events, split, first_end, lse, HEADS, LONGEST, SCALE, BY_TMA)),
            (copy_rows, (tiles, events, split, cache, latent_desc, rope_desc, req_index, chosen)),
        ],
        worker_num_warps=[4, 4, 4],
        # The first group gets the rest of 512, and so as many as the second.
        worker_num_regs=[192, 96, 32] if cache.COARSE else [176, 120, 40],
    )
