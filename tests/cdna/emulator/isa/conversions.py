"""Conversions from and to FP8 and FP4.

Those named `pk` convert two values. gfx950's `scalef32` ones also multiply by a scale as they
widen, and divide by it as they narrow. Only the scale's exponent counts.
"""

import re

import numpy as np

from tests.cdna.emulator.assembly import Instruction
from tests.cdna.emulator.isa.formats import BITS, E8M0_VALUES, narrow, narrow_to_fp8, widen
from tests.cdna.emulator.isa.operands import Read, source, vgprs
from tests.cdna.emulator.waves import FP16_OVFL, Execute, Waves

WIDENING = re.compile(r"v_cvt(?:_scalef32)?_(?:pk_(f32|f16|bf16)|f32)_(fp8|fp4)")
NARROWING = re.compile(r"v_cvt(?:_scalef32)?_pk_fp8_(f32|f16|bf16)")


def decode(instruction: Instruction, opcode: str, arch: str) -> Execute:
    exponent = source(instruction.operands[-1] if "scalef32" in opcode else "1.0", "u32")

    def scale(waves: Waves) -> np.ndarray:
        return E8M0_VALUES.take(exponent(waves) >> 23 & 0xFF)

    if match := WIDENING.fullmatch(opcode):
        return _widening(instruction, match[2], match[1], scale, arch)
    if match := NARROWING.fullmatch(opcode):
        return _narrowing(instruction, match[1], scale, arch)
    raise KeyError(opcode)


def _widening(
    instruction: Instruction, form: str, pair_form: str | None, scale: Read, arch: str
) -> Execute:
    """Convert to a pair of `pair_form`, or with None to one float32."""
    registers, count = vgprs(instruction.operands[0]), 2 if pair_form else 1
    read = source(instruction.operands[1], "u32", instruction.take("src0_sel", "DWORD"))
    # `op_sel` numbers the byte or the word of the source that holds the codes.
    picks, bits = [*instruction.take("op_sel", [0]), 0], BITS[form]
    lowest = (picks[0] + 2 * picks[1]) * count * bits

    def execute(waves: Waves) -> None:
        codes, factor = read(waves) >> lowest, scale(waves)
        values = [widen(codes >> bits * index, form, arch) * factor for index in range(count)]
        wide = narrow(np.array(values), pair_form or "f32")
        waves.write_vgpr(registers, wide if pair_form in (None, "f32") else wide[0] | wide[1] << 16)

    return execute


def _narrowing(instruction: Instruction, form: str, scale: Read, arch: str) -> Execute:
    """The last bit of `op_sel` picks the word of the destination that takes the two codes."""
    text, first, *rest = instruction.operands
    index, lowest = vgprs(text).start, 16 * instruction.take("op_sel", [0])[-1]
    if form == "f32":
        reads = [source(first, "u32"), source(rest[0], "u32")]
    else:
        reads = [source(first, "u32", field) for field in ("WORD_0", "WORD_1")]

    def execute(waves: Waves) -> None:
        saturate, factor = waves.sgprs[FP16_OVFL, :, None], scale(waves)
        low, high = (
            narrow_to_fp8(widen(read(waves), form) / factor, saturate, arch) for read in reads
        )
        kept = waves.vgprs[index] & (0xFFFF0000 >> lowest)
        waves.write_vgpr(index, (low | high << 8) << lowest | kept)

    return execute
