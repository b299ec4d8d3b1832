"""Reads a model folder's JSON files. transformers would take seconds to import in each worker."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from protocol.errors import ConfigError

Size = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]
RawConfig = dict[str, Any]

SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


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
    fp8_block: tuple[Size, Size] | None  # An FP8 checkpoint has one scale for each such block.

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


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return content


def rope_settings(raw: RawConfig, given: RawConfig) -> RawConfig:
    """Complete the RoPE settings `given` from the older places where config.json may have them."""
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": raw.get("rope_theta", 10000.0),
        "original_max_position_embeddings": raw["max_position_embeddings"],
    } | given


def read_fp8_block(quantization: RawConfig | None) -> list[int] | None:
    if not quantization:
        return None
    method, block = quantization.get("quant_method"), quantization.get("weight_block_size")
    if method != "fp8" or block != [128, 128]:
        raise ConfigError(
            f"this checkpoint's quantization ({method}, blocks of {block}) is not supported; "
            "only fp8 in blocks of [128, 128] is"
        )
    return block


def read_generation(folder: Path) -> tuple[tuple[int, ...], dict[str, float]]:
    """Return the EOS ids, and the sampling settings that the model's authors recommend."""
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    eos = generation.get("eos_token_id")
    if eos is None:
        eos = read_json(folder / "config.json").get("eos_token_id")
    given = {key: generation[key] for key in SAMPLING_DEFAULTS if generation.get(key) is not None}
    try:
        ids = msgspec.convert([eos] if isinstance(eos, int) else eos or [], tuple[int, ...])
        return ids, msgspec.convert(given, dict[str, float])
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path} is not supported: {error}") from error
