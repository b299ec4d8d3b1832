"""The scalar ALU (SALU) and scalar memory instructions, which a wave executes once for all lanes.

Values of 32 bits are computed in int64, so that a carry or an overflow shows in the result.
"""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from tests.cdna.emulator.assembly import Instruction
from tests.cdna.emulator.isa.arithmetic import (
    COMPARISONS,
    Function,
    count_ones,
    leading_zeros,
    reverse_bits,
    trailing_zeros,
)
from tests.cdna.emulator.isa.operands import Read, scalar_source, sgprs, split_dwords
from tests.cdna.emulator.waves import EXEC, FP16_OVFL, SCC, Execute, Waves


def _shift(count: ndarray, value: ndarray) -> ndarray:
    return count & (63 if value.dtype == np.uint64 else 31)


def _extract(value: ndarray, field: ndarray, signed: bool) -> ndarray:
    """`field` has the lowest bit's number in its low word, and the width in its high word."""
    unused = 64 - (field >> 16 & 0x7F).astype(np.int64)
    top = (value >> _shift(field, value)).astype(np.int64) << unused
    return top >> unused if signed else top.view(np.uint64) >> unused.view(np.uint64)


LOGIC: dict[str, Function] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}
# The operations are listed by what they do to the scalar condition code (SCC). One that is listed
# without a type has several.
KEEP_SCC: dict[str, Function] = {
    "s_mov": lambda a: a,
    "s_mul_i32": np.multiply,
    "s_mul_hi": lambda a, b: a * b >> 32,
    "s_cselect": lambda a, b, scc: np.where(scc, a, b),
    "s_sext_i32_i8": lambda a: a.astype(np.int8),
    "s_sext_i32_i16": lambda a: a.astype(np.int16),
    "s_pack_ll_b32_b16": lambda a, b: a & 0xFFFF | b << 16,
    "s_pack_lh_b32_b16": lambda a, b: a & 0xFFFF | b >> 16 << 16,
    "s_pack_hh_b32_b16": lambda a, b: a >> 16 | b >> 16 << 16,
    "s_bfm_b32": lambda a, b: (1 << (a & 31)) - 1 << (b & 31),
    "s_brev_b32": lambda a: reverse_bits(a.astype(np.uint32)),
    "s_ff1_i32": trailing_zeros,
    "s_flbit_i32_b32": lambda a: leading_zeros(a.astype(np.uint32)),
    "s_flbit_i32_b64": leading_zeros,
    "s_bitset0_b32": lambda a, b: a & ~(1 << (b & 31)),
    "s_bitset1_b32": lambda a, b: a | 1 << (b & 31),
}
SCC_IF_NONZERO: dict[str, Function] = {f"s_{name}": function for name, function in LOGIC.items()}
SCC_IF_NONZERO |= {
    "s_not": np.invert,
    "s_abs_i32": np.abs,
    "s_lshl": lambda a, b: a << _shift(b, a),
    "s_lshr": lambda a, b: a >> _shift(b, a),
    "s_ashr_i32": lambda a, b: a >> (b & 31),
    "s_ashr_i64": lambda a, b: a.view(np.int64) >> (b & 63).view(np.int64),
    "s_bcnt1_i32": count_ones,
    "s_bfe_u32": lambda a, b: _extract(a, b, signed=False),
    "s_bfe_u64": lambda a, b: _extract(a, b, signed=False),
    "s_bfe_i32": lambda a, b: _extract(a, b, signed=True),
    "s_bfe_i64": lambda a, b: _extract(a, b, signed=True),
}
SCC_IF_OVERFLOW: dict[str, Function] = {
    "s_add": np.add,
    "s_sub": np.subtract,
    "s_addc_u32": lambda a, b, scc: a + b + scc,
    "s_subb_u32": lambda a, b, scc: a - b - scc,
    "s_lshl1_add_u32": lambda a, b: (a << 1) + b,
    "s_lshl2_add_u32": lambda a, b: (a << 2) + b,
    "s_lshl3_add_u32": lambda a, b: (a << 3) + b,
    "s_lshl4_add_u32": lambda a, b: (a << 4) + b,
}
SCC_IF_FIRST: dict[str, Function] = {"s_min": np.minimum, "s_max": np.maximum}
ONLY_SCC: dict[str, Function] = {f"s_cmp_{name}": each for name, each in COMPARISONS.items()}
ONLY_SCC |= {
    "s_bitcmp0": lambda a, b: a >> _shift(b, a) & 1 == 0,
    "s_bitcmp1": lambda a, b: a >> _shift(b, a) & 1 == 1,
}
READ_SCC = ("s_cselect", "s_addc", "s_subb")
READ_DESTINATION = ("s_addk", "s_mulk", "s_bitset")


