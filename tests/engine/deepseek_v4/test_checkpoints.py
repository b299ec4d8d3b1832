"""Checkpoints under DeepSeek's names, in each format, and what the loader refuses."""

import json
import math
import re
import struct

import pytest
import torch

from engine.models.deepseek_v4.kv_layout import v4_kv_layout
from engine.models.loader import load_model
from engine.models.registry import read_config
from hardware.platform import resolve
from protocol.config import EngineConfig
from protocol.errors import ConfigError
from tests.engine.deepseek_v4.official import (
    FORMATS,
    SMALL,
    random_tensor,
    save_index,
    save_official,
)
from tests.engine.deepseek_v4.published import FLASH, FP4, FP8, HEAD, PRO, official_tensors
from tests.engine.driver import Driver, small_runner
from tests.support.oracle import oracle_logits, random_prompt
from tests.worker.rig import Rig

BYTES = {"I8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "BF16": 2, "F32": 4, "I64": 8}


def our_logits(folder, prompt, **settings):
    driver = Driver(small_runner(folder, **settings))
    return torch.cat([driver.prompt_logits(0, part) for part in (prompt[:37], prompt[37:])])


def load(folder, progress=lambda stage: None, **settings):
    return load_model(resolve(EngineConfig(folder=str(folder), device="cpu", **settings)), progress)


@pytest.mark.parametrize("form", FORMATS)
def test_logits_equal_transformers_dequantized_load(tmp_path, form):
    drafter = {"mtp.0.norm.weight": torch.ones(3)}
    folder, prompt = save_official(tmp_path, SMALL | FORMATS[form], drafter), random_prompt(140)
    expected = oracle_logits(folder, prompt)
    for layout in ("off", "on"):
        actual = our_logits(folder, prompt, kernels={"native_gemm": layout})
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_rounding_activations_to_fp8_moves_the_logits_a_little(tmp_path):
    folder, prompt = save_official(tmp_path, SMALL | FP8), random_prompt(200)
    kernels = {"native_gemm": "on", "fp8_activations": "on"}
    exact, rounded = our_logits(folder, prompt), our_logits(folder, prompt, kernels=kernels)
    errors = (rounded - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors[:37].max() < 1e-4  # A step of few tokens is not rounded.
    assert 1e-3 < errors[37:].median() < 0.15


def test_quantizing_at_load_rounds_the_large_matrices_to_fp8(tmp_path):
    folder = save_official(tmp_path, SMALL)
    plain, rounded = (load(folder, quantization=form) for form in (None, "fp8"))
    for part in (lambda p: p.moe.experts.gate_up, lambda p: p.attention.wo_a.method.weight):
        before, after = (part(each.layers[1]) for each in (plain, rounded))
        assert after.bits == 8
        torch.testing.assert_close(after.read(1), before.read(1), rtol=2**-4, atol=1e-5)
    assert rounded.layers[1].attention.raw_proj.method.weight.bits is None


def test_progress_moves_with_every_tensor_and_one_changed_value_changes_the_fingerprint(tmp_path):
    stages = []
    first = load(save_official(tmp_path, SMALL | FP4), stages.append)
    assert len(set(stages)) > len(official_tensors(SMALL | FP4))
    assert "shard 3/3" in stages[-1]
    name = "layers.2.ffn.experts.7.w2.weight"
    changed = random_tensor(name, "I8", (256, 128))
    changed[100, 100] ^= 1
    second = load(save_official(tmp_path, SMALL | FP4, {name: changed}))
    assert first.fingerprint["weights"] != second.fingerprint["weights"]


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("layers.2.attn.attn_sink", None, "lacks"),
        ("layers.1.ffn.experts.3.w1.scale", None, "lacks"),
        (
            "layers.1.attn.compressor.ape",
            torch.ones(4, 32),
            r"F32 \[4, 32\], but must .* \[4, 64\]",
        ),
        ("layers.0.ffn.experts.5.w2.weight", torch.ones(256, 128), "is F32 .* must be I8"),
        ("layers.0.ffn.experts.5.w2.scale", torch.ones(256, 8), "is F32 .* must be F8_E8M0"),
        ("layers.3.attn_norm.weight", torch.ones(256), "does not call for"),
    ],
)
def test_a_wrong_tensor_is_named_before_any_is_read(tmp_path, name, tensor, message):
    stages = []
    with pytest.raises(ConfigError, match=message) as refusal:
        load(save_official(tmp_path, SMALL | FP4, {name: tensor}), stages.append)
    assert name in str(refusal.value)
    assert stages == ["checking the weights"]


