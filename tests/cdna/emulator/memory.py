"""The memories that a kernel can reach. An access outside them raises `MemoryViolation`."""

import ctypes
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy import ndarray

WIDEST_ACCESS = 64


class MemoryViolation(Exception):
    """A lane read or wrote bytes that are not its kernel's."""


class Memory:
    """Bytes that many lanes access at once. Addresses count from `origin`, and are not checked."""

    def __init__(self, data: ndarray, origin: int = 0) -> None:
        self._data, self._origin = data, origin

    def read(self, addresses: ndarray, size: int) -> ndarray:
        """Return uint8 [address, size]."""
        return self._items(size)[addresses - self._origin].view(np.uint8).reshape(-1, size)

    def write(self, addresses: ndarray, values: ndarray) -> None:
        items = self._items(values.shape[1])
        items[addresses - self._origin] = np.ascontiguousarray(values).view(items.dtype)[:, 0]

    def _items(self, size: int) -> ndarray:
        """View the bytes as overlapping items of `size`, of which one starts at every byte."""
        return np.ndarray((len(self._data) - size + 1,), f"V{size}", self._data, strides=(1,))


class GlobalMemory(Memory):
    """This process's own memory, of which a kernel may touch only the given ranges."""

    def __init__(self, ranges: Iterable[range]) -> None:
        ordered = sorted(set(ranges), key=lambda span: (span.start, span.stop))
        self._starts = np.array([span.start for span in ordered])
        self._stops = np.maximum.accumulate([span.stop for span in ordered])
        origin, end = ordered[0].start, int(self._stops[-1]) + WIDEST_ACCESS
        everything = (ctypes.c_char * (end - origin)).from_address(origin)
        super().__init__(np.frombuffer(memoryview(everything), np.uint8), origin)

    def check(self, addresses: ndarray, size: int) -> None:
        index = self._starts.searchsorted(addresses, side="right") - 1
        outside = (index < 0) | (addresses > self._stops[index] - size)
        if outside.any():
            first = addresses[outside][0]
            raise MemoryViolation(f"{size} bytes at {first:#x} lie outside the kernel's tensors")


class PartitionedMemory(Memory):
    """Equal parts that each have an owner: a workgroup's LDS, or a lane's scratch memory.

    Every byte starts as 0xFF, so that reading one before it is written gives NaN.
    """

    def __init__(self, name: str, owners: int, part_bytes: int) -> None:
        super().__init__(np.full(owners * part_bytes + WIDEST_ACCESS, 0xFF, np.uint8))
        self._name, self._part_bytes = name, part_bytes

    def locate(self, owners: ndarray, offsets: ndarray, size: int) -> ndarray:
        """Return the addresses of `offsets` in their owners' parts."""
        outside = (offsets < 0) | (offsets > self._part_bytes - size)
        if outside.any():
            raise MemoryViolation(
                f"{size} bytes at {offsets[outside][0]} lie outside the kernel's "
                f"{self._part_bytes} bytes of {self._name}"
            )
        return owners * self._part_bytes + offsets


class Memories(NamedTuple):
    """All that a wave can reach. LDS is the local data share, which CUDA calls shared memory."""

    global_: GlobalMemory
    lds: PartitionedMemory
    scratch: PartitionedMemory
