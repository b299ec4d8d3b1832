"""Sparse attention for decodes as two GEMMs: one writes the scores, and one sums the rows by them.

A single kernel must hold whole rows of 512 channels, which leaves it room for few heads and few
rows. Here the first kernel is split over rows and the second over channels. So both have the tiles
of an ordinary GEMM, all heads share the unpacking of a row, and even one token fills many cores.
Where a rank has few heads, a token's drafts join its tile, unless an indexer chooses their rows.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.deepseek_v4.operands import SCORES_BYTES, AttentionKV, most_entries
from engine.kernels.deepseek_v4.rows import CacheArgs, load_rows, locate_listed, rotated
from engine.kernels.launch import (
    LaunchTarget,
    await_inputs,
    cdiv,
    power_of_2,
    size_class,
    tl,
    triton,
)
from engine.kernels.operands import Rotation
from engine.kernels.runs import MOST_QUERIES, find_runs
from hardware.platform import Platform


class SplitTile(NamedTuple):
    """The block sizes and launch options of one program of either kernel."""

    heads: int
    rows: int
    channels: int
    warps: int
    stages: int


# A token's scores for its window, and for its entries, are each padded to a multiple of this.
MOST_ROWS = 128
TILE_CHOICES = {
    "heads": (16, 32, 64),
    "rows": (32, 64, MOST_ROWS),
    "channels": (64, 128, 256),
    "warps": (2, 4, 8),
    "stages": (1, 2, 3, 4),
}


def choose_tiles(heads: int, tokens: int, platform: Platform) -> tuple[SplitTile, SplitTile]:
    """Return the tile for the scores, and the one for the sums."""
    heads = max(16, min(64, power_of_2(heads)))
    scores = SplitTile(heads, 64 if tokens > 64 else 32, 128, 4, 3)
    if tokens <= 4:
        return scores, SplitTile(16, 128, 64, 4, 3)
    if tokens > 16 and heads == 64 and platform.capability == 90:
        return scores, SplitTile(heads, 64, 256, 8, 2)
    return scores, SplitTile(heads, 64, 128, 4, 2)


@triton.jit
def _own_part(
    first_token, run_lengths, HEADS: tl.constexpr, LONGEST: tl.constexpr, BLOCK_H: tl.constexpr
):
    """Return the first token and the length of the program's run, and its first head.

    A run's heads count on through its tokens. Without `run_lengths`, each token is a run.
    """
    PARTS: tl.constexpr = (LONGEST * HEADS + BLOCK_H - 1) // BLOCK_H
    token = first_token + tl.program_id(1).to(tl.int64) // PARTS
    length = 1 if run_lengths is None else tl.load(run_lengths + token)
    return token, length, tl.program_id(1) % PARTS * BLOCK_H


@triton.jit
def entries_seen(end, RATIO: tl.constexpr, TOP_K: tl.constexpr):
    """With a TOP_K of 0, nothing is chosen, and a token sees all entries before its `end`."""
    seen = end // RATIO if RATIO else TOP_K
    return tl.minimum(seen, TOP_K) if TOP_K else seen


@triton.jit
def _score_rows(
    queries, scores, found, real, cache, req_index, chosen, first, end, turn, BLOCK_N, BLOCK_D
):
    """Programs along the grid's first axis take turns at the tiles of rows."""
    lanes = tl.arange(0, BLOCK_N)
    for start in range(turn * BLOCK_N, end - first, tl.num_programs(0) * BLOCK_N):
        slots = locate_listed(cache, req_index, chosen, first + start + lanes, end)
        tl.store(found + start + lanes, slots)
        acc = tl.zeros((queries.shape[0], BLOCK_N), tl.float32)
        for channel in range(0, cache.WIDTH, BLOCK_D):
            dims = channel + tl.arange(0, BLOCK_D)[None, :]
            query = tl.load(queries + dims, dims < cache.WIDTH, other=0.0)
            rows = load_rows(cache, slots, query.dtype, BLOCK_D, channel)
            acc = tl.dot(query, tl.trans(rows), acc, input_precision="ieee")
        tl.store(scores + start + lanes[None, :], acc, real)


