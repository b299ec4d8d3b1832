"""The grouped GEMM over a stack of float, FP8, MXFP4 or INT4 matrices."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.experts import tiles
from engine.kernels.experts.int4 import INT4_CODE, int4_product
from engine.kernels.experts.operands import GroupedWeight
from engine.kernels.experts.products import (
    block_scaled_product,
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


class SortedRows(NamedTuple):
    """Lists the rows in the order of their groups, and `counts` how many each group has.

    Each row of the input stands for `fan_out` of them. They are divided among `spread` groups,
    including those on other ranks.
    """

    rows: Tensor
    counts: Tensor
    fan_out: int
    spread: int


@triton.jit
def _activate(gate, up, limit, alpha):
    gate, up = tl.minimum(gate, limit), tl.clamp(up, -limit, limit)
    return swiglu(gate, up) if alpha is None else gate * tl.sigmoid(alpha * gate) * (up + 1)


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
    SPLIT: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Computes weights times rows, since only the left operand can stay in registers.

    With `SPLIT`, each program along the grid's second axis has some inputs, and its own `out`.
    """
    BLOCK_SCALED: tl.constexpr = x_scales is not None and values.dtype.element_ty == tl.int16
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
        tile_counts = tl.cdiv(sizes, BLOCK_M)
        earlier = tl.cumsum(tile_counts) <= tile
        group = tl.sum(earlier.to(tl.int32))
        if group >= GROUPS:
            return
        members = tl.sum(tl.where(earlier, sizes - tile_counts * BLOCK_M, 0)) + tile * BLOCK_M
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
    x_rows = x + x_indices * INPUTS, present
    x_scales_stride = tl.cdiv(count * GROUPS if counts is None else count // FAN_OUT, 16) * 16
    if counts is None and GROUPS == 1:  # Scales that are consecutive can be loaded as vectors.
        x_indices = tl.minimum(members // 16 * 16, x_scales_stride - 16) + members % 16
    first_block, blocks = 0, tl.cdiv(INPUTS, BLOCK_K)
    if SPLIT:
        blocks //= tl.num_programs(1)
        first_block = tl.program_id(1) * blocks
        out += tl.program_id(1) * count * GROUPS * OUTPUTS
    acc = tl.zeros((BLOCK_M, BLOCK_N) if BLOCK_SCALED else (BLOCK_N, BLOCK_M), tl.float32)
    for block in tl.range(first_block, first_block + blocks, num_stages=STAGES):
        first = block * BLOCK_K
        if BITS is None:
            matrix_rows = values + (group * OUTPUTS + outputs) * INPUTS
            weights = load_columns((matrix_rows, None), first, BLOCK_K, INPUTS)
            inputs = load_columns(x_rows, first, BLOCK_K, INPUTS)
            acc = tl.dot(weights, tl.trans(inputs), acc, input_precision="ieee")
        else:
            slab = (group * tl.cdiv(INPUTS, BLOCK_K) + block) * OUTPUTS
            codes = values + slab * (128 * BITS // values.dtype.element_ty.primitive_bitwidth)
            if BITS == 4 and scales.dtype.element_ty.is_floating():
                acc = int4_product(
                    acc, x_rows, first, codes, scales + 4 * slab, outputs, INPUTS, CODE
                )
            elif BLOCK_SCALED:
                inputs = load_columns(x_rows, first, BLOCK_K, INPUTS)
                own = x_scales + block * x_scales_stride + x_indices
                shared = scales + slab + across * STEP
                acc = block_scaled_product(
                    acc, inputs, own, codes, shared, outputs, OUTPUTS - WIDTH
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
    result = acc if BLOCK_SCALED else tl.trans(acc if CODE is None else acc * 65536.0)
    if bias is not None:
        biases = tl.load(bias + group * OUTPUTS + outputs).to(tl.float32)
        result += tl.where(first_block == 0, biases, 0.0)[None, :]
    if limit is not None:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, STEP, 2)))
        result = _activate(gate, up, limit, alpha)
    columns = across * STEP + tl.arange(0, STEP)[None, :]
    tl.store(out + rows[:, None] * WIDTH + columns, result, present[:, None] & (columns < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def _add_splits(
    partials,
    out,
    rows,
    limit,
    alpha,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    WIDTH: tl.constexpr = OUTPUTS if limit is None else OUTPUTS // 2
    await_inputs(DEPENDENT)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    partials += (tl.arange(0, SPLITS)[:, None] * rows + row) * OUTPUTS + columns[None, :]
    result = tl.sum(tl.load(partials, (columns < WIDTH)[None, :]).to(tl.float32), axis=0)
    if limit is not None:
        up = tl.sum(tl.load(partials + WIDTH, (columns < WIDTH)[None, :]).to(tl.float32), axis=0)
        result = _activate(result, up, limit, alpha)
    tl.store(out + row * WIDTH + columns, result, columns < WIDTH)


def add_splits(
    target: LaunchTarget, partials: Tensor, out: Tensor, limit: float | None, alpha: float | None
) -> None:
    """Add up `partials` [splits, rows, outputs], and apply any activation."""
    (splits, rows, outputs), block = partials.shape, 512
    _add_splits[(rows, cdiv(out.numel() // rows, block))](
        partials, out, rows, limit, alpha, splits, outputs, block, **target.options(4)
    )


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
    product: tiles.Product = "other"
    if weight.input_dtype and weight.rounds_inputs(rows_per_group, routed):
        x, x_scales = quantize(
            target, x.view(-1, inputs), weight.input_dtype, FP8_GROUP, True, weight.interleaved
        )
        if weight.interleaved:
            product = "block-scaled"
        elif platform.scaled_mfma and weight.exponent_scales:
            product = "scaled"
    in_ptx = weight.interleaved and x.dtype == torch.bfloat16 and platform.kind == "cuda"
    code = unpacking_code(bits) if bits and in_ptx else None
    if weight.int4_scales:
        code = INT4_CODE if in_ptx and weight.int4_scales == torch.bfloat16 else None
    weight_bits, input_bits = bits or 8 * x.itemsize, 8 * x.itemsize

    def programs(tile: tiles.GroupedTile, count: int) -> int:
        down = (
            min(count, count // tile.rows + groups) if routed else groups * cdiv(count, tile.rows)
        )
        return down * cdiv(outputs, tile.outputs)

    def run(tile: tiles.GroupedTile) -> None:
        block = FP8_GROUP
        if not bits and (tile.outputs >= 128 or x.itemsize > 2):
            block //= x.itemsize
        stage_bytes = block * (tile.rows * input_bits + tile.outputs * weight_bits) // 8
        stages = target.stages(tile.stages, stage_bytes, 8192)
        splits, out_rows = math.gcd(tile.splits, cdiv(inputs, block)), count * groups
        results, activation = out, (limit, alpha)
        if splits > 1:
            results = x.new_empty(splits, out_rows, outputs, dtype=torch.float32)
            activation = None, None
        _grouped_gemm[(programs(tile, count), splits)](
            *(x, x_scales, weight.values, weight.scales, weight.bias, results, rows, counts, count),
            *(*activation, groups, outputs, inputs, fan_out, bits, code, product == "scaled"),
            *(tile.rows, tile.outputs, block, power_of_2(groups), splits > 1),
            # Scales that do not feed a dot are loaded ahead only if the loop itself asks for it.
            stages if product == "block-scaled" else None,
            **target.options(tile.warps, stages),
        )
        if splits > 1:
            add_splits(target, results, out, limit, alpha)

    form = "interleaved " if weight.interleaved else "scaled " if product == "scaled" else ""
    form = "integer " if weight.int4_scales else form
    key = (
        f"{'routed' if routed else 'grouped'} {'gated gemm' if gated else 'gemm'}, "
        f"{form}W{weight_bits}A{input_bits}, {groups} x {outputs} x {inputs}, "
        f"{size_class(rows_per_group)} rows"
    )
    tile = tiles.choose_tile(rows_per_group, groups * outputs, routed, gated, product, platform)
    tile = tile._replace(outputs=min(tile.outputs, max(32, power_of_2(outputs))))
    choices = tiles.BLOCK_SCALED_CHOICES if product == "block-scaled" else tiles.TILE_CHOICES
    if routed and count <= tiles.FEW_IN_ALL and x_scales is None:
        tile, key = tile._replace(outputs=min(tile.outputs, 64), stages=6), f"{key} in all"
        # Launched early, these few programs would crowd onto the cores that happen to be free.
        target = target._replace(dependent=False)
    elif not routed and count <= tiles.MOST_SPLIT_ROWS and x_scales is None:
        # All sizes of a class get the same tile, so that the warm-up compiles it.
        tile = tiles.with_splits(tile, programs(tile, power_of_2(count)), inputs, platform.cores)
        choices = tiles.SPLIT_CHOICES
    target.tiles.launch(key, tile, choices, run, out)
    return out
