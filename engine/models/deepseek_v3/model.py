"""DeepSeek-V3 and the models that are built like it. Each layer computes

hidden += attention(norm(hidden))
hidden += mlp(norm(hidden)), or shared_experts(norm(hidden)) + moe(norm(hidden))
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.experts.operands import Routing
from engine.kernels.operands import RowFormat
from engine.layers.embedding import Vocabulary
from engine.layers.kv_layout import KVLayout, LayerCaches
from engine.layers.linear import Linear
from engine.layers.mlp import GatedMLP
from engine.layers.moe import MoE
from engine.layers.residual import add_block
from engine.layers.rotary import RotaryEmbedding
from engine.model_loader import WeightLoader
from engine.model_loader.config import ModelConfig, RawConfig
from engine.models import Model
from engine.models.deepseek_v3.attention import LatentAttention
from engine.models.deepseek_v3.config import V3Config, glm_indexer_types, parse_v3_config
from engine.models.mtp import MTPModule

DRAFTING = "drafting_"  # The MTP module's KV groups have this before their names.


class DeepseekV3(Model):
    """Also R1 and Kimi-K2, which differ only in their sizes."""

    config: V3Config

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        assert isinstance(loader.config, V3Config)
        config = self.config = loader.config
        self.rotary = RotaryEmbedding(config.rope, config.qk_rope_head_dim, loader.device)
        self.vocabulary = Vocabulary(loader, "model.embed_tokens.weight", "lm_head.weight")
        types = config.indexer.indexer_types if config.indexer else ()
        indexing = [index for index, kind in enumerate(types) if kind == "full"]
        self.layers = [
            V3Layer(loader, self, index, kind == "sparse", index in indexing)
            for index, kind in enumerate(config.mlp_layer_types)
        ]
        self.moe_layers = [layer.mlp for layer in self.layers if isinstance(layer.mlp, MoE)]
        self.final_norm = loader.norm("model.norm", config.hidden_size)

        count, has_mtp = len(self.layers), _has_mtp(loader, config)
        self.kv_layout = KVLayout(count + has_mtp)
        self._add_kv_groups(loader, "", range(count), indexing)
        if has_mtp:
            self._add_kv_groups(loader, DRAFTING, [count], [count])
            self.drafter = V3MTP(loader, self)

    @classmethod
    def parse_config(cls, raw: RawConfig) -> V3Config:
        return parse_v3_config(raw)

    @staticmethod
    def weight_name(stored_name: str, config: ModelConfig, with_drafter: bool) -> str | None:
        """The MTP module is stored as one more layer, with copies of the embedding and LM head."""
        mtp = f"model.layers.{config.num_hidden_layers}."
        unread = (f"{mtp}embed_tokens.", f"{mtp}shared_head.head.") if with_drafter else mtp
        if stored_name.startswith(unread):
            return None
        return Model.weight_name(stored_name, config, with_drafter)

    def forward(self, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        hidden, chosen = self.vocabulary.embed(batch.token_ids), None
        # The layout may have one more layer, which is the MTP module's.
        for layer, caches in zip(self.layers, self.kv_layout.views(pages), strict=False):
            chosen = layer(hidden, caches, chosen, batch)
        hidden = self.kernels.rms_norm(hidden, self.final_norm)
        if self.drafter:
            batch.aux_hidden_states.append(hidden)
        return batch.select(hidden)

    def _add_kv_groups(
        self, loader: WeightLoader, prefix: str, layers: Sequence[int], indexing: Sequence[int]
    ) -> None:
        config, dtype, rope = self.config, loader.kv_dtype, self.config.qk_rope_head_dim
        groups = {"latent": (layers, RowFormat(config.kv_lora_rank + rope, dtype, fine=rope))}
        if config.indexer:
            groups["indexer"] = indexing, RowFormat(config.indexer.index_head_dim, dtype, 0, True)
        for name, (members, form) in groups.items():
            self.kv_layout.add_group(
                members,
                form,
                name=prefix + name,
                heads=1,
                parts=1,
                rows_per_page=loader.setup.config.block_size,
                looks_ahead=prefix == DRAFTING,
            )


class DeepseekV32(DeepseekV3):
    """V3 with an indexer in every layer."""

    @classmethod
    def parse_config(cls, raw: RawConfig) -> V3Config:
        types = ["full"] * raw["num_hidden_layers"]
        return parse_v3_config(raw, {"interleaved": False, "indexer_types": types})


class GlmMoeDsa(DeepseekV3):
    """GLM-5, in which a layer may reuse the choice of an earlier one's indexer."""

    @classmethod
    def parse_config(cls, raw: RawConfig) -> V3Config:
        interleaved, types = raw.get("indexer_rope_interleave", True), glm_indexer_types(raw)
        return parse_v3_config(raw, {"interleaved": interleaved, "indexer_types": types})


