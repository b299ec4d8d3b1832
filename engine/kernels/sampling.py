"""Gumbel-max sampling as in `reference.sample`, with no sort and no decision on the host."""

import torch
from torch import Tensor

from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton

BLOCK = 4096


@triton.jit
def _load_logits(logits, ids, VOCAB: tl.constexpr):
    values = tl.load(logits + ids, ids < VOCAB, other=float("-inf")).to(tl.float32)
    return tl.where(values == values, tl.minimum(values, 1e30), float("-inf"))


@triton.jit
def _load_float(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _weigh(logits, pivot, top, temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Return the weight of the logits above `pivot`, and the nearest logits below and above it.

    With no temperature each weighs 1. Otherwise its weight is exp((logit - top) / temperature).
    """
    weight = tl.zeros((BLOCK,), tl.float32)
    below = tl.full((BLOCK,), float("-inf"), tl.float32)
    above = tl.full((BLOCK,), float("inf"), tl.float32)
    for first in tl.range(0, VOCAB, BLOCK, num_stages=3):
        values = _load_logits(logits, first + tl.arange(0, BLOCK), VOCAB)
        over = values > pivot
        each = 1.0 if temperature is None else tl.exp((values - top) * (1 / temperature))
        weight += tl.where(over, each, 0.0)
        below = tl.where(over, below, tl.maximum(below, values))
        above = tl.where(over, tl.minimum(above, values), above)
    return tl.sum(weight), tl.max(below), tl.min(above)


@triton.jit
def _bisect(logits, low, top, budget, temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Find the lowest logit from `low` on that has less than `budget` of weight above it."""
    high = top
    while low < high:
        middle = low + (high - low) / 2
        middle = tl.where(middle < high, middle, low)
        weight, below, above = _weigh(logits, middle, top, temperature, VOCAB, BLOCK)
        high = tl.where(weight < budget, below, high)
        low = tl.where(weight < budget, low, above)
    return low


@triton.jit
def _find_floors(
    logits,
    settings,
    req_indices,
    floors,
    WORDS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Find the lowest logit that top-k, top-p and min-p leave in a row."""
    await_inputs(DEPENDENT)
    entry = tl.program_id(0)
    logits += entry.to(tl.int64) * VOCAB
    settings += tl.load(req_indices + entry) * WORDS
    temperature, top_p = _load_float(settings), _load_float(settings + 1)
    min_p, top_k = _load_float(settings + 2), tl.load(settings + 3)
    floor = tl.full((), float("-inf"), tl.float32)
    if (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0)):
        _, top, _ = _weigh(logits, float("inf"), 0.0, None, VOCAB, BLOCK)
        floor = top - 30 * temperature  # The Gumbel noise spans less than 30.
        if top_k > 0:
            floor = _bisect(logits, floor, top, top_k.to(tl.float32), None, VOCAB, BLOCK)
        if top_p < 1:
            under = floor - tl.maximum(tl.abs(floor) * 1.2e-7, 1e-30)
            total, _, _ = _weigh(logits, under, top, temperature, VOCAB, BLOCK)
            floor = _bisect(logits, floor, top, top_p * total, temperature, VOCAB, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, tl.minimum(top, top + temperature * tl.log(min_p)))
    tl.store(floors + entry, floor)


@triton.jit
def _scramble(x):
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _gumbel(ids, key_low, key_high, position):
    first = _scramble(_scramble(position + 1) ^ key_low.to(tl.uint32))
    second = _scramble(first + key_high.to(tl.uint32))
    bits = _scramble(_scramble(ids.to(tl.uint32) ^ first) + second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Winners come from the smallest values, where 1 - uniform would round their digits away.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return -tl.log(tl.where(uniform < 0.03, series, -tl.log(1 - uniform)))


@triton.jit
def _sample_blocks(
    logits,
    settings,
    req_indices,
    positions,
    floors,
    best_scores,
    best_ids,
    WORDS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    entry, block = tl.program_id(0), tl.program_id(1)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    scores = _load_logits(logits + entry.to(tl.int64) * VOCAB, ids, VOCAB)
    settings += tl.load(req_indices + entry) * WORDS
    temperature = _load_float(settings)
    if temperature > 0:
        key_low, key_high = tl.load(settings + 4), tl.load(settings + 5)
        noise = _gumbel(ids, key_low, key_high, tl.load(positions + entry))
        kept = scores >= tl.load(floors + entry)
        scores = tl.where(kept, scores + temperature * noise, float("-inf"))
    best = tl.max(scores)
    at = entry * tl.num_programs(1) + block
    tl.store(best_scores + at, best)
    tl.store(best_ids + at, tl.min(tl.where(scores == best, ids, VOCAB - 1)))


@triton.jit
def _pick_winners(
    best_scores,
    best_ids,
    tokens,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    at = tl.program_id(0) * BLOCKS + tl.minimum(tl.arange(0, BLOCK), BLOCKS - 1)
    scores, ids = tl.load(best_scores + at), tl.load(best_ids + at)
    tl.store(tokens + tl.program_id(0), tl.min(tl.where(scores == tl.max(scores), ids, 1 << 30)))


def sample(
    target: LaunchTarget, logits: Tensor, settings: Tensor, req_indices: Tensor, positions: Tensor
) -> Tensor:
    (entries, vocab), words = logits.shape, settings.shape[1]
    blocks = cdiv(vocab, BLOCK)
    floors = logits.new_empty(entries, dtype=torch.float32)
    scores, ids = floors.new_empty(entries, blocks), req_indices.new_empty(entries, blocks)
    tokens = req_indices.new_empty(entries)
    _find_floors[(entries,)](
        logits, settings, req_indices, floors, words, vocab, BLOCK, **target.options(16)
    )
    _sample_blocks[(entries, blocks)](
        *(logits, settings, req_indices, positions, floors, scores, ids, words, vocab, BLOCK),
        **target.options(4),
    )
    _pick_winners[(entries,)](scores, ids, tokens, blocks, power_of_2(blocks), **target.options(1))
    return tokens
