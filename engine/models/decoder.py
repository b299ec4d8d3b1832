"""The pre-norm decoder with GQA that Llama, Mistral, Qwen and gpt-oss share. Each layer computes

hidden += o_proj(attention(rope(qkv_proj(norm(hidden)))))
hidden += mlp(norm(hidden))
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta, Struct
from torch import Tensor

from engine.batch import Batch
from engine.layers.attention import PagedAttention, gqa_layout
from engine.layers.embedding import Vocabulary
from engine.layers.linear import Linear
from engine.layers.mlp import GatedMLP
from engine.layers.moe import MoE
from engine.layers.residual import add_block
from engine.layers.rotary import RotaryEmbedding
from engine.model_loader import WeightLoader
from engine.model_loader.config import ModelConfig, RawConfig, RopeConfig, Size, rope_and_positions
from engine.model_loader.sharding import head_shard
from engine.models import Model
from protocol.errors import ConfigError


class MoEConfig(Struct, frozen=True, kw_only=True):
    """Describes the routed experts of a decoder."""

    count: Size
    top_k: Size
    width: Size
    renormalize: bool
    layers: tuple[int, ...]  # The other layers have a dense MLP.

    def __post_init__(self) -> None:
        if self.top_k > self.count:
            raise ValueError("num_experts_per_tok exceeds the number of experts")


class DecoderConfig(ModelConfig, frozen=True, kw_only=True):
    """A decoder's config.json, with the differences between families made explicit."""

    sinks: ClassVar[bool] = False  # Each query head has an attention sink.

    intermediate_size: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, Meta(gt=0, multiple_of=4)]
    rope: RopeConfig
    # A layer's window is how many tokens a query sees, its own included, or None for all.
    windows: tuple[Size | None, ...]
    qkv_bias: bool = False
    o_bias: bool = False
    ffn_bias: bool = False
    qk_norms: bool = False
    moe: MoEConfig | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if len(self.windows) != self.num_hidden_layers:
            raise ValueError("layer_types does not have one entry for each layer")

    @property
    def expert_count(self) -> int:
        return self.moe.count if self.moe and self.moe.layers else 0

    @property
    def head_groups(self) -> tuple[int, str]:
        return self.num_key_value_heads, "KV heads"

    def split_channels(self, tp: int) -> Iterator[tuple[int, int, str]]:
        yield tp, self.num_attention_heads * self.head_dim, "attention"
        if not self.moe or len(self.moe.layers) < self.num_hidden_layers:
            yield tp, self.intermediate_size, "MLP"


def sliding_windows(raw: RawConfig, first: int = 0) -> list[int | None]:
    """Give a window to the layers that `layer_types` names, or else to those from `first` on."""
    window = raw["sliding_window"]
    if kinds := raw.get("layer_types"):
        if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
            raise ConfigError(f"layers of type {min(unknown)} are not supported")
        return [None if kind == "full_attention" else window for kind in kinds]
    return [window if layer >= first else None for layer in range(raw["num_hidden_layers"])]


