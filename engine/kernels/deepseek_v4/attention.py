"""Attention over a sliding window and compressed entries. A program takes heads of one token."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.deepseek_v4.operands import SCORES_BYTES, AttentionKV
from engine.kernels.deepseek_v4.rows import load_rows, locate
from engine.kernels.deepseek_v4.unpack import Source, token_ranges
from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton


class SparseTile(NamedTuple):
    """The block sizes and launch options of one sparse attention program."""

    heads: int
    rows: int
    warps: int
    stages: int


def choose_tile(wide: bool, packed: bool, row_bytes: int, shared_memory: int) -> SparseTile:
    """Decodes are few, so they need many programs. A prompt gains more if heads share reads."""
    rows_held = shared_memory // row_bytes
    if packed:  # Unpacking leaves no registers for more heads.
        return SparseTile(16, 16, 4, 1) if rows_held < 200 else SparseTile(16, 32, 8, 3)
    if rows_held < 200:
        return SparseTile(32 if wide and rows_held >= 64 else 16, 16, 4, 1)
    return SparseTile(64, 32, 8, 5) if wide else SparseTile(16, 64, 8, 5)


@triton.jit
def _find(cache, req_index, chosen, steps, end):
    """Steps past the end repeat the last row, since a masked NaN would still spoil the sum."""
    steps = tl.minimum(steps, end - 1)
    return locate(cache, req_index, steps if chosen is None else tl.load(chosen + steps))


@triton.jit
def _online_softmax(queries, acc, m_i, l_i, cache, req_index, chosen, first, end, SCALE, BLOCK_N):
    """Fold rows `first` to `end`, or those that `chosen` lists there, into a base-2 softmax."""
    for start in range(first, end, BLOCK_N):
        steps = start + tl.arange(0, BLOCK_N)
        slots = _find(cache, req_index, chosen, steps, end)
        rows = load_rows(cache, slots, queries.dtype, queries.shape[1])
        scores = tl.dot(queries, tl.trans(rows), input_precision="ieee") * SCALE
        scores = tl.where((steps < end)[None, :], scores, float("-inf"))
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
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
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
        query, acc, m_i, l_i, window, req_index, None, first, end, SCALE, BLOCK_N
    )
    if entries is not None:
        seen = end // RATIO
        if chosen is not None:
            chosen += token * TOP_K
            seen = tl.minimum(seen, TOP_K)
        acc, m_i, l_i = _online_softmax(
            query, acc, m_i, l_i, entries, req_index, chosen, 0, seen, SCALE, BLOCK_N
        )
    tl.store(out + own, acc / l_i[:, None], inside)


def sparse_attention(
    target: LaunchTarget,
    queries: Tensor,
    sinks: Tensor,
    kv: AttentionKV,
    batch: Batch,
    wide: bool,
    unpack: bool,
) -> Tensor:
    (_, heads, dim), out = queries.shape, torch.empty_like(queries)
    window, entries, ratio, chosen = kv
    block = max(16, power_of_2(dim))
    row_bytes = max(1024, block * queries.itemsize)
    sources = [Source(window), *([Source(entries, ratio)] if entries else [])]
    # The indexer's scores have been freed by now, so the copies take the room kept for them.
    ranges = token_ranges(target, batch, sources, queries.dtype, SCORES_BYTES if unpack else 0)
    for first, end, caches in ranges:
        packed, wide_tile = bool(caches[0].COARSE.value), wide and first >= batch.decodes
        tile = choose_tile(wide_tile, packed, row_bytes, target.platform.shared_memory)
        _sparse_attention[((end - first) * cdiv(heads, tile.heads),)](
            *(queries, sinks, caches[0], entries and caches[1]),
            *(chosen, batch.req_indices, batch.positions, out, first, heads, window.window, ratio),
            *(0 if chosen is None else chosen.shape[1], math.log2(math.e) / math.sqrt(dim)),
            *(tile.heads, tile.rows, block),
            **target.options(tile.warps, min(tile.stages, target.platform.pipeline_stages)),
        )
    return out
