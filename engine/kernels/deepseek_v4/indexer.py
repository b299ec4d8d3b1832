"""Scores the entries that each token sees, and keeps the best."""

import torch
from torch import Tensor

from engine.kernels.deepseek_v4.operands import SCORES_BYTES, Plane, most_entries
from engine.kernels.deepseek_v4.rows import load_rows, locate, place
from engine.kernels.launch import Target, await_inputs, cdiv, power_of_2, tl, triton
from engine.runner.batch import Batch


@triton.jit(do_not_specialize=["first_token"])
def _score(
    queries,
    weights,
    keys,
    rows,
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
    DEPENDENT: tl.constexpr,
):
    """Writes each score as an unsigned integer that sorts like it."""
    await_inputs(DEPENDENT)
    token = first_token + tl.program_id(0).to(tl.int64)
    seen, sequence = (tl.load(positions + token) + 1) // RATIO, tl.load(rows + token)
    if seen <= TOP_K:
        return
    heads, dims = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_D)[None, :]
    inside = (heads < HEADS)[:, None] & (dims < keys.WIDTH)
    query = tl.load(queries + (token * HEADS + heads[:, None]) * keys.WIDTH + dims, inside, other=0)
    weight = tl.load(weights + token * WEIGHTS_STRIDE + heads, heads < HEADS, other=0.0)
    ranks += tl.program_id(0).to(tl.int64) * width
    for first in range(tl.program_id(1) * BLOCK_N, seen, tl.num_programs(1) * BLOCK_N):
        at = first + tl.arange(0, BLOCK_N)
        key = load_rows(
            keys, locate(keys, sequence, tl.minimum(at, seen - 1)), query.dtype, BLOCK_D
        )
        products = tl.dot(key, tl.trans(query), input_precision="ieee")
        score = tl.sum(tl.maximum(products, 0.0) * weight[None, :], axis=1)
        bits = score.to(tl.int32, bitcast=True)
        tl.store(ranks + at, bits ^ (bits >> 31 | -(2**31)), at < seen)


@triton.jit(do_not_specialize=["first_token"])
def _select(
    ranks,
    positions,
    chosen,
    first_token,
    width,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Raises a bar, two bits a pass, until only ties keep more than TOP_K entries above it."""
    await_inputs(DEPENDENT)
    token = first_token + tl.program_id(0).to(tl.int64)
    seen = (tl.load(positions + token) + 1) // RATIO
    ranks = ranks.to(tl.pointer_type(tl.uint32)) + tl.program_id(0).to(tl.int64) * width
    bar, passing, shift = tl.zeros((), tl.uint32), seen, 30
    while (passing > TOP_K) & (shift >= 0):
        bars = bar | (tl.arange(0, 4) << shift).to(tl.uint32)
        tallies = tl.zeros((4, BLOCK), tl.int32)
        for first in range(0, seen, BLOCK):
            at = first + tl.arange(0, BLOCK)[None, :]
            rank = tl.load(ranks + at, at < seen, other=0)
            tallies += ((rank >= bars[:, None]) & (at < seen)).to(tl.int32)
        counts = tl.sum(tallies, axis=1)
        bar = tl.max(tl.where(counts >= TOP_K, bars, bar))
        passing = tl.min(tl.where(counts >= TOP_K, counts, passing))
        shift -= 2

    chosen += token * TOP_K
    taken, ties_to_drop, scored = 0, passing - TOP_K, tl.where(seen > TOP_K, seen, 0)
    for first in range(0, seen, BLOCK):
        at = first + tl.arange(0, BLOCK)
        rank = tl.load(ranks + at, at < scored, other=0)
        ties = ((rank == bar) & (at < seen)).to(tl.int32)
        take = ((rank > bar) | (ties > 0) & (tl.cumsum(ties) > ties_to_drop)).to(tl.int32)
        tl.store(chosen + taken + tl.cumsum(take) - 1, at, take > 0)
        taken += tl.sum(take)
        ties_to_drop -= tl.sum(ties)


def choose(
    target: Target,
    queries: Tensor,
    weights: Tensor,
    keys: Plane,
    ratio: int,
    top_k: int,
    batch: Batch,
) -> Tensor:
    tokens, heads, dim = queries.shape
    width = 16 * cdiv(max(1, most_entries(batch, keys, ratio)), 16)
    turn = min(tokens, max(1, SCORES_BYTES // (4 * width)))
    ranks = queries.new_empty(turn, width, dtype=torch.int32)
    chosen = ranks.new_empty(tokens, top_k)
    block = 64 if queries.itemsize == 2 else 32
    for first in range(0, tokens, turn):
        count = min(turn, tokens - first)
        splits = min(cdiv(width, block), cdiv(4 * target.platform.cores, count))
        _score[(count, splits)](
            *(
                queries,
                weights,
                place(keys, batch),
                batch.req_indices,
                batch.positions,
                ranks,
                first,
            ),
            *(width, weights.stride(0), heads, ratio, top_k),
            *(max(16, power_of_2(heads)), block, max(16, power_of_2(dim))),
            **target.options(4, min(3, target.platform.pipeline_stages)),
        )
        _select[(count,)](
            ranks, batch.positions, chosen, first, width, ratio, top_k, 1024, **target.options(8)
        )
    return chosen
