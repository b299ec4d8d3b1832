"""The grouped GEMM over a stack of float, FP8, MXFP4 or INT4 matrices."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.experts.int4 import INT4_CODE, int4_product
from engine.kernels.experts.operands import GroupedWeight
from engine.kernels.experts.products import (
    interleaved_product,
    load_columns,
    native_product,
    unpacking_code,
)
from engine.kernels.launch import (
    LaunchTarget,
    await_inputs,
    cdiv,
    power_of_2,
    size_class,
    tl,
    triton,
)
from engine.kernels.operands import FP8_GROUP
from engine.kernels.rowwise import quantize, swiglu
from hardware.platform import Platform


class GroupedTile(NamedTuple):
    """The block sizes and launch options of one grouped GEMM program."""

    rows: int
    outputs: int
    warps: int
    stages: int


class SortedRows(NamedTuple):
    """Lists the rows in the order of their groups, and `counts` how many each group has.

    Each row of the input stands for `fan_out` of them. They are divided among `spread` groups,
    including those on other ranks.
    """

    rows: Tensor
    counts: Tensor
    fan_out: int
    spread: int


TILE_CHOICES = {
    "rows": (16, 32, 64, 128, 256),
    "outputs": (32, 64, 128, 256),
    "warps": (2, 4, 8),
    "stages": (1, 2, 3, 4, 6),
}


def choose_tile(
    rows_per_group: int,
    outputs: int,
    routed: bool,
    gated: bool,
    scaled_mfma: bool,
    platform: Platform,
) -> GroupedTile:
    """`outputs` are those of all groups. Every tile must be met by the runner's warm-up."""
    if scaled_mfma and rows_per_group > 128 and (routed or outputs >= 4096):
        # These instructions are so fast that only a large tile can load enough to feed them.
        # With 256 rows, pairing each gate with its up output would spill registers.
        tall = rows_per_group > 1024 and not (routed or gated)
        return GroupedTile(256 if tall else 128, 256, 8, 2)
    if routed:
        return GroupedTile(16 if rows_per_group <= 16 else 64, 128, 4, 3)
    if rows_per_group > 128:
        return GroupedTile(128, 256 if outputs >= 4096 and platform.capability >= 90 else 128, 8, 3)
    narrow = max(16, min(64, power_of_2(cdiv(outputs, platform.cores))))
    return GroupedTile(16 if rows_per_group <= 16 else 32, narrow, 4, 6)


