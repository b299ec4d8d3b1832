"""Qwen2, Qwen3 and Qwen3-MoE."""

from engine.kernels.experts.operands import Routing
from engine.layers.mlp import GatedMLP
from engine.layers.moe import MoE
from engine.model_loader import WeightLoader
from engine.model_loader.config import RawConfig
from engine.models.decoder import Decoder, sliding_windows

QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}


def _windows(raw: RawConfig) -> RawConfig:
    if not raw.get("use_sliding_window"):
        return {}
    return {"windows": sliding_windows(raw, first=raw.get("max_window_layers", 28))}


class Qwen2(Decoder):
    """A decoder with biases on its queries, keys and values."""

    defaults = QWEN

    @staticmethod
    def features(raw: RawConfig) -> RawConfig:
        return _windows(raw) | {"qkv_bias": True}


class Qwen3(Decoder):
    """A decoder that normalizes each query head and each key head."""

    defaults = QWEN | {"head_dim": 128}

    @staticmethod
    def features(raw: RawConfig) -> RawConfig:
        bias = bool(raw.get("attention_bias"))
        return _windows(raw) | {"qkv_bias": bias, "o_bias": bias, "qk_norms": True}


class Qwen3Moe(Decoder):
    """Qwen3 with experts in some or all layers. A sliding window applies to every layer."""

    defaults = QWEN | {"num_key_value_heads": 4}

    @staticmethod
    def features(raw: RawConfig) -> RawConfig:
        step, dense = raw.get("decoder_sparse_step", 1), raw.get("mlp_only_layers") or ()
        moe = {
            "count": raw.get("num_local_experts") or raw["num_experts"],
            "top_k": raw["num_experts_per_tok"],
            "width": raw["moe_intermediate_size"],
            "renormalize": raw.get("norm_topk_prob", False),
            "layers": [
                i for i in range(step - 1, raw["num_hidden_layers"], step) if i not in dense
            ],
        }
        return Qwen3.features(raw | {"layer_types": None, "max_window_layers": 0}) | {"moe": moe}

    def build_mlp(self, loader: WeightLoader, prefix: str, index: int) -> GatedMLP | MoE:
        if (moe := self.config.moe) and index in moe.layers:
            routing = Routing(moe.top_k, "softmax", moe.renormalize)
            return MoE(loader, f"{prefix}.mlp", routing, moe.width)
        return super().build_mlp(loader, prefix, index)
