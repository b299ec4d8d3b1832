"""One layer of DeepSeek-V4. The model and its drafters are made of these."""

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.deepseek_v4.operands import HyperConnection
from engine.kernels.experts.operands import Routing
from engine.layers.kv_layout import LayerCaches
from engine.layers.mlp import W_NAMES, GatedMLP
from engine.layers.moe import MoE
from engine.model_loader import WeightLoader
from engine.models.deepseek_v4.attention import V4Attention
from engine.models.deepseek_v4.config import V4Config
from engine.models.deepseek_v4.residual import Residual
from protocol.errors import ConfigError


class V4Layer:
    """Attention and then experts, each of which reads the residual and adds to it."""

    def __init__(
        self,
        loader: WeightLoader,
        config: V4Config,
        prefix: str,
        attention: V4Attention,
        hashed: bool = False,
    ) -> None:
        self._tp_group, ffn = loader.setup.ranks.tensor, f"{prefix}.ffn"
        hidden, width, limit = config.hidden_size, config.moe_intermediate_size, config.swiglu_limit
        self.hc_attn = hyper_connection(loader, config, f"{prefix}.hc_attn")
        self.attn_norm = loader.norm(f"{prefix}.attn_norm", hidden)
        self.attention = attention
        self.hc_ffn = hyper_connection(loader, config, f"{prefix}.hc_ffn")
        self.ffn_norm = loader.norm(f"{prefix}.ffn_norm", hidden)
        shared = GatedMLP(loader, f"{ffn}.shared_experts", width, W_NAMES, limit=limit)
        routing = _routing(loader, config, f"{ffn}.gate", hashed)
        bits = 4 if config.expert_dtype == "fp4" else 8
        self.moe = MoE(loader, ffn, routing, width, W_NAMES, limit, bits, shared_expert=shared)
        router_bytes = 4 * config.n_routed_experts
        loader.reserve_activations("streams", (config.hc_mult + 2) * hidden, router_bytes)

    def __call__(self, residual: Residual, caches: LayerCaches, batch: Batch) -> None:
        x = residual.block_input(self.hc_attn, self.attn_norm)
        residual.add(self._all_reduce(self.attention(x, caches, batch)))
        x = residual.block_input(self.hc_ffn, self.ffn_norm)
        residual.add(self._all_reduce(self.moe(x, batch)))

    def _all_reduce(self, partial_sum: Tensor) -> Tensor:
        return self._tp_group.all_reduce(partial_sum) if self._tp_group else partial_sum


def hyper_connection(
    loader: WeightLoader, config: V4Config, prefix: str, final: bool = False
) -> HyperConnection:
    streams = config.hc_mult
    rows, kinds = (streams, 1) if final else ((2 + streams) * streams, 3)
    return HyperConnection(
        loader.tensor(f"{prefix}_fn", rows, streams * config.hidden_size, dtype=torch.float32),
        loader.tensor(f"{prefix}_base", rows, dtype=torch.float32),
        loader.tensor(f"{prefix}_scale", kinds, dtype=torch.float32),
        config.hc_sinkhorn_iters,
        config.hc_eps,
    )


def _routing(loader: WeightLoader, config: V4Config, prefix: str, hashed: bool) -> Routing:
    count, top_k = config.n_routed_experts, config.num_experts_per_tok
    routing = Routing(top_k, config.scoring_func, True, config.routed_scaling_factor)
    if not hashed:
        return routing._replace(bias=loader.tensor(f"{prefix}.bias", count, dtype=torch.float32))
    table = loader.tensor(f"{prefix}.tid2eid", config.vocab_size, top_k, dtype=torch.int32)

    def check_table() -> None:
        if table.min() < 0 or table.max() >= count:
            raise ConfigError(f"the tensor {prefix}.tid2eid names an expert that does not exist")

    loader.after_load.append(check_table)
    return routing._replace(by_token_id=table)
