"""Tiny random DeepSeek-V4 models. transformers' own initialization would hide most mistakes."""

import zlib

import torch
import transformers

from tests.support.tiny_models import VOCAB_SIZE, save_byte_tokenizer

# In the form that DeepSeek publishes. Fewer indexer heads would make scores tie at zero.
FLASH_LIKE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "num_hidden_layers": 5,
    "compress_ratios": [0, 4, 128, 4, 128, 0],
    "num_hash_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 16,
    "index_n_heads": 32,
    "index_head_dim": 16,
    "index_topk": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.5,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "max_position_embeddings": 4096,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
}
VARIANTS = {
    "flash": FLASH_LIKE,
    # The real window, no layer with only a window, and widths that are not powers of two.
    "pro": FLASH_LIKE
    | {
        "num_hidden_layers": 3,
        "compress_ratios": [128, 128, 4],
        "num_hash_layers": 1,
        "hidden_size": 72,
        "num_attention_heads": 6,
        "head_dim": 48,
        "qk_rope_head_dim": 12,
        "q_lora_rank": 20,
        "o_groups": 3,
        "sliding_window": 128,
        "index_head_dim": 24,
        "index_topk": 21,
        "n_routed_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 40,
        "routed_scaling_factor": 2.5,
    },
    "sparse-only": FLASH_LIKE
    | {
        "num_hidden_layers": 2,
        "compress_ratios": [4, 4],
        "num_hash_layers": 0,
        "sliding_window": 5,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 3,
        "rope_scaling": None,
    },
}


def random_model(settings):
    config = transformers.DeepseekV4Config(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(tensor.shape, generator=generator)
        if name.endswith("tid2eid"):
            merits = torch.rand(len(tensor), config.n_routed_experts, generator=generator)
            tensor.copy_(merits.topk(tensor.shape[1]).indices)
        elif "norm" in name or name.endswith("scale"):
            tensor.copy_(1 + 0.2 * noise)
        elif name.endswith("correction_bias"):
            tensor.copy_(0.2 * noise)
        elif name.endswith(("embed_tokens.weight", "sinks", "position_bias", "base")):
            tensor.copy_(noise)
        else:
            tensor.copy_(noise / tensor.shape[-1] ** 0.5)
    return model


def save_tiny_v4(folder, settings):
    random_model(settings).save_pretrained(folder, max_shard_size="500KB")
    save_byte_tokenizer(folder)
    return str(folder)
