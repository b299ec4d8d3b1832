"""The grouped GEMM's inner step: one block of 128 inputs times quantized weights, in each layout.

Each returns the new `acc` [outputs, rows]. `values` and `scales` point at the block's start.
"""

import functools

from engine.kernels.launch import tl, triton


@functools.cache
def unpacking_code(bits: int) -> tuple[str, ...]:
    """Return PTX for each run that does what `_unpack` does, to two bfloat16 values at a time.

    One multiplication shifts an FP4 code both to the sign bit and to the exponent's lowest bits.
    """
    if bits == 4:
        runs = [
            f"shr.b32 m, $1, {down}; and.b32 m, m, {0x000F000F << up}; "
            f"mul.lo.u32 m, m, {0x1040 >> up}; and.b32 m, m, 0x81C081C0;"
            for down in (0, 8)
            for up in (0, 4)
        ]
    else:
        runs = [
            f"shl.b32 s, $1, {up}; and.b32 s, s, 0x80008000; {shift}.b32 m, $1, 4; "
            "lop3.b32 m, m, 0x07F007F0, s, 0xEA;"
            for up, shift in ((8, "shl"), (0, "shr"))
        ]
    return tuple(
        f"{{ .reg .b32 s, m, z; {run} mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, m, $2, z; }}"
        for run in runs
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
    """`rows` is their pointers, and either None or a mask of those that are present.

    A tile for a few tokens is mostly absent rows, which cost as much to load as real ones.
    """
    pointers, present = rows
    inputs = first + tl.arange(0, COUNT)[None, :]
    if present is None and INPUTS % 128 == 0:
        columns = tl.load(pointers[:, None] + inputs)
    else:
        wanted = inputs < INPUTS if INPUTS % 128 != 0 else tl.full((1, COUNT), True, tl.int1)
        if present is not None:
            wanted &= present[:, None]
        columns = tl.load(pointers[:, None] + inputs, wanted, other=0.0)
    return columns


@triton.jit
def side_by_side(left, right):
    """Two runs of 32 make one dot, so that it loads whole cache lines of the inputs."""
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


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
    for half in tl.static_range(2):
        inputs = load_columns(x_rows, first + half * 64, 64, INPUTS)
        weights = _unpack(words, block_scales, half * 8 // BITS, BITS, CODE)
        if BITS == 4:
            second = _unpack(words, block_scales, half * 2 + 1, BITS, CODE)
            weights = side_by_side(weights, second)
        if CODE is None:
            weights = (weights * 65536.0).to(inputs.dtype)
        acc = tl.dot(weights, tl.trans(inputs), acc, input_precision="ieee")
    return acc


@triton.jit
def rescaled_product(acc, units, inputs, values, scales, outputs):
    """Multiplies FP8 by FP8 on Hopper. `inputs` [rows, 128] are interleaved as the weights are.

    Each output of `acc` counts in multiples of its `units`. Those become this block's scales, so no
    partial sum needs registers of its own, and a tile can be twice as large. It returns both.
    """
    codes = values.to(tl.pointer_type(inputs.dtype))
    codes = tl.load(codes + (outputs[:, None] * 128 + tl.arange(0, 128)[None, :]))
    own = tl.load(scales + outputs)
    return tl.dot(codes, tl.trans(inputs), acc * (units / own)[:, None]), own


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
