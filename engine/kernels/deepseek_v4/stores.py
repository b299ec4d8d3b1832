"""Rotates heads, and writes window rows, raw rows and the entries that compress them."""

from torch import Tensor

from engine.kernels.deepseek_v4.operands import Compressor, Plane
from engine.kernels.deepseek_v4.rows import address, locate, place, store_row
from engine.kernels.launch import Target, await_inputs, cdiv, power_of_2, tl, triton
from engine.kernels.operands import Norm, Rotation
from engine.runner.batch import Batch


@triton.jit
def _turned(values, cos, sin, token, WIDTH: tl.constexpr, PAIRS: tl.constexpr):
    """`values` [heads, channels], with the last pairs of the first WIDTH channels rotated."""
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
    """Touches the last WIDTH channels of each head."""
    await_inputs(DEPENDENT)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    inside = (heads < HEADS) & (channels < WIDTH)
    x += (token * HEADS + heads) * DIM + (DIM - WIDTH) + channels
    values = tl.load(x, inside, other=0.0).to(tl.float32)
    if eps is not None:
        values *= tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) / DIM + eps)
    tl.store(x, _turned(values, cos, sin, token, WIDTH, PAIRS), inside)


def rotate(target: Target, x: Tensor, rotation: Rotation, eps: float | None = None) -> None:
    (tokens, heads, dim), pairs = x.shape, rotation.cos.shape[1]
    width = 2 * pairs if eps is None else dim
    block = power_of_2(width)
    together = min(power_of_2(heads), max(1, 4096 // block))
    _rotate[(tokens, cdiv(heads, together))](
        x, *rotation, eps, heads, dim, width, pairs, together, block, **target.options(4)
    )


@triton.jit
def _finish(values, gain, eps, cos, sin, token, plane, slot, PAIRS: tl.constexpr):
    """Normalize, rotate and store one row."""
    channels = tl.arange(0, values.shape[0])
    values *= tl.rsqrt(tl.sum(values * values) / plane.WIDTH + eps)
    values *= tl.load(gain + channels, channels < plane.WIDTH, other=0.0).to(tl.float32)
    turned = _turned(values[None, :], cos, sin, token, plane.WIDTH, PAIRS)
    store_row(plane, slot, tl.reshape(turned, values.shape))


@triton.jit
def _store_window(
    kv,
    gain,
    eps,
    cos,
    sin,
    window,
    rows,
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
        slot = locate(window, tl.load(rows + token), position)
        _finish(values.to(tl.float32), gain, eps, cos, sin, token, window, slot, PAIRS)


def store_window(
    target: Target, kv: Tensor, norm: Norm, rotation: Rotation, window: Plane, batch: Batch
) -> None:
    _store_window[(len(kv),)](
        *(kv, *norm, *rotation, place(window, batch), batch.req_indices, batch.positions),
        *(kv.stride(0), rotation.cos.shape[1], power_of_2(kv.shape[1])),
        **target.options(warps=2),
    )


@triton.jit
def _store_raw(
    projected,
    bias,
    raw,
    rows,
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
        store_row(raw, locate(raw, tl.load(rows + token), position), values)


@triton.jit
def _pool(
    gain,
    eps,
    cos,
    sin,
    raw,
    entries,
    rows,
    positions,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """For a token that completes a group: a softmax over the last SPAN tokens, in each channel."""
    await_inputs(DEPENDENT)
    token, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    position, sequence = tl.load(positions + token), tl.load(rows + token)
    if position < 0 or position % RATIO != RATIO - 1:
        return
    total, mass = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    peak = tl.full((BLOCK,), -1e30, tl.float32)
    for first in range(0, SPAN, BLOCK_N):
        steps = first + tl.arange(0, BLOCK_N)
        at = position + 1 - SPAN + steps
        slots = locate(raw, sequence, tl.maximum(at, 0))
        starts = address(raw, slots) + steps // RATIO * entries.WIDTH
        pointers, live = starts[:, None] + channels, (at >= 0)[:, None] & (channels < entries.WIDTH)
        values = tl.load(pointers, live, other=0.0)
        gates = tl.load(pointers + raw.WIDTH // 2, live, other=-1e30)
        new_peak = tl.maximum(peak, tl.max(gates, axis=0))
        weights, fade = tl.exp(gates - new_peak[None, :]), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights * values, axis=0)
        mass = mass * fade + tl.sum(weights, axis=0)
        peak = new_peak
    slot = locate(entries, sequence, position // RATIO)
    _finish(total / mass, gain, eps, cos, sin, token, entries, slot, PAIRS)


def compress(
    target: Target,
    projected: Tensor,
    compressor: Compressor,
    rotation: Rotation,
    raw: Plane,
    entries: Plane,
    batch: Batch,
) -> None:
    (tokens, width), ratio, raw_place = projected.shape, compressor.ratio, place(raw, batch)
    _store_raw[(tokens,)](
        *(projected, compressor.position_bias, raw_place, batch.req_indices, batch.positions),
        *(projected.stride(0), ratio, power_of_2(width)),
        **target.options(warps=4),
    )
    span = ratio * (1 + compressor.overlaps)
    _pool[(tokens,)](
        *(*compressor.norm, *rotation, raw_place, place(entries, batch)),
        *(batch.req_indices, batch.positions, ratio, span, rotation.cos.shape[1]),
        *(min(span, 16), power_of_2(entries.format.width)),
        **target.options(warps=4),
    )
