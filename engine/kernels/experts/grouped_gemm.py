"""The grouped GEMM over a stack of float, FP8 or MXFP4 matrices, which it unpacks in registers."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.experts.operands import GroupedWeight
from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton
from engine.kernels.operands import FP8_GROUP
from engine.kernels.rowwise import swiglu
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


def choose_tile(rows_per_group: int, outputs: int, routed: bool, platform: Platform) -> GroupedTile:
    """`outputs` are those of all groups. Every tile must be met by the runner's warm-up."""
    if routed:
        return GroupedTile(16 if rows_per_group <= 16 else 64, 128, 4, 3)
    if rows_per_group > 128:
        return GroupedTile(128, 256 if outputs >= 4096 and platform.capability >= 90 else 128, 8, 3)
    narrow = max(16, min(64, power_of_2(cdiv(outputs, platform.cores))))
    return GroupedTile(16 if rows_per_group <= 16 else 32, narrow, 4, 6)


def _unpacking_code(bits: int) -> tuple[str, ...]:
    """Return PTX for each run that does what `_unpack` does, to two bfloat16 values at a time."""
    gap, mask = (6, 0x01C001C0) if bits == 4 else (4, 0x07F007F0)
    return tuple(
        f"{{ .reg .b32 s, m, z; shl.b32 s, $1, {up}; and.b32 s, s, 0x80008000; "
        f"{'shl' if up >= gap else 'shr'}.b32 m, $1, {abs(up - gap)}; "
        f"lop3.b32 m, m, {mask}, s, 0xEA; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, m, $2, z; }}"
        for up in range(16 - bits, -1, -bits)
    )


@triton.jit
def _unpack(words, scales, RUN: tl.constexpr, BITS: tl.constexpr, CODE: tl.constexpr):
    """Return one run's weights, divided by 2**16.

    A code's bits, put where a wider float has its sign and lowest exponent bits, are its value
    divided by 2**126 (FP4) or 2**120 (FP8), subnormals included. Making up all of that in the
    scale would overflow it.
    """
    if BITS == 4:
        factor = ((((scales >> 8 * RUN) & 255) + 110) << 23).to(tl.float32, bitcast=True)
    else:
        factor = scales * 2.0**104
    if CODE is None:
        top = words.to(tl.int32) << (32 - BITS - BITS * RUN)
        magnitude = (top >> 6) & 0x01C00000 if BITS == 4 else (top >> 4) & 0x07F00000
        weights = (magnitude | (top >> 31 << 31)).to(tl.float32, bitcast=True) * factor[:, None]
    else:
        operands = [words, factor.to(tl.bfloat16)[:, None]]
        weights = tl.inline_asm_elementwise(
            CODE[RUN], "=r,r,r", operands, dtype=tl.bfloat16, is_pure=True, pack=2
        )
    return weights


@triton.jit
def _load_columns(rows, first, COUNT: tl.constexpr, INPUTS: tl.constexpr):
    inputs = first + tl.arange(0, COUNT)[None, :]
    if INPUTS % 128 == 0:
        columns = tl.load(rows[:, None] + inputs)
    else:
        columns = tl.load(rows[:, None] + inputs, inputs < INPUTS, other=0.0)
    return columns


@triton.jit(do_not_specialize=["count"])
def _grouped_gemm(
    x,
    values,
    scales,
    out,
    sorted_rows,
    counts,
    count,
    limit,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FAN_OUT: tl.constexpr,
    BITS: tl.constexpr,
    CODE: tl.constexpr,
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
    x_rows = x + rows // FAN_OUT * INPUTS
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for block in range(tl.cdiv(INPUTS, BLOCK_K)):
        first = block * BLOCK_K
        if BITS is None:
            matrix_rows = values + (group * OUTPUTS + outputs) * INPUTS
            weights = _load_columns(matrix_rows, first, BLOCK_K, INPUTS)
            inputs = _load_columns(x_rows, first, BLOCK_K, INPUTS)
            acc = tl.dot(weights, tl.trans(inputs), acc, input_precision="ieee")
        else:
            slab = (group * tl.cdiv(INPUTS, BLOCK_K) + block) * OUTPUTS
            offsets = outputs[:, None] * (8 * BITS) + tl.arange(0, 8 * BITS)[None, :]
            words = tl.load(values + slab * (8 * BITS) + offsets)
            block_scales = tl.load(scales + slab + outputs)
            for run in tl.static_range(16 // BITS):
                inputs = _load_columns(x_rows, first + run * 8 * BITS, 8 * BITS, INPUTS)
                weights = _unpack(words, block_scales, run, BITS, CODE)
                if CODE is None:
                    weights = (weights * 65536.0).to(inputs.dtype)
                acc = tl.dot(weights, tl.trans(inputs), acc, input_precision="ieee")
    result = tl.trans(acc if CODE is None else acc * 65536.0)
    if limit is not None:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, STEP, 2)))
        result = swiglu(tl.minimum(gate, limit), tl.clamp(up, -limit, limit))
    columns = across * STEP + tl.arange(0, STEP)[None, :]
    tl.store(out + rows[:, None] * WIDTH + columns, result, present[:, None] & (columns < WIDTH))


def grouped_gemm(
    target: LaunchTarget,
    x: Tensor,
    weight: GroupedWeight,
    *,
    limit: float | None = None,
    dtype: torch.dtype | None = None,
    order: SortedRows | None = None,
) -> Tensor:
    """Do as the reference does, or with `order`, multiply each row by the matrix of its group."""
    (values, scales, outputs, inputs), bits = weight, weight.bits
    groups, halves = len(values), 1 if limit is None else 2
    rows, counts, fan_out, spread = order or (None, None, 1, 1)
    count = len(x) * fan_out
    tile = choose_tile(cdiv(count, spread), groups * outputs, order is not None, target.platform)
    tile = tile._replace(outputs=min(tile.outputs, max(32, power_of_2(outputs))))
    if order is None:
        out = x.new_empty(count, groups * outputs // halves, dtype=dtype)
        tiles = groups * cdiv(count, tile.rows)
    else:
        out = x.new_empty(count, outputs // halves, dtype=dtype)
        tiles = min(count, count // tile.rows + groups)
    native = bits and x.dtype == torch.bfloat16 and target.platform.kind == "cuda"
    block = (
        FP8_GROUP if bits or (tile.outputs < 128 and x.itemsize == 2) else FP8_GROUP // x.itemsize
    )
    stage_bytes = block * (tile.rows * x.itemsize + tile.outputs * (bits or 8 * x.itemsize) // 8)
    _grouped_gemm[(tiles * cdiv(outputs, tile.outputs),)](
        *(x, values, scales, out, rows, counts, count, limit, groups, outputs, inputs, fan_out),
        *(bits, _unpacking_code(bits) if bits and native else None),
        *(tile.rows, tile.outputs, block, power_of_2(groups)),
        **target.options(tile.warps, target.stages(tile.stages, stage_bytes, 8192)),
    )
    return out
