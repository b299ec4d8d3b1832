"""The indexer scores the entries that each token sees, and keeps the top k."""

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.deepseek_v4.operands import SCORES_BYTES, most_entries
from engine.kernels.deepseek_v4.rows import load_rows, locate
from engine.kernels.deepseek_v4.unpack import Source, token_ranges
from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton
from engine.kernels.operands import KVCache


@triton.jit
def _run_length(req_indices, positions, token, LONGEST: tl.constexpr):
    """Count the tokens of the run that begins at `token`, or return 0 if it is a draft in one."""
    steps = tl.arange(0, 2 * LONGEST) - 1
    index = tl.program_id(0) + steps
    inside = (index >= 0) & (index < tl.num_programs(0))
    same = tl.load(req_indices + token + steps, inside, other=-1) == tl.load(req_indices + token)
    same &= tl.load(positions + token + steps, inside, other=-1) >= 0  # Padding is in no run.
    follows = tl.max((same & (steps < 0)).to(tl.int32))
    return (1 - follows) * tl.sum(same.to(tl.int32))


@triton.jit
def _load_query(queries, weights, token, WIDTH, WEIGHTS_STRIDE, HEADS, BLOCK_H, BLOCK_D):
    heads, dims = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_D)[None, :]
    inside = (heads < HEADS)[:, None] & (dims < WIDTH)
    query = tl.load(queries + (token * HEADS + heads[:, None]) * WIDTH + dims, inside, other=0)
    return query, tl.load(weights + token * WEIGHTS_STRIDE + heads, heads < HEADS, other=0.0)


@triton.jit
def _ranks_of(key, query, weight):
    """Return each key's score as an unsigned integer that sorts like it."""
    dots = tl.dot(key, tl.trans(query), input_precision="ieee")
    bits = tl.sum(tl.maximum(dots, 0.0) * weight[None, :], axis=1).to(tl.int32, bitcast=True)
    return bits ^ (bits >> 31 | -(2**31))


