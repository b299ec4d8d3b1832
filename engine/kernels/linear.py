"""GEMMs for the cases where the vendor's library leaves a gap: few tokens, and FP8."""

from typing import NamedTuple

from torch import Tensor

from engine.kernels.launch import (
    LaunchTarget,
    await_inputs,
    cdiv,
    power_of_2,
    prefetch,
    size_class,
    tl,
    triton,
)
from engine.kernels.operands import FP8_GROUP, LinearWeight, Norm
from engine.kernels.rowwise import quantize, swiglu

# Above this many tokens, 16-bit weights use the vendor's GEMM, or tma.py's gated one.
FEW_TOKENS = 32


class GemmTile(NamedTuple):
    """The block sizes and launch options of one GEMM program."""

    tokens: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    prefetched: int  # This many of each row's weights are fetched while the kernel before runs.


GEMV_CHOICES = {
    "outputs": (1, 2, 4, 8, 16),
    "inputs": (256, 512, 1024, 2048),
    "warps": (1, 2, 4, 8),
}
GEMM_CHOICES = {
    "tokens": (16, 32, 64, 128, 256),
    "outputs": (16, 32, 64, 128, 256),
    "warps": (2, 4, 8),
    "stages": (1, 2, 3, 4, 6),
}


def gemv_tile(outputs: int, inputs: int, gated: bool) -> GemmTile:
    block = 2048 if inputs % 2048 == 0 else min(1024, power_of_2(max(32, inputs)))
    rows = 2 if gated or outputs * inputs <= 1 << 22 else 4
    # Prefetching pays only in the programs that start early.
    return GemmTile(1, rows, block, 8 if block == 2048 else 4, 1, block if outputs <= 8192 else 0)


