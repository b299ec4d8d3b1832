"""Llama and Mistral."""

from typing import ClassVar

from engine.model_loader.config import RawConfig
from engine.models.decoder import Decoder, sliding_windows


class Llama(Decoder):
    """The plain decoder, with optional biases."""

    defaults: ClassVar = {"max_position_embeddings": 2048}

    @staticmethod
    def features(raw: RawConfig) -> RawConfig:
        bias = bool(raw.get("attention_bias"))
        return {"qkv_bias": bias, "o_bias": bias, "ffn_bias": bool(raw.get("mlp_bias"))}


class Mistral(Decoder):
    """The plain decoder, with sliding windows."""

    defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "num_key_value_heads": 8,
    }

    @staticmethod
    def features(raw: RawConfig) -> RawConfig:
        return {"windows": sliding_windows(raw)}
