"""Multiplies interleaved MXFP4 weights by FP8 inputs on Hopper, which has no FP4 instruction.

Each code is widened to FP8 in registers, exactly, with its scale folded into the exponent. So
nothing has to be scaled between blocks.
"""

from engine.kernels.launch import tl, triton

# This `order` of `quantize` puts a block's inputs where `widened_product` puts their weights.
WIDENED_ORDER = (4, 4, 8)
# These are the FP8 codes of FP4's eight magnitudes, divided by 32. The first is in the lowest byte.
CODE_TABLE = 0x14100800, 0x24201C18
LOW_CODES, HIGH_CODES = map(tl.constexpr, CODE_TABLE)
# It does what `_widen` does, for both words of a pair. `prmt` looks up four bytes at once.
WIDENING_CODE = (
    "{ .reg .b32 m, s, c, n, t; and.b32 m, $2, 0x77777777; shl.b32 s, $2, 4; "
    + "shr.u32 m, m, 16; ".join(
        f"prmt.b32 c, {CODE_TABLE[0]}, {CODE_TABLE[1]}, m; add.u32 c, c, $3; "
        f"prmt.b32 n, 0x7F7F7F00, 0x7F7F7F7F, m; prmt.b32 t, s, $2, {signs}; "
        f"and.b32 t, t, 0x80808080; lop3.b32 {out}, c, n, t, 0xEA; "
        for out, signs in (("$0", "0x5140"), ("$1", "0x7362"))
    )
    + "}"
)


@triton.jit
def _widen(words, steps):
    """Turn a word's four FP4 codes into bytes of FP8. Add a byte of `steps` to each but zero."""
    widened = tl.zeros_like(words)
    for run in tl.static_range(4):
        code, step = words >> 4 * run, steps >> 8 * run & 255
        magnitude = tl.where(code & 4 > 0, HIGH_CODES, LOW_CODES) >> 8 * (code & 3) & 255
        widened |= (tl.where(magnitude > 0, magnitude + step, 0) | (code & 8) << 4) << 8 * run
    return widened


@triton.jit
def widened_scales(least):
    """Return the factor that `widened_product` leaves out, from each output's least exponent.

    That exponent gains 5, because the table's codes are divided by 32.
    """
    return ((least + 5) << 23).to(tl.float32, bitcast=True)


@triton.jit
def widened_product(acc, inputs, values, scales, least, outputs, CODE: tl.constexpr):
    """Add a block to `acc` [outputs, rows]. `inputs` are [rows, 128], in WIDENED_ORDER."""
    COUNT: tl.constexpr = outputs.shape[0]
    pairs = values.to(tl.pointer_type(tl.int32)) + outputs[:, None] * 16 + tl.arange(0, 16)[None, :]
    pairs = tl.load(pairs)
    # Each run's exponent above the least is moved to where FP8 has its exponent.
    steps = ((tl.load(scales + outputs) - least * 0x01010101) << 3)[:, None]
    if CODE is not None:
        low, high = tl.inline_asm_elementwise(
            CODE, "=&r,=&r,r,r", [pairs, steps], (tl.int32, tl.int32), is_pure=True, pack=1
        )
    else:
        low, high = _widen(pairs, steps), _widen(pairs >> 16, steps)
    # Four threads share an output. In this order, each multiplies 16 bytes that lie side by side.
    words = tl.join(low, high).reshape(COUNT, 4, 8).permute(0, 2, 1)
    even = tl.join(words.to(tl.int8), (words >> 16).to(tl.int8))
    odd = tl.join((words >> 8).to(tl.int8), (words >> 24).to(tl.int8))
    codes = tl.join(even, odd).reshape(COUNT, 128).to(inputs.dtype, bitcast=True)
    acc = tl.dot(codes, tl.trans(inputs), acc)
    if CODE is not None:
        # Triton 3.6 would let the next block's codes overwrite these while the matrix units still
        # read them (triton-lang/triton#9433).
        tl.inline_asm_elementwise(
            "wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1
        )
    return acc
