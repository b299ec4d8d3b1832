"""Copies between a rank's pool and other memory that its own process can address."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from hardware.copies import copy_on_gpu
from hardware.memory import GpuPool, HostPool, Pool, SideQueue
from hardware.pending import Pending

if TYPE_CHECKING:
    from torch.cuda import Event

_thread = ThreadPoolExecutor(1, "local copies")


def start_copy(
    pool: Pool,
    spans: np.ndarray,
    other: object,
    after: "Event | None" = None,
    queue: SideQueue | None = None,
) -> Pending[float]:
    """Move spans of absolute addresses, once `after` has happened. The result is when it ended.

    `other` owns the memory outside the pool.
    """
    if isinstance(pool, GpuPool):
        return Pending(copy_on_gpu(pool, 0, 0, spans, after, queue).query, time.monotonic)
    assert isinstance(pool, HostPool)
    copied = (queue.thread if queue else _thread).submit(_copy, spans, pool.array, other)
    return Pending(copied.done, copied.result)


def _copy(spans: np.ndarray, *owners: object) -> float:
    """The references to `owners` keep the memory mapped, even if the worker stops meanwhile."""
    for source, target, length in spans.tolist():
        ctypes.memmove(target, source, length)
    return time.monotonic()
