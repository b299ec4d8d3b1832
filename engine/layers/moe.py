"""A mixture of experts (MoE) in four stages: route, dispatch, experts and combine."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.batch import PADDING, Batch
from engine.kernels.experts.operands import ExpertWeights, GroupedWeight, Routing
from engine.kernels.operands import Norm
from engine.layers.linear import Linear
from engine.layers.mlp import PROJ_NAMES
from engine.model_loader import WeightLoader
from engine.model_loader.sharding import local_experts
from hardware.distributed.collectives import ProcessGroup

NO_EXPERT = -1


class BroadcastDispatcher:
    """Carries tokens to the experts of the data-parallel peers, and their results back.

    Every token visits every rank once. So no shape depends on the routing, which the host would
    have to wait for, and no token is ever dropped for want of room. `counts` is the number of
    tokens on each rank.
    """

    def __init__(self, peers: ProcessGroup) -> None:
        self.peers = peers

    def dispatch(self, parts: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
        """Send hidden states with their expert ids and weights, and return those of all ranks."""
        # They travel together to save two collectives, and as words, which copy faster than bytes.
        peers, words = self.peers, [part.view(torch.int32) for part in parts]
        sent = torch.cat(words, dim=1).repeat(peers.size, 1)
        arrived = peers.all_to_all(sent, [len(parts[0])] * peers.size, counts)
        pieces = arrived.split([part.shape[1] for part in words], dim=1)
        return [
            piece.clone(memory_format=torch.contiguous_format).view(part.dtype)
            for piece, part in zip(pieces, parts, strict=True)
        ]

    def combine(self, results: Tensor, tokens: int, counts: Sequence[int]) -> Tensor:
        """Return each rank's results, and add up what all give for this rank's `tokens`."""
        returned = self.peers.all_to_all(results, counts, [tokens] * self.peers.size)
        return returned.view(self.peers.size, tokens, results.shape[1]).sum(dim=0)


class MoE:
    """A router (`{prefix}.gate`) and this rank's share of the experts (`{prefix}.experts.N`)."""

    def __init__(
        self,
        loader: WeightLoader,
        prefix: str,
        routing: Routing,
        width: int,
        names: tuple[str, str, str] = PROJ_NAMES,
        limit: float = math.inf,
        usual_bits: int = 8,
    ) -> None:
        hidden, count = loader.config.hidden_size, loader.config.expert_count
        held, dp = local_experts(loader.parallel, count), loader.parallel.dp

        def stack(parts: Sequence[str], outputs: int, inputs: int) -> GroupedWeight:
            owners = {f"{prefix}.experts.{i}.{part}": i for i in range(count) for part in parts}
            weight = Linear(
                loader,
                dict.fromkeys(owners, outputs),
                inputs,
                groups=len(held),
                usual_bits=usual_bits,
                grouped_gemm=True,
                elsewhere={name for name, expert in owners.items() if expert not in held},
            ).method.weight
            assert isinstance(weight, GroupedWeight)
            return weight

        gate = {f"{prefix}.gate": count}
        self.gate = Linear(
            loader,
            gate,
            hidden,
            out_dtype=torch.float32,
            usual_bits=None,
            grouped_gemm=True,
            weight_only=True,
        )
        gate_up, down = stack(names[:2], width, hidden), stack(names[2:], hidden, width)
        self.routing, self.experts = routing, ExpertWeights(gate_up, down, limit, held, count)
        self._kernels, peers = loader.kernels, loader.setup.ranks.data
        self._dispatcher = None if peers is None else BroadcastDispatcher(peers)
        # Each data-parallel peer may send as many tokens as this rank has.
        in_transit = 5 * hidden if dp > 1 else 0
        values = routing.top_k * (hidden + width) + in_transit
        rounded = max(gate_up.rounded_row_bytes, routing.top_k * down.rounded_row_bytes)
        loader.reserve_activations("moe", dp * values, dp * rounded)

    def __call__(
        self, x: Tensor, batch: Batch, norm: Norm | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        """Return what the experts of this rank and of its DP peers give, added to `add_to`."""
        kernels, dispatcher = self._kernels, self._dispatcher
        if norm is not None:
            x = kernels.rms_norm(x, norm)
        out = torch.zeros_like(x) if add_to is None else add_to
        topk_ids, topk_weights = kernels.route(self.gate(x), self.routing, batch.token_ids)
        if dispatcher is None:
            kernels.fused_experts(x, self.experts, topk_ids, topk_weights, out)
            return out
        padding = batch.derive("padding", lambda: (batch.positions == PADDING)[:, None])
        parts = x, topk_ids.masked_fill_(padding, NO_EXPERT), topk_weights
        return out.add_(
            self._exchange(parts, batch.peer_tokens or [len(x)] * dispatcher.peers.size)
        )

    def dummy_forward(self, peer_tokens: Sequence[int]) -> None:
        """Serve the peers' tokens on a data-parallel rank that has none of its own."""
        gate_up, top_k = self.experts.gate_up, self.routing.top_k
        x = gate_up.values.new_empty(0, gate_up.inputs, dtype=self._kernels.dtype)
        topk_ids = x.new_empty(0, top_k, dtype=torch.int32)
        self._exchange((x, topk_ids, topk_ids.view(torch.float32)), peer_tokens)

    def _exchange(self, parts: Sequence[Tensor], counts: Sequence[int]) -> Tensor:
        assert self._dispatcher is not None
        x, topk_ids, topk_weights = self._dispatcher.dispatch(parts, counts)
        results = torch.zeros_like(x)
        self._kernels.fused_experts(x, self.experts, topk_ids, topk_weights, results)
        return self._dispatcher.combine(results, len(parts[0]), counts)
