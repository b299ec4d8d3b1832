"""Reads the config.json of a model that is built like DeepSeek-V3."""

import math
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from engine.kernels.operands import SCALE_GROUP
from engine.model_loader.config import (
    ModelConfig,
    Positive,
    RawConfig,
    RopeConfig,
    Size,
    rope_and_positions,
)

Channels = Annotated[int, Meta(gt=0, multiple_of=2)]


class IndexerConfig(Struct, frozen=True, kw_only=True):
    """The settings of sparse attention, in which a token sees only the rows that score highest."""

    index_n_heads: Size
    index_head_dim: Channels
    index_topk: Size
    interleaved: bool  # Its RoPE pairs neighbouring channels, and not the two halves.
    # A shared layer has no indexer, and sees the rows that the last full one chose.
    indexer_types: tuple[Literal["full", "shared"], ...]


class V3Config(ModelConfig, frozen=True, kw_only=True):
    """The settings under the names that DeepSeek publishes."""

    grouped_gemm: ClassVar[bool] = True

    q_lora_rank: Size | None
    kv_lora_rank: Channels
    qk_nope_head_dim: Channels
    qk_rope_head_dim: Annotated[int, Meta(gt=0, le=SCALE_GROUP, multiple_of=2)]
    v_head_dim: Size
    rope: RopeConfig
    indexer: IndexerConfig | None = None

    intermediate_size: Size
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...]
    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Size
    num_experts_per_tok: Size
    n_group: Size
    topk_group: Size
    norm_topk_prob: bool
    routed_scaling_factor: Positive

    # Only dummy weights go by this. A checkpoint's headers tell the same.
    num_nextn_predict_layers: int = 0

    # Any other value would be a different model.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    def __post_init__(self) -> None:
        group_size, rest = divmod(self.n_routed_experts, self.n_group)
        if rest or group_size < 2 or self.topk_group > self.n_group:
            raise ValueError(
                "n_group must be at least topk_group, and give equal groups of 2 or more experts"
            )
        if self.num_experts_per_tok > self.topk_group * group_size:
            raise ValueError("num_experts_per_tok exceeds the experts of topk_group groups")
        if len(self.mlp_layer_types) != self.num_hidden_layers:
            raise ValueError("mlp_layer_types must have one entry for each layer")
        if indexer := self.indexer:
            types = indexer.indexer_types
            if len(types) != self.num_hidden_layers or types[0] != "full":
                raise ValueError("indexer_types must have one entry for each layer, the first full")
            if self.q_lora_rank is None or indexer.index_head_dim < self.qk_rope_head_dim:
                raise ValueError(
                    "an indexer needs q_lora_rank, and heads of qk_rope_head_dim or more"
                )

    @property
    def softmax_scale(self) -> float:
        """YaRN sharpens attention as it stretches the context."""
        rope, stretch = self.rope, 1.0
        if rope.rope_type != "default" and rope.mscale_all_dim:
            stretch += 0.1 * rope.mscale_all_dim * math.log(max(rope.factor or 1.0, 1.0))
        return stretch**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)

    @property
    def prefers_large_pages(self) -> bool:
        """Hopper loads a whole tile of rows from such a page, unless an indexer chooses them."""
        return self.indexer is None

    @property
    def expert_count(self) -> int:
        return self.n_routed_experts if "sparse" in self.mlp_layer_types else 0

    @property
    def head_groups(self) -> tuple[int, str]:
        return self.num_attention_heads, "attention heads"

    def split_channels(self, tp: int) -> Iterator[tuple[int, int, str]]:
        yield tp, self.num_attention_heads * self.v_head_dim, "attention"
        if "dense" in self.mlp_layer_types:
            yield tp, self.intermediate_size, "MLP"
        if self.expert_count:
            yield tp, self.n_shared_experts * self.moe_intermediate_size, "shared expert"


def parse_v3_config(raw: RawConfig, indexer: RawConfig | None = None) -> V3Config:
    for name in ("attention_bias", "mlp_bias"):
        if raw.get(name):
            raise ValueError(f"{name} must be false")
    if raw.get("rope_interleave") is False:
        raise ValueError("rope_interleave must be true")
    layers, (rope, positions) = raw["num_hidden_layers"], rope_and_positions(raw)
    kinds = raw.get("mlp_layer_types") or [
        "dense" if layer < raw["first_k_dense_replace"] else "sparse" for layer in range(layers)
    ]
    derived = {
        "rope": rope,
        "max_position_embeddings": positions,
        "mlp_layer_types": kinds[:layers],
        "indexer": indexer and raw | indexer,
    }
    return msgspec.convert(raw | derived, V3Config)


def glm_indexer_types(raw: RawConfig) -> list[str]:
    """GLM's configs list them, spell them as letters, or give the period of the full ones."""
    layers = raw["num_hidden_layers"]
    if listed := raw.get("indexer_types") or raw.get("index_topk_pattern"):
        return [{"F": "full", "S": "shared"}.get(kind, kind) for kind in listed[:layers]]
    period, offset = max(1, raw.get("index_topk_freq", 1)), raw.get("index_skip_topk_offset", 2)
    return ["shared" if max(0, i + 1 - offset) % period else "full" for i in range(layers)]
