"""Turns an operand's text into a function that reads or writes it.

Types have the ISA's names: u32, i32, f32, u64, i64, u16, i16 and f16, and "mask" for one bit for
each lane. Values of 16 bits are computed in 32.
"""

import functools
import re
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from tests.cdna.emulator.isa.formats import narrow, widen
from tests.cdna.emulator.waves import EXEC, FIRST_AGPR, M0, VCC, Waves

Read = Callable[[Waves], ndarray]
Write = Callable[[Waves, ndarray], None]

NAMED_SGPRS = {"vcc": slice(VCC, VCC + 2), "exec": slice(EXEC, EXEC + 2), "m0": slice(M0, M0 + 1)}
for _name, _first in (("vcc", VCC), ("exec", EXEC)):
    NAMED_SGPRS[f"{_name}_lo"] = slice(_first, _first + 1)
    NAMED_SGPRS[f"{_name}_hi"] = slice(_first + 1, _first + 2)

# Sub-dword addressing (SDWA) selects a field of a register: its lowest bit, and its width.
SDWA_FIELDS = {f"BYTE_{index}": (8 * index, 8) for index in range(4)}
SDWA_FIELDS |= {"WORD_0": (0, 16), "WORD_1": (16, 16), "DWORD": (0, 32)}

FROM_BITS: dict[str, Callable[[ndarray], ndarray]] = {
    "i32": lambda bits: bits.view(np.int32),
    "f32": lambda bits: bits.view(np.float32),
    "i64": lambda bits: bits.view(np.int64),
    "u16": lambda bits: bits & 0xFFFF,
    "i16": lambda bits: bits.astype(np.int16).astype(np.int32),
    "f16": lambda bits: widen(bits, "f16"),
}
TO_BITS: dict[str, Callable[[ndarray], ndarray]] = {
    "u32": lambda values: values.view(np.uint32),
    "i32": lambda values: values.view(np.uint32),
    "f32": lambda values: narrow(values, "f32"),
    "u16": lambda values: values.view(np.uint32) & 0xFFFF,
    "i16": lambda values: values.view(np.uint32) & 0xFFFF,
    "f16": lambda values: narrow(values, "f16"),
}


@functools.cache
def _registers(text: str, letters: str) -> slice | None:
    if not (match := re.fullmatch(rf"([{letters}])(?:(\d+)|\[(\d+):(\d+)\])", text)):
        return None
    base = FIRST_AGPR if match[1] == "a" else 0
    return slice(base + int(match[2] or match[3]), base + int(match[2] or match[4]) + 1)


def sgprs(text: str) -> slice:
    """Return the numbers of the scalar registers that `s4`, `s[4:5]` or `vcc` stands for."""
    return _registers(text, "s") or NAMED_SGPRS[text]


def vgprs(text: str) -> slice:
    """Return the numbers of the vector registers that `v4` or `a[0:15]` stands for."""
    if registers := _registers(text, "va"):
        return registers
    raise KeyError(text)


def is_constant(text: str) -> bool:
    return text.removeprefix("-")[0].isdigit()


def constant_bits(text: str, type_name: str) -> int:
    """Return the bits that a constant such as -1, 0x80 or 0.5 has in an operand of this type."""
    size = int(type_name[-2:]) // 8
    if "." not in text:
        return int(text, 0) % 256 ** max(4, size)
    if type_name == "bf16":
        return int(narrow(np.array([float(text)]), "bf16")[0])
    return int(np.array(float(text), f"f{size}").view(f"u{size}"))


def _join(pair: ndarray) -> ndarray:
    return pair[0] | pair[1].astype(np.uint64) << 32


def split_dwords(values: ndarray) -> ndarray:
    """Return 64-bit values as the contents of two registers."""
    return np.array([values, values >> 32]).astype(np.uint32)


@functools.cache
def scalar_source(text: str, type_name: str = "u32") -> Read:
    """Read the bits of scalar registers or of a constant, as uint32 or uint64 [wave]."""
    if is_constant(text):
        dtype = np.uint64 if type_name.endswith("64") else np.uint32
        constant = np.array([constant_bits(text, type_name)], dtype)
        return lambda waves: constant
    registers = sgprs(text)
    if registers.stop - registers.start == 1:
        return lambda waves: waves.sgprs[registers.start]
    return lambda waves: _join(waves.sgprs[registers])


def source_bits(text: str, type_name: str = "u32") -> Read:
    """Read the bits of any operand, as an array that broadcasts to [wave, lane]."""
    if registers := _registers(text, "va"):
        first = registers.start
        if type_name.endswith("64"):
            return lambda waves: _join(waves.vgprs[registers])
        return lambda waves: waves.vgprs[first]
    scalar = scalar_source(text, type_name)
    return lambda waves: scalar(waves)[:, None]


@functools.cache
def source(text: str, type_name: str, field: str = "DWORD") -> Read:
    """Read an operand of a vector instruction, which may be written `-|v1|` or `sext(v1)`."""
    if type_name == "mask":
        if is_constant(text):
            mask = np.array([[{"0": False, "-1": True}[text]]])
            return lambda waves: mask
        first = sgprs(text).start
        return lambda waves: waves.read_mask(first)
    negate = text.startswith("neg(") or (text[0] == "-" and not is_constant(text))
    bare = re.sub(r"^(neg\(|sext\(|-(?!\d))|[|)]", "", text)
    read = source_bits(bare, type_name)
    if field != "DWORD":
        lowest, width = SDWA_FIELDS[field]
        dtype = np.int32 if text.startswith("sext(") else np.uint32
        above, below = 32 - lowest - width, 32 - width
        read = _then(read, lambda bits: (bits.view(dtype) << above >> below).view(np.uint32))
    sign = np.uint32(0x8000 if type_name == "f16" else 0x80000000)
    if "|" in text:
        read = _then(read, lambda bits: bits & ~sign)
    if negate:
        read = _then(read, lambda bits: bits ^ sign)
    return read if type_name in ("u32", "u64") else _then(read, FROM_BITS[type_name])


def _then(read: Read, change: Callable[[ndarray], ndarray]) -> Read:
    return lambda waves: change(read(waves))


@functools.cache
def destination(text: str, type_name: str) -> Write:
    if type_name == "mask":
        first = sgprs(text).start
        return lambda waves, mask: waves.write_mask(first, mask)
    registers = vgprs(text)
    if type_name.endswith("64"):
        return lambda waves, values: waves.write_vgpr(registers, split_dwords(values))
    index, to_bits = registers.start, TO_BITS[type_name]
    return lambda waves, values: waves.write_vgpr(index, to_bits(values))
