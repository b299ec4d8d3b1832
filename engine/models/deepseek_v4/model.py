"""DeepSeek-V4: the embedding, the layers, and the drafter that its checkpoint may have."""

import re
from collections.abc import Sequence

from torch import Tensor

from engine.batch import Batch
from engine.kernels.deepseek_v4 import V4Kernels
from engine.layers.embedding import Vocabulary
from engine.layers.rotary import RotaryEmbedding
from engine.model_loader import WeightLoader
from engine.model_loader.config import ModelConfig, RawConfig
from engine.models import Model
from engine.models.deepseek_v4.attention import V4Attention
from engine.models.deepseek_v4.config import V4Config, parse_v4_config
from engine.models.deepseek_v4.drafters import find_drafter
from engine.models.deepseek_v4.dspark import DSpark
from engine.models.deepseek_v4.kv_layout import v4_kv_layout
from engine.models.deepseek_v4.layer import V4Layer, hyper_connection
from engine.models.deepseek_v4.mtp import V4MTP
from engine.models.deepseek_v4.residual import Residual

# A drafter shares the model's embedding and LM head, so its copies of them are not read.
SHARED_WITH_DRAFTER = re.compile(r"mtp\.\d+\.(emb|head\.)")
# transformers saves some tensors under other names than DeepSeek, whose names the layers use.
OFFICIAL_NAMES = {
    "embed_tokens.": "embed.",
    "lm_head.": "head.",
    "hc_head.hc_": "hc_head_",
    ".attn.norm.": ".attn.kv_norm.",
    ".weight_scale_inv": ".scale",
}


class DeepseekV4(Model):
    """Flash and Pro, which differ only in their sizes."""

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        assert isinstance(loader.config, V4Config)
        config = self.config = loader.config
        self.v4_kernels, drafter = V4Kernels(loader.setup), find_drafter(loader, config)
        self.kv_layout = v4_kv_layout(config, loader.kv_dtype, drafter)
        window_rotary, compress_rotary = (
            RotaryEmbedding(rope, config.qk_rope_head_dim, loader.device)
            for rope in (config.window_rope, config.compress_rope)
        )
        self.vocabulary = Vocabulary(loader, "embed.weight", "head.weight")
        self.layers = []
        for index, ratio in enumerate(config.compress_ratios):
            prefix, rotary = f"layers.{index}", compress_rotary if ratio else window_rotary
            attention = V4Attention(loader, config, f"{prefix}.attn", ratio, rotary)
            self.layers.append(V4Layer(loader, config, prefix, attention, config.hashed[index]))
        self.moe_layers = [layer.moe for layer in self.layers]
        self.hc_head = hyper_connection(loader, config, "hc_head", final=True)
        self.final_norm = loader.norm("norm", config.hidden_size)
        shared = loader, config, self.vocabulary, self.kv_layout, window_rotary
        if drafter and drafter.method == "dspark":
            self.drafter = DSpark(*shared, drafter.layers)
        elif drafter:
            self.drafter = V4MTP(*shared)

    @classmethod
    def parse_config(cls, raw: RawConfig) -> V4Config:
        return parse_v4_config(raw)

    @staticmethod
    def weight_name(stored_name: str, config: ModelConfig, with_drafter: bool) -> str | None:
        name = stored_name.removeprefix("model.")
        for saved, official in OFFICIAL_NAMES.items():
            name = name.replace(saved, official)
        unread = SHARED_WITH_DRAFTER.match(name) if with_drafter else name.startswith("mtp.")
        return None if unread else name

    def forward(self, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        streams = self.vocabulary.embed(batch.token_ids)[:, None].repeat(1, self.config.hc_mult, 1)
        residual = Residual(self.v4_kernels, streams)
        caches, method = self.kv_layout.views(pages), self.drafter and self.drafter.method
        for index, layer in enumerate(self.layers):
            layer(residual, caches[index], batch)
            if method == "dspark" and index in self.config.dspark_target_layer_ids:
                batch.aux_hidden_states.append(residual.streams().mean(dim=1))
        streams = residual.streams()
        if method == "mtp":
            batch.aux_hidden_states.append(streams)
        streams = batch.select(streams)
        if len(streams) == 0:
            return streams[:, 0]
        return self.v4_kernels.hc_pre(streams, self.hc_head, self.final_norm)[0]
