"""The VOP3P instructions, which work on the two halves of each operand.

For each source, `op_sel` picks the half that feeds the low result, and `op_sel_hi` the high one.
"""

import numpy as np
from numpy import ndarray

from tests.cdna.emulator.assembly import Instruction
from tests.cdna.emulator.isa.arithmetic import OPERATIONS
from tests.cdna.emulator.isa.formats import narrow
from tests.cdna.emulator.isa.operands import (
    FROM_BITS,
    TO_BITS,
    Read,
    source,
    source_bits,
    vgprs,
)
from tests.cdna.emulator.waves import Execute, Waves

ZEROS, ONES = [0, 0, 0], [1, 1, 1]


def decode(instruction: Instruction) -> Execute:
    if instruction.opcode.startswith("v_fma_mix"):
        return _fma_mix(instruction)
    registers, texts = vgprs(instruction.operands[0]), instruction.operands[1:]
    picks = instruction.take("op_sel", ZEROS), instruction.take("op_sel_hi", ONES)
    if instruction.opcode == "v_pk_mov_b32":  # Each source gives one half of the result.
        moved = [_half(text, "u32", pick, 0) for text, pick in zip(texts, picks[0], strict=False)]
        return lambda waves: waves.write_vgpr(registers, _pair(*(read(waves) for read in moved)))

    (type_name,), _, function = OPERATIONS[instruction.opcode.replace("_pk_", "_")]
    signs = instruction.take("neg_lo", ZEROS), instruction.take("neg_hi", ZEROS)
    halves = [
        [_half(text, type_name, pick[index], sign[index]) for index, text in enumerate(texts)]
        for pick, sign in zip(picks, signs, strict=True)
    ]
    to_bits = TO_BITS[type_name]

    def execute(waves: Waves) -> None:
        low, high = (to_bits(function(*[read(waves) for read in reads])) for reads in halves)
        waves.write_vgpr(registers, _pair(low, high) if type_name == "f32" else low | high << 16)

    return execute


def _pair(low: ndarray, high: ndarray) -> ndarray:
    return np.array((low, high) if low.shape == high.shape else np.broadcast_arrays(low, high))


def _half(text: str, type_name: str, high: int, negate: int) -> Read:
    if type_name.endswith("16"):
        whole, from_bits = source_bits(text, type_name), FROM_BITS[type_name]
        return lambda waves: from_bits(whole(waves) >> 16 * high ^ 0x8000 * negate)
    if "[" in text:
        text = f"{text[0]}{int(text[2 : text.index(':')]) + high}"
    elif high:  # A constant fills only the low half.
        text = "0"
    return source(f"neg({text})" if negate else text, type_name)


def _fma_mix(instruction: Instruction) -> Execute:
    """Here `op_sel_hi` marks the sources that are f16, and `op_sel` picks their halves."""
    text, *texts = instruction.operands
    picks, is_f16 = instruction.take("op_sel", ZEROS), instruction.take("op_sel_hi", ZEROS)
    reads = [
        source(each, "f16", f"WORD_{pick}") if narrower else source(each, "f32")
        for each, pick, narrower in zip(texts, picks, is_f16, strict=True)
    ]
    form, lowest, kept = {
        "v_fma_mix_f32": ("f32", 0, 0),
        "v_fma_mixlo_f16": ("f16", 0, 0xFFFF0000),
        "v_fma_mixhi_f16": ("f16", 16, 0x0000FFFF),
    }[instruction.opcode]
    index, fma = vgprs(text).start, OPERATIONS["v_fma_f32"].function

    def execute(waves: Waves) -> None:
        bits = narrow(fma(*[read(waves) for read in reads]), form)
        waves.write_vgpr(index, bits << lowest | waves.vgprs[index] & kept)

    return execute
