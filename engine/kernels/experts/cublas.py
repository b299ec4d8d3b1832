"""Uses cuBLAS for a long prompt's unrouted GEMMs on Hopper, and the Triton kernel for the rest.

The weights are laid out for the few rows of a decode step, so each call first copies its matrix
into cuBLAS's layout. Beside a GEMM of thousands of rows, that copy is small.
"""

import torch
from torch import Tensor

from engine.kernels.experts import grouped_gemm as in_triton
from engine.kernels.experts.operands import INTERLEAVED_ORDER, MOST_TRITON_ROWS, GroupedWeight
from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, tl, triton
from engine.kernels.operands import FP8_GROUP
from engine.kernels.rowwise import quantize

# With block scales, cuBLAS takes multiples of these. It reads a row of scales in fours.
SCALED_OUTPUTS, SCALED_INPUTS = 16, 4 * FP8_GROUP
DEQUANTIZED_ROWS = 64


def suits(weight: GroupedWeight) -> bool:
    whole_fp8_blocks = weight.bits == 8 and weight.interleaved and weight.inputs % FP8_GROUP == 0
    return weight.bias is None and (weight.bits is None or whole_fp8_blocks)


@triton.jit
def _dequantize(
    words,
    scales,
    out,
    OUTPUTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Dequantize one block of 128 inputs of interleaved FP8, into [group, output, input]."""
    await_inputs(DEPENDENT)
    block, blocks, group = tl.program_id(0), tl.num_programs(0), tl.program_id(2).to(tl.int64)
    outputs = tl.minimum(tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N), OUTPUTS - 1)[:, None]
    stored, lanes = (group * blocks + block) * OUTPUTS + outputs, tl.arange(0, 64)[None, :]
    pairs, scale = tl.load(words + stored * 64 + lanes), tl.load(scales + stored)
    out += ((group * OUTPUTS + outputs) * blocks + block) * 128 + lanes
    for run in tl.static_range(2):
        codes = (pairs >> 8 * run).to(tl.int8).to(tl.float8e4nv, bitcast=True)
        tl.store(out + 64 * run, codes.to(tl.float32) * scale)


def _dequantized(target: LaunchTarget, weight: GroupedWeight, dtype: torch.dtype) -> Tensor:
    if weight.bits is None:
        return weight.values
    groups, blocks, outputs, _ = weight.values.shape
    out = weight.values.new_empty(groups, outputs, weight.inputs, dtype=dtype)
    _dequantize[(blocks, cdiv(outputs, DEQUANTIZED_ROWS), groups)](
        weight.values, weight.scales, out, outputs, DEQUANTIZED_ROWS, **target.options(4)
    )
    return out


def _block_scaled(
    target: LaunchTarget, x: Tensor, weight: GroupedWeight, dtype: torch.dtype
) -> Tensor:
    """Both operands have each block's inputs interleaved, which changes no sum."""
    assert weight.input_dtype and weight.scales is not None
    codes, scales = quantize(target, x, weight.input_dtype, FP8_GROUP, True, INTERLEAVED_ORDER)
    # Whole words are copied faster than single values.
    words = weight.values[0].view(torch.int64).transpose(0, 1).contiguous()
    matrix = words.flatten(1).view(codes.dtype)
    block_scales = weight.scales[0, :, ::FP8_GROUP].T.contiguous()
    return torch._scaled_mm(codes, matrix.T, scales.T, block_scales.T, out_dtype=dtype)[: len(x)]


def _in_16_bits(x: Tensor, matrices: Tensor, dtype: torch.dtype) -> Tensor:
    groups, outputs, inputs = matrices.shape
    if dtype != x.dtype:
        return torch.mm(x, matrices[0].T, out_dtype=dtype)
    out = x.new_empty(len(x), groups, outputs)
    torch.bmm(x.view(-1, groups, inputs).transpose(0, 1), matrices.mT, out=out.transpose(0, 1))
    return out.flatten(1)


def grouped_gemm(
    target: LaunchTarget,
    x: Tensor,
    weight: GroupedWeight,
    *,
    limit: float | None = None,
    dtype: torch.dtype | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    rounds = weight.rounds_inputs(len(x), routed=False)
    declined = len(x) <= MOST_TRITON_ROWS or not suits(weight)
    declined |= len(weight.values) > 1 and (rounds or limit is not None or dtype is not None)
    if declined or (rounds and (weight.outputs % SCALED_OUTPUTS or weight.inputs % SCALED_INPUTS)):
        return in_triton.grouped_gemm(target, x, weight, limit=limit, dtype=dtype, add_to=add_to)
    if rounds:
        y = _block_scaled(target, x, weight, dtype or x.dtype)
    else:
        y = _in_16_bits(x, _dequantized(target, weight, x.dtype), dtype or x.dtype)
    if limit is not None:
        gate_up, y = y, y.new_empty(len(y), weight.outputs // 2)
        in_triton.add_splits(target, gate_up[None], y, limit, None)
    return y if add_to is None else add_to.add_(y)
