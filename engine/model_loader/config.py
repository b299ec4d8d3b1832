"""Reads a model's config.json. transformers would take seconds to import in each worker."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from engine.model_loader.formats import Format, Rule
from protocol.errors import ConfigError

Size = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]
RawConfig = dict[str, Any]

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class RopeConfig(Struct, frozen=True, kw_only=True):
    """The settings of a rotary embedding, under transformers' names."""

    rope_type: str = "default"
    rope_theta: Positive = 10000.0
    factor: Positive | None = None
    original_max_position_embeddings: Size
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        if self.rope_type not in ROPE_TYPES:
            raise ValueError(
                f"RoPE scaling {self.rope_type!r} is not supported; use {', '.join(ROPE_TYPES[1:])}"
            )


class ModelConfig(Struct, frozen=True, kw_only=True):
    """What the loader and the shared layers need to know of any model. Each design extends it."""

    # If this is true, every linear layer runs on the grouped GEMM, which takes any weight format.
    grouped_gemm: ClassVar[bool] = False
    # This follows a linear layer's name in the name of its quantization scales.
    scale_suffix: ClassVar[str] = "weight_scale_inv"

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    quantization_rules: tuple[Rule, ...]
    fp8_block: tuple[Size, Size] | None  # This is set if all that is quantized has such FP8 blocks.

    @property
    def formats(self) -> set[Format]:
        return {rule.format for rule in self.quantization_rules if rule.format}

    @property
    def prefers_large_pages(self) -> bool:
        """Whether attention is faster with large pages, which are then the default."""
        return False

    @property
    def expert_count(self) -> int:
        """The number of routed experts in an MoE layer, or 0 for a dense model."""
        raise NotImplementedError

    @property
    def head_groups(self) -> tuple[int, str]:
        """The number and name of the groups of heads, which TP ranks divide or replicate."""
        raise NotImplementedError

    def split_channels(self, tp: int) -> Iterator[tuple[int, int, str]]:
        """Yield (ranks, channels, name) for each input of a linear layer that TP divides."""
        raise NotImplementedError


def rope_settings(raw: RawConfig, given: RawConfig) -> RawConfig:
    """Complete the RoPE settings `given` from the older places where config.json may have them."""
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": raw.get("rope_theta", 10000.0),
        "original_max_position_embeddings": raw["max_position_embeddings"],
    } | given


def rope_and_positions(raw: RawConfig) -> tuple[RawConfig, int]:
    """Return the settings of a model's only RoPE, and the positions that it reaches."""
    positions = raw["max_position_embeddings"]
    rope = rope_settings(raw, raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    if rope.get("partial_rotary_factor", raw.get("partial_rotary_factor")) not in (None, 1):
        raise ConfigError("a partial_rotary_factor is not supported")
    if rope["rope_type"] == "yarn":
        original = rope["original_max_position_embeddings"]
        rope["factor"] = rope.get("factor") or positions / original
        positions = max(positions, int(original * rope["factor"]))
    return rope, positions