def test_a_table_that_names_a_missing_expert_is_refused(tmp_path):
    table = {"layers.0.ffn.gate.tid2eid": torch.full((SMALL["vocab_size"], 2), 8)}
    with pytest.raises(ConfigError, match="tid2eid names an expert that does not exist"):
        load(save_official(tmp_path, SMALL, table))


def test_a_shard_that_was_cut_short_is_named(tmp_path):
    folder, shard = save_official(tmp_path, SMALL), tmp_path / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ConfigError, match=shard.name):
        load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"compress_ratios": [0, 8, 4]}, "compress_ratios"),
        ({"compress_ratios": [0]}, "one entry for each layer"),
        ({"scoring_func": "sigmoid"}, "scoring_func"),
        ({"o_groups": 3}, "o_groups must divide"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"compress_rates": {"compressed_sparse_attention": 8}}, "compress_rates"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_a_config_for_another_model_is_refused(tmp_path, change, message):
    with pytest.raises(ConfigError, match=message):
        load(save_index(tmp_path, SMALL | change, {}), load_format="dummy")


def save_headers(folder, config, tensors=None):
    """Shards whose data are holes, and take no room. Gives the bytes that they stand for."""
    tensors = list((tensors or official_tensors(config)).items())
    shard_of, total = {}, 0
    for first in range(0, len(tensors), 2000):
        header, end, shard = {}, 0, f"model-{first}.safetensors"
        for name, (dtype, shape) in tensors[first : first + 2000]:
            start, end = end, end + math.prod(shape) * BYTES[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
            shard_of[name] = shard
        encoded = json.dumps(header).encode()
        with open(folder / shard, "wb") as file:
            file.write(struct.pack("<Q", len(encoded)) + encoded)
            file.truncate(file.tell() + end)
        total += end
    save_index(folder, config, shard_of)
    return total


@pytest.mark.parametrize(
    ("config", "gib"),
    [(FLASH | FP4, 145), (FLASH | FP4 | HEAD, 149), (FLASH | FP8, 274), (PRO | FP4, 793)],
    ids=["flash-fp4", "flash-fp4-head", "flash-fp8", "pro-fp4"],
)
def test_full_shapes_are_checked_and_sized_from_headers_alone(tmp_path, config, gib):
    stored, stages = save_headers(tmp_path, config), []
    drafts = config.get("num_nextn_predict_layers")
    with pytest.raises(ConfigError, match="too little memory") as refusal:
        load(
            tmp_path,
            stages.append,
            dtype="bfloat16",
            memory_bytes=80 << 30,
            speculative_tokens=drafts,
        )
    needed = float(re.search(r"needs (\S+) GiB for weights", str(refusal.value))[1])
    assert round(needed) == gib
    assert 0.999 < needed / (stored / 2**30) < 1.035  # they stay packed
    assert stages == ["checking the weights"]


@pytest.mark.parametrize(
    ("config", "dtype", "per_token"),
    [
        (FLASH, torch.float8_e4m3fn, 3850),
        (FLASH, torch.bfloat16, 6880),
        (PRO, torch.float8_e4m3fn, 5511),
        (PRO, torch.bfloat16, 9848),
    ],
)
def test_bytes_cached_for_each_token(tmp_path, config, dtype, per_token):
    save_index(tmp_path, config, {})
    kv_groups = v4_kv_layout(read_config(tmp_path)[1], dtype).groups
    growing = [kv_group for kv_group in kv_groups if kv_group.keep_tokens is None]
    assert (len(kv_groups), len(growing)) == (7, 3)
    assert (
        round(sum(kv_group.page_bytes / kv_group.page_tokens for kv_group in growing)) == per_token
    )


def test_dummy_weights_and_a_packed_cache_give_the_same_tokens_across_the_pair(tmp_path):
    folder, prompt = save_index(tmp_path, SMALL | FP4, {}), random_prompt(135)
    with Rig(folder, load_format="dummy", kv_cache_dtype="fp8", max_num_batched_tokens=67) as rig:
        crossed = rig.ask(prompt, 6, request={"cache_salt": "a"}, logprobs=0)
        assert rig.decode.status.kv_bytes_received > 0
        local = rig.ask(prompt, 6, request={"prefill": None}, logprobs=0)
    assert crossed.tokens == local.tokens
    assert all(-10 < entry.logprob < 0 for entry in crossed.logprobs[0])
