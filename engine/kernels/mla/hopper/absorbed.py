"""The absorbed form, for 64 heads at a time. It divides a step as the portable kernel does.

Four warps load a tile of rows, four score it, and two groups of four add up its values. So the
matrix units work on one tile while the next ones are loaded.
"""

from typing import Any, NamedTuple

from torch import Tensor

from engine.kernels.launch import await_inputs
from engine.kernels.mla.hopper.loading import (
    BLOCK,
    LATENT,
    LOADING_THREADS,
    ROTATED,
    copy_rows,
    load_queries,
)
from engine.kernels.mla.hopper.pipeline import gl, gluon, new_event, publish
from engine.kernels.mla.hopper.scoring import score
from engine.kernels.mla.hopper.values import add_bfloat16, add_fp8
from engine.kernels.mla.splits import count_splits, rows_seen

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
    """Where a run's first head lies in each tensor."""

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
    end_head: Any
    first: Any
    end: Any
    stride: Any
    turns: Any
    is_whole: Any  # No other program has any of these heads' rows.


def suits(latent_queries: Tensor, rope_queries: Tensor) -> bool:
    """Say whether they have DeepSeek's widths, in rows that can be copied 16 bytes at a time."""
    published = (latent_queries.shape[2], rope_queries.shape[2]) == (LATENT.value, ROTATED.value)
    return published and rope_queries.stride(1) % 8 == rope_queries.storage_offset() % 8 == 0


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


@gluon.jit(do_not_specialize=["first_token"])
def hopper_mla(
    queries,
    rope_queries,
    cache,
    chosen,
    req_indices,
    positions,
    run_lengths,
    out,
    partials,
    lse,
    split_counts,
    first_token,
    HEADS: gl.constexpr,
    LONGEST: gl.constexpr,
    ROPE_STRIDE: gl.constexpr,
    TOP_K: gl.constexpr,
    SCALE: gl.constexpr,
    CORES: gl.constexpr,
    BLOCK_T: gl.constexpr,
    ROUND_QUERIES: gl.constexpr,
    DEPENDENT: gl.constexpr,
):
    PARTS: gl.constexpr = (LONGEST * HEADS + BLOCK - 1) // BLOCK
    await_inputs(DEPENDENT)
    index, first_head = gl.program_id(0) // PARTS, gl.program_id(0) % PARTS * BLOCK
    token = first_token + index.to(gl.int64)
    first_end = rows_seen(gl.load(positions + token), TOP_K)
    req_index = gl.load(req_indices + token)
    length = gl.to_tensor(1) if run_lengths is None else gl.load(run_lengths + token)
    if first_head >= length * HEADS:
        return
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    splits = count_splits(
        positions, run_lengths, split_counts, first_token, first_end, length,
        first_head + gl.arange(0, BLOCK, layout), gl.arange(0, BLOCK_T, layout),
        HEADS, PARTS, TOP_K, CORES, BLOCK,
    )  # fmt: skip
    if gl.program_id(1) >= splits:
        return
    first, end, stride = gl.program_id(1) * BLOCK, first_end + length - 1, splits * BLOCK
    turns = gl.cdiv(end - first, stride)
    split = Split(first_head, length * HEADS, first, end, stride, turns, splits == 1)

    if chosen is not None:
        chosen += token * TOP_K
    head, part = token * HEADS, index * HEADS * gl.num_programs(1) + gl.program_id(1)
    operands = Operands(
        queries + head * LATENT,
        rope_queries + head * ROPE_STRIDE,
        out + head * LATENT,
        partials + part * LATENT,
    )
    tiles = _allocate_tiles(cache.pages.dtype.element_ty, ROUND_QUERIES)
    BUFFERS: gl.constexpr = tiles.rows.shape[0]
    events = Events(
        new_event(1, SIGNALS=2),
        new_event(BUFFERS, LOADING_THREADS),
        new_event(BUFFERS),
        new_event(BUFFERS, SIGNALS=2),
        new_event(1),
    )
    gl.warp_specialize(
        [
            (_accumulate, (tiles, events, split, operands, ROPE_STRIDE, 0)),
            (_accumulate, (tiles, events, split, operands, ROPE_STRIDE, 1)),
            (score, (tiles, events, split, first_end, lse + part, HEADS, LONGEST, SCALE)),
            (copy_rows, (tiles, events, split, cache, req_index, chosen)),
        ],
        worker_num_warps=[4, 4, 4],
        # The first group gets the rest of 512, and so as many as the second.
        worker_num_regs=[192, 96, 32] if cache.COARSE else [176, 120, 40],
    )
