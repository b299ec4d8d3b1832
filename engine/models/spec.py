"""Reads a model folder's JSON files. transformers would take seconds to import in each worker."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from protocol.errors import ConfigError

Size = Annotated[int, Meta(gt=0)]
Positive = Annotated[float, Meta(gt=0)]

QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}
QWEN3_MOE = "Qwen3MoeForCausalLM"
# The supported architectures, with what each assumes where config.json is silent.
FAMILIES: dict[str, dict[str, Any]] = {
    "LlamaForCausalLM": {"max_position_embeddings": 2048},
    "MistralForCausalLM": {
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "num_key_value_heads": 8,
    },
    "Qwen2ForCausalLM": QWEN,
    "Qwen3ForCausalLM": QWEN | {"head_dim": 128},
    QWEN3_MOE: QWEN | {"num_key_value_heads": 4},
}
DEEPSEEK_V4 = "DeepseekV4ForCausalLM"  # has a package of its own
SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class RopeSpec(Struct, frozen=True, kw_only=True):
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


class ExpertsSpec(Struct, frozen=True, kw_only=True):
    count: Size
    per_token: Size
    width: Size
    normalize: bool
    layers: tuple[int, ...]  # the others have a plain MLP

    def __post_init__(self) -> None:
        if self.per_token > self.count:
            raise ValueError("num_experts_per_tok exceeds the number of experts")


class ModelSpec(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, Meta(gt=0, multiple_of=4)]
    max_position_embeddings: Size
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    qkv_bias: bool
    attention_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[Size | None, ...]  # for each layer, how many tokens it sees, its own included
    rope: RopeSpec
    experts: ExpertsSpec | None
    fp8_block: tuple[Size, Size] | None  # the weights under one scale, in an FP8 checkpoint


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return content


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    raw = read_json(path)
    try:
        spec = msgspec.convert(_normalized(raw), ModelSpec)
    except KeyError as error:
        raise ConfigError(f"{path} lacks {error}") from error
    except (msgspec.ValidationError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ConfigError(f"{path} is not supported: {error}") from error
    if spec.num_attention_heads % spec.num_key_value_heads:
        raise ConfigError(f"{path}: num_key_value_heads does not divide num_attention_heads")
    if len(spec.windows) != spec.num_hidden_layers:
        raise ConfigError(f"{path}: layer_types does not have one entry for each layer")
    return spec


def _normalized(raw: dict[str, Any]) -> dict[str, Any]:
    if not (raw.get("architectures") or raw.get("model_type")):
        raise KeyError("architectures")
    kind = str(raw.get("model_type")).title().replace("_", "")
    family = (raw.get("architectures") or [f"{kind}ForCausalLM"])[0]
    if family not in FAMILIES:
        known = ", ".join([*FAMILIES, DEEPSEEK_V4])
        raise ConfigError(f"architecture {family} is not supported; use {known}")
    raw = FAMILIES[family] | raw
    heads = raw["num_attention_heads"]
    rope = _rope(raw)
    positions = raw["max_position_embeddings"]
    if rope["rope_type"] == "yarn":
        original = rope["original_max_position_embeddings"]
        rope["factor"] = rope.get("factor") or positions / original
        positions = max(positions, int(original * rope["factor"]))
    llama = family == "LlamaForCausalLM"
    attention_bias = (llama or family.startswith("Qwen3")) and bool(raw.get("attention_bias"))
    return raw | {
        "num_key_value_heads": raw.get("num_key_value_heads") or heads,
        "head_dim": raw.get("head_dim") or raw["hidden_size"] // heads,
        "max_position_embeddings": positions,
        "qkv_bias": family == "Qwen2ForCausalLM" or attention_bias,
        "attention_bias": attention_bias,
        "mlp_bias": llama and bool(raw.get("mlp_bias")),
        "qk_norm": family.startswith("Qwen3"),
        "windows": _windows(family, raw),
        "rope": rope,
        "experts": _experts(raw) if family == QWEN3_MOE else None,
        "fp8_block": read_fp8_block(raw.get("quantization_config")),
    }


def _experts(raw: dict[str, Any]) -> dict[str, Any]:
    step, plain = raw.get("decoder_sparse_step", 1), raw.get("mlp_only_layers") or ()
    return {
        "count": raw.get("num_local_experts") or raw["num_experts"],
        "per_token": raw["num_experts_per_tok"],
        "width": raw["moe_intermediate_size"],
        "normalize": raw.get("norm_topk_prob", False),
        "layers": [i for i in range(step - 1, raw["num_hidden_layers"], step) if i not in plain],
    }


def _rope(raw: dict[str, Any]) -> dict[str, Any]:
    given = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    if given.get("partial_rotary_factor", raw.get("partial_rotary_factor")) not in (None, 1):
        raise ConfigError("a partial_rotary_factor is not supported")
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": raw.get("rope_theta", 10000.0),
        "original_max_position_embeddings": raw["max_position_embeddings"],
    } | given


def _windows(family: str, raw: dict[str, Any]) -> list[int | None]:
    layers = range(raw["num_hidden_layers"])
    qwen = family.startswith("Qwen")
    if family == "LlamaForCausalLM" or (qwen and not raw.get("use_sliding_window")):
        return [None for _ in layers]
    if family == QWEN3_MOE:
        return [raw["sliding_window"] for _ in layers]
    if kinds := raw.get("layer_types"):
        if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
            raise ConfigError(f"layers of type {min(unknown)} are not supported")
        return [None if kind == "full_attention" else raw["sliding_window"] for kind in kinds]
    first = raw.get("max_window_layers", 28) if qwen else 0
    return [raw["sliding_window"] if layer >= first else None for layer in layers]


def read_fp8_block(quantization: dict[str, Any] | None) -> list[int] | None:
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
    """The EOS ids, and the sampling settings that the model's authors recommend."""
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
