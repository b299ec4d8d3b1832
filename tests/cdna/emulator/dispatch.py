"""Does what the runtime and the card's dispatcher do for a launch, as AMD's HSA ABI lays down."""

import functools
import math
import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy import ndarray
from torch import Tensor

from tests.cdna.emulator.assembly import Assembly
from tests.cdna.emulator.cards import CARDS
from tests.cdna.emulator.launches import Launch, intercepting
from tests.cdna.emulator.memory import GlobalMemory, Memories, MemoryViolation, PartitionedMemory
from tests.cdna.emulator.program import Program
from tests.cdna.emulator.waves import (
    EXEC,
    FIRST_AGPR,
    FP16_OVFL,
    LANES,
    SCALAR_REGISTERS,
    WAVE_SIZE,
    WORKGROUP,
    Waves,
)

WORKGROUPS_AT_ONCE = 128
UNSET = 0xFFFFFFFF  # Registers start as this, which is NaN in bfloat16 and float32.


@contextmanager
def emulating(arch: str, reachable: Sequence[range] = ()) -> Iterator[Counter[str]]:
    """Run every Triton launch as assembly for `arch`, and count the launches of each kernel.

    A kernel may touch the storage of the tensors that it is given, and the `reachable` addresses.
    """
    launches: Counter[str] = Counter()

    def run(launch: Launch) -> None:
        launches[f"{launch.module}.{launch.name}"] += 1
        with np.errstate(all="ignore"):
            Dispatch(launch, arch, reachable).run()

    with intercepting(arch, run):
        yield launches


@functools.cache
def load_kernel(text: str, arch: str) -> tuple[Assembly, Program]:
    assembly = Assembly(text)
    if assembly.descriptor["float_denorm_mode_32"] != 3:
        raise NotImplementedError("the kernel flushes denormals to zero")
    return assembly, Program(assembly, arch)


class Dispatch:
    """One launch of a kernel. What Triton calls a program is a workgroup, and a warp is a wave."""

    def __init__(self, launch: Launch, arch: str, reachable: Sequence[range]) -> None:
        binary = launch.compile()
        self._assembly, self._program = load_kernel(binary.asm["amdgcn"], arch)
        self._grid, self._waves = (*launch.grid, 1, 1)[:3], binary.metadata.num_warps
        descriptor = self._assembly.descriptor
        self._lds_bytes = binary.metadata.shared + descriptor["group_segment_fixed_size"]
        if self._lds_bytes > CARDS[arch].lds_bytes:
            raise MemoryViolation(
                f"{launch.name} needs {self._lds_bytes} bytes of LDS, "
                f"but {arch} has {CARDS[arch].lds_bytes}"
            )
        arguments = list(_flatten(binary.src.signature.values(), launch.arguments.values()))
        self._kernarg = self._kernarg_segment(_bits(*argument) for argument in arguments)
        threads, (x, y, z) = WAVE_SIZE * self._waves, self._grid
        packet = struct.pack("<6H3I40x", 0, 3, threads, 1, 1, 0, x * threads, y, z)
        self._packet = np.frombuffer(packet, np.uint8)
        storages = [value.untyped_storage() for _, value in arguments if isinstance(value, Tensor)]
        spans = [(storage.data_ptr(), storage.nbytes()) for storage in storages]
        spans += [(array.ctypes.data, array.nbytes) for array in (self._kernarg, self._packet)]
        own = [range(start, start + size) for start, size in spans if size]
        self._global = GlobalMemory([*own, *reachable])

    def run(self) -> None:
        total = math.prod(self._grid)
        for first in range(0, total, WORKGROUPS_AT_ONCE):
            workgroups = np.arange(first, min(total, first + WORKGROUPS_AT_ONCE))
            lds = PartitionedMemory("LDS", len(workgroups), self._lds_bytes)
            states = [{0: self._start(index, workgroups, lds)} for index in range(self._waves)]
            # A workgroup's waves take turns, each running alone as far as the barriers let it. So
            # a kernel that lacks a barrier gets a wrong result.
            while any(states):
                states = [self._program.run_to_barrier(positions) for positions in states]

    def _kernarg_segment(self, explicit: Iterable[int]) -> ndarray:
        # Triton adds two pointers to scratch space of its own, which these kernels do not use.
        values = iter([*explicit, 0, 0])
        hidden: dict[str, int] = {}
        sizes = WAVE_SIZE * self._waves, 1, 1
        for axis, count, size in zip("xyz", self._grid, sizes, strict=True):
            hidden |= {f"hidden_block_count_{axis}": count, f"hidden_group_size_{axis}": size}
        segment = np.zeros(self._assembly.descriptor["kernarg_size"], np.uint8)
        for slot in self._assembly.metadata[".args"]:
            kind, offset, size = slot[".value_kind"], slot[".offset"], slot[".size"]
            value = hidden.get(kind, 0) if kind.startswith("hidden") else next(values)
            segment[offset : offset + size] = list((value % 256**size).to_bytes(size, "little"))
        return segment

    def _start(self, index: int, workgroups: ndarray, lds: PartitionedMemory) -> Waves:
        """Return the wave `index` of each workgroup, as it is before its first instruction."""
        descriptor, count = self._assembly.descriptor, len(workgroups)
        sgprs = np.full((SCALAR_REGISTERS, count), UNSET, np.uint32)
        pointers = {
            "dispatch_ptr": self._packet.ctypes.data,
            "queue_ptr": 0,
            "kernarg_segment_ptr": self._kernarg.ctypes.data,
            "dispatch_id": 0,
        }
        wanted = [value for name, value in pointers.items() if descriptor[f"user_sgpr_{name}"]]
        sgprs[: 2 * len(wanted)] = np.array(wanted, np.uint64).view(np.uint32)[:, None]
        ids = zip("xyz", np.unravel_index(workgroups, self._grid, order="F"), strict=True)
        system = [value for axis, value in ids if descriptor[f"system_sgpr_workgroup_id_{axis}"]]
        for register, value in enumerate(system, descriptor["user_sgpr_count"]):
            sgprs[register] = value
        sgprs[EXEC : EXEC + 2], sgprs[FP16_OVFL], sgprs[WORKGROUP] = UNSET, 0, np.arange(count)

        agprs = self._assembly.metadata[".agpr_count"]
        registers = FIRST_AGPR + agprs if agprs else descriptor["next_free_vgpr"]
        vgprs = np.full((registers, count, WAVE_SIZE), UNSET, np.uint32)
        vgprs[0] = WAVE_SIZE * index + LANES
        scratch_bytes = descriptor["private_segment_fixed_size"]
        scratch = PartitionedMemory("scratch memory", count * WAVE_SIZE, scratch_bytes)
        return Waves(sgprs, vgprs, Memories(self._global, lds, scratch))


def _flatten(types: Iterable[Any], values: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the arguments that were not compiled in, with their types, and open any tuples."""
    for type_name, value in zip(types, values, strict=True):
        if isinstance(type_name, tuple):
            yield from _flatten(type_name, value)
        elif type_name != "constexpr":
            yield type_name, value


def _bits(type_name: str, value: Any) -> int:
    if type_name.startswith("*"):
        return value.data_ptr()
    return int(np.float32(value).view(np.uint32)) if type_name == "fp32" else int(value)
