"""Mixtral: Mistral's attention, with a mixture of experts in place of every MLP."""

from typing import ClassVar

from engine.kernels.experts.operands import Routing
from engine.layers.mlp import W_NAMES
from engine.layers.moe import MoE
from engine.model_loader import WeightLoader
from engine.model_loader.config import RawConfig
from engine.models.decoder import Decoder


class Mixtral(Decoder):
    """Each token goes to its top experts by softmax, whose weights are scaled to add up to 1."""

    defaults: ClassVar = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }

    @staticmethod
    def features(raw: RawConfig) -> RawConfig:
        layers = raw["num_hidden_layers"]
        moe = {
            "count": raw["num_local_experts"],
            "top_k": raw["num_experts_per_tok"],
            "width": raw["intermediate_size"],
            "renormalize": True,
            "layers": list(range(layers)),
        }
        return {"windows": [raw.get("sliding_window")] * layers, "moe": moe}

    def build_mlp(self, loader: WeightLoader, prefix: str, index: int) -> MoE:
        moe = self.config.moe
        assert moe is not None
        routing = Routing(moe.top_k, "softmax", moe.renormalize)
        return MoE(loader, f"{prefix}.block_sparse_moe", routing, moe.width, W_NAMES)
