"""The real models' configs and tensors."""

from types import SimpleNamespace

FLASH = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "num_hash_layers": 3,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "max_position_embeddings": 1 << 20,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}
PRO = FLASH | {
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "index_topk": 1024,
    "n_routed_experts": 384,
    "moe_intermediate_size": 3072,
    "routed_scaling_factor": 2.5,
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
FP4 = FP8 | {"expert_dtype": "fp4"}
HEAD = {"num_nextn_predict_layers": 1}


def add_dspark(config, targets=3, rank=256):
    """As in Flash-0731: three stages, which read the model's last layers."""
    layers = config["num_hidden_layers"]
    return (
        config
        | HEAD
        | {
            "compress_ratios": [*config["compress_ratios"][:layers], 0, 0, 0],
            "dspark_block_size": 5,
            "dspark_noise_token_id": config["vocab_size"] - 6,
            "dspark_target_layer_ids": list(range(layers - targets, layers)),
            "dspark_markov_rank": rank,
        }
    )


def official_tensors(config):
    """The safetensors dtype and shape of each tensor in a checkpoint as DeepSeek publishes it."""
    c = SimpleNamespace(**config)
    hidden, dim, inner, streams = c.hidden_size, c.head_dim, c.moe_intermediate_size, c.hc_mult
    fp4, quantized = config.get("expert_dtype") == "fp4", "quantization_config" in config
    tensors = {}

    def plain(name, *shape):
        tensors[f"{name}.weight"] = "BF16", shape

    def matrix(name, outputs, inputs, four_bits=False):
        if four_bits:
            tensors[f"{name}.weight"] = "I8", (outputs, inputs // 2)
            tensors[f"{name}.scale"] = "F8_E8M0", (outputs, inputs // 32)
        elif quantized:
            tensors[f"{name}.weight"] = "F8_E4M3", (outputs, inputs)
            blocks = -(-outputs // 128), -(-inputs // 128)
            tensors[f"{name}.scale"] = "F8_E8M0" if fp4 else "F32", blocks
        else:
            plain(name, outputs, inputs)

    def connection(name, rows, kinds):
        shapes = {"fn": (rows, streams * hidden), "base": (rows,), "scale": (kinds,)}
        tensors.update({f"{name}_{part}": ("F32", shape) for part, shape in shapes.items()})

    def compressor(name, ratio, width):
        gates = 2 * width if ratio == 4 else width
        plain(f"{name}.wkv", gates, hidden)
        plain(f"{name}.wgate", gates, hidden)
        plain(f"{name}.norm", width)
        tensors[f"{name}.ape"] = "F32", (ratio, gates)

    def mlp(name, four_bits):
        matrix(f"{name}.w1", inner, hidden, four_bits)
        matrix(f"{name}.w2", hidden, inner, four_bits)
        matrix(f"{name}.w3", inner, hidden, four_bits)

    plain("embed", c.vocab_size, hidden)
    plain("head", c.vocab_size, hidden)
    plain("norm", hidden)
    connection("hc_head", streams, 1)
    layers = {f"layers.{i}": c.compress_ratios[i] for i in range(c.num_hidden_layers)}
    if "dspark_block_size" in config:
        layers |= {f"mtp.{i}": 0 for i in range(len(c.compress_ratios) - c.num_hidden_layers)}
        last = list(layers)[-1]
        matrix("mtp.0.main_proj", hidden, len(c.dspark_target_layer_ids) * hidden)
        plain("mtp.0.main_norm", hidden)
        connection(f"{last}.hc_head", streams, 1)
        plain(f"{last}.norm", hidden)
        for name in ("markov_w1", "markov_w2"):
            plain(f"{last}.markov_head.{name}", c.vocab_size, c.dspark_markov_rank)
        plain(f"{last}.confidence_head.proj", 1, hidden + c.dspark_markov_rank)
    elif config.get("num_nextn_predict_layers"):
        layers["mtp.0"] = 0
        for norm in ("enorm", "hnorm", "norm"):
            plain(f"mtp.0.{norm}", hidden)
        matrix("mtp.0.e_proj", hidden, hidden)
        matrix("mtp.0.h_proj", hidden, hidden)
        connection("mtp.0.hc_head", streams, 1)
    for index, (layer, ratio) in enumerate(layers.items()):
        attn, ffn = f"{layer}.attn", f"{layer}.ffn"
        for block in ("attn", "ffn"):
            plain(f"{layer}.{block}_norm", hidden)
            connection(f"{layer}.hc_{block}", (2 + streams) * streams, 3)
        queries, grouped = c.num_attention_heads * dim, c.o_groups * c.o_lora_rank
        matrix(f"{attn}.wq_a", c.q_lora_rank, hidden)
        matrix(f"{attn}.wq_b", queries, c.q_lora_rank)
        matrix(f"{attn}.wkv", dim, hidden)
        matrix(f"{attn}.wo_a", grouped, queries // c.o_groups)
        matrix(f"{attn}.wo_b", hidden, grouped)
        plain(f"{attn}.q_norm", c.q_lora_rank)
        plain(f"{attn}.kv_norm", dim)
        tensors[f"{attn}.attn_sink"] = "F32", (c.num_attention_heads,)
        if ratio:
            compressor(f"{attn}.compressor", ratio, dim)
        if ratio == 4:
            compressor(f"{attn}.indexer.compressor", ratio, c.index_head_dim)
            matrix(f"{attn}.indexer.wq_b", c.index_n_heads * c.index_head_dim, c.q_lora_rank)
            plain(f"{attn}.indexer.weights_proj", c.index_n_heads, hidden)
        plain(f"{ffn}.gate", c.n_routed_experts, hidden)
        if index < c.num_hash_layers:
            tensors[f"{ffn}.gate.tid2eid"] = "I64", (c.vocab_size, c.num_experts_per_tok)
        else:
            tensors[f"{ffn}.gate.bias"] = "F32", (c.n_routed_experts,)
        mlp(f"{ffn}.shared_experts", False)
        for expert in range(c.n_routed_experts):
            mlp(f"{ffn}.experts.{expert}", fp4)
    return tensors
