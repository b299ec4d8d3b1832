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
Send = Callable[[np.ndarray, list[memoryview]], None]
Fill = Callable[[list[memoryview]], None]


class InPlace:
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
    """Two buffers in turn: the GPU works on one while the socket works on the other."""

    def __init__(self, pool: GpuPool) -> None:
        import torch

        self._pool = pool
        with torch.cuda.device(pool.gpu):
            buffers = torch.empty((2, BATCH_BYTES), dtype=torch.uint8, pin_memory=True)
        self._buffers = deque(buffers.numpy())
        self._copies: deque[Event] = deque()

    def read(self, batches: Iterable[np.ndarray], after: "Event | None", send: Send) -> None:
        def send_oldest() -> None:
            self._copies.popleft().synchronize()
            send(*gathered.popleft())

        gathered: deque[tuple[np.ndarray, list[memoryview]]] = deque()
        try:
            for batch in batches:
                view, address, spans = self._next_buffer(batch, TARGET)
                self._copy(self._pool.address, address, spans, after)
                gathered.append((batch, [view]))
                if len(gathered) == len(self._buffers):
                    send_oldest()
            while gathered:
                send_oldest()
        finally:
            self.settle()

    def write(self, batch: np.ndarray, fill: Fill) -> None:
        if len(self._copies) == len(self._buffers):
            self._copies.popleft().synchronize()
        view, address, spans = self._next_buffer(batch, SOURCE)
        fill([view])
        self._copy(address, self._pool.address, spans, None)

    def settle(self) -> None:
        """Wait until the GPU is done with the pool and the buffers."""
        while self._copies:
            self._copies.popleft().synchronize()

    def _next_buffer(self, batch: np.ndarray, side: int) -> tuple[memoryview, int, np.ndarray]:
        """The buffer, its address, and the batch with `side` pointing into it."""
        self._buffers.rotate()
        buffer, spans = self._buffers[0], batch.copy()
        spans[:, side] = packed_offsets(batch)
        return buffer.data[: batch[:, LENGTH].sum()], buffer.ctypes.data, spans

    def _copy(self, source: int, target: int, spans: np.ndarray, after: "Event | None") -> None:
        self._copies.append(copy_on_gpu(self._pool, source, target, spans, after))


def staging_for(pool: Pool) -> InPlace | Pinned:
    if isinstance(pool, GpuPool):
        return Pinned(pool)
    assert isinstance(pool, HostPool)
    return InPlace(pool)
