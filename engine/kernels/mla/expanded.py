"""MLA in its expanded form, where each head has keys and values of its own, for prompts.

They are projected from the cached rows in passes of bounded size. A query carries its result and
its log-sum-exp from one pass to the next.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.batch import Batch, Span, upload
from engine.kernels.attention import PREFILL_CHOICES, AttentionTile
from engine.kernels.deepseek_v4.rows import cache_args, load_rows, locate
from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton
from engine.kernels.mla.attention import load_rope
from engine.kernels.operands import KVCache
from hardware.platform import Platform

GATHER_ROWS = 16


class _Pass(NamedTuple):
    """Some rows of some spans' requests, and the tiles of queries that see any of them."""

    rows: Tensor  # This int32 [row, 2] has a request index and a position.
    # This int32 [tile, 6] has a tile's first token, its tokens and its first position. Then come
    # where its request's rows begin in the pass, their first position, and their number.
    tiles: Tensor


def choose_tile(row_bytes: int, platform: Platform) -> AttentionTile:
    """`row_bytes` are those of one head's key and value."""
    if row_bytes > 640:
        return AttentionTile(32, 32, 4, 1)
    if platform.capability >= 90 and platform.shared_memory >= 200 << 10:
        return AttentionTile(128, 64, 8, 4)
    return AttentionTile(128, 32, 4, 2) if platform.kind == "rocm" else AttentionTile(64, 32, 4, 2)


@triton.jit(do_not_specialize=["count"])
def _gather(
    cache,
    rows,
    latent,
    rope_keys,
    count,
    LATENT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_R: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Copy rows out of the pool, unpacked. The rotated channels are padded with zeros."""
    await_inputs(DEPENDENT)
    own, dims = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :]
    entries, real = rows + 2 * tl.minimum(own, count - 1), own[:, None] < count
    slots = locate(cache, tl.load(entries), tl.load(entries + 1))
    dtype: tl.constexpr = latent.dtype.element_ty
    values = load_rows(cache, slots, dtype, BLOCK_D)
    tl.store(latent + own[:, None] * LATENT + dims, values, real & (dims < LATENT))
    rope_keys += own[:, None] * BLOCK_R + tl.arange(0, BLOCK_R)[None, :]
    tl.store(rope_keys, load_rope(cache, slots, dtype, LATENT, BLOCK_R), real)


@triton.jit
def _load(starts, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    dims = tl.arange(0, BLOCK)[None, :]
    pointers = starts[:, None] + dims
    return tl.load(pointers) if WIDTH == BLOCK else tl.load(pointers, dims < WIDTH, other=0.0)


@triton.jit
def _expanded_mla(
    queries,
    expanded,
    rope_keys,
    tiles,
    carried,
    lse,
    out,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    VALUES: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_V: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """One program takes one head over one tile. Neighbours share a head's keys in the L2 cache."""
    await_inputs(DEPENDENT)
    tile, head = tiles + 6 * tl.program_id(0), tl.program_id(1)
    offset, count, position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    base, first, rows = tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)
    diagonal = position - first  # The tile's first query is level with this row of its request.
    steps, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_V)[None, :]
    own = (offset + tl.minimum(steps, count - 1)).to(tl.int64) * HEADS + head
    query = _load(queries + own * (NOPE + ROPE), NOPE, BLOCK_K)
    rope_query = _load(queries + own * (NOPE + ROPE) + NOPE, ROPE, BLOCK_R)

    m_i, l_i = tl.full((BLOCK_M,), -1e30, tl.float32), tl.full((BLOCK_M,), 1.0, tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_V), tl.float32)
    if first > 0:  # The earlier passes count as one key, whose score is their log-sum-exp.
        acc, m_i = _load(carried + own * VALUES, VALUES, BLOCK_V), tl.load(lse + own)
    expanded += head * (NOPE + VALUES)
    end = tl.minimum(rows, diagonal + count)
    edge = tl.maximum(0, tl.minimum(rows, diagonal)) // BLOCK_N * BLOCK_N
    for masked in tl.static_range(2):  # Every query sees all rows before the edge.
        for start in range(edge if masked else 0, end if masked else edge, BLOCK_N):
            at = start + tl.arange(0, BLOCK_N)
            held = base + (tl.minimum(at, end - 1) if masked else at)
            keys = expanded + held * (HEADS * (NOPE + VALUES))
            key, value = _load(keys, NOPE, BLOCK_K), _load(keys + NOPE, VALUES, BLOCK_V)
            rope_key = _load(rope_keys + held * BLOCK_R, BLOCK_R, BLOCK_R)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            scores = tl.dot(rope_query, tl.trans(rope_key), scores, input_precision="ieee")
            if masked:
                last = tl.minimum(diagonal + steps, end - 1)
                scores = tl.where(at[None, :] <= last[:, None], scores, float("-inf"))
            m_new = tl.maximum(m_i, tl.max(scores, axis=1) * SCALE)
            weights, alpha = tl.exp2(scores * SCALE - m_new[:, None]), tl.exp2(m_i - m_new)
            l_i = l_i * alpha + tl.sum(weights, axis=1)
            acc = tl.dot(weights.to(key.dtype), value, acc * alpha[:, None], input_precision="ieee")
            m_i = m_new
    acc, inside = acc * (1 / l_i)[:, None], (steps < count)[:, None] & (dims < VALUES)
    results = own[:, None] * VALUES + dims
    if diagonal + count <= rows:
        tl.store(out + results, acc, inside)
    else:
        tl.store(carried + results, acc, inside)
        tl.store(lse + own, m_i + tl.log2(l_i), steps < count)


