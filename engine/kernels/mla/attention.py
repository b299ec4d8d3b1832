"""MLA in its absorbed form, where all heads read the same rows. A program takes one split."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.deepseek_v4.attention import TILE_CHOICES, SparseTile
from engine.kernels.deepseek_v4.operands import SCORES_BYTES
from engine.kernels.deepseek_v4.rows import CacheArgs, address, load_rows, locate_listed
from engine.kernels.deepseek_v4.unpack import Source, token_ranges
from engine.kernels.launch import (
    LaunchTarget,
    await_inputs,
    cdiv,
    power_of_2,
    prefetch,
    size_class,
    tl,
    triton,
)
from engine.kernels.mla.splits import (
    SplitLimits,
    merge_partials,
    plan_splits,
    read_entry,
    rows_seen,
)
from engine.kernels.operands import KVCache
from engine.kernels.runs import MOST_QUERIES, Runs, find_runs
from hardware.platform import Platform

# The wide tiles are made for the published rows, of 512 + 64 channels in 16 bits.
ROW_BYTES = 1152
# This bounds the memory for partial results. More splits would gain little.
PARTIALS_PER_CORE = 4


def choose_tile(packed: bool, heads: int, row_bytes: int, platform: Platform) -> SparseTile:
    """The more heads share each row that is read the better, as far as the registers go."""
    rows_held, wide = platform.shared_memory // row_bytes, heads > 16 and row_bytes == ROW_BYTES
    if platform.kind == "rocm":
        if not wide or heads <= 32:
            return SparseTile(32 if wide else 16, 16, 4, 1)
        return SparseTile(64, 16, 8, 2) if rows_held >= 140 else SparseTile(64, 16, 4, 1)
    if rows_held < 200:
        return SparseTile(16, 16, 4, 1)
    if wide and platform.capability == 90:  # On later cards, this tile overflows shared memory.
        return SparseTile(64, 64, 8, 2)
    return SparseTile(64, 32, 8, 3) if wide else SparseTile(16, 32 if packed else 64, 8, 3)


def _split_limits(platform: Platform, tile_heads: int, tile_rows: int, parts: int) -> SplitLimits:
    """A split's heads are divided among `parts` programs."""
    # Only AMD's narrowest tile leaves a core enough registers and shared memory for a second one.
    per_core = 2 if platform.kind == "rocm" and tile_heads == 16 else 1
    filling = max(1, platform.cores // parts)  # This many splits give each core one program.
    return SplitLimits(2 * tile_rows, per_core * filling, PARTIALS_PER_CORE * filling)


@triton.jit
def load_rope(cache, slots, dtype: tl.constexpr, LATENT: tl.constexpr, BLOCK: tl.constexpr):
    """Load the rotated channels, which follow the latent ones. A packed row has them in 16 bits."""
    starts, channels = address(cache, slots)[:, None] + LATENT, tl.arange(0, BLOCK)[None, :]
    if cache.COARSE > 0:
        starts = starts.to(tl.pointer_type(tl.bfloat16))
    return tl.load(starts + channels, channels < cache.WIDTH - LATENT, other=0.0).to(dtype)


@triton.jit(do_not_specialize=["first_token"])
def _locate_chosen(
    cache,
    chosen,
    req_indices,
    positions,
    slots,
    first_token,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Turn a token's chosen rows into slots. In `_mla`, that would take too many registers."""
    await_inputs(DEPENDENT)
    token, steps = first_token + tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    end, req_index = rows_seen(tl.load(positions + token), TOP_K), tl.load(req_indices + token)
    found = locate_listed(cache, req_index, chosen + token * TOP_K, steps, end)
    tl.store(slots + token * TOP_K + steps, found, steps < TOP_K)


@triton.jit
def _steps(start, end, BLOCK_N: tl.constexpr):
    """Steps from `end` on repeat the last row, since a masked NaN would still spoil the sum."""
    return tl.minimum(start + tl.arange(0, BLOCK_N), tl.maximum(0, end - 1))


@triton.jit
def _look_up(cache, req_index, chosen_slots, start, end, BLOCK_N: tl.constexpr):
    """Load what `_slots` needs for a tile of rows. Nothing here waits for the result."""
    if chosen_slots is not None:
        found = tl.load(chosen_slots + _steps(start, end, BLOCK_N))
    elif cache.PAGE_ROWS == 0:
        found = tl.load(cache.table + req_index)
    else:
        if cache.PAGE_ROWS % BLOCK_N == 0:  # The whole tile lies in one page.
            at = tl.minimum(start, tl.maximum(0, end - 1))
        else:
            at = _steps(start, end, BLOCK_N)
        table = cache.table + req_index.to(tl.int64) * cache.TABLE_WIDTH
        found = tl.load(table + at.to(tl.uint32) // cache.PAGE_ROWS)
    return found


@triton.jit
def _slots(cache, found, start, end, CHOSEN: tl.constexpr, BLOCK_N: tl.constexpr):
    if CHOSEN:
        slots = found
    elif cache.PAGE_ROWS == 0:
        slots = found + _steps(start, end, BLOCK_N)
    else:
        within = _steps(start, end, BLOCK_N).to(tl.uint32) % cache.PAGE_ROWS
        slots = found * cache.PAGE_STRIDE + within.to(tl.int32)
    return slots


@triton.jit
def _prefetch_rows(cache, slots):
    """Start fetching rows into the L2 cache, which takes 64 bytes at a time."""
    STEP: tl.constexpr = 512 // cache.pages.dtype.element_ty.primitive_bitwidth
    starts = address(cache, slots)[:, None]
    for first in tl.static_range(0, cache.ROW_STRIDE, 4 * STEP):
        prefetch(starts + tl.minimum(first + STEP * tl.arange(0, 4), cache.ROW_STRIDE - 1)[None, :])


@triton.jit
def _mla(
    latent_queries,
    rope_queries,
    cache,
    chosen_slots,
    req_indices,
    positions,
    run_lengths,
    plan,
    out,
    partials,
    lse,
    HEADS: tl.constexpr,
    LONGEST: tl.constexpr,
    ROPE_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    SCALE: tl.constexpr,
    LATENT: tl.constexpr,
    CHAINED: tl.constexpr,
    PREFETCH: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_R: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """A program takes some heads of one split. A run's splits take turns at its tiles of rows.

    A run's heads count on through its tokens. Without `run_lengths`, each token is a run.
    """
    PARTS: tl.constexpr = (LONGEST * HEADS + BLOCK_H - 1) // BLOCK_H
    await_inputs(DEPENDENT)
    token, split, splits = read_entry(plan, tl.program_id(0) // PARTS)
    if splits == 0:
        return
    token = token.to(tl.int64)
    end, req_index = rows_seen(tl.load(positions + token), TOP_K), tl.load(req_indices + token)
    first_head, length = tl.program_id(0) % PARTS * BLOCK_H, 1
    if run_lengths is not None:
        length = tl.load(run_lengths + token)
        if first_head >= length * HEADS:
            return
    heads = first_head + tl.arange(0, BLOCK_H)
    own, real = token * HEADS + heads, heads < length * HEADS
    # Each head sees the rows before its own end, and all see those before the first token's.
    first_end, ends = end, end if run_lengths is None else (end + heads // HEADS)[:, None]
    end += length - 1
    dims, turned = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_R)[None, :]
    inside = real[:, None] & (dims < LATENT)
    query = tl.load(latent_queries + own[:, None] * LATENT + dims, inside, other=0.0)
    rope_query = rope_queries + own[:, None] * ROPE_STRIDE + turned
    rope_query = tl.load(rope_query, real[:, None] & (turned < cache.WIDTH - LATENT), other=0.0)
    if chosen_slots is not None:
        chosen_slots += token * TOP_K

    # Rows are looked up one turn ahead, or that would take up stages of the pipeline.
    lanes, stride = tl.arange(0, BLOCK_N), splits * BLOCK_N
    found = _look_up(cache, req_index, chosen_slots, split * BLOCK_N, end, BLOCK_N)
    if PREFETCH:  # With two stages, a tile is loaded only just before its turn.
        coming = _look_up(cache, req_index, chosen_slots, (split + splits) * BLOCK_N, end, BLOCK_N)
    # A padding token ends with these values, and so gives zeros.
    m_i, l_i = tl.full((BLOCK_H,), -1e30, tl.float32), tl.full((BLOCK_H,), 1.0, tl.float32)
    acc = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    for start in range(split * BLOCK_N, end, stride):
        if PREFETCH:
            _prefetch_rows(cache, _slots(cache, coming, start + stride, end, TOP_K > 0, BLOCK_N))
            coming = _look_up(cache, req_index, chosen_slots, start + 2 * stride, end, BLOCK_N)
        slots = _slots(cache, found, start, end, TOP_K > 0, BLOCK_N)
        found = _look_up(cache, req_index, chosen_slots, start + stride, end, BLOCK_N)
        rows = load_rows(cache, slots, query.dtype, BLOCK_D)
        rope_keys = load_rope(cache, slots, query.dtype, LATENT, BLOCK_R)
        # Where Triton sees one product feed another, each of Hopper's warp groups computes all of
        # the first. Scaling these two apart, and the branch, hide that. AMD's layouts gain from it.
        scores = tl.dot(query, tl.trans(rows), input_precision="ieee") * SCALE
        scores += tl.dot(rope_query, tl.trans(rope_keys), input_precision="ieee") * SCALE
        if CHAINED or start + BLOCK_N > first_end:
            scores = tl.where((start + lanes)[None, :] < ends, scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, axis=1))
        weights, alpha = tl.exp2(scores - m_new[:, None]), tl.exp2(m_i - m_new)
        l_i = l_i * alpha + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(rows.dtype), rows, acc * alpha[:, None], input_precision="ieee")
        m_i = m_new
    acc *= (1 / l_i)[:, None]
    if splits == 1:
        tl.store(out + own[:, None] * LATENT + dims, acc, inside)
    else:
        parts = tl.program_id(0) // PARTS * (LONGEST * HEADS) + heads
        tl.store(partials + parts[:, None] * LATENT + dims, acc, inside)
        tl.store(lse + parts, m_i + tl.log2(l_i), real)


def attention(
    target: LaunchTarget,
    latent_queries: Tensor,
    rope_queries: Tensor,
    scale: float,
    cache: KVCache,
    chosen: Tensor | None,
    batch: Batch,
    unpack: bool,
    hopper: Any = None,
    round_queries: bool = False,
) -> Tensor:
    """`hopper` is the module of Hopper's own kernel, which alone may round queries to FP8."""
    (_, heads, latent), platform = latent_queries.shape, target.platform
    out, top_k = torch.empty_like(latent_queries), 0 if chosen is None else chosen.shape[1]
    blocks = [max(16, power_of_2(width)) for width in (latent, rope_queries.shape[2])]
    row_bytes = max(ROW_BYTES, sum(blocks) * out.itemsize)
    specialized = hopper is not None and hopper.suits(latent_queries, rope_queries)
    slots = None if chosen is None or specialized else torch.empty_like(chosen)

    def run(first: int, end: int, rows: CacheArgs, runs: Runs, tile: SparseTile | None) -> None:
        """Without a `tile`, it launches Hopper's own kernel."""
        tile_heads, tile_rows = (tile.heads, tile.rows) if tile else (hopper.BLOCK.value,) * 2
        parts = cdiv(runs.longest * heads, tile_heads)
        limits = _split_limits(platform, tile_heads, tile_rows, parts)
        plan = batch.derive(
            ("mla splits", first, end, runs.longest, top_k, limits),
            lambda: plan_splits(
                target, batch.positions, runs.lengths, range(first, end), top_k, limits
            ),
        )
        lse = out.new_empty(limits.most_partials, runs.longest * heads, dtype=torch.float32)
        partials, grid = lse.new_empty(*lse.shape, latent), (len(plan) * parts,)
        arguments = (
            *(batch.req_indices, batch.positions, runs.lengths, plan, out, partials, lse),
            *(heads, runs.longest, rope_queries.stride(1), top_k, scale * math.log2(math.e)),
        )
        if tile is None:
            descriptors = hopper.describe_pool(rows, chosen is None, round_queries)
            hopper.hopper_mla[grid](
                *(latent_queries, rope_queries, rows, *descriptors, chosen, *arguments),
                round_queries,
                **target.options(hopper.WARPS),
            )
        else:
            _mla[grid](
                *(latent_queries, rope_queries, rows, slots, *arguments, latent),
                *(platform.kind == "rocm", platform.kind == "cuda" and tile.stages == 2),
                *(tile.heads, tile.rows, *blocks),
                **target.options(tile.warps, min(tile.stages, platform.pipeline_stages)),
            )
        merge_partials(target, partials, lse, plan, runs.lengths, out)

    ranges = token_ranges(target, batch, [Source(cache)], out.dtype, SCORES_BYTES if unpack else 0)
    for first, end, (rows,) in ranges:
        packed = bool(rows.COARSE.value)
        # Tokens whose rows an indexer chooses have no pass to share.
        shared = first < batch.decodes and chosen is None
        runs = find_runs(batch, MOST_QUERIES // heads if shared else 1)
        if specialized:
            run(first, end, rows, runs, None)
            continue
        if chosen is not None:
            _locate_chosen[(end - first,)](
                *(rows, chosen, batch.req_indices, batch.positions, slots, first),
                *(top_k, power_of_2(top_k)),
                **target.options(4),
            )
        tile = choose_tile(packed, runs.longest * heads, row_bytes, platform)
        key = (
            f"mla, {8 * out.itemsize} bits{' on 8' if packed else ''}, {heads} heads x {latent}, "
            f"top {top_k}, {'prompt' if first >= batch.decodes else size_class(end)} tokens"
            f"{runs.label}"
        )
        launch = functools.partial(run, first, end, rows, runs)
        target.tiles.launch(key, tile, TILE_CHOICES, launch, out[first:end])
    return out
