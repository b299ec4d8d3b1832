"""The configs of the models that benchmarks fill with random weights. vLLM reads them too."""

from typing import Any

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
}
