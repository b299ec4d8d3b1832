"""Reads DeepSeek-V4's config.json, as DeepSeek publishes it and as transformers saves it."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

import msgspec
from msgspec import Meta

from engine.kernels.operands import SCALE_GROUP
from engine.model_loader.config import (
    ModelConfig,
    Positive,
    RawConfig,
    RopeConfig,
    Size,
    rope_settings,
)

# This many tokens make one entry in compressed sparse attention (CSA), and in heavily compressed
# attention (HCA).
CSA, HCA = 4, 128
RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": CSA,
    "heavily_compressed_attention": HCA,
}
Channels = Annotated[int, Meta(gt=0, multiple_of=2)]


class V4Config(ModelConfig, frozen=True, kw_only=True):
    """DeepSeek-V4's settings, mostly under the names that DeepSeek publishes."""

    grouped_gemm: ClassVar[bool] = True
    scale_suffix: ClassVar[str] = "scale"

    head_dim: Channels
    qk_rope_head_dim: Channels
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: Size
    compress_ratios: tuple[Literal[0, 4, 128], ...]  # A layer with 0 has only its sliding window.
    index_n_heads: Size
    index_head_dim: Channels
    index_topk: Size
    window_rope: RopeConfig
    compress_rope: RopeConfig  # A layer that compresses uses this one, for its window too.

    n_routed_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    routed_scaling_factor: Positive
    swiglu_limit: Positive
    hashed: tuple[bool, ...]  # In a hashed layer, the token's id picks its experts.

    hc_mult: Literal[2, 4]
    hc_sinkhorn_iters: Size
    hc_eps: Positive = 1e-6

    dspark_block_size: int = 0
    dspark_noise_token_id: int = -1
    dspark_target_layer_ids: tuple[int, ...] = ()
    dspark_markov_rank: int = 0

    # Only dummy weights go by these three and `fp8_block`. A checkpoint's headers tell the same.
    num_nextn_predict_layers: int = 0  # It says 1 even for DSpark's three layers.
    drafter_layers: int = 0
    expert_dtype: Literal["fp4", "fp8"] | None = None

    # Any other value would be a different model.
    num_key_value_heads: Literal[1] = 1
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"

    def __post_init__(self) -> None:
        if not len(self.compress_ratios) == len(self.hashed) == self.num_hidden_layers:
            raise ValueError("the layer types must have one entry for each layer")
        if self.num_attention_heads % self.o_groups:
            raise ValueError("o_groups must divide num_attention_heads")
        if self.qk_rope_head_dim > min(self.head_dim - 1, self.index_head_dim, SCALE_GROUP):
            raise ValueError(
                "qk_rope_head_dim must be below head_dim, and at most index_head_dim and 64"
            )
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError("num_experts_per_tok must not exceed n_routed_experts")

    @property
    def expert_count(self) -> int:
        return self.n_routed_experts

    @property
    def head_groups(self) -> tuple[int, str]:
        return self.o_groups, "output groups"

    def split_channels(self, tp: int) -> Iterator[tuple[int, int, str]]:
        groups = self.o_groups
        yield (
            max(1, tp // groups),
            self.num_attention_heads * self.head_dim // groups,
            "output group",
        )
        yield min(tp, groups), groups * self.o_lora_rank, "attention output"
        yield tp, self.moe_intermediate_size, "shared expert"


def parse_v4_config(raw: RawConfig) -> V4Config:
    layers = raw["num_hidden_layers"]
    for name in ("tie_word_embeddings", "attention_bias", "mlp_bias"):
        if raw.get(name):
            raise ValueError(f"{name} must be false")
    if not raw.get("compress_rates", {}).items() <= RATIOS.items():
        raise ValueError(f"compress_rates must be {CSA} and {HCA}")
    ratios = [RATIOS.get(kind, kind) for kind in raw.get("layer_types") or ()]
    hashed = [kind == "hash_moe" for kind in raw.get("mlp_layer_types") or ()]
    ropes = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    if "compress" not in ropes:
        ropes = {
            "main": {"rope_theta": raw["rope_theta"]},
            "compress": ropes | {"rope_theta": raw["compress_rope_theta"]},
        }

    def rope(given: RawConfig) -> RawConfig:
        if given.get("attention_factor", 1) != 1:
            raise ValueError("RoPE's attention_factor must be 1")
        return rope_settings(raw, given) | {"attention_factor": 1}

    derived = {
        "tie_word_embeddings": False,
        "compress_ratios": (ratios or raw["compress_ratios"])[:layers],
        "drafter_layers": len((ratios or raw["compress_ratios"])[layers:]),
        "hashed": hashed[:layers] or [layer < raw["num_hash_layers"] for layer in range(layers)],
        "window_rope": rope(ropes["main"]),
        "compress_rope": rope(ropes["compress"]),
    }
    return msgspec.convert(raw | derived, V4Config)
