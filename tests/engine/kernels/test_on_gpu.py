from dataclasses import replace

import pytest
import torch

from engine.selfcheck import check_engine
from engine.selfcheck.deepseek_v4 import V4_TRIALS
from engine.selfcheck.kernels import TRIALS, TrialShape, check_kernel
from hardware.platform import resolve
from protocol.config import EngineConfig

pytestmark = pytest.mark.gpu

SMOLLM2 = TrialShape(hidden=576, inner=1536, heads=9, kv_heads=3, head_dim=64, qk_norms=False)
RAGGED = TrialShape(hidden=200, inner=42, heads=6, kv_heads=2, head_dim=24, page_rows=12, vocab=259)
GPT_OSS = TrialShape(hidden=2880, inner=2880, heads=64, head_dim=64, biases=True, sinks=True)
SHAPES = {
    "8b": ("bfloat16", TrialShape(hidden=4096, inner=12288, heads=32, vocab=151936)),
    "smollm2": ("float32", SMOLLM2),
    "ragged-windowed": ("float16", replace(RAGGED, window=100, biases=True)),
    "odd-tiles": ("bfloat16", replace(SMOLLM2, hidden=600, inner=1000)),
    "gpt-oss": ("bfloat16", GPT_OSS),
    "gpt-oss-windowed-fp8": ("bfloat16", replace(GPT_OSS, window=128, fp8=True)),
    "fp8": ("bfloat16", TrialShape(fp8=True)),
}


def setup_for(dtype, **kernels):
    return resolve(EngineConfig(folder="", device="cuda", dtype=dtype, kernels=kernels))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("operation", TRIALS)
def test_kernel_matches_its_reference(operation, shape):
    dtype, shape = SHAPES[shape]
    result = check_kernel(operation, setup_for(dtype), shape)
    assert result.passed, result


@pytest.mark.parametrize("operation", ["rope", "decode_attention", "prefill_attention"])
def test_portable_kernels_in_a_pool_beyond_2_to_the_31_elements(operation):
    shape = TrialShape()
    page_elements = shape.kv_heads * 2 * 2 * shape.page_rows * shape.head_dim
    setup = setup_for("bfloat16", prefill_attention="triton", dependent_launch="off")
    result = check_kernel(operation, setup, replace(shape, unused_pages=2**31 // page_elements))
    torch.cuda.empty_cache()
    assert result.passed, result


def test_the_self_check_covers_every_kernel_and_the_graphs():
    checks = list(check_engine(EngineConfig(folder="", device="cuda")))
    assert [check.name for check in checks if check.passed] == [*TRIALS, *V4_TRIALS, "graphs"]
