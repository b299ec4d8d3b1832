"""A mixture of experts (MoE) in four stages: route, dispatch, experts and combine."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.batch import PADDING, Batch
from engine.kernels.experts.operands import ExpertWeights, GroupedWeight, Routing
from engine.kernels.operands import Norm
from engine.layers.dispatch import (
    NO_EXPERT,
    BroadcastDispatcher,
    Dispatcher,
    RoutedDispatcher,
    RoutedTokens,
)
from engine.layers.linear import Linear
from engine.layers.mlp import PROJ_NAMES, GatedMLP
from engine.model_loader import WeightLoader
from engine.model_loader.sharding import experts_of_peers, local_experts


def stack_experts(
    loader: WeightLoader,
    prefix: str,
    parts: Sequence[str],
    outputs: int,
    inputs: int,
    usual_bits: int = 8,
    bias: bool = False,
) -> GroupedWeight:
    """Stack the linear layers `{prefix}.experts.N.{part}` of the experts that this rank holds."""
    count = loader.config.expert_count
    held = local_experts(loader.parallel, count)
    owners = {f"{prefix}.experts.{i}.{part}": i for i in range(count) for part in parts}
    weight = Linear(
        loader,
        dict.fromkeys(owners, outputs),
        inputs,
        bias=bias,
        groups=len(held),
        usual_bits=usual_bits,
        grouped_gemm=True,
        elsewhere={name for name, expert in owners.items() if expert not in held},
    ).method.weight
    assert isinstance(weight, GroupedWeight)
    return weight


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
        *,
        router: str = "gate",
        router_bias: bool = False,
        experts: ExpertWeights | None = None,
        shared_expert: GatedMLP | None = None,
    ) -> None:
        """A model whose checkpoints store them in another way brings its own `experts`."""
        hidden, count = loader.config.hidden_size, loader.config.expert_count
        held, dp = local_experts(loader.parallel, count), loader.parallel.dp
        gate = {f"{prefix}.{router}": count}
        self.gate = Linear(
            loader,
            gate,
            hidden,
            bias=router_bias,
            out_dtype=torch.float32,
            usual_bits=None,
            grouped_gemm=True,
            weight_only=True,
        )
        if experts is None:
            gate_up = stack_experts(loader, prefix, names[:2], width, hidden, usual_bits)
            down = stack_experts(loader, prefix, names[2:], hidden, width, usual_bits)
            experts = ExpertWeights(gate_up, down, limit, held, count)
        self.routing, self.experts, gate_up, down = routing, experts, experts.gate_up, experts.down
        self.shared_expert = shared_expert
        self._kernels, self._peers = loader.kernels, loader.setup.ranks.data
        self._routed = loader.setup.kernels["dispatch"] == "routed"
        ranges = [(each.start, each.stop) for each in experts_of_peers(loader.parallel, count)]
        self._held_by_peers = torch.tensor(ranges, device=gate_up.values.device)

        def agree_on_rounding() -> None:
            """Each rank saw only its own experts' scales, but all must send tokens in one form."""
            gate_up.suits_fp8_inputs = bool(loader.setup.ranks.least(gate_up.suits_fp8_inputs))

        if self._peers and gate_up.input_dtype:
            loader.after_load.append(agree_on_rounding)
        # Each data-parallel peer may send as many tokens as this rank has.
        in_transit = 5 * hidden if dp > 1 else 0
        values = routing.top_k * (hidden + width) + in_transit
        rounded = max(gate_up.rounded_row_bytes, routing.top_k * down.rounded_row_bytes)
        loader.reserve_activations("moe", dp * values, dp * rounded)

    def __call__(
        self, x: Tensor, batch: Batch, norm: Norm | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        """Return `add_to` plus the shared expert, and the experts of this rank and its DP peers."""
        kernels = self._kernels
        if norm is not None:
            x = kernels.rms_norm(x, norm)
        if self.shared_expert is None:
            out = torch.zeros_like(x) if add_to is None else add_to
        else:
            with batch.on_aux_stream():
                out = self.shared_expert(x, batch, add_to=add_to)
        topk_ids, topk_weights = kernels.route(self.gate(x), self.routing, batch.token_ids)
        if self._peers is None:
            kernels.fused_experts(
                x, self.experts, topk_ids, topk_weights, out, batch.join_aux_stream
            )
            return out
        padding = batch.derive("padding", lambda: (batch.positions == PADDING)[:, None])
        topk_ids.masked_fill_(padding, NO_EXPERT)

        def exchange(batch: Batch, *parts: Tensor) -> Tensor:
            return self._exchange(RoutedTokens(*parts), batch.peer_tokens)

        routed = batch.outside_graphs(exchange, x, topk_ids, topk_weights)
        batch.join_aux_stream()
        return out.add_(routed)

    def dummy_forward(self, peer_tokens: Sequence[int]) -> None:
        """Serve the peers' tokens on a data-parallel rank that has none of its own."""
        gate_up, top_k = self.experts.gate_up, self.routing.top_k
        x = gate_up.values.new_empty(0, gate_up.inputs, dtype=self._kernels.dtype)
        topk_ids = x.new_empty(0, top_k, dtype=torch.int32)
        self._exchange(RoutedTokens(x, topk_ids, topk_ids.view(torch.float32)), peer_tokens)

    def _exchange(self, tokens: RoutedTokens, peer_tokens: Sequence[int]) -> Tensor:
        dispatcher = self._dispatcher(len(tokens.x), peer_tokens)
        x, topk_ids, topk_weights = dispatcher.dispatch(tokens)
        results = torch.zeros_like(x)
        self._kernels.fused_experts(x, self.experts, topk_ids, topk_weights, results)
        return dispatcher.combine(results)

    def _dispatcher(self, tokens: int, peer_tokens: Sequence[int]) -> Dispatcher:
        """Choose as every peer does. Only graphs and the warm-up have no `peer_tokens`."""
        peers, experts = self._peers, self.experts
        assert peers is not None
        if not (peer_tokens and self._routed):
            return BroadcastDispatcher(peers, peer_tokens or [tokens] * peers.size)
        rows_per_expert = math.ceil(sum(peer_tokens) * self.routing.top_k / experts.total)
        in_fp8 = experts.gate_up.rounds_inputs(rows_per_expert, routed=True)
        return RoutedDispatcher(peers, peer_tokens, self._held_by_peers, in_fp8)