@triton.jit(do_not_specialize=["count"])
def _grouped_gemm(
    x,
    x_scales,
    values,
    scales,
    bias,
    out,
    sorted_rows,
    counts,
    count,
    limit,
    alpha,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    BITS: tl.constexpr,
    CODE: tl.constexpr,
    SCALED_MFMA: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Computes weights times rows, since only the left operand can stay in registers."""
    WIDTH: tl.constexpr = OUTPUTS if limit is None else OUTPUTS // 2
    STEP: tl.constexpr = BLOCK_N if limit is None else BLOCK_N // 2
    await_inputs(DEPENDENT)
    tile, across = tl.program_id(0) // tl.cdiv(WIDTH, STEP), tl.program_id(0) % tl.cdiv(WIDTH, STEP)
    if counts is None:
        group = tile // tl.cdiv(count, BLOCK_M)
        members = tile % tl.cdiv(count, BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)
        present = members < count
        rows = tl.minimum(members, count - 1) * GROUPS + group
    else:
        groups = tl.arange(0, BLOCK_G)
        sizes = tl.load(counts + groups, groups < GROUPS, other=0)
        tiles = tl.cdiv(sizes, BLOCK_M)
        earlier = tl.cumsum(tiles) <= tile
        group = tl.sum(earlier.to(tl.int32))
        if group >= GROUPS:
            return
        members = tl.sum(tl.where(earlier, sizes - tiles * BLOCK_M, 0)) + tile * BLOCK_M
        members += tl.arange(0, BLOCK_M)
        end = tl.sum(tl.where(groups <= group, sizes, 0))
        present = members < end
        rows = tl.load(sorted_rows + tl.minimum(members, end - 1))
    group, rows = group.to(tl.int64), rows.to(tl.int64)

    lanes = tl.arange(0, BLOCK_N)
    if limit is None:
        outputs = tl.minimum(across * STEP + lanes, WIDTH - 1)
    else:  # Each gate output lies beside its up output.
        outputs = tl.minimum(across * STEP + lanes // 2, WIDTH - 1) + lanes % 2 * WIDTH
    x_indices = rows // FAN_OUT
    x_rows = x + x_indices * INPUTS
    x_scales_stride = tl.cdiv(count * GROUPS if counts is None else count // FAN_OUT, 16) * 16
    if counts is None and GROUPS == 1:  # Scales that are consecutive can be loaded as vectors.
        x_indices = tl.minimum(members // 16 * 16, x_scales_stride - 16) + members % 16
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for block in range(tl.cdiv(INPUTS, BLOCK_K)):
        first = block * BLOCK_K
        if BITS is None:
            matrix_rows = values + (group * OUTPUTS + outputs) * INPUTS
            weights = load_columns(matrix_rows, first, BLOCK_K, INPUTS)
            inputs = load_columns(x_rows, first, BLOCK_K, INPUTS)
            acc = tl.dot(weights, tl.trans(inputs), acc, input_precision="ieee")
        else:
            slab = (group * tl.cdiv(INPUTS, BLOCK_K) + block) * OUTPUTS
            codes = values + slab * (128 * BITS // values.dtype.element_ty.primitive_bitwidth)
            if BITS == 4 and scales.dtype.element_ty.is_floating():
                acc = int4_product(
                    acc, x_rows, first, codes, scales + 4 * slab, outputs, INPUTS, CODE
                )
            elif values.dtype.element_ty == tl.int16:
                acc = interleaved_product(
                    acc, x_rows, first, codes, scales + slab, outputs, INPUTS, BITS, CODE
                )
            else:
                inputs = tl.trans(load_columns(x_rows, first, BLOCK_K, INPUTS))
                own = None if x_scales is None else x_scales + block * x_scales_stride + x_indices
                acc = native_product(
                    acc, inputs, own, codes, scales + slab, outputs, BITS, SCALED_MFMA
                )
    result = tl.trans(acc if CODE is None else acc * 65536.0)
    if bias is not None:
        result += tl.load(bias + group * OUTPUTS + outputs).to(tl.float32)[None, :]
    if limit is not None:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, STEP, 2)))
        gate, up = tl.minimum(gate, limit), tl.clamp(up, -limit, limit)
        result = swiglu(gate, up) if alpha is None else gate * tl.sigmoid(alpha * gate) * (up + 1)
    columns = across * STEP + tl.arange(0, STEP)[None, :]
    tl.store(out + rows[:, None] * WIDTH + columns, result, present[:, None] & (columns < WIDTH))


def grouped_gemm(
    target: LaunchTarget,
    x: Tensor,
    weight: GroupedWeight,
    *,
    limit: float | None = None,
    alpha: float | None = None,
    dtype: torch.dtype | None = None,
    order: SortedRows | None = None,
) -> Tensor:
    """Do as the reference does, or with `order`, multiply each row by the matrix of its group."""
    outputs, inputs, bits, platform = weight.outputs, weight.inputs, weight.bits, target.platform
    groups, gated, routed = len(weight.values), limit is not None, order is not None
    rows, counts, fan_out, spread = order or (None, None, 1, 1)
    count = len(x) * fan_out
    out = x.new_empty(count, (1 if routed else groups) * outputs // (1 + gated), dtype=dtype)
    rows_per_group, x_scales = cdiv(count, spread), None
    if weight.input_dtype and weight.rounds_inputs(rows_per_group, routed):
        x, x_scales = quantize(target, x.view(-1, inputs), weight.input_dtype, FP8_GROUP, True)
    scaled_mfma = platform.scaled_mfma and x_scales is not None and weight.exponent_scales
    in_ptx = weight.interleaved and x.dtype == torch.bfloat16 and platform.kind == "cuda"
    code = unpacking_code(bits) if bits and in_ptx else None
    if weight.int4_scales:
        code = INT4_CODE if in_ptx and weight.int4_scales == torch.bfloat16 else None
    weight_bits, input_bits = bits or 8 * x.itemsize, 8 * x.itemsize

    def run(tile: GroupedTile) -> None:
        block = FP8_GROUP
        if not bits and (tile.outputs >= 128 or x.itemsize > 2):
            block //= x.itemsize
        stage_bytes = block * (tile.rows * input_bits + tile.outputs * weight_bits) // 8
        tiles = (
            min(count, count // tile.rows + groups) if routed else groups * cdiv(count, tile.rows)
        )
        _grouped_gemm[(tiles * cdiv(outputs, tile.outputs),)](
            *(x, x_scales, weight.values, weight.scales, weight.bias, out, rows, counts, count),
            *(limit, alpha, groups, outputs, inputs, fan_out, bits, code, scaled_mfma),
            *(tile.rows, tile.outputs, block, power_of_2(groups)),
            **target.options(tile.warps, target.stages(tile.stages, stage_bytes, 8192)),
        )

    tile = choose_tile(rows_per_group, groups * outputs, routed, gated, scaled_mfma, platform)
    tile = tile._replace(outputs=min(tile.outputs, max(32, power_of_2(outputs))))
    form = "scaled " if scaled_mfma else "interleaved " if weight.interleaved else ""
    form = "integer " if weight.int4_scales else form
    key = (
        f"{'routed' if routed else 'grouped'} {'gated gemm' if gated else 'gemm'}, "
        f"{form}W{weight_bits}A{input_bits}, {groups} x {outputs} x {inputs}, "
        f"{size_class(rows_per_group)} rows"
    )
    target.tiles.launch(key, tile, TILE_CHOICES, run, out)
    return out
