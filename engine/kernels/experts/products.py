"""The grouped GEMM's inner step: one block of 128 inputs times quantized weights, in each layout.

Each function adds to `acc` [outputs, rows]. `values` and `scales` point at the block's start.
"""

from engine.kernels.launch import tl, triton


def unpacking_code(bits: int) -> tuple[str, ...]:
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
def load_columns(rows, first, COUNT: tl.constexpr, INPUTS: tl.constexpr):
    inputs = first + tl.arange(0, COUNT)[None, :]
    if INPUTS % 128 == 0:
        columns = tl.load(rows[:, None] + inputs)
    else:
        columns = tl.load(rows[:, None] + inputs, inputs < INPUTS, other=0.0)
    return columns


@triton.jit
def interleaved_product(
    acc,
    x_rows,
    first,
    values,
    scales,
    outputs,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    CODE: tl.constexpr,
):
    """Unpacks with shifts and masks. With `CODE`, the products are 2**16 times too small."""
    offsets = outputs[:, None] * (8 * BITS) + tl.arange(0, 8 * BITS)[None, :]
    words, block_scales = tl.load(values + offsets), tl.load(scales + outputs)
    for run in tl.static_range(16 // BITS):
        inputs = load_columns(x_rows, first + run * 8 * BITS, 8 * BITS, INPUTS)
        weights = _unpack(words, block_scales, run, BITS, CODE)
        if CODE is None:
            weights = (weights * 65536.0).to(inputs.dtype)
        acc = tl.dot(weights, tl.trans(inputs), acc, input_precision="ieee")
    return acc


@triton.jit
def _exponents(scales):
    """Turn float32 powers of two into the E8M0 bytes of their block's four runs of 32 inputs."""
    exponents = (scales.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    return tl.broadcast_to(exponents[:, None], (scales.shape[0], 4))


@triton.jit
def native_product(
    acc,
    inputs,
    x_scales,
    values,
    scales,
    outputs,
    BITS: tl.constexpr,
    SCALED_MFMA: tl.constexpr,
):
    """`inputs` are [128, rows]: bfloat16, or FP8 with `x_scales` pointing at each row's scale.

    With `SCALED_MFMA`, the matrix instruction applies the scales of FP8 weights.
    """
    codes = tl.load(values + (outputs[:, None] * (16 * BITS) + tl.arange(0, 16 * BITS)[None, :]))
    if BITS == 4:
        runs = outputs[:, None] * 4 + tl.arange(0, 4)[None, :]
        exponents = tl.load(scales.to(tl.pointer_type(tl.uint8)) + runs)
        if x_scales is None:
            acc = tl.dot_scaled(codes, exponents, "e2m1", inputs, None, "bf16", acc, fast_math=True)
        else:
            own = _exponents(tl.load(x_scales))
            acc = tl.dot_scaled(codes, exponents, "e2m1", inputs, own, "e4m3", acc, fast_math=True)
    else:
        block_scales = tl.load(scales + outputs)
        if x_scales is None:
            acc += tl.dot(codes.to(inputs.dtype), inputs) * block_scales[:, None]
        elif SCALED_MFMA:
            exponents, own = _exponents(block_scales), _exponents(tl.load(x_scales))
            acc = tl.dot_scaled(codes, exponents, "e4m3", inputs, own, "e4m3", acc, fast_math=True)
        else:
            acc += tl.dot(codes, inputs) * (block_scales[:, None] * tl.load(x_scales)[None, :])
    return acc
