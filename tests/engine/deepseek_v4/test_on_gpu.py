import json
import random
from dataclasses import replace

import pytest
import torch

from engine.kernels.experts import reference
from engine.models.loader import load_model
from engine.runner.model_runner import ModelRunner
from engine.selfcheck.deepseek_v4 import V4_TRIALS, V4Shape, V4Trial, check_v4_kernel
from engine.selfcheck.kernels import relative_error
from hardware.platform import resolve
from hardware.vendor import triton_modules
from protocol.config import EngineConfig
from tests.engine.deepseek_v4.published import FLASH, FP4
from tests.engine.deepseek_v4.spread_scales import SPREADS, read_back
from tests.engine.driver import Driver

pytestmark = pytest.mark.gpu

PRO = V4Shape(hidden=7168, inner=3072, heads=128, top_k=1024, weight_bits=(4,))
CASES = {
    **{operation: (operation, V4Shape(weight_bits=(4,))) for operation in V4_TRIALS},
    "few-rows-experts": ("experts", V4Shape(weight_bits=(8, 4), token_counts=(24, 40))),
    "fp8-experts": ("experts", V4Shape(weight_bits=(8,))),
    "gpt-oss-experts": ("experts", V4Shape(2880, 2880, biases=True, weight_bits=(4,))),
    "plain-experts": ("experts", V4Shape(weight_bits=(None,))),
    **{
        f"packed-{operation}": (operation, V4Shape(fp8=True))
        for operation in ("rope", "compressor", "indexer", "sparse_attention", "mla")
    },
    **{
        f"pro-{operation}": (operation, PRO)
        for operation in ("experts", "hyper_connections", "indexer")
    },
}


def setup_for(folder="", **settings):
    return resolve(EngineConfig(folder=str(folder), device="cuda", **settings))


def test_the_pair_with_graphs_equals_transformers(tiny_v4):
    from tests.engine.deepseek_v4.test_pair import assert_exact, submit
    from tests.worker.rig import Rig

    folder = tiny_v4("flash")
    settings = {"max_num_batched_tokens": 60, "max_num_seqs": 8, "memory_bytes": 4 << 30}
    with Rig(folder, device="cuda", **settings) as rig:
        assert rig.decode.status.kernels["graphs"] == "on"
        requests = [submit(rig, length, 20) for length in (1, 4, 17, 120, 129, 250)]
        for prompt, answer in requests:
            rig.finish(answer)
            assert_exact(folder, prompt, answer)


def changing_decodes(runner):
    """The hidden states of steps that cross group and page boundaries, in batches of any size."""
    driver, draws, hidden = Driver(runner), random.Random(0), []
    for row, length in enumerate([1, 3, 100, 127, 200, 250, 2040]):
        runner.launch(driver.plan({row: draws.choices(range(999), k=length)}))
    for _ in range(150):
        # Sizes that need no padding, so that graphs and eager steps round alike.
        plan = driver.plan(dict.fromkeys(draws.sample(range(7), draws.choice([1, 2, 4]))))
        runner.launch(plan, inspect_hidden=lambda states: hidden.append(states.clone()))
    return torch.cat(hidden)


def test_at_real_widths_graphs_equal_eager_steps_and_nothing_compiles_late(tmp_path, monkeypatch):
    small = {"num_hidden_layers": 4, "n_routed_experts": 16, "vocab_size": 1000}
    (tmp_path / "config.json").write_text(json.dumps(FLASH | FP4 | small))
    sizes = {"kv_cache_tokens": 8192, "max_num_seqs": 8, "max_num_batched_tokens": 2048}
    setup = setup_for(tmp_path, load_format="dummy", memory_bytes=8 << 30, **sizes)
    model = load_model(setup, lambda stage: None)
    runners = [ModelRunner(model, replace(setup, graphs=on)) for on in (True, False)]
    compiled, knobs = [], triton_modules()[0].knobs
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **job: compiled.append(job["repr"]))
    replayed, eager = map(changing_decodes, runners)
    assert relative_error(replayed, eager) < 1e-3
    assert compiled == []


@pytest.mark.parametrize("case", CASES)
def test_kernel_matches_its_reference(case):
    operation, shape = CASES[case]
    result = check_v4_kernel(operation, setup_for(), shape)
    torch.cuda.empty_cache()
    assert result.passed, result


@pytest.mark.parametrize(
    ("shape", "bits", "weight_only", "options"),
    [
        ((1, 1536, 4096), 8, False, {}),
        ((1, 512, 1024), 8, False, {"limit": 1.5}),
        ((1, 2112, 1024), 8, False, {}),  # Its outputs end within a block, as R1's first do.
        ((1, 512, 384), 8, False, {}),
        ((1, 4096, 1024), 4, False, {}),
        ((3, 200, 512), 8, True, {}),
        ((1, 300, 1000), None, False, {"dtype": torch.float32}),
    ],
)
@pytest.mark.parametrize("tokens", [2049, 3008])
def test_a_long_prompts_gemm_matches_its_reference(shape, bits, weight_only, options, tokens):
    trial = V4Trial(setup_for(), V4Shape())
    weight, x = trial.matrices(*shape, bits), trial.random(tokens, shape[0] * shape[2])
    weight.input_dtype = None if weight_only else weight.input_dtype
    actual = trial.kernels.grouped_gemm(x, weight, **options)
    expected = reference.grouped_gemm(x, weight, **options)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.is_contiguous() and relative_error(actual, expected) < 1e-2


@pytest.mark.parametrize(("bits", "spread"), [each[:2] for each in SPREADS])
def test_a_quantized_gemm_keeps_every_weight(bits, spread):
    actual, expected, _ = read_back(V4Trial(setup_for(), V4Shape()), bits, spread)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)


def test_attention_without_sparse_prefill_matches_its_reference():
    setup = setup_for(kernels={"sparse_prefill": "off"})
    result = check_v4_kernel("sparse_attention", setup, V4Shape())
    assert result.passed, result
