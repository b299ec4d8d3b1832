"""The Triton kernels against their references, in Triton's interpreter, which has no bfloat16."""

import functools
import importlib
from dataclasses import replace

import pytest
import torch

from engine.selfcheck.kernels import TRIALS, TrialShape, check_kernel
from hardware.platform import Platform, resolve
from protocol.config import EngineConfig
from tests.engine.driver import Driver, small_runner
from tests.support.oracle import assert_greedy, random_prompt

TRITON = dict.fromkeys(TRIALS, "triton")
SMALL = TrialShape(
    hidden=128,
    inner=64,
    heads=4,
    kv_heads=2,
    head_dim=32,
    vocab=5000,
    token_counts=(1, 5, 20),
    decode_positions=(0, 15, 16, 200),
    chunks=((0, 140), (150, 20), (70, 1)),
)
RAGGED = replace(
    SMALL, biases=True, hidden=200, inner=42, heads=6, head_dim=24, page_rows=12, vocab=259
)
SHAPES = {
    "plain": ("float32", replace(SMALL, qk_norms=False)),
    "ragged-windowed": ("float32", replace(RAGGED, window=50, sinks=True)),
    "fp8": ("float16", replace(RAGGED, fp8=True, token_counts=(1, 20, 150))),
}


@functools.cache
def round_to_fp8_like_hardware():
    """The interpreter drops the carry when it rounds up to a power of two."""
    interpreter = importlib.import_module("triton.runtime.interpreter")
    convert = interpreter._convert_float

    def corrected(values, source, target, rounding):
        if not target.is_fp8():
            return convert(values, source, target, rounding)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._convert_float = corrected


def check(operation, dtype, shape, cores=8):
    round_to_fp8_like_hardware()
    config = EngineConfig(folder="", dtype=dtype, kernels=TRITON)
    return check_kernel(operation, resolve(config, Platform("cpu", cores=cores)), shape)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("operation", TRIALS)
def test_kernel_matches_its_reference(interpreted, operation, shape):
    result = interpreted(check, operation, *SHAPES[shape])
    assert result.passed, result


@pytest.mark.parametrize("cores", [1, 64])
def test_decode_attention_cuts_a_long_sequence_coarsely_and_finely(interpreted, cores):
    shape = replace(SMALL, decode_positions=(70, 2100), sinks=True)
    result = interpreted(check, "decode_attention", "float32", shape, cores)
    assert result.passed, result


def test_a_short_turn_is_split_over_a_long_context(interpreted):
    """The second span is shorter than a split, so most of its splits are empty."""
    shape = replace(SMALL, heads=2, kv_heads=1, sinks=True, chunks=((3100, 5), (20, 3)))
    result = interpreted(check, "prefill_attention", "float32", shape)
    assert result.passed, result


@pytest.mark.parametrize(("heads", "window"), [(16, None), (2, 3), (2, 130)])
def test_drafts_share_a_pass_across_the_edges_of_splits_and_windows(interpreted, heads, window):
    """With 16 heads on one KV head, a run is too long for one program."""
    changes = {"heads": heads, "kv_heads": 1, "window": window, "decode_positions": (127, 5, 190)}
    result = interpreted(check, "decode_attention", "float32", replace(SMALL, **changes), 64)
    assert result.passed, result


def generate(folder, prompts):
    return Driver(small_runner(folder, kernels=TRITON)).generate(prompts, 3, chunk=24)


@pytest.mark.parametrize("variant", ["qwen3", "qwen2-mixed"])
def test_a_model_on_triton_kernels_equals_transformers(interpreted, tiny_model, variant):
    folder, prompts = tiny_model(variant), [random_prompt(3), random_prompt(30)]
    for prompt, answer in zip(prompts, interpreted(generate, folder, prompts), strict=True):
        assert_greedy(folder, prompt, answer)
