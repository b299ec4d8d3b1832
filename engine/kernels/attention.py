"""Causal attention over paged KV, in the manner of FlashAttention and flash-decoding.

A row outside a sequence, or before its sliding window, is never loaded.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.batch import Batch, Span, upload
from engine.kernels.launch import (
    LaunchTarget,
    await_inputs,
    cdiv,
    power_of_2,
    size_class,
    tl,
    triton,
)
from engine.kernels.operands import KVCache
from engine.kernels.runs import MOST_QUERIES, find_runs

MOST_SPLITS = 32
# A decode program's registers hold this many channels of its query heads.
MOST_CHANNELS = 8192
# A prompt's keys are split only into parts of at least this many.
LEAST_PROMPT_SPLIT = 1024
# The warm-up must run a chunk of this start and length, whose keys are split.
PLANNED_CHUNKS = ((2 * LEAST_PROMPT_SPLIT - 2, 2),)


class AttentionTile(NamedTuple):
    """The block sizes and launch options of one attention program."""

    queries: int
    keys: int
    warps: int
    stages: int


# A decode tile's queries are the heads of one KV head in a run, so their number is no choice.
DECODE_CHOICES = {"keys": (16, 32, 64, 128), "warps": (1, 2, 4, 8), "stages": (1, 2, 3)}
PREFILL_CHOICES = DECODE_CHOICES | {"queries": (32, 64, 128, 256)}


def decode_tile(heads: int, row_bytes: int, fp8: bool) -> AttentionTile:
    queries = max(16, power_of_2(heads))
    if fp8 and row_bytes <= 128 and queries == 16:
        return AttentionTile(queries, 32, 1, 3)
    return AttentionTile(queries, 64 if row_bytes <= 256 else 32, 4, 2)


class PartialAttention(NamedTuple):
    """What another kernel found for some tokens, over all that they see but for the keys `rest`."""

    attended: Tensor  # This is [tokens, heads, dim].
    lse: Tensor  # The natural log-sum-exp of the scores is float32 [heads, tokens].
    rest: range


def prefill_tile(row_bytes: int, fp8: bool, capability: int) -> AttentionTile:
    if capability == 90 and row_bytes <= 256 and not fp8:
        return AttentionTile(128, 128, 8, 3)
    before_ampere = 0 < capability < 80  # The tall tile overflows such a card's shared memory.
    return (
        AttentionTile(128, 32, 4, 3)
        if row_bytes <= 256 and not before_ampere
        else AttentionTile(32, 32, 4, 2)
    )


def decode_splits(programs: int, warps: int, cores: int) -> tuple[int, int]:
    """Return the most splits of a sequence's KV, and the fewest tokens in a split.

    A small batch is split finely, to fill the card. One that nearly fills it gets short splits, so
    that its last programs end together. In a large one only long sequences are split, so that the
    step does not wait for them.
    """
    filling = 12 * cores // (programs * warps)
    if filling > 1:
        return min(MOST_SPLITS, max(4, filling // 4 * 4)), 1
    # Smaller programs are more numerous, and their partial results would take too much memory.
    return (16, 512) if filling and warps >= 4 else (4, 2048)


@triton.jit
def _split_range(position, splits, least, WINDOW: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return the first position that a token sees, the length of a split, and their number."""
    first = 0 if WINDOW is None else tl.maximum(0, position + 1 - WINDOW)
    seen = position + 1 - first
    split_len = tl.cdiv(tl.maximum(least, tl.cdiv(seen, splits)), BLOCK_N) * BLOCK_N
    return first, split_len, tl.maximum(1, tl.cdiv(seen, split_len))


