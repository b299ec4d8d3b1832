"""Fuses the QK norms, RoPE and the write to the KV cache into one pass over `qkv`."""

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton
from engine.kernels.operands import KVCache, Norm, Rotation


@triton.jit
def _gains(query_gain, key_gain, is_query, inside):
    return tl.where(is_query, tl.load(query_gain, inside), tl.load(key_gain, inside)).to(tl.float32)


@triton.jit(do_not_specialize=["layer"])
def _rotate_and_store(
    qkv,
    query_gain,
    key_gain,
    cos,
    sin,
    pages,
    table,
    req_indices,
    positions,
    layer,
    eps,
    TABLE_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    DIM: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    HALF: tl.constexpr = DIM // 2
    await_inputs(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    pairs = tl.arange(0, BLOCK_D)[None, :]
    inside = (heads < HEADS + 2 * KV_HEADS) & (pairs < HALF)
    position, req_index = tl.load(positions + token), tl.load(req_indices + token)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + pairs
    low = tl.load(source, inside, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, other=0.0).to(tl.float32)
    cosine = tl.load(cos + token * HALF + pairs, pairs < HALF)
    sine = tl.load(sin + token * HALF + pairs, pairs < HALF)
    page = tl.load(table + req_index * TABLE_WIDTH + position // PAGE_ROWS, position >= 0, other=0)

    first, second = low, high
    if query_gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / DIM + eps)[:, None]
        query_gain, key_gain = query_gain + pairs, key_gain + pairs
        first *= scale * _gains(query_gain, key_gain, heads < HEADS, pairs < HALF)
        second *= scale * _gains(query_gain + HALF, key_gain + HALF, heads < HEADS, pairs < HALF)
    turns = heads < HEADS + KV_HEADS
    low = tl.where(turns, first * cosine - second * sine, low)
    high = tl.where(turns, second * cosine + first * sine, high)
    tl.store(source, low, inside & turns)
    tl.store(source + HALF, high, inside & turns)

    if LARGEST is not None:
        low, high = tl.clamp(low, -LARGEST, LARGEST), tl.clamp(high, -LARGEST, LARGEST)
    part, kv_head = (heads - HEADS) // KV_HEADS, (heads - HEADS) % KV_HEADS
    plane = ((page.to(tl.int64) * KV_HEADS + kv_head) * LAYERS + layer) * 2 + part
    slot = pages + (plane * PAGE_ROWS + position % PAGE_ROWS) * DIM + pairs
    # Queries and padding tokens are not stored.
    stored = inside & (tl.where(heads >= HEADS, position, -1) >= 0)
    tl.store(slot, low.to(pages.dtype.element_ty), stored)
    tl.store(slot + HALF, high.to(pages.dtype.element_ty), stored)


def rotate_and_store(
    target: LaunchTarget,
    qkv: Tensor,
    qk_norms: tuple[Norm, Norm] | None,
    rotation: Rotation,
    cache: KVCache,
    batch: Batch,
) -> None:
    tokens, all_heads, dim = qkv.shape
    _, kv_heads, layers, _, page_rows, _ = cache.pages.shape
    (query_gain, eps), (key_gain, _) = qk_norms or ((None, 0.0), (None, 0.0))
    table, block = batch.tables[cache.kv_group], 16
    largest = torch.finfo(cache.pages.dtype).max if cache.pages.itemsize == 1 else None
    _rotate_and_store[(tokens, cdiv(all_heads, block))](
        *(qkv, query_gain, key_gain, *rotation, cache.pages, table),
        *(batch.req_indices, batch.positions),
        *(cache.layer, eps, table.shape[1], all_heads - 2 * kv_heads, kv_heads, layers, page_rows),
        *(dim, largest, block, power_of_2(dim // 2)),
        **target.options(4),
    )
