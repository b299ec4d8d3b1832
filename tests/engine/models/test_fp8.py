from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from engine.kernels.reference import dequantize_groups
from engine.models.loader import load_model
from hardware.platform import Platform, resolve
from protocol.config import EngineConfig
from protocol.errors import ConfigError
from tests.engine.driver import Driver, small_runner
from tests.engine.models.test_loading import edit_config, edit_weights
from tests.support.oracle import oracle_logits, random_prompt
from tests.support.tiny_models import save_tiny_model

PROMPT = random_prompt(40)
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def error(runner, expected):
    return (Driver(runner).prompt_logits(0, PROMPT) - expected).norm() / expected.norm()


@pytest.mark.parametrize("setting", ["quantization", "kv_cache_dtype"])
def test_fp8_rounds_but_stays_near_transformers(tiny_model, setting):
    runner = small_runner(tiny_model(), **{setting: "fp8"})
    assert 1e-3 < error(runner, oracle_logits(tiny_model(), PROMPT)) < 0.15


def test_an_fp8_cache_takes_half_the_bytes_of_bfloat16(tiny_model):
    plain, fp8 = (
        small_runner(tiny_model(), dtype="bfloat16", kv_cache_dtype=dtype).layout.kv_groups[0]
        for dtype in ("auto", "fp8")
    )
    assert plain.page_bytes == 2 * fp8.page_bytes


def quantize_in_blocks(tensors, ending="proj.weight"):
    """With very different scales, so that a misplaced one shows."""
    for name in [name for name in tensors if name.endswith(ending)]:
        rows, columns = tensors[name].shape
        blocks = torch.arange(-(-rows // 128))[:, None] + 2 * torch.arange(-(-columns // 128))
        tensors[f"{name}_scale_inv"] = scales = 0.002 * 1.7**blocks
        spread = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
        tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)


@pytest.fixture
def block_scaled(tmp_path):
    """A checkpoint, and transformers' logits from before it was quantized."""
    folder = save_tiny_model(tmp_path, "qwen3", hidden_size=256, intermediate_size=320)
    expected = oracle_logits(folder, PROMPT)
    edit_weights(Path(folder), quantize_in_blocks)
    edit_config(Path(folder), quantization_config=BLOCKS)
    return folder, expected


def test_a_block_scaled_checkpoint_stays_near_its_original(block_scaled):
    folder, expected = block_scaled
    assert error(small_runner(folder), expected) < 0.15


def test_what_a_block_scaled_checkpoint_leaves_as_floats_stays_so(tmp_path):
    """Only q and v are rounded, since they share their GEMM with k."""
    folder = save_tiny_model(tmp_path, "qwen3", hidden_size=256)
    expected = oracle_logits(folder, PROMPT)
    edit_weights(Path(folder), partial(quantize_in_blocks, ending="0.self_attn.k_proj.weight"))
    edit_config(Path(folder), quantization_config=BLOCKS)
    first, second, *_ = load_model(resolve(EngineConfig(folder=folder, device="cpu")), print).layers
    linears = first.qkv_proj, first.o_proj, second.qkv_proj
    assert [each.method.weight.scales is None for each in linears] == [False, True, True]
    assert error(small_runner(folder), expected) < 0.1


def test_gfx942_gets_the_same_weights_in_its_own_format(block_scaled):
    setup = resolve(EngineConfig(folder=block_scaled[0], device="cpu"))
    usual, amd = (
        load_model(replace(setup, platform=platform), lambda stage: None)
        .layers[0]
        .qkv_proj.method.weight
        for platform in (Platform("cpu"), Platform("rocm", arch="gfx942"))
    )
    assert (usual.values.dtype, amd.values.dtype) == (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
    assert torch.equal(*(dequantize_groups(each.values, each.scales.T) for each in (usual, amd)))


def test_fp8_tensors_without_their_scales_are_refused(block_scaled):
    edit_config(Path(block_scaled[0]), quantization_config=None)
    with pytest.raises(ConfigError, match=r"q_proj\.weight .* no scales"):
        small_runner(block_scaled[0])