def _pieces(spans: Sequence[Span], most_rows: int, unit: int) -> Iterator[list[tuple[Span, range]]]:
    """Cut the rows that the spans see into passes of `most_rows`, counted in whole units."""
    most_rows = cdiv(most_rows, unit) * unit
    pieces, room = [], most_rows
    for span in spans:
        left = range(span.start + span.length)
        while left:
            piece, left = left[:room], left[room:]
            pieces.append((span, piece))
            room -= cdiv(len(piece), unit) * unit
            if not room:
                yield pieces
                pieces, room = [], most_rows
    if pieces:
        yield pieces


def _plan(pieces: list[tuple[Span, range]], queries: int, unit: int, device: torch.device) -> _Pass:
    """A piece fills its last unit with its last row, since a masked NaN would spoil a sum."""
    rows, tiles, base = [], [], 0
    for span, piece in pieces:
        positions = np.minimum(piece.start + np.arange(cdiv(len(piece), unit) * unit), piece[-1])
        rows.append(np.stack(np.broadcast_arrays(span.req_index, positions), axis=1))
        for skip in reversed(range(0, span.length, queries)):  # The longest tiles start first.
            count, position = min(queries, span.length - skip), span.start + skip
            if position + count > piece.start:
                tiles.append((span.offset + skip, count, position, base, piece.start, len(piece)))
        base += len(positions)
    return _Pass(upload(np.concatenate(rows), device), upload(tiles, device))


def expanded_attention(
    target: LaunchTarget,
    queries: Tensor,
    kv_b: Tensor,
    scale: float,
    cache: KVCache,
    batch: Batch,
    spans: Sequence[Span],
    most_rows: int,
    out: Tensor,
    hopper: Any = None,
) -> None:
    """`hopper` is the module of Hopper's own kernel, if that was chosen."""
    (heads, width, latent), values = kv_b.shape, out.shape[2]
    nope, rope = width - values, cache.format.width - latent
    block_d, *blocks = (max(16, power_of_2(each)) for each in (latent, nope, rope, values))
    carried = torch.empty_like(out, dtype=torch.float32)
    lse, in_pool = carried.new_empty(out.shape[:2]), cache_args(cache, batch)
    scale *= math.log2(math.e)

    def passes(queries: int, unit: int) -> list[_Pass]:
        def plan() -> list[_Pass]:
            cut = _pieces(spans, most_rows, unit)
            return [_plan(pieces, queries, unit, out.device) for pieces in cut]

        return batch.derive(("expanded passes", queries, unit), plan)

    def expand(one: _Pass) -> tuple[Tensor, Tensor]:
        """Return all heads' keys and values, and the rotated keys that they share."""
        count = len(one.rows)
        rows, rope_keys = out.new_empty(count, latent), out.new_empty(count, blocks[1])
        _gather[(cdiv(count, GATHER_ROWS),)](
            *(in_pool, one.rows, rows, rope_keys, count, latent, GATHER_ROWS, block_d, blocks[1]),
            **target.options(4),
        )
        return rows @ kv_b.flatten(0, 1).T, rope_keys

    if hopper is not None and hopper.suits(nope, rope, values):
        for one in passes(hopper.BLOCK.value, unit=hopper.BLOCK.value):
            hopper.hopper_expanded_mla[(len(one.tiles), heads)](
                *(queries, *map(hopper.describe_rows, expand(one)), one.tiles, carried, lse, out),
                *(heads, scale),
                **target.options(hopper.WARPS),
            )
        return

    def run(tile: AttentionTile) -> None:
        for one in passes(tile.queries, unit=1):
            _expanded_mla[(len(one.tiles), heads)](
                *(queries, *expand(one), one.tiles, carried, lse, out),
                *(heads, nope, rope, values, scale, tile.queries, tile.keys, *blocks),
                **target.options(tile.warps, min(tile.stages, target.platform.pipeline_stages)),
            )

    key = f"expanded mla, {8 * out.itemsize} bits, {heads} heads x {nope + rope} x {values}"
    tile = choose_tile(sum(blocks) * out.itemsize, target.platform)
    target.tiles.launch(key, tile, PREFILL_CHOICES, run, out)
