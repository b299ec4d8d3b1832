"""The vector instructions that move values between the lanes of a wave."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy import ndarray

from tests.cdna.emulator.assembly import Instruction
from tests.cdna.emulator.isa.arithmetic import Function
from tests.cdna.emulator.isa.operands import Read, Write, scalar_source, sgprs, vgprs
from tests.cdna.emulator.waves import LANES, WAVE_SIZE, Execute, Waves

# Data-parallel primitives (DPP) see a wave as four rows of 16 lanes, each with four banks.
ROW_START, IN_ROW = LANES & 48, LANES & 15
NO_LANE = -1
# Each control gives the lane that every lane reads.
DPP_CONTROLS: dict[str, Callable[..., ndarray]] = {
    "quad_perm": lambda picks: (LANES & 60) + np.array(picks)[LANES & 3],
    "row_shl": lambda n: np.where(n + IN_ROW < 16, LANES + n, NO_LANE),
    "row_shr": lambda n: np.where(n <= IN_ROW, LANES - n, NO_LANE),
    "row_ror": lambda n: ROW_START + (IN_ROW - n) % 16,
    "row_mirror": lambda _: LANES ^ 15,
    "row_half_mirror": lambda _: LANES ^ 7,
    "row_newbcast": lambda n: ROW_START + n,
    "row_bcast": lambda n: ROW_START - 1 if n == 15 else np.where(n < LANES, n, NO_LANE),
    "wave_shl": lambda _: np.append(LANES[1:], NO_LANE),
    "wave_shr": lambda _: LANES - 1,
}


def with_dpp(
    instruction: Instruction, function: Function, reads: list[Read], write: Write
) -> Execute:
    """Run an operation whose first source comes from another lane.

    A lane that has no active lane to read gets zero with `bound_ctrl`, and is skipped without it.
    """
    control = [name for name in instruction.modifiers if name in DPP_CONTROLS].pop()
    lanes = DPP_CONTROLS[control](instruction.take(control))
    rows, banks = instruction.take("row_mask"), instruction.take("bank_mask")
    enabled = rows >> LANES // 16 & banks >> IN_ROW // 4 & 1 == 1
    zero_fill, index = "bound_ctrl" in instruction.modifiers, vgprs(instruction.operands[0]).start
    instruction.take("bound_ctrl")

    def execute(waves: Waves) -> None:
        first, *others = (read(waves) for read in reads)
        valid, before = (lanes != NO_LANE) & waves.active[:, lanes], waves.vgprs[index].copy()
        write(waves, function(np.where(valid, first[:, lanes], 0), *others))
        np.copyto(waves.vgprs[index], before, where=~(enabled & (valid | zero_fill)))

    return execute


def _read_lane(instruction: Instruction) -> Execute:
    """With no lane given, read the first one that is active."""
    target, text, *lane_text = instruction.operands
    sgpr, vgpr = sgprs(target).start, vgprs(text).start
    given = scalar_source(lane_text[0]) if lane_text else None

    def execute(waves: Waves) -> None:
        lane = given(waves) % WAVE_SIZE if given else waves.active.argmax(axis=1)
        waves.write_sgprs(sgpr, waves.vgprs[vgpr, np.arange(len(waves.active)), lane][None])

    return execute


def _write_lane(instruction: Instruction) -> Execute:
    vgpr = vgprs(instruction.operands[0]).start
    value, lane = map(scalar_source, instruction.operands[1:])

    def execute(waves: Waves) -> None:
        waves.vgprs[vgpr, np.arange(len(waves.active)), lane(waves) % WAVE_SIZE] = value(waves)

    return execute


def _swap(distance: int, instruction: Instruction) -> Execute:
    """Swap the odd runs of `distance` lanes in one register with the even runs in the other."""
    first, second = (vgprs(text).start for text in instruction.operands)
    odd, partners = LANES & distance != 0, LANES ^ distance

    def execute(waves: Waves) -> None:
        a, b = waves.vgprs[first], waves.vgprs[second]
        new_a, new_b = np.where(odd, b[:, partners], a), np.where(odd, b, a[:, partners])
        waves.write_vgpr(first, new_a)
        waves.write_vgpr(second, new_b)

    return execute


DECODERS: dict[str, Callable[[Instruction], Execute]] = {
    "v_readfirstlane_b32": _read_lane,
    "v_readlane_b32": _read_lane,
    "v_writelane_b32": _write_lane,
    "v_permlane16_swap_b32": partial(_swap, 16),
    "v_permlane32_swap_b32": partial(_swap, 32),
}