def gemm_tile(tokens: int, gated: bool, itemsize: int) -> GemmTile:
    if tokens > 256:
        return GemmTile(256, 64 if gated else 128, 128, 8, 4, 0)
    if tokens > 64:
        return GemmTile(128, 64, 128, 4, 3 if gated else 6, 0)
    return GemmTile(max(16, power_of_2(tokens)), 64, 256 // itemsize, 4, 7, 512)


@triton.jit
def _prologue(
    rows, up: tl.constexpr, INPUTS: tl.constexpr, AHEAD: tl.constexpr, DEPENDENT: tl.constexpr
):
    if DEPENDENT and AHEAD > 0:
        ahead = rows + tl.minimum(tl.arange(0, AHEAD // 32) * 32, INPUTS - 1)[None, :]
        prefetch(ahead)
        if up > 0:
            prefetch(ahead + up)
    await_inputs(DEPENDENT)


@triton.jit
def _load_inputs(starts, inputs, INPUTS: tl.constexpr, BLOCK_K: tl.constexpr):
    """Triton loads whole vectors only if the mask compares consecutive indices with their end."""
    pointers = starts + inputs
    return tl.load(pointers) if INPUTS % BLOCK_K == 0 else tl.load(pointers, inputs < INPUTS, 0.0)


@triton.jit
def _epilogue(
    acc,
    up_acc,
    biases,
    out,
    inside,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
):
    if biases is not None:
        acc += tl.load(biases).to(tl.float32)
        if GATED:
            up_acc += tl.load(biases + OUTPUTS).to(tl.float32)
    if GATED:
        acc = swiglu(acc, up_acc)
    if ADD:
        acc += tl.load(out, inside).to(tl.float32)
    tl.store(out, acc, inside)


@triton.jit
def _gemv(
    x,
    weight,
    bias,
    gain,
    out,
    eps,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    AHEAD: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    UP: tl.constexpr = OUTPUTS * INPUTS * GATED
    outputs = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    valid = tl.minimum(outputs, OUTPUTS - 1)
    rows = weight + valid.to(tl.int64)[:, None] * INPUTS
    _prologue(rows, UP, INPUTS, AHEAD, DEPENDENT)
    acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    up_acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for first in range(0, INPUTS, BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)[None, :]
        values = _load_inputs(x, inputs, INPUTS, BLOCK_K).to(tl.float32)
        if gain is not None:
            squares += values * values
            values *= _load_inputs(gain, inputs, INPUTS, BLOCK_K).to(tl.float32)
        acc += _load_inputs(rows, inputs, INPUTS, BLOCK_K).to(tl.float32) * values
        if GATED:
            up_acc += _load_inputs(rows + UP, inputs, INPUTS, BLOCK_K).to(tl.float32) * values
    # The norm's divisor is one number, so it can wait until after the dot products.
    scale = 1.0 if gain is None else tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    if bias is not None:
        bias += valid
    sums, up_sums = tl.sum(acc, axis=1) * scale, tl.sum(up_acc, axis=1) * scale
    _epilogue(sums, up_sums, bias, out + outputs, outputs < OUTPUTS, OUTPUTS, GATED, ADD)


@triton.jit(do_not_specialize=["count"])
def _gemm(
    x,
    x_scales,
    weight,
    weight_scales,
    bias,
    out,
    count,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUPED: tl.constexpr,
    STAGES: tl.constexpr,
    AHEAD: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Computes the transpose, weights times tokens: the matrix units want a tall left operand."""
    UP: tl.constexpr = OUTPUTS * INPUTS * GATED
    across = tl.cdiv(OUTPUTS, BLOCK_N)
    tile_m, tile_n = tl.swizzle2d(
        tl.program_id(0) // across, tl.program_id(0) % across, tl.cdiv(count, BLOCK_M), across, 16
    )
    tokens = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    outputs = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    valid_tokens, valid = tl.minimum(tokens, count - 1), tl.minimum(outputs, OUTPUTS - 1)
    rows = weight + valid.to(tl.int64)[:, None] * INPUTS
    columns = x + valid_tokens.to(tl.int64)[None, :] * INPUTS
    _prologue(rows, UP, INPUTS, AHEAD, DEPENDENT)
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up_acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for group in tl.range(0, tl.cdiv(INPUTS, BLOCK_K), num_stages=STAGES):
        inputs = group * BLOCK_K + tl.arange(0, BLOCK_K)
        values = _load_inputs(columns, inputs[:, None], INPUTS, BLOCK_K)
        weights = _load_inputs(rows, inputs[None, :], INPUTS, BLOCK_K)
        if GATED:
            ups = _load_inputs(rows + UP, inputs[None, :], INPUTS, BLOCK_K)
        if not GROUPED:
            acc = tl.dot(weights, values, acc, input_precision="ieee")
            if GATED:
                up_acc = tl.dot(ups, values, up_acc, input_precision="ieee")
        else:
            x_scale = tl.load(x_scales + group * (tl.cdiv(count, 16) * 16) + valid_tokens)[None, :]
            scales = weight_scales + group * (OUTPUTS + OUTPUTS * GATED) + valid
            acc += tl.dot(weights, values) * tl.load(scales)[:, None] * x_scale
            if GATED:
                up_acc += tl.dot(ups, values) * tl.load(scales + OUTPUTS)[:, None] * x_scale
    if x_scales is not None and not GROUPED:
        x_scale = tl.load(x_scales + valid_tokens)[None, :]
        acc *= tl.load(weight_scales + valid)[:, None] * x_scale
        if GATED:
            up_acc *= tl.load(weight_scales + OUTPUTS + valid)[:, None] * x_scale
    if bias is not None:
        bias += valid[:, None]
    out += tokens.to(tl.int64)[None, :] * OUTPUTS + outputs[:, None]
    inside = (tokens < count)[None, :] & (outputs < OUTPUTS)[:, None]
    _epilogue(acc, up_acc, bias, out, inside, OUTPUTS, GATED, ADD)


def gemv(
    target: LaunchTarget,
    x: Tensor,
    linear: LinearWeight,
    norm: Norm | None,
    gated: bool,
    add_to: Tensor | None,
) -> Tensor:
    """For one token, do the norm, the GEMV, the activation and the sum in a single launch."""
    outputs, inputs = len(linear.values) // (1 + gated), x.shape[1]
    out = x.new_empty(1, outputs) if add_to is None else add_to
    gain, eps = norm or (None, 0.0)

    def run(tile: GemmTile) -> None:
        _gemv[(cdiv(outputs, tile.outputs),)](
            *(x, linear.values, linear.bias, gain, out, eps),
            *(outputs, inputs, gated, add_to is not None, tile.outputs, tile.inputs),
            tile.prefetched,
            **target.options(tile.warps),
        )

    key = f"{'gated gemv' if gated else 'gemv'}, {8 * x.itemsize} bits, {outputs} x {inputs}"
    target.tiles.launch(key, gemv_tile(outputs, inputs, gated), GEMV_CHOICES, run, out)
    return out


def gemm(
    target: LaunchTarget, x: Tensor, linear: LinearWeight, gated: bool, add_to: Tensor | None
) -> Tensor:
    (tokens, inputs), outputs = x.shape, len(linear.values) // (1 + gated)
    out = x.new_empty(tokens, outputs) if add_to is None else add_to
    x_scales = None
    if linear.scales is not None:
        x, x_scales = quantize(target, x, linear.values.dtype, linear.group)
    tile = gemm_tile(tokens, gated, x.itemsize)
    if grouped := linear.group < inputs:
        # Each group's partial sum needs registers of its own before it is scaled.
        # AMD's waves have room for more, and a larger tile loads fewer scales for each product.
        most = 128 if target.platform.kind == "rocm" else 64
        tile = tile._replace(tokens=min(tile.tokens, most), outputs=64, inputs=FP8_GROUP, warps=4)

    def run(tile: GemmTile) -> None:
        stage_bytes = tile.inputs * (tile.tokens + tile.outputs * (1 + gated)) * x.itemsize
        stages = target.stages(tile.stages, stage_bytes, 8192)
        _gemm[(cdiv(tokens, tile.tokens) * cdiv(outputs, tile.outputs),)](
            *(x, x_scales, linear.values, linear.scales, linear.bias, out, tokens),
            *(outputs, inputs, gated, add_to is not None),
            *(tile.tokens, tile.outputs, tile.inputs, grouped, stages, tile.prefetched),
            **target.options(tile.warps, stages),
        )

    key = (
        f"{'gated gemm' if gated else 'gemm'}, {8 * x.itemsize} bits, {outputs} x {inputs}, "
        f"{'block scales, ' if grouped else ''}{size_class(tokens)} rows"
    )
    target.tiles.launch(key, tile, GEMM_CHOICES, run, out)
    return out
