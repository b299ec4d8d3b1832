"""Chooses each token's experts, sorts the tokens by expert, and adds up what comes back."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.kernels.experts.grouped_gemm import SortedRows, grouped_gemm
from engine.kernels.experts.operands import ExpertWeights, Routing
from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton


@triton.jit
def _keep_best_groups(merit, SIZE: tl.constexpr, KEPT: tl.constexpr, BLOCK_G: tl.constexpr):
    experts, groups = tl.arange(0, merit.shape[0])[None, :], tl.arange(0, BLOCK_G)
    member = experts // SIZE == groups[:, None]
    grouped = tl.where(member, merit[None, :], float("-inf"))
    best, place = tl.max(grouped, axis=1, return_indices=True)
    total = best + tl.max(tl.where(experts == place[:, None], float("-inf"), grouped), axis=1)
    ties = (total[None, :] == total[:, None]) & (groups[None, :] < groups[:, None])
    ahead = tl.sum(((total[None, :] > total[:, None]) | ties).to(tl.int32), axis=1)
    return tl.max(tl.where((ahead < KEPT)[:, None], grouped, float("-inf")), axis=0)


@triton.jit
def _route(
    logits,
    bias,
    by_token_id,
    token_ids,
    chosen_out,
    weights_out,
    factor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    token, experts, ranks = tl.program_id(0), tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)
    real = experts < EXPERTS
    logit = tl.load(logits + token * EXPERTS + experts, real, other=float("-inf"))
    if SCORING == "softmax":
        scores = tl.exp(logit - tl.max(logit))
        scores /= tl.sum(scores)
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(logit)
    else:
        small = tl.exp(-tl.abs(logit))
        log1p = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        scores = tl.sqrt(tl.maximum(logit, 0.0) + log1p)
    if by_token_id is None:
        merit = scores if bias is None else scores + tl.load(bias + experts, real, other=0.0)
        # Even a token that is all NaN must get experts that exist.
        merit = tl.where(real, tl.where(merit == merit, merit, 0.0), float("-inf"))
        if TOP_GROUPS < GROUPS:
            merit = _keep_best_groups(merit, EXPERTS // GROUPS, TOP_GROUPS, BLOCK_G)
        chosen = tl.zeros((BLOCK_K,), tl.int32)
        for rank in range(TOP_K):
            best = tl.argmax(merit, axis=0)
            chosen = tl.where(ranks == rank, best, chosen)
            merit = tl.where(experts == best, float("-inf"), merit)
    else:
        fixed = by_token_id + tl.load(token_ids + token) * TOP_K
        chosen = tl.load(fixed + ranks, ranks < TOP_K, other=0)
    weights = tl.where(ranks < TOP_K, tl.gather(scores, chosen, 0), 0.0)
    if RENORMALIZE:
        weights /= tl.sum(weights) + 1e-20
    tl.store(chosen_out + token * TOP_K + ranks, chosen, ranks < TOP_K)
    tl.store(weights_out + token * TOP_K + ranks, weights * factor, ranks < TOP_K)


def route(
    target: LaunchTarget, logits: Tensor, routing: Routing, token_ids: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, routing.top_k)
    chosen = torch.empty_like(weights, dtype=torch.int32)
    _route[(tokens,)](
        *(logits, routing.bias, routing.by_token_id, token_ids, chosen, weights, routing.factor),
        *(experts, routing.top_k, routing.scoring, routing.groups, routing.top_groups),
        *(routing.renormalize, *map(power_of_2, (experts, routing.top_k, routing.groups))),
        **target.options(warps=1),
    )
    return chosen, weights


@triton.jit(do_not_specialize=["count", "first_held"])
def _sort(chosen, rows, counts, count, first_held, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr):
    """Each program lists the rows of one expert, after those of all lower ones held."""
    await_inputs(DEPENDENT)
    expert = first_held + tl.program_id(0)
    lower = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        choice = tl.load(chosen + at, at < count, other=expert)
        lower += ((choice >= first_held) & (choice < expert)).to(tl.int32)
    rows += tl.sum(lower)
    found = 0
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        own = (tl.load(chosen + at, at < count, other=-1) == expert).to(tl.int32)
        tl.store(rows + found + tl.cumsum(own) - 1, at, own > 0)
        found += tl.sum(own)
    tl.store(counts + tl.program_id(0), found)


@triton.jit(do_not_specialize=["first_held", "end_held"])
def _add_weighted(
    parts,
    weights,
    chosen,
    out,
    first_held,
    end_held,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.load(out + token * WIDTH + columns, columns < WIDTH).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        row = token * TOP_K + rank
        if chosen is None:
            part = tl.load(parts + row * WIDTH + columns, columns < WIDTH)
        else:  # Nothing was written for an expert on another rank.
            choice = tl.load(chosen + row)
            written = tl.where((choice >= first_held) & (choice < end_held), WIDTH, 0)
            part = tl.load(parts + row * WIDTH + columns, columns < written, other=0.0)
        acc += part.to(tl.float32) * tl.load(weights + row)
    tl.store(out + token * WIDTH + columns, acc, columns < WIDTH)


def fused_experts(
    target: LaunchTarget,
    x: Tensor,
    experts: ExpertWeights,
    chosen: Tensor,
    weights: Tensor,
    add_to: Tensor,
    before_adding: Callable[[], None] = lambda: None,
) -> None:
    (tokens, width), top_k, block = x.shape, chosen.shape[1], 1024
    held, spread = experts.held, experts.total
    rows, counts = chosen.new_empty(chosen.numel()), chosen.new_empty(len(held))
    _sort[(len(counts),)](chosen, rows, counts, len(rows), held.start, block, **target.options(4))
    order = SortedRows(rows, counts, top_k, spread)
    activated = grouped_gemm(
        target, x, experts.gate_up, limit=experts.limit, alpha=experts.alpha, order=order
    )
    parts = grouped_gemm(target, activated, experts.down, order=order._replace(fan_out=1))
    before_adding()
    _add_weighted[(tokens, cdiv(width, block))](
        *(parts, weights, chosen if len(held) < spread else None, add_to, held.start, held.stop),
        *(width, top_k, block),
        **target.options(4),
    )
