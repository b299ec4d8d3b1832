"""DeepSeek-V4 and its multi-token prediction (MTP) module."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.deepseek_v4 import V4Kernels
from engine.kernels.deepseek_v4.operands import HyperConnection
from engine.kernels.experts.operands import Routing
from engine.layers.embedding import Vocabulary
from engine.layers.kv_layout import LayerCaches
from engine.layers.linear import Linear
from engine.layers.mlp import W_NAMES, GatedMLP
from engine.layers.moe import MoE
from engine.layers.rotary import RotaryEmbedding
from engine.model_loader import WeightLoader
from engine.model_loader.config import RawConfig
from engine.models import Model
from engine.models.deepseek_v4.attention import V4Attention
from engine.models.deepseek_v4.config import V4Config, parse_v4_config
from engine.models.deepseek_v4.kv_layout import MTP_WINDOW, v4_kv_layout
from engine.models.deepseek_v4.residual import Residual
from protocol.errors import ConfigError

MTP = "mtp.0"
# The MTP module shares the model's embedding and LM head, so its copies of them are not read.
SHARED_WITH_MTP = (f"{MTP}.emb", f"{MTP}.head.")
# transformers saves some tensors under other names than DeepSeek, whose names the layers use.
OFFICIAL_NAMES = {
    "embed_tokens.": "embed.",
    "lm_head.": "head.",
    "hc_head.hc_": "hc_head_",
    ".attn.norm.": ".attn.kv_norm.",
    ".weight_scale_inv": ".scale",
}


class DeepseekV4(Model):
    """Flash and Pro, which differ only in their sizes."""

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        assert isinstance(loader.config, V4Config)
        config = self.config = loader.config
        self.v4_kernels, mtp = V4Kernels(loader.setup), _has_mtp(loader, config)
        self.kv_layout = v4_kv_layout(config, loader.kv_dtype, mtp)
        self.window_rotary, self.compress_rotary = (
            RotaryEmbedding(rope, config.qk_rope_head_dim, loader.device)
            for rope in (config.window_rope, config.compress_rope)
        )
        self.vocabulary = Vocabulary(loader, "embed.weight", "head.weight")
        self.layers = [
            V4Layer(loader, self, f"layers.{index}", ratio, config.hashed[index])
            for index, ratio in enumerate(config.compress_ratios)
        ]
        self.moe_layers = [layer.moe for layer in self.layers]
        self.hc_head = _hyper_connection(loader, config, "hc_head", final=True)
        self.final_norm = loader.norm("norm", config.hidden_size)
        self.drafter = MTPModule(loader, self) if mtp else None

    @classmethod
    def parse_config(cls, raw: RawConfig) -> V4Config:
        return parse_v4_config(raw)

    @staticmethod
    def weight_name(stored_name: str, speculates: bool) -> str | None:
        name = stored_name.removeprefix("model.")
        for saved, official in OFFICIAL_NAMES.items():
            name = name.replace(saved, official)
        return None if name.startswith(SHARED_WITH_MTP if speculates else "mtp.") else name

    def forward(self, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        streams = self.vocabulary.embed(batch.token_ids)[:, None].repeat(1, self.config.hc_mult, 1)
        residual = Residual(self.v4_kernels, streams)
        # The layout may have one more layer, which is the MTP module's.
        for layer, caches in zip(self.layers, self.kv_layout.views(pages), strict=False):
            layer(residual, caches, batch)
        streams = residual.streams()
        if self.drafter:
            batch.mtp_inputs.append(streams)
        streams = batch.select(streams)
        if len(streams) == 0:
            return streams[:, 0]
        return self.v4_kernels.hc_pre(streams, self.hc_head, self.final_norm)[0]


class V4Layer:
    """Attention and then experts, each of which reads the residual and adds to it."""

    def __init__(
        self, loader: WeightLoader, model: DeepseekV4, prefix: str, ratio: int, hashed: bool
    ) -> None:
        config, self._tp_group = model.config, model.tp_group
        hidden, width, limit = config.hidden_size, config.moe_intermediate_size, config.swiglu_limit
        rotary, ffn = model.compress_rotary if ratio else model.window_rotary, f"{prefix}.ffn"
        self.hc_attn = _hyper_connection(loader, config, f"{prefix}.hc_attn")
        self.attn_norm = loader.norm(f"{prefix}.attn_norm", hidden)
        self.attention = V4Attention(loader, config, f"{prefix}.attn", ratio, rotary)
        self.hc_ffn = _hyper_connection(loader, config, f"{prefix}.hc_ffn")
        self.ffn_norm = loader.norm(f"{prefix}.ffn_norm", hidden)
        self.shared_expert = GatedMLP(loader, f"{ffn}.shared_experts", width, W_NAMES, limit=limit)
        routing = _routing(loader, config, f"{ffn}.gate", hashed)
        bits = 4 if config.expert_dtype == "fp4" else 8
        self.moe = MoE(loader, ffn, routing, width, W_NAMES, limit, bits)
        router_bytes = 4 * config.n_routed_experts
        loader.reserve_activations("streams", (config.hc_mult + 2) * hidden, router_bytes)

    def __call__(self, residual: Residual, caches: LayerCaches, batch: Batch) -> None:
        x = residual.block_input(self.hc_attn, self.attn_norm)
        residual.add(self._all_reduce(self.attention(x, caches, batch)))
        x = residual.block_input(self.hc_ffn, self.ffn_norm)
        residual.add(self._all_reduce(self.moe(x, batch, add_to=self.shared_expert(x, batch))))

    def _all_reduce(self, partial_sum: Tensor) -> Tensor:
        return self._tp_group.all_reduce(partial_sum) if self._tp_group else partial_sum


class MTPModule:
    """The `Drafter`. From a token's streams and the next token, it predicts the one after that."""

    def __init__(self, loader: WeightLoader, model: DeepseekV4) -> None:
        self._vocabulary, self._kv_layout = model.vocabulary, model.kv_layout
        self._kernels, hidden = model.v4_kernels, model.config.hidden_size
        self.enorm = loader.norm(f"{MTP}.enorm", hidden)
        self.e_proj = Linear(loader, {f"{MTP}.e_proj": hidden}, hidden)
        self.hnorm = loader.norm(f"{MTP}.hnorm", hidden)
        self.h_proj = Linear(loader, {f"{MTP}.h_proj": hidden}, hidden)
        self.layer = V4Layer(loader, model, MTP, ratio=0, hashed=False)
        self.hc_head = _hyper_connection(loader, model.config, f"{MTP}.hc_head", final=True)
        self.final_norm = loader.norm(f"{MTP}.norm", hidden)

    def follow(self, batch: Batch, following: Tensor, pages: Sequence[Tensor]) -> Tensor:
        return self.extend(batch.mtp_inputs[0], replace(batch, token_ids=following), pages)

    def extend(self, state: Tensor, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        embedded = self._vocabulary.embed(batch.token_ids)
        streams = self.h_proj(state.flatten(0, 1), self.hnorm).view(state.shape)
        streams += self.e_proj(embedded, self.enorm)[:, None]
        residual = Residual(self._kernels, streams)
        self.layer(residual, {"window": self._kv_layout.views(pages)[-1][MTP_WINDOW]}, batch)
        return residual.streams()

    def logits(self, state: Tensor) -> Tensor:
        hidden, _ = self._kernels.hc_pre(state, self.hc_head, self.final_norm)
        return self._vocabulary.logits(hidden)

    def dummy_forward(self, peer_tokens: Sequence[int]) -> None:
        self.layer.moe.dummy_forward(peer_tokens)


def _hyper_connection(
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


def _has_mtp(loader: WeightLoader, config: V4Config) -> bool:
    """Say whether to build the MTP module. `weight_name` hides `mtp.*` unless we speculate."""
    if loader.setup.config.load_format == "dummy":
        return loader.setup.speculative_tokens > 0 and config.num_nextn_predict_layers > 0
    names = [name for name in loader.source.names if name.startswith("mtp.")]
    if names and f"{MTP}.e_proj.weight" not in names:
        stages = sorted({".".join(name.split(".")[:2]) for name in names})
        raise ConfigError(
            f"--speculative-tokens cannot use the checkpoint in {loader.setup.config.folder}: its "
            f"drafter ({', '.join(stages)}) lacks {MTP}.e_proj, so it is not the multi-token "
            "prediction head. Flash-0731 and later ship DSpark there, which is not supported"
        )
    return bool(names)