@triton.jit(do_not_specialize=["first_token"])
def _attention_scores(
    queries,
    window,
    entries,
    chosen,
    req_indices,
    positions,
    run_lengths,
    scores,
    slots,
    first_token,
    width,
    HEADS: tl.constexpr,
    LONGEST: tl.constexpr,
    WINDOW: tl.constexpr,
    WINDOW_WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    token, length, first_head = _own_part(first_token, run_lengths, HEADS, LONGEST, BLOCK_H)
    if run_lengths is not None and first_head >= length * HEADS:
        return
    heads = first_head + tl.arange(0, BLOCK_H)[:, None]
    real, heads = heads < length * HEADS, tl.minimum(heads, length * HEADS - 1)
    end, req_index = tl.load(positions + token) + 1, tl.load(req_indices + token)
    queries += (token * HEADS + heads) * window.WIDTH
    scores += ((token - first_token) * HEADS + heads) * width
    slots += (token - first_token) * width
    first, end, turn = tl.maximum(0, end - WINDOW), end + length - 1, tl.program_id(0)
    _score_rows(
        queries, scores, slots, real, window, req_index, None, first, end, turn, BLOCK_N, BLOCK_D
    )
    if entries is not None:
        if chosen is not None:
            chosen += token * TOP_K
        # The programs that had no tile of the window go first.
        seen, turn = entries_seen(end, RATIO, TOP_K), tl.num_programs(0) - 1 - turn
        scores, slots = scores + WINDOW_WIDTH, slots + WINDOW_WIDTH
        _score_rows(
            queries,
            scores,
            slots,
            real,
            entries,
            req_index,
            chosen,
            0,
            seen,
            turn,
            BLOCK_N,
            BLOCK_D,
        )


@triton.jit
def _sum_rows(scores, slots, acc, m_i, l_i, cache, count, seen, dtype, SCALE, BLOCK_N):
    """Fold some channels of the `count` rows at `slots` into a base-2 softmax.

    `seen` has each head's first row, or None for 0, and the end of its rows.
    """
    BLOCK_D: tl.constexpr = acc.shape[1]
    # Slots are loaded one turn ahead, or they would take up stages of the pipeline. The last one is
    # repeated, since a masked NaN would still spoil the sum.
    lanes, last = tl.arange(0, BLOCK_N), count - 1
    next_slots = tl.load(slots + tl.minimum(lanes, last), tl.minimum(lanes, last) >= 0, other=0)
    for start in range(0, count, BLOCK_N):
        steps, own = start + lanes, next_slots
        next_slots = tl.load(slots + tl.minimum(steps + BLOCK_N, last))
        rows = load_rows(cache, own, dtype, BLOCK_D, tl.program_id(0) * BLOCK_D)
        logits = tl.load(scores + steps[None, :]) * SCALE
        visible = steps[None, :] < seen[1]
        if seen[0] is not None:
            visible &= steps[None, :] >= seen[0]
        logits = tl.where(visible, logits, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(logits, axis=1))
        weights, alpha = tl.exp2(logits - m_new[:, None]), tl.exp2(m_i - m_new)
        l_i = l_i * alpha + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(dtype), rows, acc * alpha[:, None], input_precision="ieee")
        m_i = m_new
    return acc, m_i, l_i


