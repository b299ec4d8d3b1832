"""How a socket gets at a pool's bytes: in place on the host, through pinned buffers on a GPU."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from hardware.copies import copy_on_gpu
from hardware.memory import GpuPool, HostPool, Pool
from transport.spans import LENGTH, SOURCE, TARGET, packed_offsets

if TYPE_CHECKING:
    from torch.cuda import Event

BATCH_BYTES = 8 << 20
_BUFFERS = 2
Send = Callable[[np.ndarray, list[memoryview]], None]
Fill = Callable[[list[memoryview]], None]


class InPlace:
    """Lets a socket read and write a host pool directly, with no copy."""

    def __init__(self, pool: HostPool) -> None:
        self._memory = pool.array.data

    def read(self, batches: Iterable[np.ndarray], after: "Event | None", send: Send) -> None:
        for batch in batches:
            send(batch, self._views(batch, SOURCE))

    def write(self, batch: np.ndarray, fill: Fill) -> None:
        fill(self._views(batch, TARGET))

    def settle(self) -> None:
        pass

    def _views(self, batch: np.ndarray, side: int) -> list[memoryview]:
        return [self._memory[at : at + size] for at, size in batch[:, [side, LENGTH]].tolist()]


class Pinned:
    """Double-buffers a GPU pool: the GPU works on one while the socket works on the other.

    The buffers are borrowed from torch's cache of pinned memory, so an idle connection holds none.
    """

    def __init__(self, pool: GpuPool) -> None:
        self._pool = pool
        self._copies: deque[tuple[Event, memoryview]] = deque()  # Each keeps its buffer alive.

    def read(self, batches: Iterable[np.ndarray], after: "Event | None", send: Send) -> None:
        def send_oldest() -> None:
            view = self._finish_oldest()
            send(gathered.popleft(), [view])

        gathered: deque[np.ndarray] = deque()
        try:
            for batch in batches:
                view, address, spans = self._next_buffer(batch, TARGET)
                copy = copy_on_gpu(self._pool, self._pool.address, address, spans, after)
                self._copies.append((copy, view))
                gathered.append(batch)
                if len(gathered) == _BUFFERS:
                    send_oldest()
            while gathered:
                send_oldest()
        finally:
            self.settle()

    def write(self, batch: np.ndarray, fill: Fill) -> None:
        if len(self._copies) == _BUFFERS:
            self._finish_oldest()
        view, address, spans = self._next_buffer(batch, SOURCE)
        fill([view])
        copy = copy_on_gpu(self._pool, address, self._pool.address, spans, None)
        self._copies.append((copy, view))

    def settle(self) -> None:
        """Wait until the GPU is done with the pool and the buffers."""
        while self._copies:
            self._finish_oldest()

    def _next_buffer(self, batch: np.ndarray, side: int) -> tuple[memoryview, int, np.ndarray]:
        """Return a buffer, its address, and the batch with `side` pointing into it."""
        import torch

        nbytes, spans = int(batch[:, LENGTH].sum()), batch.copy()
        with torch.cuda.device(self._pool.gpu):
            buffer = torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).numpy()
        spans[:, side] = packed_offsets(batch)
        return buffer.data, buffer.ctypes.data, spans

    def _finish_oldest(self) -> memoryview:
        copy, view = self._copies.popleft()
        copy.synchronize()
        return view


def staging_for(pool: Pool) -> InPlace | Pinned:
    if isinstance(pool, GpuPool):
        return Pinned(pool)
    assert isinstance(pool, HostPool)
    return InPlace(pool)
