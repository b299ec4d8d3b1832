"""What one program of the grouped GEMM does with its tile of rows and outputs."""

from engine.kernels.experts.int4 import int4_product
from engine.kernels.experts.products import (
    interleaved_product,
    load_columns,
    native_product,
    rescaled_product,
)
from engine.kernels.experts.widened import widened_product, widened_scales
from engine.kernels.launch import tl, triton
from engine.kernels.rowwise import swiglu


@triton.jit
def activate(gate, up, limit, alpha):
    gate, up = tl.minimum(gate, limit), tl.clamp(up, -limit, limit)
    return swiglu(gate, up) if alpha is None else gate * tl.sigmoid(alpha * gate) * (up + 1)


@triton.jit
def multiply_tile(
    x, x_scales, values, scales, least_exponents, bias, out, sorted_rows, count, limit, alpha,
    group, members, end, first_block, blocks,
    GROUPS, OUTPUTS, INPUTS, FAN_OUT, BITS, PRODUCT, CODE, BLOCK_N, BLOCK_K, STAGES,
):  # fmt: skip
    """Multiply a group's `members` that come before `end`, over some blocks of their inputs.

    It computes weights times rows, since only the left operand can stay in registers.
    """
    BLOCK_M: tl.constexpr = members.shape[0]
    WIDTH: tl.constexpr = OUTPUTS if limit is None else OUTPUTS // 2
    STEP: tl.constexpr = BLOCK_N if limit is None else BLOCK_N // 2
    column, lanes = tl.program_id(0) % tl.cdiv(OUTPUTS, BLOCK_N) * STEP, tl.arange(0, BLOCK_N)
    if limit is None:
        outputs = tl.minimum(column + lanes, WIDTH - 1)
    else:  # Each gate output lies beside its up output.
        outputs = tl.minimum(column + lanes // 2, WIDTH - 1) + lanes % 2 * WIDTH
    present = members < end
    if sorted_rows is None:
        rows, x_count = tl.minimum(members, end - 1) * GROUPS + group, count * GROUPS
    else:
        rows, x_count = tl.load(sorted_rows + tl.minimum(members, end - 1)), count // FAN_OUT
    group, rows = group.to(tl.int64), rows.to(tl.int64)
    x_indices, x_scales_stride = rows // FAN_OUT, tl.cdiv(x_count, 16) * 16
    x_rows = x + x_indices * INPUTS, present
    if sorted_rows is None and GROUPS == 1:  # Scales that are consecutive can be loaded as vectors.
        x_indices = tl.minimum(members // 16 * 16, x_scales_stride - 16) + members % 16
    if PRODUCT == "widened":
        least = tl.load(least_exponents + group * OUTPUTS + outputs).to(tl.int32)
        units = widened_scales(least)
    elif PRODUCT == "rescaled":
        units = tl.full((BLOCK_N,), 1.0, tl.float32)

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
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
            elif PRODUCT == "widened":
                inputs = load_columns(x_rows, first, BLOCK_K, INPUTS)
                acc = widened_product(acc, inputs, codes, scales + slab, least, outputs, CODE)
            elif PRODUCT == "rescaled":
                inputs = load_columns(x_rows, first, BLOCK_K, INPUTS)
                acc, units = rescaled_product(acc, units, inputs, codes, scales + slab, outputs)
            elif values.dtype.element_ty == tl.int16:
                acc = interleaved_product(
                    acc, x_rows, first, codes, scales + slab, outputs, INPUTS, BITS, CODE
                )
            else:
                inputs = tl.trans(load_columns(x_rows, first, BLOCK_K, INPUTS))
                own = None if x_scales is None else x_scales + block * x_scales_stride + x_indices
                acc = native_product(
                    acc, inputs, own, codes, scales + slab, outputs, BITS, PRODUCT == "scaled"
                )
    if PRODUCT == "widened" or PRODUCT == "rescaled":
        acc *= units[:, None] * tl.load(x_scales + x_indices)[None, :]
    elif CODE is not None:
        acc *= 65536.0

    result = tl.trans(acc)
    if bias is not None:
        biases = tl.load(bias + group * OUTPUTS + outputs).to(tl.float32)
        result += tl.where(first_block == 0, biases, 0.0)[None, :]
    if limit is not None:
        gate, up = tl.split(tl.reshape(result, (BLOCK_M, STEP, 2)))
        result = activate(gate, up, limit, alpha)
    columns = column + tl.arange(0, STEP)[None, :]
    tl.store(out + rows[:, None] * WIDTH + columns, result, present[:, None] & (columns < WIDTH))
