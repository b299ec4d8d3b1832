"""The experts' kernels in plain torch."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.experts.operands import ExpertWeights, GroupedWeight, Routing
from engine.kernels.reference import round_to_fp8


def _activation(gate_up: Tensor, limit: float, alpha: float | None = None) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up if alpha is None else gate * (alpha * gate).sigmoid() * (up + 1)


def _linear(x: Tensor, weight: GroupedWeight, group: int, rounds: bool) -> Tensor:
    bias = None if weight.bias is None else weight.bias.view(-1, weight.outputs)[group].to(x.dtype)
    return F.linear(round_to_fp8(x) if rounds else x, weight.read(group).to(x.dtype), bias)


def grouped_gemm(
    x: Tensor,
    weight: GroupedWeight,
    *,
    limit: float | None = None,
    dtype: torch.dtype | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """Multiply each group's matrix by its own columns of `x`, and put the results side by side.

    With a `limit`, take SiLU of each result's first half times its second, both clamped. With
    `add_to`, add to that in place, and return it.
    """
    dtype, rounds = dtype or x.dtype, weight.rounds_inputs(len(x), routed=False)
    parts = [
        _linear(part.to(dtype), weight, group, rounds)
        for group, part in enumerate(x.split(weight.inputs, dim=1))
    ]
    y = torch.cat([part if limit is None else _activation(part, limit) for part in parts], dim=1)
    return y if add_to is None else add_to.add_(y)


def route(logits: Tensor, routing: Routing, token_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return int32 expert ids and float32 weights, each [tokens, top_k]."""
    if routing.scoring == "softmax":
        scores = logits.softmax(dim=1)
    else:
        scores = logits.sigmoid() if routing.scoring == "sigmoid" else F.softplus(logits).sqrt()
    merits = scores if routing.bias is None else scores + routing.bias
    if routing.top_groups < routing.groups:
        merits = merits.unflatten(1, (routing.groups, -1))
        order = merits.topk(2).values.sum(dim=2).argsort(descending=True, stable=True)
        left_out = order.argsort() >= routing.top_groups
        merits = merits.masked_fill(left_out[..., None], -torch.inf).flatten(1)
    if routing.by_token_id is not None:
        chosen = routing.by_token_id[token_ids].long()
    else:
        chosen = merits.topk(routing.top_k).indices
    weights = scores.gather(1, chosen)
    if routing.renormalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return chosen.int(), weights * routing.factor


def fused_experts(
    x: Tensor,
    experts: ExpertWeights,
    chosen: Tensor,
    weights: Tensor,
    add_to: Tensor,
    before_adding: Callable[[], None] = lambda: None,
) -> None:
    """Add to `add_to` the weighted outputs of the chosen experts that this rank holds.

    `before_adding` may wait for another stream to fill `add_to`.
    """
    before_adding()
    total = add_to.float()
    rows_per_expert = -(-chosen.numel() // experts.total)
    rounds = [each.rounds_inputs(rows_per_expert, True) for each in (experts.gate_up, experts.down)]
    for expert in filter(experts.held.__contains__, chosen.unique().tolist()):
        tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
        group = expert - experts.held.start
        gate_up = _linear(x[tokens], experts.gate_up, group, rounds[0])
        activated = _activation(gate_up, experts.limit, experts.alpha)
        out = _linear(activated, experts.down, group, rounds[1])
        total.index_add_(0, tokens, out * weights[tokens, ranks, None])
    add_to.copy_(total)
