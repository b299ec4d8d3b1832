"""The configs of the models that benchmarks fill with random weights. vLLM reads them too."""

from types import SimpleNamespace
from typing import Any

from tests.engine.deepseek_v3.published import GLM5, R1
from tests.engine.deepseek_v4.published import FLASH, FP4

COMMON = {"torch_dtype": "bfloat16", "rms_norm_eps": 1e-6, "hidden_act": "silu"}
QWEN3 = COMMON | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
QWEN3_MOE = QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
FLASH_8_LAYERS = (COMMON | FLASH | FP4) | {
    "num_hidden_layers": 8,
    "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 128, 0],
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "hc_eps": 1e-6,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
    "rope_scaling": FLASH["rope_scaling"] | {"beta_fast": 32, "beta_slow": 1},
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "quantization_config": FP4["quantization_config"]
    | {"fmt": "e4m3", "activation_scheme": "dynamic", "scale_fmt": "ue8m0"},
}
GPT_OSS = COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 6,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "mxfp4"},
}
# Nearly all layers of these models have experts, and so do these four.
MLA_4_LAYERS = COMMON | {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 0,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "quantization_config": FP4["quantization_config"]
    | {"fmt": "e4m3", "activation_scheme": "dynamic"},
}


def _sizes(layers: int, hidden: int, inner: int, heads: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
    }


MODELS: dict[str, dict[str, Any]] = {
    "v4": FLASH_8_LAYERS,
    "8B": QWEN3 | _sizes(36, 4096, 12288, 32),
    "0.6B": QWEN3 | _sizes(28, 1024, 3072, 16) | {"tie_word_embeddings": True},
    "moe": QWEN3_MOE | _sizes(16, 2048, 6144, 32),  # These are Qwen3-30B-A3B's first 16 layers.
    "gpt-oss": GPT_OSS | _sizes(12, 2880, 2880, 64),  # This is a third of gpt-oss-120b.
    "v3": R1 | MLA_4_LAYERS,
    "glm": (GLM5 | MLA_4_LAYERS)
    | {"indexer_types": ["full", "shared", "shared", "shared"], "index_skip_topk_offset": 1},
}


def gpt_oss_step_bytes(model: dict[str, Any], batch: int, context: int, fp8_cache: bool) -> float:
    """Return the least that a step reads, if tokens choose experts evenly."""
    c = SimpleNamespace(**model)
    unchosen = (1 - c.num_experts_per_tok / c.num_local_experts) ** batch
    expert = 3 * c.hidden_size * c.intermediate_size * (1 / 2 + 1 / 32)  # MXFP4, with its scales.
    heads = 2 * (c.num_attention_heads + c.num_key_value_heads)
    dense = 2 * c.hidden_size * (heads * c.head_dim + c.num_local_experts)
    layer = c.num_local_experts * (1 - unchosen) * expert + dense
    windowed = min(context, c.sliding_window)
    rows = sum(context if kind == "full_attention" else windowed for kind in c.layer_types)
    cached = batch * rows * 2 * c.num_key_value_heads * c.head_dim * (1 if fp8_cache else 2)
    return c.num_hidden_layers * layer + cached + 2 * c.hidden_size * c.vocab_size


def mla_step_bytes(model: dict[str, Any], batch: int, context: int, fp8_cache: bool) -> float:
    """Return the least that a step of "v3" or "glm" reads, if tokens choose experts evenly."""
    c = SimpleNamespace(**model)
    hidden, heads, rope = c.hidden_size, c.num_attention_heads, c.qk_rope_head_dim
    unchosen = (1 - c.num_experts_per_tok / c.n_routed_experts) ** batch
    experts = c.n_shared_experts + c.n_routed_experts * (1 - unchosen)
    fp8_weights = (
        experts * 3 * hidden * c.moe_intermediate_size
        + hidden * (c.q_lora_rank + c.kv_lora_rank + rope + heads * c.v_head_dim)
        + heads * c.q_lora_rank * (c.qk_nope_head_dim + rope)
        + heads * c.kv_lora_rank * (c.qk_nope_head_dim + c.v_head_dim)
    )
    cached = 1 if fp8_cache else 2
    rows = batch * min(context, model.get("index_topk", context))
    layer = (
        fp8_weights + 2 * hidden * c.n_routed_experts + rows * (cached * c.kv_lora_rank + 2 * rope)
    )
    total = c.num_hidden_layers * layer + 2 * hidden * c.vocab_size
    if indexers := model.get("indexer_types", []).count("full"):
        weights = c.q_lora_rank * c.index_n_heads + hidden
        total += indexers * c.index_head_dim * (weights + batch * context * cached)
    return total
