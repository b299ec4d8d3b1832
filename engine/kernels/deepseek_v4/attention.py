"""Attention over a window and compressed entries. A program takes some heads of one token."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.deepseek_v4.operands import Memory
from engine.kernels.deepseek_v4.rows import load_rows, locate, place
from engine.kernels.launch import Target, await_inputs, cdiv, power_of_2, tl, triton
from engine.runner.batch import Batch


class Tile(NamedTuple):
    heads: int
    rows: int
    warps: int
    stages: int


def choose_tile(wide: bool, packed: bool, row_bytes: int, shared_memory: int) -> Tile:
    """Decodes are few, and need many programs. A prompt's heads had better share their reads."""
    rows_held = shared_memory // row_bytes
    if packed:  # unpacking leaves no registers for more heads
        return Tile(16, 16, 4, 1) if rows_held < 200 else Tile(16, 32, 8, 3)
    if rows_held < 200:
        return Tile(32 if wide and rows_held >= 64 else 16, 16, 4, 1)
    return Tile(64, 32, 8, 5) if wide else Tile(16, 64, 8, 5)


@triton.jit
def _find(plane, sequence, chosen, steps, end):
    """Steps past the end repeat the last row, since a masked NaN would still spoil the sum."""
    steps = tl.minimum(steps, end - 1)
    return locate(plane, sequence, steps if chosen is None else tl.load(chosen + steps))


@triton.jit
def _fold(queries, total, peak, mass, plane, sequence, chosen, first, end, SCALE, BLOCK_N):
    """Fold rows `first` to `end`, or those that `chosen` lists there, into a base-2 softmax."""
    for start in range(first, end, BLOCK_N):
        steps = start + tl.arange(0, BLOCK_N)
        slots = _find(plane, sequence, chosen, steps, end)
        rows = load_rows(plane, slots, queries.dtype, queries.shape[1])
        scores = tl.dot(queries, tl.trans(rows), input_precision="ieee") * SCALE
        scores = tl.where((steps < end)[None, :], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * fade + tl.sum(weights, axis=1)
        total = tl.dot(weights.to(rows.dtype), rows, total * fade[:, None], input_precision="ieee")
        peak = new_peak
    return total, peak, mass


@triton.jit(do_not_specialize=["first_token"])
def _attend(
    queries,
    sinks,
    window,
    entries,
    chosen,
    rows,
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
    end, sequence = tl.load(positions + token) + 1, tl.load(rows + token)

    # The sink is a logit with no value.
    peak = tl.load(sinks + heads, heads < HEADS, other=0.0) * 1.4426950408889634
    mass, total = tl.full((BLOCK_H,), 1.0, tl.float32), tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    first = tl.maximum(0, end - WINDOW)
    total, peak, mass = _fold(
        query, total, peak, mass, window, sequence, None, first, end, SCALE, BLOCK_N
    )
    if entries is not None:
        seen = end // RATIO
        if chosen is not None:
            chosen += token * TOP_K
            seen = tl.minimum(seen, TOP_K)
        total, peak, mass = _fold(
            query, total, peak, mass, entries, sequence, chosen, 0, seen, SCALE, BLOCK_N
        )
    tl.store(out + own, total / mass[:, None], inside)


def attend(
    target: Target, queries: Tensor, sinks: Tensor, memory: Memory, batch: Batch, wide: bool
) -> Tensor:
    (tokens, heads, dim), out = queries.shape, torch.empty_like(queries)
    window, window_tokens, entries, ratio, chosen = memory
    block = max(16, power_of_2(dim))
    packed, row_bytes = bool(window.format.coarse), max(1024, block * queries.itemsize)
    narrow_tokens = batch.decodes if wide else tokens
    for first, end, wide_tile in (0, narrow_tokens, False), (narrow_tokens, tokens, True):
        if first == end:
            continue
        tile = choose_tile(wide_tile, packed, row_bytes, target.platform.shared_memory)
        _attend[((end - first) * cdiv(heads, tile.heads),)](
            *(queries, sinks, place(window, batch), entries and place(entries, batch), chosen),
            *(batch.req_indices, batch.positions, out, first, heads, window_tokens, ratio),
            *(0 if chosen is None else chosen.shape[1], math.log2(math.e) / math.sqrt(dim)),
            *(tile.heads, tile.rows, block),
            **target.options(tile.warps, min(tile.stages, target.platform.pipeline_stages)),
        )
    return out
