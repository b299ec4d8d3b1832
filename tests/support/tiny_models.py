"""Tiny random checkpoints, saved by transformers, with a byte-level tokenizer."""

import zlib

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
EOS = SPECIAL_TOKENS.index("<|im_end|>")
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": EOS,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
GPT_OSS = {
    "num_attention_heads": 6,
    "head_dim": 24,
    "sliding_window": 20,
    "num_local_experts": 6,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.0,  # Random activations never reach the published 7.
    "rope_parameters": YARN_ROPE | {"truncate": False},
}
VARIANTS = {
    "gpt-oss": ("GptOssConfig", GPT_OSS),
    "llama": ("LlamaConfig", {"rope_parameters": LLAMA3_ROPE}),
    "mistral": ("MistralConfig", {"sliding_window": 24}),
    "mixtral": ("MixtralConfig", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("Qwen2Config", {"tie_word_embeddings": True, "rope_parameters": YARN_ROPE}),
    "qwen3": ("Qwen3Config", {"head_dim": 32}),
    # Experts in the first and last layers, and a plain MLP between them.
    "qwen3-moe": ("Qwen3MoeConfig", EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": True}),
    # Full attention in the first layer and a window in the others: two KV groups.
    "qwen2-mixed": (
        "Qwen2Config",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
}


def save_tiny_model(folder, variant="llama", **overrides):
    """Writes several shards. Every tensor is random, since default biases and norms hide bugs."""
    config_class, settings = VARIANTS[variant]
    config = getattr(transformers, config_class)(**{**SHAPE, **settings, **overrides})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(weight.shape, generator=generator)
        if "norm" in name:
            weight.data = 1 + 0.2 * noise
        elif weight.dim() == 1:
            weight.data = 0.2 * noise
        else:
            weight.data = noise / weight.shape[-1] ** 0.5
    model.save_pretrained(folder, max_shard_size="200KB")
    save_byte_tokenizer(folder)
    return str(folder)


def save_byte_tokenizer(folder):
    symbols = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL_TOKENS[EOS], chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
