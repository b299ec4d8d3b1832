"""Attention over a sliding window and compressed entries. A program takes heads of one token."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.deepseek_v4.operands import SCORES_BYTES, AttentionKV
from engine.kernels.deepseek_v4.rows import CacheArgs, load_rows, locate_listed, rotated
from engine.kernels.deepseek_v4.split_attention import entries_seen, split_attention
from engine.kernels.deepseek_v4.unpack import Source, token_ranges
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
from hardware.platform import Platform


class SparseTile(NamedTuple):
    """The block sizes and launch options of one sparse attention program."""

    heads: int
    rows: int
    warps: int
    stages: int


TILE_CHOICES = {
    "heads": (16, 32, 64),
    "rows": (16, 32, 64),
    "warps": (1, 2, 4, 8),
    "stages": (1, 2, 3, 5),
}


def choose_tile(
    wide: bool, packed: bool, heads: int, row_bytes: int, platform: Platform
) -> SparseTile:
    """Decodes are few, so they need many programs. A prompt gains more if heads share reads."""
    rows_held = platform.shared_memory // row_bytes
    if platform.kind == "rocm":
        # Each wave repeats much of a narrow tile's work. These are the widest that do not spill.
        if wide and not packed and heads >= 64 and row_bytes == 1024:
            return SparseTile(64, 16, 8, 2) if rows_held > 64 else SparseTile(64, 32, 4, 1)
        return SparseTile(16, 16, 4, 1)
    if packed:  # Unpacking leaves no registers for more heads.
        return SparseTile(16, 16, 4, 1) if rows_held < 200 else SparseTile(16, 32, 8, 3)
    if rows_held < 200:
        return SparseTile(32 if wide and rows_held >= 64 else 16, 16, 4, 1)
    return SparseTile(64, 64, 8, 2) if wide else SparseTile(16, 64, 8, 3)


@triton.jit
def _online_softmax(
    queries, acc, m_i, l_i, cache, req_index, chosen, first, end, SCALE, BLOCK_N, CUDA
):
    """Fold rows `first` to `end`, or those that `chosen` lists there, into a base-2 softmax.

    The two refinements for `CUDA` would make AMD's tiles spill.
    """
    lanes = tl.arange(0, BLOCK_N)
    if CUDA:  # Rows are looked up one turn ahead, or that would take up stages of the pipeline.
        next_slots = locate_listed(cache, req_index, chosen, first + lanes, end)
    for start in range(first, end, BLOCK_N):
        if CUDA:
            slots = next_slots
            next_slots = locate_listed(cache, req_index, chosen, start + BLOCK_N + lanes, end)
        else:
            slots = locate_listed(cache, req_index, chosen, start + lanes, end)
        rows = load_rows(cache, slots, queries.dtype, queries.shape[1])
        scores = tl.dot(queries, tl.trans(rows), input_precision="ieee") * SCALE
        # The branch also hides from Triton that one product feeds the next. If it saw that, each
        # of Hopper's warp groups would compute all the scores.
        if not CUDA or start + BLOCK_N > end:
            scores = tl.where((start + lanes < end)[None, :], scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, axis=1))
        weights, alpha = tl.exp2(scores - m_new[:, None]), tl.exp2(m_i - m_new)
        l_i = l_i * alpha + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(rows.dtype), rows, acc * alpha[:, None], input_precision="ieee")
        m_i = m_new
    return acc, m_i, l_i


@triton.jit(do_not_specialize=["first_token"])
def _sparse_attention(
    queries,
    sinks,
    cos,
    sin,
    window,
    entries,
    chosen,
    req_indices,
    positions,
    out,
    first_token,
    HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    SCALE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CUDA: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    token = first_token + tl.program_id(0).to(tl.int64) // tl.cdiv(HEADS, BLOCK_H)
    heads = tl.program_id(0) % tl.cdiv(HEADS, BLOCK_H) * BLOCK_H + tl.arange(0, BLOCK_H)
    dims = tl.arange(0, BLOCK_D)[None, :]
    inside = (heads < HEADS)[:, None] & (dims < window.WIDTH)
    own = (token * HEADS + heads[:, None]) * window.WIDTH + dims
    query = tl.load(queries + own, inside, other=0.0)
    end, req_index = tl.load(positions + token) + 1, tl.load(req_indices + token)

    # The sink is a logit with no value.
    m_i = tl.load(sinks + heads, heads < HEADS, other=0.0) * 1.4426950408889634
    l_i, acc = tl.full((BLOCK_H,), 1.0, tl.float32), tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    first = tl.maximum(0, end - WINDOW)
    acc, m_i, l_i = _online_softmax(
        query, acc, m_i, l_i, window, req_index, None, first, end, SCALE, BLOCK_N, CUDA
    )
    if entries is not None:
        seen = entries_seen(end, RATIO, TOP_K)
        if chosen is not None:
            chosen += token * TOP_K
        acc, m_i, l_i = _online_softmax(
            query, acc, m_i, l_i, entries, req_index, chosen, 0, seen, SCALE, BLOCK_N, CUDA
        )
    cos, sin = cos + token * PAIRS, sin + token * PAIRS
    attended = rotated(acc / l_i[:, None], cos, sin, window.WIDTH, PAIRS, True)
    tl.store(out + own, attended, inside)


def sparse_attention(
    target: LaunchTarget,
    queries: Tensor,
    sinks: Tensor,
    rotation: Rotation,
    kv: AttentionKV,
    batch: Batch,
    wide: bool,
    unpack: bool,
    split: bool,
) -> Tensor:
    (_, heads, dim), out, platform = queries.shape, torch.empty_like(queries), target.platform
    window, entries, ratio, chosen = kv
    block, top_k = max(16, power_of_2(dim)), 0 if chosen is None else chosen.shape[1]

    def run(first: int, end: int, caches: list[CacheArgs], tile: SparseTile) -> None:
        _sparse_attention[((end - first) * cdiv(heads, tile.heads),)](
            *(queries, sinks, *rotation, caches[0], entries and caches[1], chosen),
            *(batch.req_indices, batch.positions, out, first),
            *(heads, window.window, ratio, top_k, math.log2(math.e) / math.sqrt(dim)),
            *(rotation.cos.shape[1], tile.heads, tile.rows, block, platform.kind == "cuda"),
            **target.options(tile.warps, min(tile.stages, platform.pipeline_stages)),
        )

    sources = [Source(window), *([Source(entries, ratio)] if entries else [])]
    # The indexer's scores have been freed by now, so the copies take the room kept for them.
    ranges = token_ranges(target, batch, sources, queries.dtype, SCORES_BYTES if unpack else 0)
    for first, end, caches in ranges:
        packed, prompt = bool(caches[0].COARSE.value), first >= batch.decodes
        if split and not prompt:
            split_attention(target, queries, sinks, rotation, kv, batch, caches, out)
            continue
        row_bytes = max(1024, block * queries.itemsize)
        tile = choose_tile(wide and prompt, packed, heads, row_bytes, platform)
        key = (
            f"sparse attention, {8 * queries.itemsize} bits{' on 8' if packed else ''}, "
            f"{heads} heads x {dim}, ratio {ratio}, "
            f"{'prompt' if prompt else size_class(end)} tokens"
        )
        launch = functools.partial(run, first, end, caches)
        target.tiles.launch(key, tile, TILE_CHOICES, launch, out[first:end])
    return out
