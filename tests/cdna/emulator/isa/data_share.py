"""The DS instructions: reads and writes of the LDS, and the permutes that use its crossbar."""

import re
from collections.abc import Callable

import numpy as np
from numpy import ndarray

from tests.cdna.emulator.assembly import Instruction
from tests.cdna.emulator.isa.cross_lane import DPP_CONTROLS
from tests.cdna.emulator.isa.formats import split_bytes
from tests.cdna.emulator.isa.operands import Read, source, vgprs
from tests.cdna.emulator.isa.transfers import DataFormat, lds_access
from tests.cdna.emulator.waves import LANES, WAVE_SIZE, Execute, Waves

TRANSFER = re.compile(
    r"ds_(?P<verb>read|write)(?P<two>2(?P<strided>st64)?)?_(?P<kind>[bui])(?P<bits>\d+)"
    r"(?:_d16(?P<high>_hi)?|_tr_b(?P<transposed>4|8|16))?"
)


def decode(instruction: Instruction, arch: str) -> Execute:
    if instruction.opcode in ("ds_bpermute_b32", "ds_permute_b32", "ds_swizzle_b32"):
        return _permute(instruction)
    if not (match := TRANSFER.fullmatch(instruction.opcode)):
        raise KeyError(instruction.opcode)
    form = DataFormat(int(match["bits"]) // 8, match["kind"] == "i", bool(match["high"]))
    if match["two"]:  # It moves two items, whose offsets are counted in items.
        stride = form.size * (64 if match["strided"] else 1)
        offsets = [stride * instruction.take(name, 0) for name in ("offset0", "offset1")]
    else:
        offsets = [instruction.take("offset", 0)]
    if match["verb"] == "write":
        address, *texts = instruction.operands
        return _write(source(address, "i32"), offsets, list(map(vgprs, texts)), form)
    text, address = instruction.operands
    arrange = _transposition(int(match["transposed"])) if match["transposed"] else form.to_register
    return _read(source(address, "i32"), offsets, vgprs(text), form.size, arrange)


def _write(address: Read, offsets: list[int], items: list[slice], form: DataFormat) -> Execute:
    def execute(waves: Waves) -> None:
        for offset, registers in zip(offsets, items, strict=True):
            access = lds_access(waves, address(waves) + offset, form.size)
            access.store(form.from_register(waves.lane_bytes(registers)))

    return execute


def _read(
    address: Read,
    offsets: list[int],
    registers: slice,
    size: int,
    arrange: Callable[[ndarray], ndarray],
) -> Execute:
    def execute(waves: Waves) -> None:
        items = [lds_access(waves, address(waves) + offset, size).load(size) for offset in offsets]
        waves.write_lane_bytes(registers, arrange(np.concatenate(items, axis=2)))

    return execute


def _transposition(bits: int) -> Callable[[ndarray], ndarray]:
    """In gfx950's transposing reads, 16 lanes read the rows of a tile, and each gets a column."""

    def transpose(data: ndarray) -> ndarray:
        codes = split_bytes(data, bits)
        tiles = codes.reshape(len(codes), WAVE_SIZE // 16, -1, 16)
        columns = np.ascontiguousarray(tiles.swapaxes(2, 3)).reshape(codes.shape)
        return columns[..., 0::2] | columns[..., 1::2] << 4 if bits == 4 else columns.view(np.uint8)

    return transpose


def _permute(instruction: Instruction) -> Execute:
    """Each lane names another, to which `ds_permute` sends, and from which the others fetch."""
    operands, offset = instruction.operands, instruction.take("offset", 0)
    index, read = vgprs(operands[0]).start, source(operands[-1], "u32")
    fixed = _swizzled_lanes(offset)[None] if instruction.opcode == "ds_swizzle_b32" else None
    address, sends = source(operands[1], "u32"), instruction.opcode == "ds_permute_b32"

    def execute(waves: Waves) -> None:
        lanes = (address(waves) + offset) // 4 % WAVE_SIZE if fixed is None else fixed
        active, values = waves.active, read(waves)
        if sends:
            result = np.zeros_like(values)
            result[active.nonzero()[0], lanes[active]] = values[active]
        else:
            result = np.where(active, values, 0)[np.arange(len(values))[:, None], lanes]
        waves.write_vgpr(index, result)

    return execute


def _swizzled_lanes(pattern: str) -> ndarray:
    """Return the lane that each lane reads under a pattern such as `swizzle(SWAP,16)`."""
    _, mode, *arguments = re.findall(r"\w+", pattern)
    match mode:
        case "SWAP":
            return LANES ^ int(arguments[0])
        case "REVERSE":
            return LANES ^ int(arguments[0]) - 1
        case "BROADCAST":
            return LANES & -int(arguments[0]) | int(arguments[1])
        case "QUAD_PERM":
            return DPP_CONTROLS["quad_perm"](list(map(int, arguments)))
        case "BITMASK_PERM":  # Each of five bits is cleared, set, preserved or inverted.
            choices = {"0": 0 * LANES, "1": LANES | 31, "p": LANES, "i": ~LANES}
            bits = enumerate(reversed(arguments[0]))
            return (LANES & 32) + sum(choices[how] & 1 << bit for bit, how in bits)
    raise KeyError(pattern)