class DecoderLayer:
    """Holds one layer's weights. `Decoder.forward` runs them."""

    def __init__(self, loader: WeightLoader, model: "Decoder", index: int) -> None:
        config, prefix = model.config, f"model.layers.{index}"
        hidden, dim, attn = config.hidden_size, config.head_dim, f"{prefix}.self_attn"
        queries = head_shard(loader.parallel, config.num_attention_heads, dim)
        keys = head_shard(loader.parallel, config.num_key_value_heads, dim)
        qkv = {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
        qk_norms = None
        if config.qk_norms:
            qk_norms = loader.norm(f"{attn}.q_norm", dim), loader.norm(f"{attn}.k_norm", dim)
        self.attention_norm = loader.norm(f"{prefix}.input_layernorm", hidden)
        self.qkv_proj = Linear(loader, qkv, hidden, bias=config.qkv_bias)
        heads = head_shard(loader.parallel, config.num_attention_heads, 1)
        sinks = loader.tensor(f"{attn}.sinks", heads) if config.sinks else None
        self.attention = PagedAttention(loader.kernels, qk_norms, sinks)
        self.o_proj = Linear(loader, {f"{attn}.o_proj": hidden}, queries, bias=config.o_bias)
        self.mlp_norm = loader.norm(f"{prefix}.post_attention_layernorm", hidden)
        self.mlp = model.build_mlp(loader, prefix, index)
        loader.reserve_activations("attention", 3 * (hidden + queries.size + keys.size))


class Decoder(Model):
    """A family overrides `defaults` and `features`, and `build_mlp` if it has experts."""

    # transformers assumes these values where the family's config.json is silent.
    defaults: ClassVar[RawConfig] = {}
    config_class: ClassVar[type[DecoderConfig]] = DecoderConfig
    config: DecoderConfig

    def __init__(self, loader: WeightLoader) -> None:
        super().__init__(loader)
        assert isinstance(loader.config, DecoderConfig)
        config = self.config = loader.config
        kv_heads, dim = config.num_key_value_heads, config.head_dim
        self.kv_layout = gqa_layout(loader, config.windows, kv_heads, dim)
        self.rotary = RotaryEmbedding(config.rope, dim, loader.device)
        self.vocabulary = Vocabulary(loader, "model.embed_tokens.weight", "lm_head.weight")
        self.layers = [DecoderLayer(loader, self, i) for i in range(config.num_hidden_layers)]
        self.moe_layers = [layer.mlp for layer in self.layers if isinstance(layer.mlp, MoE)]
        self.final_norm = loader.norm("model.norm", config.hidden_size)

    @staticmethod
    def features(raw: RawConfig) -> RawConfig:
        """Return the fields of `DecoderConfig` in which this family differs from the defaults."""
        return {}

    def build_mlp(self, loader: WeightLoader, prefix: str, index: int) -> GatedMLP | MoE:
        width, bias = self.config.intermediate_size, self.config.ffn_bias
        return GatedMLP(loader, f"{prefix}.mlp", width, bias=bias)

    @classmethod
    def parse_config(cls, raw: RawConfig) -> DecoderConfig:
        raw = cls.defaults | raw
        heads, (rope, positions) = raw["num_attention_heads"], rope_and_positions(raw)
        derived = {
            "num_key_value_heads": raw.get("num_key_value_heads") or heads,
            "head_dim": raw.get("head_dim") or raw["hidden_size"] // heads,
            "max_position_embeddings": positions,
            "rope": rope,
            "windows": [None] * raw["num_hidden_layers"],
            "qkv_bias": False,  # Some configs have a key of this name, which transformers ignores.
        }
        return msgspec.convert(raw | derived | cls.features(raw), cls.config_class)

    def forward(self, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        hidden = self.vocabulary.embed(batch.token_ids)
        rotation = self.rotary(batch.positions)
        for layer, caches in zip(self.layers, self.kv_layout.views(pages), strict=True):
            (cache,) = caches.values()
            qkv = layer.qkv_proj(hidden, layer.attention_norm)
            qkv = qkv.view(len(hidden), -1, self.config.head_dim)
            layer.attention.store(qkv, rotation, cache, batch)
            # Once the last KV is written, only the tokens that need logits go on. Data-parallel
            # peers, however, expect all of this rank's tokens at the last experts too.
            if layer is self.layers[-1] and not batch.peer_tokens:
                hidden, qkv, batch = batch.select(hidden), batch.select(qkv), batch.narrowed()
                if len(hidden) == 0:
                    if self.tp_group:  # The leader's step must outlast its followers' KV writes.
                        self.tp_group.all_reduce(hidden.new_zeros(1))
                    return hidden
            add_block(
                self.tp_group, hidden, layer.o_proj, layer.attention(qkv, cache, batch).flatten(1)
            )
            add_block(self.tp_group, hidden, layer.mlp, hidden, batch, layer.mlp_norm)
        return batch.select(self.kernels.rms_norm(hidden, self.final_norm))
