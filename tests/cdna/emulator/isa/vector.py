"""Decodes vector ALU (VALU) instructions: their encodings, and the modifiers of each."""

import re

import numpy as np
from numpy import ndarray

from tests.cdna.emulator.assembly import Instruction
from tests.cdna.emulator.isa import conversions, cross_lane, packed
from tests.cdna.emulator.isa.arithmetic import (
    ACCUMULATING,
    OPERATIONS,
    SATURATING,
    Operation,
    bitop3,
)
from tests.cdna.emulator.isa.operands import SDWA_FIELDS, TO_BITS, Write, destination, source, vgprs
from tests.cdna.emulator.waves import Execute, Waves


def decode(instruction: Instruction, arch: str) -> Execute:
    opcode = re.sub(r"_(e32|e64|sdwa|dpp)$", "", instruction.opcode)
    if opcode in cross_lane.DECODERS:
        return cross_lane.DECODERS[opcode](instruction)
    if opcode.startswith(("v_pk_", "v_fma_mix")):
        return packed.decode(instruction)
    if re.search(r"_fp[48]", opcode):
        return conversions.decode(instruction, opcode, arch)

    results, sources, function = _operation(instruction, opcode)
    operands = instruction.operands
    texts = operands[len(results) :] + operands[:1] * (opcode in ACCUMULATING)
    reads = [
        source(text, type_name, instruction.take(f"src{index}_sel", "DWORD"))
        for index, (text, type_name) in enumerate(zip(texts, sources, strict=True))
    ]
    write = _destination(instruction, results[0])
    if instruction.opcode.endswith("_dpp"):
        return cross_lane.with_dpp(instruction, function, reads, write)
    if len(results) == 1:
        return lambda waves: write(waves, function(*[read(waves) for read in reads]))
    write_carry = destination(operands[1], "mask")

    def execute(waves: Waves) -> None:
        values, carry = function(*[read(waves) for read in reads])
        write(waves, values)
        write_carry(waves, carry)

    return execute


def _operation(instruction: Instruction, opcode: str) -> Operation:
    if opcode in ("v_bitop3_b32", "v_bitop3_b16"):
        return bitop3(instruction.take("bitop3", 0), f"u{opcode[-2:]}")
    operation = OPERATIONS[opcode]
    if not instruction.take("clamp"):
        return operation
    if operation.results != ["f32"]:
        return operation._replace(function=SATURATING[opcode])
    plain = operation.function
    return operation._replace(function=lambda *values: np.fmin(np.fmax(plain(*values), 0), 1))


def _destination(instruction: Instruction, type_name: str) -> Write:
    """With sub-dword addressing (SDWA), the result may go to one field of its register."""
    text, field = instruction.operands[0], instruction.take("dst_sel", "DWORD")
    unused = instruction.take("dst_unused")
    if field == "DWORD":
        return destination(text, type_name)
    index, (lowest, width), to_bits = vgprs(text).start, SDWA_FIELDS[field], TO_BITS[type_name]
    inside = np.uint32((1 << width) - 1 << lowest)
    kept = {"UNUSED_PAD": np.uint32(0), "UNUSED_PRESERVE": ~inside}[unused]

    def write(waves: Waves, values: ndarray) -> None:
        waves.write_vgpr(index, to_bits(values) << lowest & inside | waves.vgprs[index] & kept)

    return write
