"""Moves data between vector registers and any memory. The caller says how to address it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from tests.cdna.emulator.memory import Memory
from tests.cdna.emulator.waves import WORKGROUP, Waves


class Access(NamedTuple):
    """The lanes that take part, as bool [wave, lane], and the checked address of each of them."""

    memory: Memory
    lanes: ndarray
    addresses: ndarray

    def load(self, size: int) -> ndarray:
        """Return uint8 [wave, lane, byte], with zeros for the other lanes and to fill a dword."""
        loaded = self.memory.read(self.addresses, size)
        if size >= 4 and len(loaded) == self.lanes.size:
            return loaded.reshape(*self.lanes.shape, size)
        data = np.zeros((*self.lanes.shape, max(4, size)), np.uint8)
        data[self.lanes, :size] = loaded
        return data

    def store(self, data: ndarray) -> None:
        self.memory.write(self.addresses, pick(data, self.lanes))


# This gives the access that an instruction makes, of so many bytes for each lane.
Locate = Callable[[Waves, int], Access]


class DataFormat(NamedTuple):
    """How many bytes a lane moves, and where those of less than a dword lie in its register."""

    size: int
    signed: bool = False
    high: bool = False

    def to_register(self, data: ndarray) -> ndarray:
        if self.signed:
            unused = 32 - 8 * self.size
            data = (data.view(np.int32) << unused >> unused).view(np.uint8)
        # With ECC on, as these cards have it, a load of one half clears the other.
        return (data.view(np.uint32) << 16).view(np.uint8) if self.high else data

    def from_register(self, data: ndarray) -> ndarray:
        return data[..., 2 * self.high : 2 * self.high + self.size]


def pick(values: ndarray, lanes: ndarray) -> ndarray:
    """Return `values[lanes]`, where `values` need only broadcast to [wave, lane, ...]."""
    if values.shape[:2] != lanes.shape:
        values = np.broadcast_to(values, lanes.shape + values.shape[2:])
    return values.reshape(-1, *values.shape[2:]) if lanes.all() else values[lanes]


def lds_access(waves: Waves, offsets: ndarray, size: int) -> Access:
    lds, lanes = waves.memories.lds, waves.active
    workgroups = waves.sgprs[WORKGROUP].astype(np.int64).repeat(lanes.shape[1])
    owners = pick(workgroups.reshape(lanes.shape), lanes)
    return Access(lds, lanes, lds.locate(owners, pick(offsets, lanes), size))
