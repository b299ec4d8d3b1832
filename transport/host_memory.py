"""The host tier's memory: one mapping, which a GPU can address and a link can send from."""

import mmap
import weakref
from collections.abc import Callable

import numpy as np

from hardware import runtime
from hardware.memory import HostPool, SideQueue, map_host_memory
from protocol.errors import ConfigError
from transport.spans import cut

CHUNK_BYTES = 1 << 28  # Drivers limit how much one call may pin.
# This many programs of the copy kernel keep PCIe busy. More would only take the GPU from steps.
READING_PROGRAMS = 64


class HostMemory(HostPool):
    """Private memory, all taken at start-up. Its chunks are pinned if the pool is on a GPU."""

    def __init__(
        self, nbytes: int, pool_gpu: int | None, check_room: Callable[[int], None]
    ) -> None:
        """Before each chunk, `check_room` is given the bytes that are still to be taken."""
        self.nbytes, self.gpu, self.fd = nbytes, None, None
        try:
            self.array = map_host_memory(None, nbytes)
        except OSError as error:
            raise ConfigError(f"cannot map the memory of --kv-offloading-size: {error}") from error
        self.address = self.array.ctypes.data
        self.reading = SideQueue(pool_gpu, READING_PROGRAMS)
        self._starts = np.arange(0, nbytes, CHUNK_BYTES)
        addresses = []
        for start in self._starts.tolist():
            check_room(nbytes - start)
            addresses.append(self._take(self.array[start : start + CHUNK_BYTES], pool_gpu))
        self._shifts = np.array(addresses) - self._starts

    def locate(self, spans: np.ndarray, side: int) -> np.ndarray:
        """Turn one side's offsets into the addresses at which the pool's device finds them."""
        spans = cut(spans, spans[:, side], self._starts[1:])
        spans[:, side] += self._shifts[spans[:, side] // CHUNK_BYTES]
        return spans

    def _take(self, chunk: np.ndarray, gpu: int | None) -> int:
        chunk[:: mmap.PAGESIZE] = 0
        if gpu is None:
            return chunk.ctypes.data
        try:
            address = runtime.pin_memory(gpu, chunk.ctypes.data, len(chunk))
        except runtime.GpuError as error:
            raise ConfigError(f"cannot pin the memory of --kv-offloading-size: {error}") from error
        # The finalizer keeps the chunk mapped until it has unpinned it.
        weakref.finalize(self, lambda: runtime.unpin_memory(gpu, chunk.ctypes.data)).atexit = False
        return address