def decode(instruction: Instruction, arch: str) -> Execute:
    opcode, operands = instruction.opcode, instruction.operands
    if opcode.startswith("s_load_dword"):
        return _load(instruction)
    if opcode == "s_setreg_imm32_b32":
        register = {"hwreg(HW_REG_MODE, 23, 1)": FP16_OVFL}[operands[0]]
        return lambda waves: waves.sgprs[register].fill(int(operands[1], 0))
    if opcode.endswith("_saveexec_b64"):
        return _save_exec(LOGIC[opcode.split("_")[1]], *operands)

    if opcode.startswith(READ_DESTINATION):
        operands = [operands[0], *operands]
    type_name = opcode[-3:] if opcode[-2:] in ("32", "64") else "u32"
    if opcode.split("_")[1] in ("movk", "addk", "mulk", "cmpk"):  # The constant has 16 bits.
        constant = np.array(int(operands[-1], 0)).astype("i2" if type_name == "i32" else "u2")
        opcode, operands = opcode.replace("k_", "_"), [*operands[:-1], str(constant)]

    def find(table: dict[str, Function]) -> Function | None:
        return table.get(opcode) or table.get(opcode.rpartition("_")[0])

    if compare := find(ONLY_SCC):
        a, b = (_source(text, type_name) for text in operands)
        return lambda waves: np.copyto(waves.sgprs[SCC], compare(a(waves), b(waves)))
    narrow = np.int32 if type_name == "i32" else np.uint32
    wide = type_name.endswith("64")
    rules: list[tuple[dict[str, Function], Function | None]] = [
        (KEEP_SCC, None),
        (SCC_IF_NONZERO, lambda result, *_: (result if wide else result.astype(narrow)) != 0),
        (SCC_IF_OVERFLOW, lambda result, *_: result != result.astype(narrow)),
        (SCC_IF_FIRST, lambda result, a, b: result != b),
    ]
    for table, condition in rules:
        if function := find(table):
            reads = [_source(text, type_name) for text in operands[1:]]
            if opcode.startswith(READ_SCC):
                reads.append(lambda waves: waves.sgprs[SCC])
            return _operation(function, reads, _destination(operands[0]), condition)
    raise KeyError(opcode)


def _source(text: str, type_name: str) -> Read:
    read = scalar_source(text, type_name)
    if type_name.endswith("64"):
        return lambda waves: read(waves).astype(np.uint64)
    narrow = np.int32 if type_name == "i32" else np.uint32
    return lambda waves: read(waves).view(narrow).astype(np.int64)


def _destination(text: str) -> Callable[[Waves, ndarray], None]:
    registers = sgprs(text)
    if registers.stop - registers.start == 2:
        return lambda waves, values: waves.write_sgprs(registers.start, split_dwords(values))
    return lambda waves, values: waves.write_sgprs(registers.start, values.astype(np.uint32)[None])


def _operation(
    function: Function,
    reads: list[Read],
    write: Callable[[Waves, ndarray], None],
    condition: Function | None,
) -> Execute:
    def execute(waves: Waves) -> None:
        values = [read(waves) for read in reads]
        result = function(*values)
        write(waves, result)
        if condition:
            waves.sgprs[SCC] = condition(result, *values)

    return execute


def _save_exec(function: Function, target: str, text: str) -> Execute:
    """Save the EXEC mask in `target`, and combine it with another."""
    save, read, read_exec = _destination(target), _source(text, "b64"), _source("exec", "b64")

    def execute(waves: Waves) -> None:
        old = read_exec(waves)
        new = function(read(waves), old)
        save(waves, old)
        waves.write_sgprs(EXEC, split_dwords(new))
        waves.sgprs[SCC] = new != 0

    return execute


def _load(instruction: Instruction) -> Execute:
    target, base_text, offset_text = instruction.operands
    registers, base, offset = sgprs(target), scalar_source(base_text), _source(offset_text, "i32")
    size, constant = 4 * (registers.stop - registers.start), instruction.take("offset", 0)

    def execute(waves: Waves) -> None:
        addresses = base(waves).view(np.int64) + offset(waves) + constant & ~3
        # LLVM may widen an aligned scalar load past the end of its data, and ignore the excess.
        waves.memories.global_.check(addresses, 1)
        data = waves.memories.global_.read(addresses, size)
        waves.write_sgprs(registers.start, data.view(np.uint32).T)

    return execute
