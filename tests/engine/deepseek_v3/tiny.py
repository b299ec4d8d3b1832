"""Tiny random models of each family with latent attention, and an oracle for their MTP module."""

import json
import zlib
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad, rms_norm

from tests.support.tiny_models import EOS, VOCAB_SIZE, save_byte_tokenizer

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
YARN |= {"rope_theta": 10000.0, "mscale": 1.0, "mscale_all_dim": 1.0}
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "eos_token_id": EOS,
    "max_position_embeddings": 1024,
    "hidden_size": 72,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "intermediate_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "q_lora_rank": 20,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 14,
    "moe_intermediate_size": 24,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
}
# Fewer indexer heads would make scores tie at zero.
INDEXER = {"index_n_heads": 24, "index_head_dim": 20, "index_topk": 11}
KEPT = ("gate.weight", "weights_proj.weight")  # These stay unquantized.
FAMILIES = {
    "v3": ("DeepseekV3Config", {"rope_parameters": YARN}),
    # Kimi-K2's routing and norms, with queries that have no low rank.
    "kimi": (
        "DeepseekV3Config",
        {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-2, "q_lora_rank": None}
        | {"n_shared_experts": 2, "norm_topk_prob": False},
    ),
    "v3.2": ("DeepseekV32Config", INDEXER | {"rope_parameters": YARN}),
    "glm": (
        "GlmMoeDsaConfig",
        INDEXER | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
    ),
}


def random_model(family, seed="", **overrides):
    name, settings = FAMILIES[family]
    config = getattr(transformers, name)(**SHAPE | settings | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        generator = torch.Generator().manual_seed(zlib.crc32((seed + name).encode()))
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() == 1:
            tensor.copy_(0.2 * noise + name.endswith("norm.weight"))
        else:
            tensor.copy_(noise if "embed" in name else noise / tensor.shape[-1] ** 0.5)
    return model.eval()


def save_tiny(folder, family, **overrides):
    random_model(family, **overrides).save_pretrained(folder)
    save_byte_tokenizer(folder)
    return str(folder)


def edit_tensors(folder, edit):
    path = Path(folder, "model.safetensors")
    save_file(edit({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


def quantize_to_fp8(folder, packed=True):
    """Rounds the projections as published, in blocks of 128 x 128. Floats can hold the result."""

    def quantized(tensors):
        for name, weight in list(tensors.items()):
            if weight.dim() == 2 and "layers" in name and not name.endswith(KEPT):
                rows, columns = weight.shape
                padded = pad(weight, (0, -columns % 128, 0, -rows % 128))
                blocks = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
                scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
                codes = (blocks / scales).to(torch.float8_e4m3fn)
                stored = codes if packed else codes.float() * scales
                tensors[name] = stored.view_as(padded)[:rows, :columns].contiguous()
                if packed:
                    tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
        return tensors

    edit_tensors(folder, quantized)
    path = Path(folder, "config.json")
    form = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | (form if packed else {})))


class ModelWithMTP:
    """transformers has no MTP module, so a one-layer model stands in for it."""

    def __init__(self, parent, family, **overrides):
        self.folder = save_tiny(parent / "model", family, **overrides)
        self._main = random_model(family, **overrides)
        one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
        one_layer |= {"indexer_types": ["full"]} if family == "glm" else {}
        self._block = random_model(family, "mtp", **one_layer)
        self._block.save_pretrained(parent / "block")
        hidden, draws = SHAPE["hidden_size"], torch.Generator().manual_seed(0)
        self._norms = 1 + 0.2 * torch.randn(2, hidden, generator=draws)
        self._eh_proj = torch.randn(hidden, 2 * hidden, generator=draws) / hidden**0.5
        own = {"enorm.weight": self._norms[0].clone(), "hnorm.weight": self._norms[1].clone()}
        own["eh_proj.weight"] = self._eh_proj
        renamed = {"model.layers.0.": "", "model.norm": "shared_head.norm", "model.": ""}
        for name, tensor in load_file(parent / "block" / "model.safetensors").items():
            for old, new in (renamed | {"lm_head": "shared_head.head"}).items():
                name = name.replace(old, new)
            own[name] = tensor
        prefix = f"model.layers.{self._main.config.num_hidden_layers}."
        edit_tensors(self.folder, lambda tensors: tensors | {prefix + n: own[n] for n in own})

    @torch.inference_mode()
    def draft_logits(self, tokens, drafts):
        """Of each draft in turn, after `tokens`, of which the last has not been an input yet."""
        main, following, rows = self._main, tokens[1:], []
        states = main.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for draft in drafts:
            embedded = main.model.embed_tokens(torch.tensor([following]))
            parts = zip((embedded, states), self._norms, strict=True)
            normed = [rms_norm(x, x.shape[2:], gain, main.config.rms_norm_eps) for x, gain in parts]
            fused = torch.cat(normed, dim=2) @ self._eh_proj.T
            last = self._block.model(inputs_embeds=fused, use_cache=False).last_hidden_state[:, -1:]
            rows.append(main.lm_head(last)[0, 0])
            states, following = torch.cat([states, last], dim=1), [*following, draft]
        return torch.stack(rows)
