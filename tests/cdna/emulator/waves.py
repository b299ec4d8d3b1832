"""The registers of waves. A wave is 64 lanes that execute each instruction together."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from tests.cdna.emulator.memory import Memories

WAVE_SIZE = 64
LANES = np.arange(WAVE_SIZE)

# These scalar registers have their numbers from the ISA.
VCC, M0, EXEC = 106, 124, 126
# The rest of a wave's state is kept as if in more of them: the scalar condition code, the mode
# bit that makes conversions saturate, and the index of the wave's workgroup in `Memories.lds`.
SCC, FP16_OVFL, WORKGROUP = 128, 129, 130
SCALAR_REGISTERS = 131
FIRST_AGPR = 256  # The accumulation registers follow the vector registers.


class Waves:
    """Waves of different workgroups that are at the same instruction.

    One numpy call serves them all, which is what makes the emulator fast. `sgprs` is uint32
    [register, wave], and `vgprs` is uint32 [register, wave, lane]. `active` is the EXEC mask as
    bool [wave, lane].
    """

    def __init__(self, sgprs: ndarray, vgprs: ndarray, memories: Memories) -> None:
        self.sgprs, self.vgprs, self.memories = sgprs, vgprs, memories
        self._follow_exec()

    def select(self, chosen: ndarray) -> "Waves":
        return Waves(self.sgprs.compress(chosen, 1), self.vgprs.compress(chosen, 1), self.memories)

    def joined(self, other: "Waves") -> "Waves":
        sgprs = np.concatenate([self.sgprs, other.sgprs], axis=1)
        return Waves(sgprs, np.concatenate([self.vgprs, other.vgprs], axis=1), self.memories)

    def read_mask(self, first: int) -> ndarray:
        """Return a pair of scalar registers as one bool for each lane."""
        pairs = np.ascontiguousarray(self.sgprs[first : first + 2].T)
        return np.unpackbits(pairs.view(np.uint8), axis=1, bitorder="little").view(bool)

    def write_mask(self, first: int, mask: ndarray) -> None:
        """Inactive lanes write zero."""
        packed = np.packbits(mask & self.active, axis=1, bitorder="little")
        self.write_sgprs(first, np.ascontiguousarray(packed).view(np.uint32).T)

    def write_sgprs(self, first: int, values: ndarray) -> None:
        self.sgprs[first : first + len(values)] = values
        if first >= EXEC:
            self._follow_exec()

    def write_vgpr(self, index: int | slice, values: ndarray) -> None:
        """Inactive lanes keep what they have."""
        if self.all_active:
            self.vgprs[index] = values
        else:
            np.copyto(self.vgprs[index], values, where=self.active)

    def lane_bytes(self, registers: slice) -> ndarray:
        """Return a copy of consecutive vector registers as uint8 [wave, lane, byte]."""
        return self.vgprs[registers].transpose(1, 2, 0).copy().view(np.uint8)

    def write_lane_bytes(self, registers: slice, data: ndarray) -> None:
        self.write_vgpr(registers, np.ascontiguousarray(data).view(np.uint32).transpose(2, 0, 1))

    def _follow_exec(self) -> None:
        self.active = self.read_mask(EXEC)
        self.all_active = bool(self.active.all())


# An instruction is decoded once into a function that executes it.
Execute = Callable[[Waves], None]
