"""Kernels that make one pass over each token's values."""

import torch
from torch import Tensor

from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton
from engine.kernels.operands import FP8_MAX, LEAST_AMAX, Norm, fp8_divisor


@triton.jit
def _rms_norm(
    x,
    weight,
    out,
    eps,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gain = tl.load(weight + columns, inside).to(tl.float32)
    await_inputs(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    values = tl.load(x + token * STRIDE + columns, inside, other=0.0).to(tl.float32)
    values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gain
    tl.store(out + token * WIDTH + columns, values, inside)


def rms_norm(target: LaunchTarget, x: Tensor, norm: Norm) -> Tensor:
    """`x` may be some of a wider tensor's columns."""
    (tokens, width), out = x.shape, x.new_empty(x.shape)
    _rms_norm[(tokens,)](
        *(x, norm.weight, out, norm.eps, width, x.stride(0), power_of_2(width)),
        **target.options(warps=8 if width > 2048 else 4),
    )
    return out


@triton.jit
def swiglu(gate, up):
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _silu_and_mul(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr):
    await_inputs(DEPENDENT)
    token = tl.program_id(0).to(tl.int64) // tl.cdiv(WIDTH, BLOCK)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = gate_up + token * 2 * WIDTH + columns
    gate, up = tl.load(gates, inside), tl.load(gates + WIDTH, inside)
    tl.store(out + token * WIDTH + columns, swiglu(gate.to(tl.float32), up.to(tl.float32)), inside)


def silu_and_mul(target: LaunchTarget, gate_up: Tensor) -> Tensor:
    tokens, width, block = len(gate_up), gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(tokens, width)
    _silu_and_mul[(tokens * cdiv(width, block),)](gate_up, out, width, block, **target.options(4))
    return out


@triton.jit
def _quantize(
    x,
    out,
    scales,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    LARGEST: tl.constexpr,
    LEAST_AMAX: tl.constexpr,
    EXPONENT_SCALES: tl.constexpr,
    ORDER: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
    amax = tl.maximum(tl.max(tl.abs(values), axis=1), LEAST_AMAX)
    if EXPONENT_SCALES:
        exponents = (tl.div_rn(amax, LARGEST).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
        scale = (exponents << 23).to(tl.float32, bitcast=True)
        scaled = values * ((254 - exponents) << 23).to(tl.float32, bitcast=True)[:, None]
    else:
        scale = amax / LARGEST
        scaled = tl.clamp(values * (1 / scale)[:, None], -LARGEST, LARGEST)
    codes = scaled.to(out.dtype.element_ty)
    if ORDER is not None:
        codes = codes.reshape(BLOCK * GROUP // 128, ORDER[0], ORDER[1], ORDER[2])
        codes = codes.permute(0, 3, 2, 1).reshape(BLOCK, GROUP)
    tl.store(out + token * WIDTH + columns, codes, columns < WIDTH)
    padded_tokens = tl.cdiv(tl.num_programs(0), 16) * 16
    tl.store(scales + groups * padded_tokens + token, scale, groups * GROUP < WIDTH)


def quantize(
    target: LaunchTarget,
    x: Tensor,
    fp8: torch.dtype,
    group: int,
    exponent_scales: bool = False,
    order: tuple[int, int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return FP8 values, and float32 scales [groups, tokens]. Both have tokens rounded up to 16.

    Its reference is `round_to_fp8` with `exponent_scales`, and otherwise `quantize_groups`.
    With an `order`, each 128 values are viewed in that shape, and stored with its axes reversed.
    """
    tokens, width = x.shape
    groups, padded = cdiv(width, group), cdiv(tokens, 16) * 16
    block = 16 if groups > 1 else 1
    out = x.new_empty(padded, width, dtype=fp8)
    scales = x.new_empty(groups, padded, dtype=torch.float32)
    if exponent_scales:
        largest, least_amax = FP8_MAX / fp8_divisor(fp8), LEAST_AMAX
    else:
        largest, least_amax = torch.finfo(fp8).max, 1e-12
    _quantize[(tokens, cdiv(groups, block))](
        *(x, out, scales, width, power_of_2(group), block, largest, least_amax, exponent_scales),
        order,
        **target.options(8 if group > 4096 else 4),
    )
    return out, scales
