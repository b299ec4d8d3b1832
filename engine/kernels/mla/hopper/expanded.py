"""The expanded form, divided as in FlashAttention-3. It takes the passes of the portable kernel.

One warp has the tensor memory accelerator (TMA) load keys and values. Two groups of four warps each
take half of a tile's queries. A group does one softmax while it adds up the values of the last.
"""

from typing import Any, NamedTuple

from torch import Tensor

from engine.kernels.launch import await_inputs, tl
from engine.kernels.mla.hopper.pipeline import (
    describe,
    gl,
    gluon,
    new_event,
    signal,
    start_scores,
    tma_load,
    wait,
    wait_to_reuse,
    warpgroup_mma,
    warpgroup_mma_wait,
)

# A tile has this many queries and keys. A head has as many channels, and half as many rotated ones.
BLOCK, HALF = gl.constexpr(128), gl.constexpr(64)
WARPS = 4  # These take the first half of the queries. The kernel starts the others itself.


class Tiles(NamedTuple):
    """What a program keeps in shared memory for both halves of its queries."""

    keys: Any
    rope_keys: Any
    value_rows: Any  # Triton uses the name `values` in every tuple.


class Events(NamedTuple):
    """These happen in each turn."""

    keys_loaded: Any
    keys_free: Any
    values_loaded: Any
    values_free: Any


class QueryTile(NamedTuple):
    """A program's `count` tokens from `offset` on, and their request's `rows` in this pass."""

    offset: Any
    count: Any
    first_row: Any
    rows: Any
    diagonal: Any  # The first query is level with this row.
    turns: Any
    resumes: Any  # An earlier pass has left a result.


def suits(nope: int, rope: int, values: int) -> bool:
    return (nope, rope, values) == (BLOCK.value, HALF.value, BLOCK.value)


def describe_rows(rows: Tensor) -> Any:
    return describe(rows, BLOCK.value, min(BLOCK.value, rows.shape[1]))


@gluon.jit
def _read_tile(plan):
    offset, count, position = gl.load(plan), gl.load(plan + 1), gl.load(plan + 2)
    first_row, first, rows = gl.load(plan + 3), gl.load(plan + 4), gl.load(plan + 5)
    turns = gl.cdiv(gl.minimum(rows, position - first + count), BLOCK)
    return QueryTile(offset, count, first_row, rows, position - first, turns, first > 0)


@gluon.jit
def _load(tiles, events, plan, expanded, rope_keys):
    tile, column = _read_tile(plan), gl.program_id(1) * 2 * BLOCK
    for turn in range(tile.turns):
        row, buffer = tile.first_row + turn * BLOCK, turn & 1
        wait_to_reuse(events.keys_free, turn)
        loaded = events.keys_loaded.index(buffer)
        gl.nvidia.hopper.mbarrier.expect(loaded, 2 * BLOCK * (BLOCK + HALF))  # It counts bytes.
        tma_load(expanded, [row, column], loaded, tiles.keys.index(buffer))
        tma_load(rope_keys, [row, 0], loaded, tiles.rope_keys.index(buffer))
        wait_to_reuse(events.values_free, turn)
        loaded = events.values_loaded.index(buffer)
        gl.nvidia.hopper.mbarrier.expect(loaded, 2 * BLOCK * BLOCK)
        tma_load(expanded, [row, column + BLOCK], loaded, tiles.value_rows.index(buffer))


@gluon.jit
def _heads_of(tile, steps, HEADS: gl.constexpr):
    """Number this program's head in each token. Steps past the tile's end repeat its last token."""
    return (tile.offset + gl.minimum(steps, tile.count - 1)).to(gl.int64) * HEADS + gl.program_id(1)


@gluon.jit
def _to_shared(starts, WIDTH: gl.constexpr):
    values = gl.load(starts + gl.arange(0, WIDTH, gl.SliceLayout(0, starts.type.layout))[None, :])
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    return gl.allocate_shared_memory(values.dtype, values.shape, layout, values)


@gluon.jit
def _start_scores_of_turn(query, rope_query, tiles, turn, layout: gl.constexpr):
    keys, rope_keys = tiles.keys.index(turn & 1), tiles.rope_keys.index(turn & 1)
    return start_scores(query, rope_query, keys, rope_keys, layout)


