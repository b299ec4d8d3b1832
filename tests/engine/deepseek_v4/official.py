"""Small random checkpoints under DeepSeek's names, in each format."""

import json
import math
import zlib

import torch
from safetensors.torch import save_file

from tests.engine.deepseek_v4.published import FLASH, FP4, FP8, HEAD, official_tensors
from tests.engine.deepseek_v4.tiny import FLASH_LIKE
from tests.support.tiny_models import EOS, save_byte_tokenizer

# Wide enough for several blocks of scales in each direction.
WIDE = {"hidden_size": 256, "num_attention_heads": 8, "o_lora_rank": 128, "q_lora_rank": 128}
SMALL = FLASH | FLASH_LIKE | WIDE | {"num_hidden_layers": 3, "moe_intermediate_size": 256}
FORMATS = {"bf16": {}, "fp8": FP8, "fp4": FP4}


def random_tensor(name, dtype, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(shape, generator=generator)
    if dtype == "I64":
        return torch.rand(shape[0], 8, generator=generator).topk(shape[1]).indices
    if dtype == "I8":
        return torch.randint(-128, 128, shape, generator=generator, dtype=torch.int8)
    if dtype == "F8_E8M0":
        return torch.randint(121, 124, shape, generator=generator).byte().view(torch.float8_e8m0fnu)
    if dtype == "F8_E4M3":
        return noise.to(torch.float8_e4m3fn)
    if name.endswith(".scale"):
        noise = (1 + 0.2 * noise) / 16
    elif name.endswith(("norm.weight", "_scale")):
        noise = 1 + 0.2 * noise
    elif len(shape) == 2 and name != "embed.weight":
        noise /= math.sqrt(shape[1])
    return noise.bfloat16() if dtype == "BF16" else noise


def dequantized(weight, scale):
    if weight.dtype == torch.int8:
        codes = torch.stack([weight & 15, weight >> 4 & 15], dim=2).flatten(1).long()
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        return torch.cat([sizes, -sizes])[codes] * scale.float().repeat_interleave(32, dim=1)
    scale = scale.float().repeat_interleave(128, dim=0).repeat_interleave(128, dim=1)
    return weight.float() * scale[: weight.shape[0], : weight.shape[1]]


def save_official(folder, config, changes=None):
    """Three shards, which part weights from their scales. A change of None drops a tensor."""
    tensors = {name: random_tensor(name, *form) for name, form in official_tensors(config).items()}
    tensors = {name: t for name, t in (tensors | (changes or {})).items() if t is not None}
    shard_of = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({n: t for n, t in tensors.items() if shard_of[n] == shard}, folder / shard)
    return save_index(folder, config, shard_of)


def save_index(folder, config, shard_of):
    index = {"metadata": {}, "weight_map": shard_of}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def save_servable(folder, form, head=False):
    """With a tokenizer, and like the real ones, with no chat template."""
    save_byte_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    config = SMALL | FORMATS[form] | {"eos_token_id": EOS}
    return save_official(folder, config | HEAD if head else config)
