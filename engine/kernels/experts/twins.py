"""The experts' kernels in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.experts.operands import Experts, Gate, Matrices


def _activation(gate_up: Tensor, limit: float) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def product(
    x: Tensor, matrices: Matrices, *, limit: float | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Each group's matrix times its own share of the columns of `x`, side by side.

    With a `limit`, SiLU of each result's first half times its second, both clamped.
    """
    dtype = dtype or x.dtype
    parts = [
        F.linear(part.to(dtype), matrices.read(group).to(dtype))
        for group, part in enumerate(x.split(matrices.inputs, dim=1))
    ]
    return torch.cat([part if limit is None else _activation(part, limit) for part in parts], dim=1)


def route(logits: Tensor, gate: Gate, token_ids: Tensor) -> tuple[Tensor, Tensor]:
    """int32 experts and float32 weights, each [tokens, per_token]."""
    scores = logits.softmax(dim=1) if gate.softmax else F.softplus(logits).sqrt()
    if gate.by_token_id is not None:
        chosen = gate.by_token_id[token_ids].long()
    else:
        chosen = (scores if gate.bias is None else scores + gate.bias).topk(gate.per_token).indices
    weights = scores.gather(1, chosen)
    if gate.normalize:
        weights = weights / (weights.sum(dim=1, keepdim=True) + 1e-20)
    return chosen.int(), weights * gate.factor


def add_chosen(
    x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor, add_to: Tensor
) -> None:
    """Adds the share of the experts that are held."""
    total = add_to.float()
    for expert in filter(experts.held.__contains__, chosen.unique().tolist()):
        tokens, ranks = (chosen == expert).nonzero(as_tuple=True)
        group = expert - experts.first
        gate_up = F.linear(x[tokens], experts.gate_up.read(group).to(x.dtype))
        out = F.linear(_activation(gate_up, experts.limit), experts.down.read(group).to(x.dtype))
        total.index_add_(0, tokens, out * weights[tokens, ranks, None])
    add_to.copy_(total)
