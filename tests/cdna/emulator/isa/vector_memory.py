"""The vector memory (VMEM) instructions: loads, stores and atomics, with three ways to address."""

import re
from collections.abc import Callable

import numpy as np

from tests.cdna.emulator.assembly import Instruction
from tests.cdna.emulator.isa.arithmetic import Function
from tests.cdna.emulator.isa.operands import sgprs, source, vgprs
from tests.cdna.emulator.isa.transfers import Access, DataFormat, Locate, lds_access, pick
from tests.cdna.emulator.waves import LANES, M0, WAVE_SIZE, WORKGROUP, Execute, Waves

SIZES = {"byte": 1, "short": 2, "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16}
TRANSFER = re.compile(
    rf"(?P<verb>load|store)(?P<to_lds>_lds)?_(?P<sign>[us]?)(?P<size>{'|'.join(SIZES)})"
    r"(?:_d16(?P<high>_hi)?)?"
)
# Each atomic has the dtype of what it changes, and gives the new value.
ATOMICS: dict[str, tuple[str, Function]] = {
    "atomic_add": ("u4", np.add),
    "atomic_add_x2": ("u8", np.add),
    "atomic_add_f32": ("f4", np.add),
    "atomic_smax": ("i4", np.maximum),
    "atomic_smin": ("i4", np.minimum),
    "atomic_umax": ("u4", np.maximum),
    "atomic_umin": ("u4", np.minimum),
    "atomic_swap": ("u4", lambda old, given: given),
}


def decode(instruction: Instruction, arch: str) -> Execute:
    space, _, name = instruction.opcode.partition("_")
    addressing, operands = ADDRESSING[space], list(instruction.operands)
    offset = instruction.take("offset", 0)
    # These set the cache policy. On an atomic, `sc0` asks for the old value instead.
    returns, _, _ = map(instruction.take, ("sc0", "sc1", "nt"))
    # Only a buffer instruction names the data that it stores before the address.
    stored = 0 if space == "buffer" else 1
    if name in ATOMICS:
        target = operands.pop(0) if returns and space != "buffer" else operands[0]
        given = vgprs(operands.pop(stored))
        locate = addressing(instruction, operands, offset)
        return _atomic(locate, *ATOMICS[name], given, vgprs(target) if returns else None)
    if not (match := TRANSFER.fullmatch(name)):
        raise KeyError(instruction.opcode)
    form = DataFormat(SIZES[match["size"]], match["sign"] == "s", bool(match["high"]))
    size = form.size
    if match["to_lds"] or instruction.take("lds"):
        return _load_to_lds(addressing(instruction, operands, offset), size, offset)
    registers = vgprs(operands.pop(stored if match["verb"] == "store" else 0))
    locate = addressing(instruction, operands, offset)

    def load(waves: Waves) -> None:
        waves.write_lane_bytes(registers, form.to_register(locate(waves, size).load(size)))

    def store(waves: Waves) -> None:
        locate(waves, size).store(form.from_register(waves.lane_bytes(registers)))

    return load if match["verb"] == "load" else store


def _load_to_lds(locate: Locate, size: int, offset: int) -> Execute:
    """The lanes' data land one after another, from the LDS address in M0 on."""
    places = offset + LANES * (4 if size <= 4 else 16)

    def execute(waves: Waves) -> None:
        data = locate(waves, size).load(size)
        lds_access(waves, waves.sgprs[M0, :, None] + places, data.shape[2]).store(data)

    return execute


def _atomic(
    locate: Locate, dtype: str, function: Function, given: slice, target: slice | None
) -> Execute:
    size = np.dtype(dtype).itemsize

    def execute(waves: Waves) -> None:
        memory, lanes, addresses = locate(waves, size)
        values = waves.lane_bytes(given)[lanes].view(dtype)
        old, left = np.empty_like(values), np.arange(len(values))
        while len(left):  # Lanes that have the same address take turns.
            _, firsts = np.unique(addresses[left], return_index=True)
            turn, left = left[firsts], np.delete(left, firsts)
            old[turn] = memory.read(addresses[turn], size).view(dtype)
            memory.write(addresses[turn], function(old[turn], values[turn]).view(np.uint8))
        if target:
            data = np.zeros((*lanes.shape, size), np.uint8)
            data[lanes] = old.view(np.uint8)
            waves.write_lane_bytes(target, data)

    return execute


def _global_access(waves: Waves, lanes: np.ndarray, addresses: np.ndarray, size: int) -> Access:
    access = Access(waves.memories.global_, lanes, pick(addresses, lanes))
    waves.memories.global_.check(access.addresses, size)
    return access


def _global(instruction: Instruction, operands: list[str], offset: int) -> Locate:
    """Each lane has either a whole address, or 32 bits to add to a scalar base."""
    text, base_text = [*operands, "off"][:2]
    whole = base_text == "off"
    own, base = source(text, "i64" if whole else "u32"), source("0" if whole else base_text, "i64")
    return lambda waves, size: _global_access(
        waves, waves.active, base(waves) + offset + own(waves), size
    )


def _buffer(instruction: Instruction, operands: list[str], offset: int) -> Locate:
    """Four scalar registers describe a buffer: its base in 48 bits, and then its length.

    A lane whose offset lies past that length reads zero and writes nothing. Triton masks with this.
    """
    text, resource_text, scalar_text = operands
    own = source(text if instruction.take("offen") else "0", "u32")
    resource, scalar_offset = sgprs(resource_text), source(scalar_text, "u32")

    def locate(waves: Waves, size: int) -> Access:
        low, high, length, _ = waves.sgprs[resource, :, None].astype(np.int64)
        # The first sum wraps at 32 bits. LLVM relies on that, and gives lanes negative offsets.
        offsets = (own(waves) + np.uint32(offset)).astype(np.int64) + scalar_offset(waves)
        lanes = waves.active & (offsets <= length - size)
        return _global_access(waves, lanes, (low | (high & 0xFFFF) << 32) + offsets, size)

    return locate


def _scratch(instruction: Instruction, operands: list[str], offset: int) -> Locate:
    """Each lane has scratch memory of its own, to which registers spill."""
    own, base = (source("0" if text == "off" else text, "i32") for text in operands)

    def locate(waves: Waves, size: int) -> Access:
        scratch, lanes = waves.memories.scratch, waves.active
        owners = pick(waves.sgprs[WORKGROUP, :, None] * WAVE_SIZE + LANES, lanes)
        offsets = pick(own(waves) + base(waves) + offset, lanes)
        return Access(scratch, lanes, scratch.locate(owners, offsets, size))

    return locate


ADDRESSING: dict[str, Callable[[Instruction, list[str], int], Locate]] = {
    "global": _global,
    "flat": _global,
    "buffer": _buffer,
    "scratch": _scratch,
}
