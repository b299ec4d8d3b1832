"""What both kernels are made of: asynchronous copies and products, and the barriers between them.

A program passes two buffers of keys from one group of warps to the next. Turn `t` uses buffer
`t % 2`. Each event, such as "loaded", has a barrier for each buffer.
"""

from typing import Any

from engine.kernels.launch import tl
from hardware.vendor import gluon_modules, has_gluon

gluon, gl = gluon_modules()


def _async_load(module: str) -> Any:
    """Triton 3.6 knows these copies into shared memory only by a name that later ones refuse."""
    if not has_gluon():
        return None
    found = getattr(gl.nvidia.hopper, module)
    return getattr(found, "async_load", None) or found.async_copy_global_to_shared


async_load, tma_load = _async_load("async_copy"), _async_load("tma")


@gluon.jit
def new_event(SIGNALS: gl.constexpr):
    """Return the barriers of an event that has happened once it has this many signals."""
    layout: gl.constexpr = gl.nvidia.hopper.mbarrier.MBarrierLayout()
    barriers = gl.allocate_shared_memory(gl.int64, [2, 1], layout)
    for buffer in gl.static_range(2):
        gl.nvidia.hopper.mbarrier.init(barriers.index(buffer), SIGNALS)
    return barriers


@gluon.jit
def wait(event, turn):
    """Wait for a turn's event. Those of turns -2 and -1 count as having happened."""
    gl.nvidia.hopper.mbarrier.wait(event.index(turn & 1), turn >> 1 & 1)


@gluon.jit
def signal(event, turn):
    """One thread signals for its whole group, so it must first wait for the others."""
    tl.debug_barrier()
    gl.nvidia.hopper.mbarrier.arrive(event.index(turn & 1))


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
    scores = gl.nvidia.hopper.warpgroup_mma(
        queries, keys.permute((1, 0)), scores, use_acc=False, is_async=True
    )
    return gl.nvidia.hopper.warpgroup_mma(
        rope_queries, rope_keys.permute((1, 0)), scores, is_async=True
    )
