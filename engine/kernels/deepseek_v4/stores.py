"""Rotates heads, and writes window rows, raw rows and the entries that compress them."""

from torch import Tensor

from engine.batch import Batch
from engine.kernels.deepseek_v4.operands import Compressor
from engine.kernels.deepseek_v4.rows import address, cache_args, locate, store_row
from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton
from engine.kernels.operands import KVCache, Norm, Rotation


@triton.jit
def _rotated(values, cos, sin, token, WIDTH: tl.constexpr, PAIRS: tl.constexpr):
    """Rotate the last PAIRS pairs among the first WIDTH channels of `values` [heads, channels]."""
    HALF: tl.constexpr = values.shape[1] // 2
    pairs = tl.arange(0, HALF)[None, :] - (WIDTH // 2 - PAIRS)
    turning = (pairs >= 0) & (pairs < PAIRS)
    cosine = tl.load(cos + token * PAIRS + pairs, turning, other=1.0)
    sine = tl.load(sin + token * PAIRS + pairs, turning, other=0.0)
    even, odd = tl.split(tl.reshape(values, (values.shape[0], HALF, 2)))
    return tl.reshape(tl.join(even * cosine - odd * sine, odd * cosine + even * sine), values.shape)


@triton.jit
def _rotate(
    x,
    cos,
    sin,
    eps,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """This kernel touches only the last WIDTH channels of each head."""
    await_inputs(DEPENDENT)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    inside = (heads < HEADS) & (channels < WIDTH)
    x += (token * HEADS + heads) * DIM + (DIM - WIDTH) + channels
    values = tl.load(x, inside, other=0.0).to(tl.float32)
    if eps is not None:
        values *= tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / DIM + eps)
    tl.store(x, _rotated(values, cos, sin, token, WIDTH, PAIRS), inside)


def rotate(target: LaunchTarget, x: Tensor, rotation: Rotation, eps: float | None = None) -> None:
    (tokens, heads, dim), pairs = x.shape, rotation.cos.shape[1]
    width = 2 * pairs if eps is None else dim
    block = power_of_2(width)
    together = min(power_of_2(heads), max(1, 4096 // block))
    _rotate[(tokens, cdiv(heads, together))](
        x, *rotation, eps, heads, dim, width, pairs, together, block, **target.options(4)
    )


@triton.jit
def _finish_row(values, gain, eps, cos, sin, token, cache, slot, PAIRS: tl.constexpr):
    """Normalize, rotate and store one row."""
    channels = tl.arange(0, values.shape[0])
    values *= tl.rsqrt(tl.sum(values * values) / cache.WIDTH + eps)
    values *= tl.load(gain + channels, channels < cache.WIDTH, other=0.0).to(tl.float32)
    rotated = _rotated(values[None, :], cos, sin, token, cache.WIDTH, PAIRS)
    store_row(cache, slot, tl.reshape(rotated, values.shape))


@triton.jit
def _store_window(
    kv,
    gain,
    eps,
    cos,
    sin,
    window,
    req_indices,
    positions,
    STRIDE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    position = tl.load(positions + token)
    if position >= 0:
        values = tl.load(kv + token * STRIDE + channels, channels < window.WIDTH, other=0.0)
        slot = locate(window, tl.load(req_indices + token), position)
        _finish_row(values.to(tl.float32), gain, eps, cos, sin, token, window, slot, PAIRS)


def store_window(
    target: LaunchTarget, kv: Tensor, norm: Norm, rotation: Rotation, window: KVCache, batch: Batch
) -> None:
    _store_window[(len(kv),)](
        *(kv, *norm, *rotation, cache_args(window, batch), batch.req_indices, batch.positions),
        *(kv.stride(0), rotation.cos.shape[1], power_of_2(kv.shape[1])),
        **target.options(warps=2),
    )


@triton.jit
def _store_raw(
    projected,
    bias,
    raw,
    req_indices,
    positions,
    STRIDE: tl.constexpr,
    RATIO: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    GATES: tl.constexpr = raw.WIDTH // 2
    await_inputs(DEPENDENT)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    position, inside = tl.load(positions + token), channels < raw.WIDTH
    if position >= 0:
        values = tl.load(projected + token * STRIDE + channels, inside)
        biases = bias + (position % RATIO - 1) * GATES + channels
        values += tl.load(biases, inside & (channels >= GATES), other=0.0)
        store_row(raw, locate(raw, tl.load(req_indices + token), position), values)


@triton.jit
def _pool(
    gain,
    eps,
    cos,
    sin,
    raw,
    entries,
    req_indices,
    positions,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """If a token completes an entry, pool the last SPAN raw rows by a softmax in each channel."""
    await_inputs(DEPENDENT)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    position, req_index = tl.load(positions + token), tl.load(req_indices + token)
    if position < 0 or position % RATIO != RATIO - 1:
        return
    acc, l_i = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    m_i = tl.full((BLOCK,), -1e30, tl.float32)
    for first in range(0, SPAN, BLOCK_N):
        steps = first + tl.arange(0, BLOCK_N)
        at = position + 1 - SPAN + steps
        slots = locate(raw, req_index, tl.maximum(at, 0))
        starts = address(raw, slots) + steps // RATIO * entries.WIDTH
        pointers, live = starts[:, None] + channels, (at >= 0)[:, None] & (channels < entries.WIDTH)
        values = tl.load(pointers, live, other=0.0)
        gates = tl.load(pointers + raw.WIDTH // 2, live, other=-1e30)
        m_new = tl.maximum(m_i, tl.max(gates, axis=0))
        weights, alpha = tl.exp(gates - m_new[None, :]), tl.exp(m_i - m_new)
        acc = acc * alpha + tl.sum(weights * values, axis=0)
        l_i = l_i * alpha + tl.sum(weights, axis=0)
        m_i = m_new
    slot = locate(entries, req_index, position // RATIO)
    _finish_row(acc / l_i, gain, eps, cos, sin, token, entries, slot, PAIRS)


def compress(
    target: LaunchTarget,
    projected: Tensor,
    compressor: Compressor,
    rotation: Rotation,
    raw: KVCache,
    entries: KVCache,
    batch: Batch,
) -> None:
    (tokens, width), ratio, raw_args = projected.shape, compressor.ratio, cache_args(raw, batch)
    _store_raw[(tokens,)](
        *(projected, compressor.position_bias, raw_args, batch.req_indices, batch.positions),
        *(projected.stride(0), ratio, power_of_2(width)),
        **target.options(warps=4),
    )
    span = ratio * (1 + compressor.overlaps)
    _pool[(tokens,)](
        *(*compressor.norm, *rotation, raw_args, cache_args(entries, batch)),
        *(batch.req_indices, batch.positions, ratio, span, rotation.cos.shape[1]),
        *(min(span, 16), power_of_2(entries.format.width)),
        **target.options(warps=4),
    )
