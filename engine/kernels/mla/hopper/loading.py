"""Brings the absorbed form's queries and rows into shared memory."""

from engine.kernels.deepseek_v4.rows import address, locate, locate_listed
from engine.kernels.launch import tl
from engine.kernels.mla.hopper.pipeline import (
    async_load,
    buffer_of,
    gl,
    gluon,
    publish,
    tma_load,
    wait_to_reuse,
)

# A tile has this many heads, and as many rows.
BLOCK = gl.constexpr(64)
LATENT, ROTATED = gl.constexpr(512), gl.constexpr(64)
LOADING_THREADS = gl.constexpr(128)
FLOAT32_EXPONENT = gl.constexpr(0x7F800000)


@gluon.jit
def _start_copy(tile, starts):
    """Copy a row to `tile` from each of `starts` [row, 1]."""
    channels = gl.arange(0, tile.shape[1], gl.SliceLayout(0, starts.type.layout))
    async_load(tile, starts + channels[None, :])


@gluon.jit
def _finish_copies():
    gl.nvidia.hopper.async_copy.commit_group()
    gl.nvidia.hopper.async_copy.wait_group(0)


@gluon.jit
def _copy_full_tile(tiles, events, split, turn, cache, latent_desc, rope_desc, req_index):
    """Have TMA load a tile of consecutive rows, which all lie in one page."""
    slot = locate(cache, req_index, split.first + turn * split.stride)
    wait_to_reuse(events.free, turn)
    tl.debug_barrier()  # One thread starts the copy, and no warp may fall a whole ring behind it.
    loaded = buffer_of(events.loaded, turn)
    WIDTH: gl.constexpr = tiles.rows.shape[2]
    gl.nvidia.hopper.mbarrier.expect(loaded, 2 * BLOCK * (WIDTH + ROTATED))  # It counts bytes.
    tma_load(latent_desc, [slot, 0], loaded, buffer_of(tiles.rows, turn))
    tma_load(rope_desc, [slot, 0], loaded, buffer_of(tiles.rope_keys, turn))


@gluon.jit
def _gather_tile(tiles, events, split, turn, cache, req_index, chosen):
    """Have the warps look up and copy each row."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    steps = split.first + turn * split.stride + gl.arange(0, BLOCK, gl.SliceLayout(1, layout))
    slots = locate_listed(cache, req_index, chosen, steps, split.end)
    starts = address(cache, slots).to(gl.pointer_type(gl.bfloat16))[:, None]
    wait_to_reuse(events.free, turn)
    _start_copy(buffer_of(tiles.rows, turn), starts)
    _start_copy(buffer_of(tiles.rope_keys, turn), starts + tiles.rows.shape[2])


@gluon.jit
def copy_rows(tiles, events, split, cache, latent_desc, rope_desc, req_index, chosen):
    """Rows are copied as they are. Two FP8 codes pass for one bfloat16.

    TMA is faster, but cannot take chosen rows, nor a last tile, whose stale rows may hold NaN.
    """
    if latent_desc is None:
        for turn in range(split.turns):
            _gather_tile(tiles, events, split, turn, cache, req_index, chosen)
            # Each thread's signal is sent once its copies are done, so the next tile need not wait.
            loaded = buffer_of(events.loaded, turn)
            gl.nvidia.hopper.async_copy.mbarrier_arrive(loaded, increment_count=False)
    else:
        full_turns = gl.cdiv(gl.maximum(0, split.end - split.first - BLOCK + 1), split.stride)
        for turn in range(full_turns):
            _copy_full_tile(tiles, events, split, turn, cache, latent_desc, rope_desc, req_index)
        if full_turns < split.turns:
            _gather_tile(tiles, events, split, full_turns, cache, req_index, chosen)
            _finish_copies()
            publish(events.loaded, full_turns)


@gluon.jit
def load_queries(
    tiles, split, queries, rope_queries, ROPE_STRIDE: gl.constexpr, FIRST: gl.constexpr
):
    """Load half of the heads, from the FIRST on.

    For FP8 rows, a head is scaled by a power of two, and becomes a sum of FP8 terms. One term
    rounds it, and two keep about as many bits as bfloat16.
    """
    COUNT: gl.constexpr = BLOCK // 2
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    heads = FIRST + gl.arange(0, COUNT, gl.SliceLayout(1, layout))
    heads = gl.minimum(heads, split.heads - 1)[:, None]
    _start_copy(tiles.rope_queries.slice(FIRST, COUNT), rope_queries + heads * ROPE_STRIDE)
    if tiles.queries.dtype == gl.bfloat16:
        _start_copy(tiles.queries.index(0).slice(FIRST, COUNT), queries + heads * LATENT)
    else:
        channels = gl.arange(0, LATENT, gl.SliceLayout(0, layout))[None, :]
        rest = gl.load(queries + heads * LATENT + channels).to(gl.float32)
        # The largest channel comes to lie between 128 and 256.
        largest = gl.maximum(gl.max(gl.abs(rest), axis=1), 1e-6)
        exponents = largest.to(gl.int32, bitcast=True) & FLOAT32_EXPONENT
        scales = exponents.to(gl.float32, bitcast=True) / 128
        tiles.head_factors.slice(FIRST, COUNT).store(scales)
        rest *= (1 / scales)[:, None]
        TERMS: gl.constexpr = tiles.queries.shape[0]
        for term in gl.static_range(TERMS):
            codes = rest.to(gl.float8e4nv)
            tiles.queries.index(term).slice(FIRST, COUNT).store(codes)
            rest -= codes.to(gl.float32)
    _finish_copies()
