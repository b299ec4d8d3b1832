"""The grouped GEMM's inner step for INT4 weights, which are always interleaved."""

from engine.kernels.experts.products import load_columns
from engine.kernels.launch import tl, triton

# This PTX turns a run's codes into two bfloat16 weights at a time. A code that is put into the
# mantissa of 128 (0x4300) gives 128 plus itself, so adding -136 (0xC308) leaves its value.
INT4_CODE = tuple(
    f"{{ .reg .b32 v, a, b; shr.b32 v, $1, {4 * run}; "
    "lop3.b32 v, v, 0x000F000F, 0x43004300, 0xEA; mov.b32 a, 0x3F803F80; mov.b32 b, 0xC308C308; "
    "fma.rn.bf16x2 v, v, a, b; mov.b32 b, 0x80008000; fma.rn.bf16x2 $0, v, $2, b; }"
    for run in range(4)
)


@triton.jit
def int4_product(
    acc, x_rows, first, values, scales, outputs, INPUTS: tl.constexpr, CODE: tl.constexpr
):
    """Does as `interleaved_product`, so with `CODE` the products are 2**16 times too small."""
    SCALE: tl.constexpr = scales.dtype.element_ty
    words = tl.load(values + (outputs[:, None] * 32 + tl.arange(0, 32)[None, :]))
    if SCALE.primitive_bitwidth == 16:  # A load of under 4 bytes could not be pipelined.
        all_four = tl.load(scales.to(tl.pointer_type(tl.int64)) + outputs)
    for run in tl.static_range(4):
        inputs = tl.trans(load_columns(x_rows, first + 32 * run, 32, INPUTS))
        if SCALE.primitive_bitwidth == 16:
            factor = (all_four >> 16 * run).to(tl.int16).to(SCALE, bitcast=True).to(tl.float32)
        else:
            factor = tl.load(scales + 4 * outputs + run)
        if CODE is None:
            # Flipping a code's top bit gives two's complement, which a shift then extends.
            signed = (words.to(tl.int32) ^ 0x8888) << 28 - 4 * run >> 28
            # The integers need no rounding, which gfx942 does in software. So the sums are scaled.
            weights = signed.to(tl.float32).to(inputs.dtype, fp_downcast_rounding="rtz")
            acc += tl.dot(weights, inputs, input_precision="ieee") * factor[:, None]
        else:
            operands = [words, (factor * 2.0**-16).to(tl.bfloat16)[:, None]]
            weights = tl.inline_asm_elementwise(
                CODE[run], "=r,r,r", operands, dtype=tl.bfloat16, is_pure=True, pack=2
            )
            acc = tl.dot(weights, inputs, acc)
    return acc
