"""The grouped GEMM over a stack of float, FP8, MXFP4 or INT4 matrices."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.experts import tiles
from engine.kernels.experts.int4 import INT4_CODE
from engine.kernels.experts.operands import INTERLEAVED_ORDER, GroupedWeight
from engine.kernels.experts.products import unpacking_code
from engine.kernels.experts.program import activate, multiply_tile
from engine.kernels.experts.widened import WIDENED_ORDER, WIDENING_CODE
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
from engine.kernels.rowwise import quantize


class SortedRows(NamedTuple):
    """Lists the rows in the order of their groups, and `counts` how many each group has.

    Each row of the input stands for `fan_out` of them. They are divided among `spread` groups,
    including those on other ranks.
    """

    rows: Tensor
    counts: Tensor
    fan_out: int
    spread: int


@triton.jit(do_not_specialize=["count"])
def _grouped_gemm(
    x,
    x_scales,
    values,
    scales,
    least_exponents,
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
    PRODUCT: tl.constexpr,
    CODE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
    HALVES: tl.constexpr,
    SPLIT: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """With `SPLIT`, each program along the grid's second axis has some inputs, and its own `out`.

    With `HALVES`, a group's last rows take a tile of half the size if they fit in one.
    """
    await_inputs(DEPENDENT)
    tile = tl.program_id(0) // tl.cdiv(OUTPUTS, BLOCK_N)
    first_block, blocks = 0, tl.cdiv(INPUTS, BLOCK_K)
    if SPLIT:
        blocks //= tl.num_programs(1)
        first_block = tl.program_id(1) * blocks
        out += tl.program_id(1) * count * GROUPS * OUTPUTS
    if counts is None:
        tiles = tl.cdiv(count, BLOCK_M)
        group, first, end = tile // tiles, tile % tiles * BLOCK_M, count
    else:
        groups = tl.arange(0, BLOCK_G)
        sizes = tl.load(counts + groups, groups < GROUPS, other=0)
        tile_counts = tl.cdiv(sizes, BLOCK_M)
        earlier = tl.cumsum(tile_counts) <= tile
        group = tl.sum(earlier.to(tl.int32))
        if group >= GROUPS:
            return
        first = tl.sum(tl.where(earlier, sizes - tile_counts * BLOCK_M, 0)) + tile * BLOCK_M
        end = tl.sum(tl.where(groups <= group, sizes, 0))
    for halved in tl.static_range(1 + HALVES):
        if not HALVES or (end - first <= BLOCK_M // 2) == halved:
            members = first + tl.arange(0, BLOCK_M >> halved)
            multiply_tile(
                x, x_scales, values, scales, least_exponents, bias, out, sorted_rows, count,
                limit, alpha, group, members, end, first_block, blocks, GROUPS, OUTPUTS, INPUTS,
                FAN_OUT, BITS, PRODUCT, CODE, BLOCK_N, BLOCK_K, STAGES,
            )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _add_splits(
    partials,
    out,
    rows,
    limit,
    alpha,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ADD: tl.constexpr,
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
        result = activate(result, up, limit, alpha)
    out += row * WIDTH + columns
    if ADD:
        result += tl.load(out, columns < WIDTH).to(tl.float32)
    tl.store(out, result, columns < WIDTH)


def add_splits(
    target: LaunchTarget,
    partials: Tensor,
    out: Tensor,
    limit: float | None,
    alpha: float | None,
    add: bool = False,
) -> None:
    """Sum `partials` [splits, rows, outputs], apply any activation, and set or `add` to `out`."""
    (splits, rows, outputs), block = partials.shape, 512
    _add_splits[(rows, cdiv(out.numel() // rows, block))](
        partials, out, rows, limit, alpha, splits, outputs, add, block, **target.options(4)
    )


def _rounded(
    target: LaunchTarget, x: Tensor, weight: GroupedWeight
) -> tuple[Tensor, Tensor, tiles.Product]:
    """Return the inputs in FP8, their scales, and the product that takes them.

    Hopper's matrix units apply no scales, so there a whole row has one. It is a power of two, and
    so rounds as one for each 128 inputs would, but for values 2**14 times below the row's largest.
    """
    assert weight.input_dtype
    if not weight.interleaved:
        scaled = target.platform.scaled_mfma and weight.exponent_scales
        rounded = quantize(target, x, weight.input_dtype, FP8_GROUP, True)
        return *rounded, "scaled" if scaled else "other"
    order = WIDENED_ORDER if weight.bits == 4 else INTERLEAVED_ORDER
    rounded = quantize(target, x, weight.input_dtype, weight.inputs, True, order)
    return *rounded, "widened" if weight.bits == 4 else "rescaled"


def _unpacking_ptx(weight: GroupedWeight, inputs: torch.dtype) -> str | tuple[str, ...] | None:
    """Return the PTX that turns this weight's codes into the dtype of the inputs, if any does."""
    if not (weight.bits and weight.interleaved):
        return None
    if inputs.itemsize == 1:
        return WIDENING_CODE if weight.bits == 4 else None
    if weight.int4_scales:
        return INT4_CODE if inputs == weight.int4_scales == torch.bfloat16 else None
    return unpacking_code(weight.bits) if inputs == torch.bfloat16 else None


