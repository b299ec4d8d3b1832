"""Rotates heads, and writes window rows, raw rows and the entries that compress them."""

from torch import Tensor

from engine.batch import Batch
from engine.kernels.deepseek_v4.operands import Compressor
from engine.kernels.deepseek_v4.rows import address, cache_args, locate, rotated, store_row
from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton
from engine.kernels.operands import KVCache, Norm, Rotation


@triton.jit
def _rotate(
    x,
    cos,
    sin,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = tl.arange(0, BLOCK_H)[:, None]
    inside = (heads < HEADS) & (channels < 2 * PAIRS)
    x += (token * HEADS + heads + 1) * DIM - 2 * PAIRS + channels
    values = tl.load(x, inside, other=0.0).to(tl.float32)
    values = rotated(values, cos + token * PAIRS, sin + token * PAIRS, 2 * PAIRS, PAIRS, False)
    tl.store(x, values, inside)


def rotate(target: LaunchTarget, x: Tensor, rotation: Rotation) -> None:
    (tokens, heads, dim), pairs = x.shape, rotation.cos.shape[1]
    blocks = power_of_2(heads), power_of_2(2 * pairs)
    _rotate[(tokens,)](x, *rotation, heads, dim, pairs, *blocks, **target.options(4))


@triton.jit
def _finish_row(values, gain, eps, cos, sin, cache, slot, PAIRS: tl.constexpr):
    """Normalize, rotate and store one row."""
    channels = tl.arange(0, values.shape[0])
    values *= tl.rsqrt(tl.sum(values * values) / cache.WIDTH + eps)
    values *= tl.load(gain + channels, channels < cache.WIDTH, other=0.0).to(tl.float32)
    row = rotated(values[None, :], cos, sin, cache.WIDTH, PAIRS, False)
    store_row(cache, slot, tl.reshape(row, values.shape))


@triton.jit
def _rotate_and_store(
    queries,
    kv,
    gain,
    eps,
    cos,
    sin,
    window,
    req_indices,
    positions,
    HEADS: tl.constexpr,
    STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """A token's last program stores its KV row, and each of the others takes BLOCK_H heads."""
    await_inputs(DEPENDENT)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    cos, sin = cos + token * PAIRS, sin + token * PAIRS
    if HEADS > 0 and tl.program_id(1) * BLOCK_H < HEADS:
        heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
        inside = (heads < HEADS) & (channels < window.WIDTH)[None, :]
        own = queries + (token * HEADS + heads) * window.WIDTH + channels[None, :]
        query = tl.load(own, inside, other=0.0).to(tl.float32)
        query *= tl.rsqrt(tl.sum(query * query, axis=1, keep_dims=True) / window.WIDTH + eps)
        tl.store(own, rotated(query, cos, sin, window.WIDTH, PAIRS, False), inside)
    else:
        position = tl.load(positions + token)
        if position >= 0:
            row = tl.load(kv + token * STRIDE + channels, channels < window.WIDTH, other=0.0)
            slot = locate(window, tl.load(req_indices + token), position)
            _finish_row(row.to(tl.float32), gain, eps, cos, sin, window, slot, PAIRS)


def rotate_and_store(
    target: LaunchTarget,
    queries: Tensor | None,
    kv: Tensor,
    norm: Norm,
    rotation: Rotation,
    window: KVCache,
    batch: Batch,
) -> None:
    (tokens, dim), heads = kv.shape, 0 if queries is None else queries.shape[1]
    block = power_of_2(dim)
    together = min(power_of_2(heads), max(1, 4096 // block))
    _rotate_and_store[(tokens, cdiv(heads, together) + 1)](
        *(queries, kv, *norm, *rotation, cache_args(window, batch)),
        *(batch.req_indices, batch.positions, heads, kv.stride(0), rotation.cos.shape[1]),
        *(together, block),
        **target.options(warps=4),
    )


@triton.jit
def _compress(
    projected,
    bias,
    gain,
    eps,
    cos,
    sin,
    raw,
    entries,
    req_indices,
    positions,
    STRIDE: tl.constexpr,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_RAW: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Store a token's raw row. If it completes an entry, pool the last SPAN rows by a softmax."""
    GATES: tl.constexpr = raw.WIDTH // 2
    await_inputs(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    position, req_index = tl.load(positions + token), tl.load(req_indices + token)
    if position < 0:
        return
    columns = tl.arange(0, BLOCK_RAW)
    row = tl.load(projected + token * STRIDE + columns, columns < raw.WIDTH)
    is_gate = (columns >= GATES) & (columns < raw.WIDTH)
    row += tl.load(bias + (position % RATIO - 1) * GATES + columns, is_gate, other=0.0)
    store_row(raw, locate(raw, req_index, position), row)
    if position % RATIO != RATIO - 1:
        return

    acc, l_i = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    m_i = tl.full((BLOCK,), -1e30, tl.float32)
    for first in range(0, SPAN, BLOCK_N):
        steps = first + tl.arange(0, BLOCK_N)[:, None]
        at, source = position + 1 - SPAN + steps, tl.maximum(token + 1 - SPAN + steps, 0)
        # Other programs are still storing this step's rows, so those are read at their source.
        fresh = (tl.load(req_indices + source) == req_index) & (tl.load(positions + source) == at)
        channels = tl.arange(0, BLOCK)[None, :]
        live = (at >= 0) & (channels < entries.WIDTH)
        old, new = live & ~fresh, live & fresh
        channels += steps // RATIO * entries.WIDTH
        stored = address(raw, locate(raw, req_index, tl.maximum(at, 0))) + channels
        own = projected + source * STRIDE + channels
        values = tl.load(own, new, other=tl.load(stored, old, other=0.0))
        gates = tl.load(own + GATES, new, other=tl.load(stored + GATES, old, other=-1e30))
        gates += tl.load(bias + steps % RATIO * GATES + channels, new, other=0.0)
        m_new = tl.maximum(m_i, tl.max(gates, axis=0))
        weights, alpha = tl.exp(gates - m_new[None, :]), tl.exp(m_i - m_new)
        acc = acc * alpha + tl.sum(weights * values, axis=0)
        l_i = l_i * alpha + tl.sum(weights, axis=0)
        m_i = m_new
    slot = locate(entries, req_index, position // RATIO)
    cos, sin = cos + token * PAIRS, sin + token * PAIRS
    _finish_row(acc / l_i, gain, eps, cos, sin, entries, slot, PAIRS)


def compress(
    target: LaunchTarget,
    projected: Tensor,
    compressor: Compressor,
    rotation: Rotation,
    raw: KVCache,
    entries: KVCache,
    batch: Batch,
) -> None:
    (tokens, width), ratio = projected.shape, compressor.ratio
    span = ratio * (1 + compressor.overlaps)
    _compress[(tokens,)](
        *(projected, compressor.position_bias, *compressor.norm, *rotation),
        *(cache_args(raw, batch), cache_args(entries, batch), batch.req_indices, batch.positions),
        *(projected.stride(0), ratio, span, rotation.cos.shape[1]),
        *(min(span, 16), power_of_2(width), power_of_2(entries.format.width)),
        **target.options(warps=4),
    )
