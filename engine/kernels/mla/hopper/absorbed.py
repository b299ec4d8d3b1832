"""The absorbed form, for 64 heads at a time. It divides a step as the portable kernel does.

Four warps load a tile of rows, four score it, and eight add up its values. So the matrix units work
on one tile while the next is loaded and widened.
"""

from typing import Any, NamedTuple

from torch import Tensor

from engine.kernels.launch import await_inputs, tl
from engine.kernels.mla.hopper.loading import (
    BLOCK,
    LATENT,
    ROTATED,
    finish_copies,
    load_tiles,
    start_copy,
)
from engine.kernels.mla.hopper.pipeline import (
    gl,
    gluon,
    new_event,
    publish,
    signal,
    start_scores,
    wait,
)
from engine.kernels.mla.splits import count_splits, rows_seen

WARPS = 8  # These add up the values. The kernel starts the others itself.


class Tiles(NamedTuple):
    """What a program keeps in shared memory."""

    queries: Any
    rope_queries: Any
    rows: Any
    rope_keys: Any  # Once a tile is scored, its softmax weights take the place of these.
    factors: Any  # Two buffers rescale the sums so far, and a third normalizes them in the end.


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
def _score(
    tiles, events, split, first_end, lse,
    HEADS: gl.constexpr, LONGEST: gl.constexpr, SCALE: gl.constexpr,
):  # fmt: skip
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    by_head: gl.constexpr = gl.SliceLayout(1, layout)
    heads = split.first_head + gl.arange(0, BLOCK, by_head)
    lanes = gl.arange(0, BLOCK, gl.SliceLayout(0, layout))
    # Each head sees the rows before its own end, and all see those before the first token's.
    ends = (first_end + heads // HEADS)[:, None] if LONGEST > 1 else first_end
    # A padding token ends with these values, and so gives zeros.
    m_i = gl.full([BLOCK], -1e30, gl.float32, by_head)
    l_i = gl.full([BLOCK], 1.0, gl.float32, by_head)
    wait(events.queries_loaded, 0)
    for turn in range(split.turns):
        rows, rope_keys = tiles.rows.index(turn & 1), tiles.rope_keys.index(turn & 1)
        wait(events.loaded, turn)
        # In the loading warps, this fence would also wait for the next tile's loads.
        gl.nvidia.hopper.fence_async_shared()
        scoring = start_scores(tiles.queries, tiles.rope_queries, rows, rope_keys, layout)
        scores = gl.nvidia.hopper.warpgroup_mma_wait(0, [scoring])
        start = split.first + turn * split.stride
        if start + BLOCK > first_end:
            scores = gl.where((start + lanes)[None, :] < ends, scores, float("-inf"))
        m_new = gl.maximum(m_i, gl.max(scores, axis=1) * SCALE)
        weights, alpha = gl.exp2(scores * SCALE - m_new[:, None]), gl.exp2(m_i - m_new)
        tl.debug_barrier()  # Other warps may still be reading the rotated keys.
        rope_keys.store(weights.to(rope_keys.dtype))
        tiles.factors.index(turn & 1).store(alpha)
        publish(events.scored, turn)
        m_i, l_i = m_new, l_i * alpha + gl.sum(weights, axis=1)
    tiles.factors.index(2).store(1 / l_i)
    signal(events.all_scored, 0)
    if not split.is_whole:
        gl.store(lse + heads * gl.num_programs(1), m_i + gl.log2(l_i), heads < split.end_head)


@gluon.jit
def _accumulate(
    tiles, events, split, queries, rope_queries, out, partials, ROPE_STRIDE: gl.constexpr
):
    flat: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0])
    heads = split.first_head + gl.arange(0, BLOCK, gl.SliceLayout(1, flat))[:, None]
    real_heads = gl.minimum(heads, split.end_head - 1)
    start_copy(tiles.queries, queries + real_heads * LATENT)
    start_copy(tiles.rope_queries, rope_queries + real_heads * ROPE_STRIDE)
    finish_copies()
    publish(events.queries_loaded, 0)

    # The assembler fits each instruction in the 128 registers that a thread has at the launch.
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16])
    by_head: gl.constexpr = gl.SliceLayout(1, layout)
    acc = gl.zeros([BLOCK, LATENT], gl.float32, layout)
    for turn in range(split.turns):
        wait(events.scored, turn)
        acc *= tiles.factors.index(turn & 1).load(by_head)[:, None]
        weights = tiles.rope_keys.index(turn & 1)
        acc = gl.nvidia.hopper.warpgroup_mma(weights, tiles.rows.index(turn & 1), acc)
        signal(events.free, turn)
    wait(events.all_scored, 0)
    acc *= tiles.factors.index(2).load(by_head)[:, None]
    if split.is_whole:
        tiles.queries.store(acc.to(tiles.queries.dtype))  # From there, threads store whole vectors.
        dims = gl.arange(0, LATENT, gl.SliceLayout(0, flat))[None, :]
        gl.store(out + heads * LATENT + dims, tiles.queries.load(flat), heads < split.end_head)
    else:
        own = split.first_head + gl.arange(0, BLOCK, by_head)[:, None]
        channels = gl.arange(0, LATENT, gl.SliceLayout(0, layout))[None, :]
        gl.store(partials + own * gl.num_programs(1) * LATENT + channels, acc, own < split.end_head)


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
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [8], [0])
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
    queries += token * HEADS * LATENT
    rope_queries += token * HEADS * ROPE_STRIDE
    out += token * HEADS * LATENT
    part = index * HEADS * gl.num_programs(1) + gl.program_id(1)
    partials += part * LATENT

    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    tiles = Tiles(
        gl.allocate_shared_memory(gl.bfloat16, [BLOCK, LATENT], swizzled),
        gl.allocate_shared_memory(gl.bfloat16, [BLOCK, ROTATED], swizzled),
        gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK, LATENT], swizzled),
        gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK, ROTATED], swizzled),
        gl.allocate_shared_memory(gl.float32, [3, BLOCK], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )
    events = Events(new_event(1), new_event(1), new_event(1), new_event(1), new_event(1))
    gl.warp_specialize(
        [
            (
                _accumulate,
                (tiles, events, split, queries, rope_queries, out, partials, ROPE_STRIDE),
            ),
            (_score, (tiles, events, split, first_end, lse + part, HEADS, LONGEST, SCALE)),
            (load_tiles, (tiles, events, split, cache, req_index, chosen)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[64, 128],  # The threads of `_accumulate` then grow to 160.
    )