def grouped_gemm(
    target: LaunchTarget,
    x: Tensor,
    weight: GroupedWeight,
    *,
    limit: float | None = None,
    alpha: float | None = None,
    dtype: torch.dtype | None = None,
    add_to: Tensor | None = None,
    order: SortedRows | None = None,
) -> Tensor:
    """Do as the reference does, or with `order`, multiply each row by the matrix of its group."""
    outputs, inputs, bits, platform = weight.outputs, weight.inputs, weight.bits, target.platform
    groups, gated, routed = len(weight.values), limit is not None, order is not None
    rows, counts, fan_out, spread = order or (None, None, 1, 1)
    count = len(x) * fan_out
    width, add = (1 if routed else groups) * outputs // (1 + gated), add_to is not None
    out = x.new_empty(count, width, dtype=dtype) if add_to is None else add_to
    rows_per_group, x_scales = cdiv(count, spread), None
    product: tiles.Product = "other"
    if weight.rounds_inputs(rows_per_group, routed):
        x, x_scales, product = _rounded(target, x.view(-1, inputs), weight)
    code = _unpacking_ptx(weight, x.dtype) if platform.kind == "cuda" else None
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
        elif add:  # Adding within the GEMM would make its largest tiles spill.
            results = torch.empty_like(out)
        halves = routed and product in tiles.HOPPER_PRODUCTS and tile.rows > 16
        _grouped_gemm[(programs(tile, count), splits)](
            *(x, x_scales, weight.values, weight.scales, weight.least_exponents, weight.bias),
            *(results, rows, counts, count, *activation),
            *(groups, outputs, inputs, fan_out, bits, product, code),
            *(tile.rows, tile.outputs, block, power_of_2(groups), halves, splits > 1),
            # Scales that do not feed a dot are loaded ahead only if the loop itself asks for it.
            stages if product == "rescaled" else None,
            **target.options(tile.warps, stages),
        )
        if splits > 1:
            add_splits(target, results, out, limit, alpha, add)
        elif add:
            out.add_(results)

    form = "interleaved " if weight.interleaved else "scaled " if product == "scaled" else ""
    form = "integer " if weight.int4_scales else form
    key = (
        f"{'routed' if routed else 'grouped'} {'gated gemm' if gated else 'gemm'}, "
        f"{form}W{weight_bits}A{input_bits}, {groups} x {outputs} x {inputs}, "
        f"{size_class(rows_per_group)} rows"
    )
    tile = tiles.choose_tile(rows_per_group, groups * outputs, routed, gated, product, platform)
    tile = tile._replace(outputs=min(tile.outputs, max(32, power_of_2(outputs))))
    choices = tiles.TILE_CHOICES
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