@triton.jit
def _online_softmax(
    queries,
    query_positions,
    acc,
    m_i,
    l_i,
    keys,
    table,
    first,
    end,
    PAGE_STRIDE: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
):
    """Fold positions `first` to `end` into an online softmax, in base 2.

    `m_i` is the highest score so far, `l_i` the sum of the weights, and `acc` the weighted values.
    """
    dims = tl.arange(0, queries.shape[1])[None, :]
    # Pages are looked up one iteration ahead, or they would take half of the pipeline.
    at = first + tl.arange(0, BLOCK_N)
    next_page = tl.load(table + at // PAGE_ROWS, at < end, other=0)
    for start in range(first, end, BLOCK_N):
        at = start + tl.arange(0, BLOCK_N)
        live = at < end if MASKED else tl.full((BLOCK_N,), True, tl.int1)
        page = next_page.to(tl.int64)
        next_page = tl.load(table + (at + BLOCK_N) // PAGE_ROWS, at + BLOCK_N < end, other=0)
        rows = keys + (page * PAGE_STRIDE + at % PAGE_ROWS * DIM)[:, None] + dims
        loaded = live[:, None] if queries.shape[1] == DIM else live[:, None] & (dims < DIM)
        key = tl.load(rows, loaded, other=0.0).to(queries.dtype)
        value = tl.load(rows + PAGE_ROWS * DIM, loaded, other=0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        if MASKED:
            visible = at[None, :] <= query_positions
            if WINDOW is not None:
                visible &= at[None, :] > query_positions - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        m_new = tl.maximum(m_i, tl.max(scores, axis=1) * SCALE)
        weights = tl.exp2(scores * SCALE - m_new[:, None])
        alpha = tl.exp2(m_i - m_new)
        l_i = l_i * alpha + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(value.dtype), value, acc * alpha[:, None], input_precision="ieee")
        m_i = m_new
    return acc, m_i, l_i


@triton.jit
def _init_softmax(queries, pages):
    # FP8 widens to float16 in one instruction, and to bfloat16 in several.
    if pages.dtype.element_ty.is_fp8() and queries.dtype.is_bf16():
        queries = queries.to(tl.float32).to(tl.float16)
    l_i = tl.zeros((queries.shape[0],), tl.float32)
    return queries, tl.zeros(queries.shape, tl.float32), l_i - 1e30, l_i


@triton.jit
def _start_from_sinks(sinks, counted):
    """Return `m_i` and `l_i` as if a key with the sink's score and a value of 0 had been seen."""
    scores = tl.load(sinks, counted, other=0.0).to(tl.float32) * 1.4426950408889634  # log2(e)
    return tl.where(counted, scores, -1e30), tl.where(counted, 1.0, 0.0)


@triton.jit(do_not_specialize=["layer", "least"])
def _decode(
    qkv,
    pages,
    table,
    req_indices,
    positions,
    out,
    layer,
    partials,
    lse,
    least,
    run_lengths,
    sinks,
    TABLE_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """One program takes all the query heads of one KV head over one split of one sequence.

    With `run_lengths`, the program of a run's first token takes the drafts after it too.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    PLANES: tl.constexpr = 2 * PAGE_ROWS * DIM
    await_inputs(DEPENDENT)
    # Splits come last in the grid, so that the unused ones come and go while the card drains.
    kv_head, token, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    position, req_index = tl.load(positions + token), tl.load(req_indices + token)
    first, split_len, used = _split_range(position, splits, least, WINDOW, BLOCK_N)
    members, dims = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    length, steps = 1, 0
    if run_lengths is not None:
        length, steps = tl.load(run_lengths + token), members // GROUP
    if (split >= used) | (length == 0):
        return
    tokens, heads = token + steps, kv_head * GROUP + members - steps * GROUP
    real = members < length * GROUP
    inside = real[:, None] & (dims < DIM)
    source = qkv + (tokens * (HEADS + 2 * KV_HEADS) + heads)[:, None] * DIM + dims
    queries, acc, m_i, l_i = _init_softmax(tl.load(source, inside, other=0.0), pages)
    if sinks is not None:  # Only the first split counts them.
        m_i, l_i = _start_from_sinks(
            sinks + heads, members < tl.where(split == 0, length * GROUP, 0)
        )

    first += split * split_len
    # Splits are whole tiles of keys, but for the last. It takes the drafts' rows too.
    end = tl.where(split == used - 1, position + length, first + split_len)
    # A lone token's splits lie within its window. Drafts see a little less of the first one.
    query_positions = end - 1 if run_lengths is None else (position + steps)[:, None]
    keys = pages + (kv_head * LAYERS + layer) * PLANES
    table += req_index * TABLE_WIDTH
    acc, m_i, l_i = _online_softmax(
        queries, query_positions, acc, m_i, l_i, keys, table, first, end,
        KV_HEADS * LAYERS * PLANES, PAGE_ROWS, DIM, SCALE,
        None if run_lengths is None else WINDOW, BLOCK_N, True,
    )  # fmt: skip

    l_i = tl.maximum(l_i, 1e-30)  # A padding token sees no key.
    attended = acc / l_i[:, None]
    if used == 1:
        tl.store(out + (tokens * HEADS + heads)[:, None] * DIM + dims, attended, inside)
    else:
        parts = (tokens * HEADS + heads) * splits + split
        tl.store(partials + parts[:, None] * DIM + dims, attended, inside)
        tl.store(lse + parts, m_i + tl.log2(l_i), real)


@triton.jit(do_not_specialize=["splits", "least"])
def _merge_splits(
    partials,
    lse,
    positions,
    out,
    splits,
    least,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Combine each head's partial results, weighted by their log-sum-exp (`lse`).

    Without `positions`, every split has a result.
    """
    await_inputs(DEPENDENT)
    token, dims = tl.program_id(1), tl.arange(0, BLOCK_D)
    used = splits
    if positions is not None:
        _, _, used = _split_range(tl.load(positions + token), splits, least, WINDOW, BLOCK_N)
    if used == 1:
        return
    for head in range(token * HEADS + tl.program_id(0), (token + 1) * HEADS, tl.num_programs(0)):
        parts, written = head * splits + tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_S) < used
        logs = tl.load(lse + parts, written, other=float("-inf"))
        inside = written[:, None] & (dims < DIM)[None, :]
        values = tl.load(partials + parts[:, None] * DIM + dims[None, :], inside, other=0.0)
        weights = tl.exp2(logs - tl.max(logs))
        merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
        tl.store(out + head * DIM + dims, merged, dims < DIM)


@triton.jit(do_not_specialize=["layer", "first_token", "tokens", "first_key", "end_key"])
def _prefill(
    qkv,
    pages,
    table,
    req_indices,
    positions,
    out,
    layer,
    tiles,
    sinks,
    found,
    found_lse,
    partials,
    lse,
    first_token,
    tokens,
    first_key,
    end_key,
    TABLE_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    PAGE_ROWS: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """One program takes one query head of one tile of a span's tokens, over one split of keys.

    `found` and `partials` have rows for `tokens` tokens, from `first_token` on.
    """
    PLANES: tl.constexpr = 2 * PAGE_ROWS * DIM
    await_inputs(DEPENDENT)
    head, tile = tl.program_id(0), tiles + 2 * tl.program_id(1)
    split, splits = tl.program_id(2), tl.num_programs(2)
    offset, count = tl.load(tile).to(tl.int64), tl.load(tile + 1)
    steps, dims = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    inside = (steps < count) & (dims < DIM)
    source = qkv + ((offset + steps) * (HEADS + 2 * KV_HEADS) + head) * DIM + dims
    queries, acc, m_i, l_i = _init_softmax(tl.load(source, inside, other=0.0), pages)
    members = tl.arange(0, BLOCK_M)
    own = offset - first_token + members
    if sinks is not None:  # Only the first split counts them, and what was found before.
        m_i, l_i = _start_from_sinks(sinks + head + 0 * members, split + 0 * members == 0)
    if found is not None:
        counted = members < tl.where(split == 0, count, 0)
        logs = tl.load(found_lse + head * tokens + own, counted, other=float("-inf"))
        logs *= 1.4426950408889634  # log2(e)
        m_new = tl.maximum(m_i, logs)
        weight, earlier = tl.exp2(logs - m_new), found + (own[:, None] * HEADS + head) * DIM + dims
        acc = tl.load(earlier, counted[:, None] & (dims < DIM), other=0.0) * weight[:, None]
        m_i, l_i = m_new, l_i * tl.exp2(m_i - m_new) + weight

    start = tl.load(positions + offset)
    keys = pages + (head // (HEADS // KV_HEADS) * LAYERS + layer) * PLANES
    table += tl.load(req_indices + offset) * TABLE_WIDTH
    end = tl.minimum(end_key, start + count)
    if WINDOW is None:
        split_len = tl.cdiv(end - first_key, splits * BLOCK_N) * BLOCK_N
        first = first_key + split * split_len
        end = tl.minimum(end, first + split_len)
        # Every query sees all keys before this edge.
        edge = first + tl.maximum(0, tl.minimum(start, end) - first) // BLOCK_N * BLOCK_N
        acc, m_i, l_i = _online_softmax(
            queries, start, acc, m_i, l_i, keys, table, first, edge,
            KV_HEADS * LAYERS * PLANES, PAGE_ROWS, DIM, SCALE, None, BLOCK_N, False,
        )  # fmt: skip
    else:
        edge = tl.maximum(first_key, start - WINDOW + 1)
    acc, m_i, l_i = _online_softmax(
        queries, tl.minimum(start + steps, end - 1), acc, m_i, l_i, keys, table, edge, end,
        KV_HEADS * LAYERS * PLANES, PAGE_ROWS, DIM, SCALE, WINDOW, BLOCK_N, True,
    )  # fmt: skip
    l_i = tl.maximum(l_i, 1e-30)  # A split may have no key that a token sees.
    attended = acc * (1 / l_i)[:, None]
    if splits == 1:
        tl.store(out + ((offset + steps) * HEADS + head) * DIM + dims, attended, inside)
    else:
        parts = (own * HEADS + head) * splits + split
        tl.store(partials + parts[:, None] * DIM + dims, attended, inside)
        tl.store(lse + parts, m_i + tl.log2(l_i), members < count)


def _arguments(
    qkv: Tensor,
    cache: KVCache,
    batch: Batch,
    out: Tensor,
    tile: AttentionTile,
    *extra: Tensor | int | None,
) -> tuple[Any, ...]:
    table = batch.tables[cache.kv_group]
    _, kv_heads, layers, _, page_rows, dim = cache.pages.shape
    return (
        *(qkv, cache.pages, table, batch.req_indices, batch.positions, out, cache.layer, *extra),
        *(table.shape[1], out.shape[1], kv_heads, layers, page_rows, dim),
        *(math.log2(math.e) / math.sqrt(dim), cache.window),
        *(tile.queries, tile.keys, max(16, power_of_2(dim))),
    )


def _describe(cache: KVCache, out: Tensor) -> str:
    _, heads, dim = out.shape
    bits = f"{8 * out.itemsize} bits on {8 * cache.pages.itemsize}"
    return f"{bits}, {heads} heads on {cache.kv_heads} x {dim}, window {cache.window}"


def _options(target: LaunchTarget, tile: AttentionTile, qkv: Tensor) -> dict[str, Any]:
    row_bytes = power_of_2(qkv.shape[2]) * qkv.itemsize
    stages = target.stages(tile.stages, 2 * tile.keys * row_bytes, tile.queries * row_bytes)
    return target.options(tile.warps, stages)


def decode_attention(
    target: LaunchTarget,
    qkv: Tensor,
    cache: KVCache,
    batch: Batch,
    out: Tensor,
    sinks: Tensor | None,
) -> None:
    (_, heads, dim), tokens = out.shape, batch.decodes
    size, group = cache.pages.itemsize, heads // cache.kv_heads
    fitting = min(MOST_QUERIES, MOST_CHANNELS // power_of_2(dim)) // group
    longest, run_lengths, starts = runs = find_runs(batch, fitting)

    def run(tile: AttentionTile) -> None:
        programs = cdiv(tokens, longest) * cache.kv_heads
        splits, least = decode_splits(programs, tile.warps, target.platform.cores)
        partials = out.new_empty(tokens, heads, splits, dim, dtype=torch.float32)
        lse = partials.new_empty(tokens, heads, splits)
        _decode[(cache.kv_heads, tokens, splits)](
            *_arguments(qkv, cache, batch, out, tile, partials, lse, least, run_lengths, sinks),
            **_options(target, tile, qkv),
        )
        _merge(target, partials, lse, out, (starts, least, cache.window, tile.keys))

    key = f"decode attention, {_describe(cache, out)}, {size_class(tokens)} tokens{runs.label}"
    tile = decode_tile(longest * group, dim * size, fp8=size == 1)
    target.tiles.launch(key, tile, DECODE_CHOICES, run, out[:tokens])


def _merge(
    target: LaunchTarget,
    partials: Tensor,
    lse: Tensor,
    out: Tensor,
    ranges: tuple[Tensor | None, int, int | None, int] = (None, 0, None, 0),
) -> None:
    """`ranges` has what `_split_range` needs, if short sequences leave some splits unwritten."""
    (tokens, heads, splits, dim), (positions, least, window, block) = partials.shape, ranges
    _merge_splits[(min(heads, cdiv(1024, tokens)), tokens)](
        *(partials, lse, positions, out, splits, least),
        *(heads, dim, window, block, MOST_SPLITS, power_of_2(dim)),
        **target.options(2),
    )


def prefill_attention(
    target: LaunchTarget,
    qkv: Tensor,
    cache: KVCache,
    batch: Batch,
    out: Tensor,
    sinks: Tensor | None,
) -> None:
    attend_spans(target, qkv, cache, batch, out, sinks, batch.spans[batch.decodes :])


def attend_spans(
    target: LaunchTarget,
    qkv: Tensor,
    cache: KVCache,
    batch: Batch,
    out: Tensor,
    sinks: Tensor | None,
    spans: Sequence[Span],
    found: PartialAttention | None = None,
) -> None:
    """The spans must lie side by side in the batch."""
    (_, heads, dim), platform = out.shape, target.platform
    first, end = spans[0].offset, spans[-1].offset + spans[-1].length
    keys = found.rest if found else range(max(span.start + span.length for span in spans))

    def longest_first(queries: int) -> Tensor:
        pieces = [
            (span.start + skip, span.offset + skip, min(queries, span.length - skip))
            for span in spans
            for skip in range(0, span.length, queries)
        ]
        return upload([piece[1:] for piece in sorted(pieces, reverse=True)], qkv.device)

    def run(tile: AttentionTile) -> None:
        queries = tile.queries
        tiles = batch.derive(("tiles", first, end, queries), lambda: longest_first(queries))
        # A short turn of a long conversation has too few queries to fill the card.
        filling = 1 if cache.window else 4 * platform.cores // (heads * len(tiles))
        splits = max(1, min(MOST_SPLITS, filling, len(keys) // LEAST_PROMPT_SPLIT))
        partials = lse = batch.derive("no splits", lambda: out.new_empty(4, dtype=torch.float32))
        if splits > 1:
            partials = partials.new_empty(end - first, heads, splits, dim)
            lse = partials.new_empty(end - first, heads, splits)
        extra = tiles, sinks, *(found or (None, None))[:2], partials, lse, first, end - first
        _prefill[(heads, len(tiles), splits)](
            *_arguments(qkv, cache, batch, out, tile, *extra, keys.start, keys.stop),
            **_options(target, tile, qkv),
        )
        if splits > 1:
            _merge(target, partials, lse, out[first:end])

    tile = prefill_tile(dim * qkv.itemsize, cache.pages.itemsize == 1, platform.capability)
    key = f"prefill attention, {_describe(cache, out)}"
    target.tiles.launch(key, tile, PREFILL_CHOICES, run, out[first:end])