@triton.jit(do_not_specialize=["first_token"])
def _score(
    queries,
    weights,
    keys,
    req_indices,
    positions,
    ranks,
    first_token,
    width,
    WEIGHTS_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    LONGEST: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """A token and its drafts, up to LONGEST in all, are scored in one pass over their keys."""
    DTYPE: tl.constexpr = queries.dtype.element_ty
    await_inputs(DEPENDENT)
    token = first_token + tl.program_id(0).to(tl.int64)
    length = 1 if LONGEST == 1 else _run_length(req_indices, positions, token, LONGEST)
    position, req_index = tl.load(positions + token), tl.load(req_indices + token)
    seen = tl.where(length > 0, position + length, 0) // RATIO
    if seen <= TOP_K:
        return
    ranks += tl.program_id(0).to(tl.int64) * width
    start, stride = tl.program_id(1) * BLOCK_N, tl.num_programs(1) * BLOCK_N
    if LONGEST == 1 or length == 1:
        query, weight = _load_query(
            queries, weights, token, keys.WIDTH, WEIGHTS_STRIDE, HEADS, BLOCK_H, BLOCK_D
        )
        for first in range(start, seen, stride):
            at = first + tl.arange(0, BLOCK_N)
            key = load_rows(keys, locate(keys, req_index, tl.minimum(at, seen - 1)), DTYPE, BLOCK_D)
            tl.store(ranks + at, _ranks_of(key, query, weight), at < seen)
    else:  # An earlier token also scores the few keys that only its drafts see, and ignores them.
        for first in range(2 * start, seen, 2 * stride):
            wide = first + tl.arange(0, 2 * BLOCK_N)
            slots = locate(keys, req_index, tl.minimum(wide, seen - 1))
            shared = load_rows(keys, slots, DTYPE, BLOCK_D)
            for step in range(length):
                own, own_weight = _load_query(
                    queries,
                    weights,
                    token + step,
                    keys.WIDTH,
                    WEIGHTS_STRIDE,
                    HEADS,
                    BLOCK_H,
                    BLOCK_D,
                )
                tl.store(
                    ranks + step * width + wide, _ranks_of(shared, own, own_weight), wide < seen
                )


@triton.jit
def _raised(threshold, passing, thresholds, counts, TOP_K):
    """Take the highest of `thresholds` that at least TOP_K ranks reach, and how many do."""
    enough = counts >= TOP_K
    return tl.max(tl.where(enough, thresholds, threshold)), tl.min(
        tl.where(enough, counts, passing)
    )


@triton.jit
def _list_candidates(ranks, seen, candidates, TOP_K, BLOCK):
    """List up to BLOCK entries that include the top k, and return how many there should be.

    Each of BLOCK lanes finds the best of its share. If TOP_K of those reach a threshold, then so do
    the top k of all, and few others.
    """
    lanes, best = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.uint32)
    for first in tl.range(0, seen, BLOCK, loop_unroll_factor=4):
        best = tl.maximum(best, tl.load(ranks + first + lanes, first + lanes < seen, other=0))
    threshold, passing, shift = tl.zeros((), tl.uint32), BLOCK, 30
    while (passing > TOP_K + TOP_K // 16) & (shift >= 0):
        thresholds = threshold | (tl.arange(0, 4) << shift).to(tl.uint32)
        counts = tl.sum((best[None, :] >= thresholds[:, None]).to(tl.int32), axis=1)
        threshold, passing = _raised(threshold, passing, thresholds, counts, TOP_K)
        shift -= 2

    # Each lane counts its own candidates first, so that it knows where to list them.
    found = tl.zeros((BLOCK,), tl.int32)
    for first in tl.range(0, seen, BLOCK, loop_unroll_factor=4):
        rank = tl.load(ranks + first + lanes, first + lanes < seen, other=0)
        found += ((rank >= threshold) & (first + lanes < seen)).to(tl.int32)
    places = tl.cumsum(found) - found
    for first in tl.range(0, seen, BLOCK, loop_unroll_factor=4):
        rank = tl.load(ranks + first + lanes, first + lanes < seen, other=0)
        passes = (rank >= threshold) & (first + lanes < seen)
        tl.store(candidates + places, first + lanes, passes & (places < BLOCK))
        places += passes.to(tl.int32)
    tl.debug_barrier()
    return tl.sum(found)


@triton.jit(do_not_specialize=["first_token"])
def _select_topk(
    ranks,
    candidates,
    positions,
    chosen,
    first_token,
    width,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """A radix select: raise a threshold, two bits a pass, until TOP_K and their ties remain."""
    await_inputs(DEPENDENT)
    token = first_token + tl.program_id(0).to(tl.int64)
    seen = (tl.load(positions + token) + 1) // RATIO
    ranks = ranks.to(tl.pointer_type(tl.uint32)) + tl.program_id(0).to(tl.int64) * width
    candidates += tl.program_id(0).to(tl.int64) * BLOCK
    count, lanes = seen, tl.arange(0, BLOCK)
    if seen > BLOCK:
        count = _list_candidates(ranks, seen, candidates, TOP_K, BLOCK)
    listed = (seen > BLOCK) & (count <= BLOCK)  # Many ties can overflow the list.
    count = tl.where(listed, count, seen)
    # The first BLOCK entries are usually all, so they stay in registers through the passes.
    entries = tl.load(candidates + lanes, lanes < tl.where(listed, count, 0), other=lanes)
    rank = tl.load(ranks + entries, lanes < tl.where(seen > TOP_K, count, 0), other=0)

    threshold, passing, shift = tl.zeros((), tl.uint32), count, 30
    while (passing > TOP_K) & (shift >= 0):
        thresholds = threshold | (tl.arange(0, 4) << shift).to(tl.uint32)
        tallies = ((rank[None, :] >= thresholds[:, None]) & (lanes < count)[None, :]).to(tl.int32)
        for first in range(BLOCK, count, BLOCK):
            at = first + lanes[None, :]
            later = tl.load(ranks + at, at < count, other=0)
            tallies += ((later >= thresholds[:, None]) & (at < count)).to(tl.int32)
        threshold, passing = _raised(threshold, passing, thresholds, tl.sum(tallies, axis=1), TOP_K)
        shift -= 2

    chosen += token * TOP_K
    taken, ties_to_drop = 0, passing - TOP_K
    for first in range(0, count, BLOCK):
        if first > 0:
            entries = first + lanes
            rank = tl.load(ranks + entries, entries < count, other=0)
        ties = ((rank == threshold) & (first + lanes < count)).to(tl.int32)
        take = ((rank > threshold) | (ties > 0) & (tl.cumsum(ties) > ties_to_drop)).to(tl.int32)
        tl.store(chosen + taken + tl.cumsum(take) - 1, entries, take > 0)
        taken += tl.sum(take)
        ties_to_drop -= tl.sum(ties)


def indexer_topk(
    target: LaunchTarget,
    queries: Tensor,
    weights: Tensor,
    keys: KVCache,
    ratio: int,
    top_k: int,
    batch: Batch,
    unpack: bool,
) -> Tensor:
    tokens, heads, dim = queries.shape
    width = 16 * cdiv(max(1, most_entries(batch, keys, ratio)), 16)
    lanes = power_of_2(2 * top_k)
    at_once = min(tokens, max(1, SCORES_BYTES // (4 * (width + lanes))))
    ranks = queries.new_empty(at_once, width, dtype=torch.int32)
    candidates, chosen = ranks.new_empty(at_once, lanes), ranks.new_empty(tokens, top_k)
    block = 64 if queries.itemsize == 2 else 32
    most_bytes = SCORES_BYTES // 4 if unpack else 0
    ranges = token_ranges(target, batch, [Source(keys, ratio)], queries.dtype, most_bytes)
    slices = (
        (first, min(at_once, end - first), cache)
        for start, end, (cache,) in ranges
        for first in range(start, end, at_once)
    )
    for first, count, cache in slices:
        longest = 1 + batch.most_drafts if first < batch.decodes else 1
        splits = min(cdiv(width, block), cdiv(4 * target.platform.cores * longest, count))
        _score[(count, splits)](
            *(queries, weights, cache, batch.req_indices, batch.positions),
            *(ranks, first, width, weights.stride(0), heads, ratio, top_k),
            *(max(16, power_of_2(heads)), block, max(16, power_of_2(dim)), power_of_2(longest)),
            **target.options(4, min(3, target.platform.pipeline_stages)),
        )
        _select_topk[(count,)](
            *(ranks, candidates, batch.positions, chosen, first, width, ratio, top_k, lanes),
            **target.options(8),
        )
    return chosen