@gluon.jit
def _softmax(scores, m_i, l_i, last, SCALE: gl.constexpr, MASKED: gl.constexpr):
    """With MASKED, each query sees the tile's keys up to its `last`."""
    if MASKED:
        at = gl.arange(0, BLOCK, gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(at[None, :] <= last[:, None], scores, float("-inf"))
    m_new = gl.maximum(m_i, gl.max(scores, axis=1) * SCALE)
    weights, alpha = gl.exp2(scores * SCALE - m_new[:, None]), gl.exp2(m_i - m_new)
    return weights, alpha, m_new, l_i * alpha + gl.sum(weights, axis=1)


@gluon.jit
def _attend(
    tiles, events, plan, queries, carried, lse, out,
    FIRST: gl.constexpr, HEADS: gl.constexpr, SCALE: gl.constexpr,
):  # fmt: skip
    """Take half of the tile's queries, from the FIRST on."""
    tile = _read_tile(plan)
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, layout, 2)
    loading: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
    queries += _heads_of(tile, FIRST + gl.arange(0, HALF, loading), HEADS)[:, None] * (BLOCK + HALF)
    steps = FIRST + gl.arange(0, HALF, gl.SliceLayout(1, layout))
    own = _heads_of(tile, steps, HEADS)
    channels = gl.arange(0, BLOCK, gl.SliceLayout(0, layout))[None, :]
    # The earlier passes count as one key, whose score is their log-sum-exp.
    acc = gl.load(carried + own[:, None] * BLOCK + channels, tile.resumes, 0.0)
    m_i = gl.load(lse + own, tile.resumes, -1e30)
    l_i = gl.full([HALF], 1.0, gl.float32, gl.SliceLayout(1, layout))
    query, rope_query = _to_shared(queries, BLOCK), _to_shared(queries + BLOCK, HALF)
    gl.nvidia.hopper.fence_async_shared()
    tl.debug_barrier()

    last, last_turn = gl.minimum(tile.diagonal + steps, tile.rows - 1), tile.turns - 1
    wait(events.keys_loaded, 0)
    scoring = _start_scores_of_turn(query, rope_query, tiles, 0, layout)
    scores = warpgroup_mma_wait(0, [scoring])
    signal(events.keys_free, 0)
    weights, alpha, m_i, l_i = _softmax(scores, m_i, l_i, last, SCALE, True)
    held = gl.convert_layout(weights.to(gl.bfloat16), operand)
    wait(events.keys_loaded, gl.minimum(1, last_turn))
    edge = gl.maximum(1, gl.minimum(tile.rows, tile.diagonal + FIRST) // BLOCK)
    for masked in gl.static_range(2):  # Every query sees all rows of the turns before the edge.
        for turn in range(edge if masked else 1, tile.turns if masked else edge):
            scoring = _start_scores_of_turn(query, rope_query, tiles, turn, layout)
            acc *= alpha[:, None]
            wait(events.values_loaded, turn - 1)
            values = tiles.value_rows.index(turn - 1 & 1)
            adding = warpgroup_mma(held, values, acc, is_async=True)
            scores = warpgroup_mma_wait(1, [scoring])
            signal(events.keys_free, turn)
            weights, alpha, m_i, l_i = _softmax(
                scores, m_i, l_i, last - turn * BLOCK, SCALE, masked
            )
            # Without this wait here, the assembler would put off the softmax until after the sum.
            wait(events.keys_loaded, gl.minimum(turn + 1, last_turn))
            acc, held, weights = warpgroup_mma_wait(0, [adding, held, weights])
            signal(events.values_free, turn - 1)
            held = gl.convert_layout(weights.to(gl.bfloat16), operand)
    wait(events.values_loaded, last_turn)
    values = tiles.value_rows.index(last_turn & 1)
    acc = warpgroup_mma(held, values, acc * alpha[:, None]) * (1 / l_i)[:, None]
    tile = _read_tile(plan)  # There are no registers to keep the addresses in until now.
    own, real = _heads_of(tile, steps, HEADS), steps < tile.count
    results = own[:, None] * BLOCK + channels
    if tile.diagonal + tile.count <= tile.rows:
        gl.store(out + results, acc, real[:, None])
    else:
        gl.store(carried + results, acc, real[:, None])
        gl.store(lse + own, m_i + gl.log2(l_i), real)


@gluon.jit
def hopper_expanded_mla(
    queries,
    expanded,
    rope_keys,
    plan,
    carried,
    lse,
    out,
    HEADS: gl.constexpr,
    SCALE: gl.constexpr,
    DEPENDENT: gl.constexpr,
):
    """TMA loads whole tiles, so each request's rows must be padded with copies of its own."""
    tiles = Tiles(
        gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK, BLOCK], expanded.layout),
        gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK, HALF], rope_keys.layout),
        gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK, BLOCK], expanded.layout),
    )
    events = Events(new_event(2), new_event(2, SIGNALS=2), new_event(2), new_event(2, SIGNALS=2))
    gl.nvidia.hopper.fence_async_shared()  # TMA must see the new barriers.
    await_inputs(DEPENDENT)
    plan += 6 * gl.program_id(0)
    gl.warp_specialize(
        [
            (_attend, (tiles, events, plan, queries, carried, lse, out, 0, HEADS, SCALE)),
            (_attend, (tiles, events, plan, queries, carried, lse, out, HALF, HEADS, SCALE)),
            (_load, (tiles, events, plan, expanded, rope_keys)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
