"""MLA in its absorbed form, where all heads read the same rows. A program takes one token."""

import functools
import math

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.attention import merge_splits, split_buffers
from engine.kernels.deepseek_v4.attention import TILE_CHOICES, SparseTile
from engine.kernels.deepseek_v4.operands import SCORES_BYTES
from engine.kernels.deepseek_v4.rows import CacheArgs, address, load_rows, locate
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
from engine.kernels.operands import KVCache
from hardware.platform import Platform

MOST_SPLITS = 32


def choose_tile(packed: bool, heads: int, row_bytes: int, platform: Platform) -> SparseTile:
    """The more heads share each row that is read the better, as far as the registers go."""
    rows_held = platform.shared_memory // row_bytes
    if packed or heads < 64 or row_bytes > 1024 or rows_held < 160:
        return SparseTile(16, 32, 8, 3) if rows_held >= 200 else SparseTile(16, 16, 4, 1)
    return SparseTile(64, 16, 8, 2) if platform.kind == "rocm" else SparseTile(64, 32, 8, 3)


@triton.jit
def _load_rope(cache, slots, dtype: tl.constexpr, LATENT: tl.constexpr, BLOCK: tl.constexpr):
    """Load the rotated channels, which follow the latent ones. A packed row has them in 16 bits."""
    starts, channels = address(cache, slots)[:, None] + LATENT, tl.arange(0, BLOCK)[None, :]
    if cache.COARSE > 0:
        starts = starts.to(tl.pointer_type(tl.bfloat16))
    return tl.load(starts + channels, channels < cache.WIDTH - LATENT, other=0.0).to(dtype)


@triton.jit(do_not_specialize=["first_token"])
def _mla(
    latent_queries,
    rope_queries,
    cache,
    chosen,
    req_indices,
    positions,
    out,
    partials,
    lse,
    first_token,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_R: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """The programs along the grid's second axis take turns at the tiles of rows."""
    await_inputs(DEPENDENT)
    token = first_token + tl.program_id(0).to(tl.int64) // tl.cdiv(HEADS, BLOCK_H)
    heads = tl.program_id(0) % tl.cdiv(HEADS, BLOCK_H) * BLOCK_H + tl.arange(0, BLOCK_H)
    own, real = token * HEADS + heads, heads < HEADS
    dims, turned = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_R)[None, :]
    inside = real[:, None] & (dims < LATENT)
    query = tl.load(latent_queries + own[:, None] * LATENT + dims, inside, other=0.0)
    rope_query = rope_queries + own[:, None] * ROPE_STRIDE + turned
    rope_query = tl.load(rope_query, real[:, None] & (turned < cache.WIDTH - LATENT), other=0.0)
    end, req_index = tl.load(positions + token) + 1, tl.load(req_indices + token)
    if chosen is not None:
        end = tl.minimum(end, TOP_K)

    # A split without rows ends with these values, which give it no weight.
    m_i, l_i = tl.full((BLOCK_H,), -1e30, tl.float32), tl.full((BLOCK_H,), 1.0, tl.float32)
    acc = tl.zeros((BLOCK_H, BLOCK_D), tl.float32)
    for start in range(tl.program_id(1) * BLOCK_N, end, tl.num_programs(1) * BLOCK_N):
        steps = start + tl.arange(0, BLOCK_N)
        # Steps past the end repeat the last row, since a masked NaN would still spoil the sum.
        at = tl.minimum(steps, end - 1)
        if chosen is not None:
            at = tl.load(chosen + token * TOP_K + at)
        slots = locate(cache, req_index, at)
        rows = load_rows(cache, slots, query.dtype, BLOCK_D)
        rope_keys = _load_rope(cache, slots, query.dtype, LATENT, BLOCK_R)
        scores = tl.dot(query, tl.trans(rows), input_precision="ieee")
        scores = tl.dot(rope_query, tl.trans(rope_keys), scores, input_precision="ieee") * SCALE
        scores = tl.where((steps < end)[None, :], scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, axis=1))
        weights, alpha = tl.exp2(scores - m_new[:, None]), tl.exp2(m_i - m_new)
        l_i = l_i * alpha + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(rows.dtype), rows, acc * alpha[:, None], input_precision="ieee")
        m_i = m_new
    if partials is None:
        tl.store(out + own[:, None] * LATENT + dims, acc / l_i[:, None], inside)
    else:
        parts = own * tl.num_programs(1) + tl.program_id(1)
        tl.store(partials + parts[:, None] * LATENT + dims, acc / l_i[:, None], inside)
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
) -> Tensor:
    (_, heads, latent), platform = latent_queries.shape, target.platform
    out, top_k = torch.empty_like(latent_queries), 0 if chosen is None else chosen.shape[1]
    blocks = [max(16, power_of_2(width)) for width in (latent, rope_queries.shape[2])]

    def run(first: int, end: int, rows: CacheArgs, tile: SparseTile) -> None:
        programs = (end - first) * cdiv(heads, tile.heads)
        most = MOST_SPLITS if first < batch.decodes else 1
        splits, partials, lse = split_buffers(target, out[:end], programs, most)
        _mla[(programs, splits)](
            *(latent_queries, rope_queries, rows, chosen, batch.req_indices, batch.positions),
            *(out, partials, lse, first, heads, latent, rope_queries.stride(1), top_k),
            *(scale * math.log2(math.e), tile.heads, tile.rows, *blocks),
            **target.options(tile.warps, min(tile.stages, platform.pipeline_stages)),
        )
        if partials is not None and lse is not None:
            merge_splits(target, partials, lse, out)

    ranges = token_ranges(target, batch, [Source(cache)], out.dtype, SCORES_BYTES if unpack else 0)
    for first, end, (rows,) in ranges:
        packed = bool(rows.COARSE.value)
        tile = choose_tile(packed, heads, max(1024, blocks[0] * out.itemsize), platform)
        key = (
            f"mla, {8 * out.itemsize} bits{' on 8' if packed else ''}, {heads} heads x {latent}, "
            f"top {top_k}, {'prompt' if first >= batch.decodes else size_class(end)} tokens"
        )
        launch = functools.partial(run, first, end, rows)
        target.tiles.launch(key, tile, TILE_CHOICES, launch, out[first:end])
    return out
