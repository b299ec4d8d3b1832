"""config.json, as DeepSeek publishes it and as transformers saves it."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from engine.kernels.deepseek_v4.operands import SCALE_GROUP
from engine.models.spec import DEEPSEEK_V4, Positive, RopeSpec, Size, read_fp8_block, read_json
from protocol.errors import ConfigError

# Tokens per entry in compressed sparse attention, and in heavily compressed attention.
CSA, HCA = 4, 128
RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": CSA,
    "heavily_compressed_attention": HCA,
}
Channels = Annotated[int, Meta(gt=0, multiple_of=2)]


class V4Spec(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    max_position_embeddings: Size
    rms_norm_eps: Positive = 1e-6

    num_attention_heads: Size
    head_dim: Channels
    qk_rope_head_dim: Channels
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: Size
    compress_ratios: tuple[Literal[0, 4, 128], ...]  # 0 for a layer with only its window
    index_n_heads: Size
    index_head_dim: Channels
    index_topk: Size
    window_rope: RopeSpec
    compress_rope: RopeSpec

    n_routed_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    routed_scaling_factor: Positive
    swiglu_limit: Positive
    hashed: tuple[bool, ...]  # for each layer, whether the token's id picks its experts

    hc_mult: Literal[2, 4]
    hc_sinkhorn_iters: Size
    hc_eps: Positive = 1e-6

    # Only dummy weights go by these three. A checkpoint's tensors tell their own formats.
    fp8_block: tuple[Size, Size] | None
    num_nextn_predict_layers: int = 0
    expert_dtype: Literal["fp4", "fp8"] | None = None

    # Any other value would be a different model.
    num_key_value_heads: Literal[1] = 1
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    hidden_act: Literal["silu"] = "silu"

    def __post_init__(self) -> None:
        rules = {
            "the layer types must have one entry for each layer": (
                len(self.compress_ratios) == len(self.hashed) == self.num_hidden_layers
            ),
            "o_groups must divide num_attention_heads": (
                self.num_attention_heads % self.o_groups == 0
            ),
            "qk_rope_head_dim must be below head_dim, and at most index_head_dim and 64": (
                self.qk_rope_head_dim <= min(self.head_dim - 1, self.index_head_dim, SCALE_GROUP)
            ),
            "num_experts_per_tok must not exceed n_routed_experts": (
                self.num_experts_per_tok <= self.n_routed_experts
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(rule)


def is_deepseek_v4(folder: Path) -> bool:
    raw = read_json(folder / "config.json")
    return raw.get("model_type") == "deepseek_v4" or raw.get("architectures") == [DEEPSEEK_V4]


def read_v4_spec(folder: Path) -> V4Spec:
    path = folder / "config.json"
    try:
        return msgspec.convert(_normalized(read_json(path)), V4Spec)
    except KeyError as error:
        raise ConfigError(f"{path} lacks {error}") from error
    except (ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} is not supported: {error}") from error


def _normalized(raw: dict[str, Any]) -> dict[str, Any]:
    layers = raw["num_hidden_layers"]
    for name in ("tie_word_embeddings", "attention_bias", "mlp_bias"):
        if raw.get(name):
            raise ValueError(f"{name} must be false")
    if not raw.get("compress_rates", {}).items() <= RATIOS.items():
        raise ValueError(f"compress_rates must be {CSA} and {HCA}")
    if kinds := raw.get("layer_types"):
        ratios = [RATIOS.get(kind, kind) for kind in kinds]
    else:
        ratios = raw["compress_ratios"]
    if kinds := raw.get("mlp_layer_types"):
        hashed = [kind == "hash_moe" for kind in kinds]
    else:
        hashed = [layer < raw["num_hash_layers"] for layer in range(layers)]

    ropes = raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    if "compress" not in ropes:
        ropes = {
            "main": {"rope_theta": raw["rope_theta"]},
            "compress": ropes | {"rope_theta": raw["compress_rope_theta"]},
        }

    def rope(given: dict[str, Any]) -> dict[str, Any]:
        if given.get("attention_factor", 1) != 1:
            raise ValueError("RoPE's attention_factor must be 1")
        return {
            "rope_type": given.get("type", "default"),
            "original_max_position_embeddings": raw["max_position_embeddings"],
        } | given

    return (
        raw
        | {
            "compress_ratios": ratios[:layers],  # a further entry is for the drafting head
            "hashed": hashed[:layers],
            "window_rope": rope(ropes["main"]),
            "compress_rope": rope(ropes["compress"]),
            "fp8_block": read_fp8_block(raw.get("quantization_config")),
        }
    )
