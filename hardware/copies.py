"""Copies of scattered spans, each given as (source, target, bytes)."""

from typing import TYPE_CHECKING

import numpy as np

from hardware import runtime
from hardware.memory import GpuPool, SideQueue

if TYPE_CHECKING:
    import torch

# A longer copy goes through numpy, which releases the GIL. A shorter one keeps the GIL, because
# getting it back would take longer than the copy.
_BRIEF_BYTES = 1 << 16


def copy_on_host(source: np.ndarray, target: np.ndarray, spans: np.ndarray) -> None:
    source_view, target_view = source.data, target.data
    for start, to, length in spans.tolist():
        if length <= _BRIEF_BYTES:
            target_view[to : to + length] = source_view[start : start + length]
        else:
            target[to : to + length] = source[start : start + length]


def copy_on_gpu(
    pool: GpuPool,
    source: int,
    target: int,
    spans: np.ndarray,
    after: "torch.cuda.Event | None",
    queue: SideQueue | None = None,
) -> "torch.cuda.Event":
    """Queue a copy between two buffers that the pool's GPU can address. The event marks its end."""
    import torch

    from hardware import kernels

    table = spans + np.array([source, target, 0])
    stream = (queue or pool).copy_stream
    with pool.working_on(stream):
        if after is not None:
            stream.wait_event(after)
        if "copy" in pool.use_reference:
            for start, to, length in table.tolist():
                runtime.copy_async(pool.gpu, to, start, length, stream.cuda_stream)
        elif len(table):
            aligned = not (table % kernels.VECTOR_BYTES).any()
            programs = queue.programs if queue else kernels.MOST_PROGRAMS
            kernels.launch_copy(upload(table), int(table[:, 2].max()), aligned, programs)
        return stream.record_event(torch.cuda.Event(blocking=True))


def upload(table: np.ndarray) -> "torch.Tensor":
    """Put a table on the current GPU without waiting for its stream."""
    import torch

    pinned = torch.empty(table.shape, dtype=torch.int64, pin_memory=True)
    pinned.numpy()[:] = table
    return pinned.cuda(non_blocking=True)


def warm_up_copies(pool: GpuPool) -> None:
    """Compile both variants of the kernel, by copying bytes onto themselves."""
    for length in (1, 16):
        spans = np.array([[0, 0, length]])
        copy_on_gpu(pool, pool.address, pool.address, spans, None).synchronize()
