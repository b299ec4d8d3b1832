"""What both kernels are made of: asynchronous copies and products, and the barriers between them.

A program passes tiles of keys from one group of warps to the next, through a ring of buffers that
its turns use in order. Each event, such as "loaded", has a barrier for each buffer.
"""

import contextlib
import importlib
import operator
from typing import Any

from torch import Tensor

from engine.kernels.launch import tl
from hardware.vendor import gluon_modules, has_gluon

gluon, gl = gluon_modules()


def _builtin(*paths: str) -> Any:
    """Find one of Gluon's functions, which some versions of Triton know only by an older name."""
    for path in paths if has_gluon() else ():
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(path)(gl)
    return None


async_load, tma_load = (
    _builtin(f"{module}.async_load", f"{module}.async_copy_global_to_shared")
    for module in ("nvidia.hopper.async_copy", "nvidia.hopper.tma")
)
reinterpret = _builtin(
    "shared_memory_descriptor.reinterpret", "shared_memory_descriptor._reinterpret"
)
warpgroup_mma = _builtin("nvidia.hopper.warpgroup_mma")
warpgroup_mma_wait = _builtin("nvidia.hopper.warpgroup_mma_wait")


def describe(matrix: Tensor, rows: int, columns: int | None = None) -> Any:
    """Tell the tensor memory accelerator (TMA) how to load blocks of a 16-bit matrix."""
    block = [rows, columns or matrix.shape[1]]
    descriptor = importlib.import_module("triton.experimental.gluon.nvidia.hopper").TensorDescriptor
    return descriptor.from_tensor(matrix, block, gl.NVMMASharedLayout(128, 16))


@gluon.jit
def buffer_of(ring, turn):
    return ring.index((gl.to_tensor(turn).to(gl.uint32) % ring.shape[0]).to(gl.int32))


@gluon.jit
def new_event(BUFFERS: gl.constexpr, SIGNALS: gl.constexpr = 1):
    """Return the barriers of an event that has happened once it has this many signals."""
    layout: gl.constexpr = gl.nvidia.hopper.mbarrier.MBarrierLayout()
    barriers = gl.allocate_shared_memory(gl.int64, [BUFFERS, 1], layout)
    for buffer in gl.static_range(BUFFERS):
        gl.nvidia.hopper.mbarrier.init(barriers.index(buffer), SIGNALS)
    return barriers


@gluon.jit
def wait(event, turn):
    phase = gl.to_tensor(turn).to(gl.uint32) // event.shape[0] & 1
    gl.nvidia.hopper.mbarrier.wait(buffer_of(event, turn), phase.to(gl.int32))


@gluon.jit
def wait_to_reuse(event, turn):
    """Wait for the event of the last turn with the same buffer, if there was one."""
    wait(event, turn + event.shape[0])  # A barrier knows only whether its phase is odd.


@gluon.jit
def signal(event, turn):
    """One thread signals for its whole group, so it must first wait for the others."""
    tl.debug_barrier()
    gl.nvidia.hopper.mbarrier.arrive(buffer_of(event, turn))


@gluon.jit
def publish(event, turn):
    """Signal after stores to shared memory, which the matrix units see only after a fence."""
    gl.nvidia.hopper.fence_async_shared()
    signal(event, turn)


@gluon.jit
def start_scores(queries, rope_queries, keys, rope_keys, layout: gl.constexpr):
    """Start multiplying tiles in shared memory. `warpgroup_mma_wait` returns the scores."""
    SHAPE: gl.constexpr = [queries.shape[0], keys.shape[0]]
    scores = gl.full(SHAPE, 0, gl.float32, layout)
    scores = warpgroup_mma(queries, keys.permute((1, 0)), scores, use_acc=False, is_async=True)
    return warpgroup_mma(rope_queries, rope_keys.permute((1, 0)), scores, is_async=True)