@triton.jit(do_not_specialize=["first_token"])
def _attention_sums(
    sinks,
    cos,
    sin,
    out,
    window,
    entries,
    positions,
    run_lengths,
    scores,
    slots,
    first_token,
    width,
    HEADS: tl.constexpr,
    LONGEST: tl.constexpr,
    WINDOW: tl.constexpr,
    WINDOW_WIDTH: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    SCALE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    DTYPE: tl.constexpr = out.dtype.element_ty
    await_inputs(DEPENDENT)
    token, length, first_head = _own_part(first_token, run_lengths, HEADS, LONGEST, BLOCK_H)
    if run_lengths is not None and first_head >= length * HEADS:
        return
    heads = first_head + tl.arange(0, BLOCK_H)[:, None]
    real, heads = heads < length * HEADS, tl.minimum(heads, length * HEADS - 1)
    end = tl.load(positions + token) + 1
    scores += ((token - first_token) * HEADS + heads) * width
    slots += (token - first_token) * width
    drafts = 0 if run_lengths is None else heads // HEADS  # Each head's token follows this many.
    # The sink is a logit with no value.
    m_i = tl.load(sinks + (first_head + tl.arange(0, BLOCK_H)) % HEADS) * 1.4426950408889634
    l_i, acc = tl.full((BLOCK_H,), 1.0, tl.float32), tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    count = tl.minimum(end, WINDOW)
    seen = None if run_lengths is None else count + drafts - WINDOW, count + drafts
    acc, m_i, l_i = _sum_rows(
        scores, slots, acc, m_i, l_i, window, count + length - 1, seen, DTYPE, SCALE, BLOCK_N
    )
    if entries is not None:
        scores, slots = scores + WINDOW_WIDTH, slots + WINDOW_WIDTH
        count = entries_seen(end + length - 1, RATIO, TOP_K)
        seen = None, entries_seen(end + drafts, RATIO, TOP_K)
        acc, m_i, l_i = _sum_rows(
            scores, slots, acc, m_i, l_i, entries, count, seen, DTYPE, SCALE, BLOCK_N
        )
    channel = tl.program_id(0) * BLOCK_D
    cos, sin = cos + (token + drafts) * PAIRS, sin + (token + drafts) * PAIRS
    attended = rotated(acc * (1 / l_i)[:, None], cos, sin, window.WIDTH - channel, PAIRS, True)
    dims = channel + tl.arange(0, BLOCK_D)[None, :]
    out += (token * HEADS + heads) * window.WIDTH + dims
    tl.store(out, attended, real & (dims < window.WIDTH))


def split_attention(
    target: LaunchTarget,
    queries: Tensor,
    sinks: Tensor,
    rotation: Rotation,
    kv: AttentionKV,
    batch: Batch,
    caches: list[CacheArgs],
    out: Tensor,
) -> None:
    """Attend with the batch's decodes, which read the window and any entries through `caches`."""
    (_, heads, dim), platform = queries.shape, target.platform
    window, entries, ratio, chosen = kv
    assert window.window is not None
    top_k = most = 0 if chosen is None else chosen.shape[1]
    if entries and not top_k:
        most = most_entries(batch, entries, ratio)
    fitting = max(1, MOST_QUERIES // heads) if chosen is None else 1
    window_rows = window.window + min(batch.most_drafts, fitting - 1)
    window_width, entries_width = (MOST_ROWS * cdiv(n, MOST_ROWS) for n in (window_rows, most))
    width = window_width + entries_width
    at_once = min(batch.decodes, max(1, SCORES_BYTES // 2 // (4 * heads * width)))
    runs = find_runs(batch, fitting, at_once)
    scores = queries.new_empty(at_once, heads, width, dtype=torch.float32)
    sources = caches[0], entries and caches[1]
    # The first kernel leaves each row's slot for the second, which then has nothing to look up.
    buffers = batch.positions, runs.lengths, scores, batch.positions.new_empty(at_once, width)
    sizes = width, heads, runs.longest, window.window, window_width, ratio, top_k
    packed = bool(caches[0].COARSE.value)

    def launch(kernel: str, first: int, count: int, tile: SplitTile) -> None:
        channels = min(tile.channels, max(16, power_of_2(dim)))
        programs = count * cdiv(runs.longest * heads, tile.heads)
        stage_bytes = (tile.heads + tile.rows) * channels * queries.itemsize
        blocks = tile.heads, tile.rows, channels
        options = target.options(tile.warps, target.stages(tile.stages, stage_bytes, 16384))
        if kernel == "scores":
            splits = min(cdiv(width, tile.rows), cdiv(8 * platform.cores * runs.longest, programs))
            _attention_scores[(splits, programs)](
                *(queries, *sources, chosen, batch.req_indices, *buffers, first, *sizes, *blocks),
                **options,
            )
        else:
            _attention_sums[(cdiv(dim, channels), programs)](
                *(sinks, *rotation, out, *sources, *buffers, first, *sizes),
                *(math.log2(math.e) / math.sqrt(dim), rotation.cos.shape[1], *blocks),
                **options,
            )

    bits = f"{8 * queries.itemsize} bits{' on 8' if packed else ''}"
    subject = f"{bits}, {heads} heads x {dim}, ratio {ratio}, {size_class(batch.decodes)} tokens"
    subject += runs.label
    for first in range(0, batch.decodes, at_once):
        count = min(at_once, batch.decodes - first)
        results = {"scores": scores[:count, :, : window.window], "sums": out[first : first + count]}
        tiles = choose_tiles(runs.longest * heads, batch.decodes, platform)
        for (kernel, result), tile in zip(results.items(), tiles, strict=True):
            run = functools.partial(launch, kernel, first, count)
            target.tiles.launch(f"attention {kernel}, {subject}", tile, TILE_CHOICES, run, result)
