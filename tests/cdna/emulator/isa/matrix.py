"""The matrix fused multiply-add (MFMA) instructions, in which a wave computes D = A x B + C.

In an MFMA of size x size x K, the lanes form groups of `size`. Lane i of a group holds part of
row i of A, part of column i of B, and part of column i of D.
"""

import re

import numpy as np
from numpy import ndarray

from tests.cdna.emulator.assembly import Instruction
from tests.cdna.emulator.isa.formats import BITS, E8M0_VALUES, split_bytes, widen
from tests.cdna.emulator.isa.operands import Read, is_constant, source, vgprs
from tests.cdna.emulator.waves import WAVE_SIZE, Execute, Waves

OPCODE = re.compile(r"v_mfma(_scale)?_f32_(16|32)x\2x\d+_?(f32|xf32|f16|bf16|fp8_fp8|f8f6f4)")
# In an f8f6f4 MFMA, `cbsz` gives the format of A and `blgp` that of B.
F8F6F4_FORMATS = {0: "fp8", 4: "fp4"}
SCALE_BLOCK = 32


def decode(instruction: Instruction, arch: str) -> Execute:
    if not (match := OPCODE.fullmatch(instruction.opcode.removesuffix("_e64"))):
        raise KeyError(instruction.opcode)
    size, (d, a, b, c, *scales) = int(match[2]), instruction.operands
    if match[3] == "f8f6f4":
        forms = [F8F6F4_FORMATS[instruction.take(name, 0)] for name in ("cbsz", "blgp")]
    else:
        forms = [match[3].removesuffix("_fp8")] * 2
    factors = [
        _factor(vgprs(text), size, form, 2 if (match[3], form) == ("f8f6f4", "fp8") else 1, arch)
        for text, form in zip((a, b), forms, strict=True)
    ]
    if match[1]:  # Two bits, one from each modifier, pick the byte that holds a scale.
        low, high = (instruction.take(name, [0, 0]) for name in ("op_sel", "op_sel_hi"))
        factors = [
            _scaled(factor, source(text, "u32", f"BYTE_{low[side] + 2 * high[side]}"), size)
            for side, (factor, text) in enumerate(zip(factors, scales, strict=True))
        ]
    (read_a, read_b), read_c, registers = factors, _addend(c), vgprs(d)

    def execute(waves: Waves) -> None:
        product = read_a(waves) @ read_b(waves).swapaxes(1, 2)
        # D's rows are dealt to the groups of lanes four at a time.
        dealt = product.reshape(len(product), -1, WAVE_SIZE // size, 4, size)
        in_registers = dealt.transpose(1, 3, 0, 2, 4).reshape(-1, len(product), WAVE_SIZE)
        waves.vgprs[registers].view(np.float32)[:] = in_registers + read_c(waves)

    return execute


def _factor(registers: slice, size: int, form: str, rounds: int, arch: str) -> Read:
    """Read A, or B transposed, as [wave, size, K]. K is dealt to the groups in `rounds` rounds."""

    def read(waves: Waves) -> ndarray:
        values = widen(split_bytes(waves.lane_bytes(registers), BITS[form]), form, arch)
        grouped = values.reshape(len(values), WAVE_SIZE // size, size, rounds, -1)
        return grouped.transpose(0, 2, 3, 1, 4).reshape(len(values), size, -1)

    return read


def _scaled(factor: Read, exponents: Read, size: int) -> Read:
    """Group g of the lanes holds the E8M0 scales of block g along K."""

    def read(waves: Waves) -> ndarray:
        scales = E8M0_VALUES.take(np.broadcast_to(exponents(waves), waves.active.shape))
        by_row = scales.reshape(len(scales), -1, size).swapaxes(1, 2)
        return factor(waves) * by_row.repeat(SCALE_BLOCK, axis=2)

    return read


def _addend(text: str) -> Read:
    if is_constant(text):
        return source(text, "f32")
    registers = vgprs(text)
    return lambda waves: waves.vgprs[registers].view(np.float32)