class KimiK25(DeepseekV3):
    """The text model of Kimi-K2.5. Its vision tower is not read."""

    @classmethod
    def parse_config(cls, raw: RawConfig) -> V3Config:
        return parse_v3_config(raw["text_config"] | raw)

    @staticmethod
    def weight_name(stored_name: str, config: ModelConfig, with_drafter: bool) -> str | None:
        if stored_name.removeprefix("model.").startswith(("vision_tower.", "mm_projector.")):
            return None
        # transformers saves the layers as blocks.
        name = stored_name.removeprefix("language_model.").replace(".blocks.", ".layers.")
        return DeepseekV3.weight_name(name, config, with_drafter)


class V3Layer:
    """Attention and then a feed-forward block, which update the hidden states in place."""

    def __init__(
        self, loader: WeightLoader, model: DeepseekV3, index: int, sparse: bool, indexes: bool
    ) -> None:
        config, prefix = model.config, f"model.layers.{index}"
        self._rms_norm, self._tp_group = model.kernels.rms_norm, model.tp_group
        self._rotary = model.rotary
        self.attention_norm = loader.norm(f"{prefix}.input_layernorm", config.hidden_size)
        self.attention = LatentAttention(loader, config, f"{prefix}.self_attn", indexes)
        self.mlp_norm = loader.norm(f"{prefix}.post_attention_layernorm", config.hidden_size)
        mlp, width = f"{prefix}.mlp", config.moe_intermediate_size
        self.mlp: GatedMLP | MoE
        if sparse:
            routing = _routing(loader, config, f"{mlp}.gate")
            shared = GatedMLP(loader, f"{mlp}.shared_experts", config.n_shared_experts * width)
            self.mlp = MoE(loader, mlp, routing, width, shared_expert=shared)
        else:
            self.mlp = GatedMLP(loader, mlp, config.intermediate_size)

    def __call__(
        self, hidden: Tensor, caches: LayerCaches, chosen: Tensor | None, batch: Batch
    ) -> Tensor | None:
        """Return the rows that each token attended to, if an indexer chose them."""
        x, rotation = self._rms_norm(hidden, self.attention_norm), self._rotary.cached(batch)
        attended, chosen = self.attention(
            x, rotation, caches["latent"], caches.get("indexer"), chosen, batch
        )
        add_block(self._tp_group, hidden, self.attention.o_proj, attended)
        x = self._rms_norm(hidden, self.mlp_norm)
        add_block(self._tp_group, hidden, self.mlp, x, batch)
        return chosen


class V3MTP(MTPModule):
    """One more layer. A token's state is its final, normalized hidden state."""

    def __init__(self, loader: WeightLoader, model: DeepseekV3) -> None:
        config, index = model.config, len(model.layers)
        hidden, prefix = config.hidden_size, f"model.layers.{index}"
        self._vocabulary, self._kv_layout = model.vocabulary, model.kv_layout
        self._rms_norm = model.kernels.rms_norm
        self.enorm = loader.norm(f"{prefix}.enorm", hidden)
        self.hnorm = loader.norm(f"{prefix}.hnorm", hidden)
        self.eh_proj = Linear(loader, {f"{prefix}.eh_proj": hidden}, 2 * hidden, usual_bits=None)
        self.layer = V3Layer(loader, model, index, sparse=True, indexes=bool(config.indexer))
        self.final_norm = loader.norm(f"{prefix}.shared_head.norm", hidden)
        assert isinstance(self.layer.mlp, MoE)
        loader.reserve_activations("drafter", 6 * hidden)
        super().__init__(loader, self.layer.mlp, hidden)

    def forward(self, previous: Tensor, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        embedded = self._rms_norm(self._vocabulary.embed(batch.token_ids), self.enorm)
        hidden = self.eh_proj(torch.cat([embedded, self._rms_norm(previous, self.hnorm)], dim=1))
        own = self._kv_layout.views(pages)[-1]
        self.layer(hidden, {name.removeprefix(DRAFTING): own[name] for name in own}, None, batch)
        return self._rms_norm(hidden, self.final_norm)

    def logits(self, states: Tensor) -> Tensor:
        return self._vocabulary.logits(states)


def _routing(loader: WeightLoader, config: V3Config, prefix: str) -> Routing:
    name = f"{prefix}.e_score_correction_bias"
    return Routing(
        config.num_experts_per_tok,
        config.scoring_func,
        config.norm_topk_prob,
        config.routed_scaling_factor,
        bias=loader.tensor(name, config.n_routed_experts, dtype=torch.float32),
        groups=config.n_group,
        top_groups=config.topk_group,
    )


def _has_mtp(loader: WeightLoader, config: V3Config) -> bool:
    """`weight_name` hides the module's tensors unless a drafter is wanted."""
    if loader.setup.config.load_format == "dummy":
        return loader.setup.wants_drafter and config.num_nextn_predict_layers > 0
    return f"model.layers.{config.num_hidden_layers}.eh_proj.weight" in loader.source.names
