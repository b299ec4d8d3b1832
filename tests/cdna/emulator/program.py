"""Decodes a kernel into basic blocks, and runs waves through them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tests.cdna.emulator.assembly import Assembly, Instruction
from tests.cdna.emulator.isa import data_share, matrix, scalar, vector, vector_memory
from tests.cdna.emulator.memory import MemoryViolation
from tests.cdna.emulator.waves import SCC, VCC, Execute, Waves

# Each branch says which waves take it.
BRANCHES: dict[str, Callable[[Waves], Any]] = {
    "s_branch": lambda waves: np.ones(len(waves.active), bool),
    "s_cbranch_scc0": lambda waves: waves.sgprs[SCC] == 0,
    "s_cbranch_scc1": lambda waves: waves.sgprs[SCC] != 0,
    "s_cbranch_vccz": lambda waves: ~waves.sgprs[VCC : VCC + 2].any(axis=0),
    "s_cbranch_vccnz": lambda waves: waves.sgprs[VCC : VCC + 2].any(axis=0),
    "s_cbranch_execz": lambda waves: ~waves.active.any(axis=1),
    "s_cbranch_execnz": lambda waves: waves.active.any(axis=1),
}
# These only wait, set priorities or manage caches, and none of that is modelled.
TIMING = {"s_nop", "s_waitcnt", "s_setprio", "s_sleep", "v_nop", "buffer_wbl2", "buffer_inv"}
# An instruction goes to the first decoder whose prefix it has.
DECODERS: dict[str, Callable[[Instruction, str], Execute]] = {
    "s_": scalar.decode,
    "v_mfma_": matrix.decode,
    "v_": vector.decode,
    "ds_": data_share.decode,
    "": vector_memory.decode,
}

# Waves are filed under the index of the next instruction that they will execute.
Positions = dict[int, Waves]


class UnknownInstruction(Exception):
    """The emulator lacks an opcode, or one of its modifiers. Add it in isa/."""


class Block(NamedTuple):
    """Instructions that run in a row, and what happens after the last of them."""

    body: list[tuple[str, Execute]]
    ending: Instruction | None  # It is a branch, s_barrier or s_endpgm, or None before a label.
    following: int


@functools.cache
def decode(line: str, arch: str) -> Execute | None:
    """Return the function that executes an instruction, or None if it is not known."""
    instruction = Instruction(line)
    decoder = next(found for prefix, found in DECODERS.items() if line.startswith(prefix))
    try:
        execute = decoder(instruction, arch)
    except LookupError:
        return None
    return None if instruction.modifiers else execute


class Program:
    """A kernel's code. All of it must be known, whether or not a launch reaches it."""

    def __init__(self, assembly: Assembly, arch: str) -> None:
        self._labels = assembly.labels
        self._blocks: dict[int, Block] = {}
        targets, unknown = set(assembly.labels.values()), {}
        start, body = 0, []
        for following, line in enumerate(assembly.lines, 1):
            opcode, ending = line.split()[0], None
            if opcode in (*BRANCHES, "s_barrier", "s_endpgm"):
                ending = Instruction(line)
            elif opcode not in TIMING:
                if execute := decode(line, arch):
                    body.append((line, execute))
                else:
                    unknown[opcode] = line
            if ending or following in targets:
                self._blocks[start] = Block(body, ending, following)
                start, body = following, []
        if unknown:
            raise UnknownInstruction("; ".join(unknown.values()))

    def run_to_barrier(self, running: Positions) -> Positions:
        """Run waves until each has ended or reached a barrier, and return those that wait."""
        waiting: Positions = {}
        while running:
            # The waves that lag go first, so that those that a branch parted meet again.
            position = min(running)
            waves, (body, ending, following) = running.pop(position), self._blocks[position]
            for line, execute in body:
                try:
                    execute(waves)
                except MemoryViolation as error:
                    raise MemoryViolation(f"{line}: {error}") from None
            if ending is None:
                _file(running, following, waves)
            elif ending.opcode == "s_barrier":
                _file(waiting, following, waves)
            elif ending.opcode in BRANCHES:
                taken, target = BRANCHES[ending.opcode](waves), self._labels[ending.operands[0]]
                for chosen, destination in ((taken, target), (~taken, following)):
                    if chosen.any():
                        _file(running, destination, waves if chosen.all() else waves.select(chosen))
        return waiting


def _file(positions: Positions, position: int, waves: Waves) -> None:
    positions[position] = positions[position].joined(waves) if position in positions else waves
