import random

import pytest
import torch

from engine.engine import Engine
from engine.kernels import cudnn
from engine.runner.startup import load_runner
from engine.selfcheck.kernels import TRIALS, relative_error
from hardware.vendor import triton_modules
from protocol.config import EngineConfig
from protocol.requests import SamplingParams
from tests.engine.driver import SMALL, Driver, small_runner
from tests.support.oracle import assert_greedy, oracle_logits, random_prompt
from tests.support.tiny_models import VARIANTS, save_tiny_model

pytestmark = pytest.mark.gpu

PROMPTS = [random_prompt(length) for length in (1, 15, 16, 17, 50, 131)]
ON_GPU = {"device": "cuda", "max_num_batched_tokens": 256, "memory_bytes": 4 << 30}


@pytest.mark.parametrize("variant", VARIANTS)
def test_graphs_and_mixed_batches_equal_transformers(tiny_model, variant):
    folder = tiny_model(variant)
    runner = small_runner(folder, **ON_GPU)
    assert runner.kernels["graphs"] == "on"
    for prompt, answer in zip(PROMPTS, Driver(runner).generate(PROMPTS, 30, 20), strict=True):
        assert_greedy(folder, prompt, answer)


def test_a_start_compiles_its_kernels_on_threads(tmp_path, monkeypatch, caplog):
    folder, stages, in_stage = save_tiny_model(tmp_path, intermediate_size=208), [], []
    hooks = triton_modules()[0].knobs.runtime  # No other test has compiled GEMMs of this width.
    monkeypatch.setattr(hooks, "jit_cache_hook", lambda **_: in_stage.append(stages[-1]))
    load_runner(EngineConfig(folder=str(folder), **SMALL | ON_GPU), stages.append)
    assert set(in_stage) == {"compiling kernels"} and "one by one" not in caplog.text


def test_twins_run_on_the_gpu_without_graphs(tiny_model):
    folder = tiny_model("qwen2-mixed")
    runner = small_runner(folder, **ON_GPU, kernels=dict.fromkeys(TRIALS, "torch"))
    assert runner.kernels["graphs"] == "off"
    for prompt, answer in zip(PROMPTS, Driver(runner).generate(PROMPTS, 9, 20), strict=True):
        assert_greedy(folder, prompt, answer)


def test_overlapped_sampling_draws_the_same_text_as_a_cpu(tiny_model):
    sampling = SamplingParams(max_tokens=24, temperature=0.9, top_k=40, top_p=0.9, seed=5)
    gpu, cpu = (Engine(small_runner(tiny_model(), **settings)) for settings in (ON_GPU, {}))
    assert gpu.generate(PROMPTS, sampling) == cpu.generate(PROMPTS, sampling)


def test_padding_writes_no_page(tiny_model):
    driver = Driver(small_runner(tiny_model(), **ON_GPU))
    driver.generate(PROMPTS[:5], 4)
    assert (driver.pages(0)[driver.free[0]] == 0xFF).all()


@pytest.mark.parametrize("variant", ["llama", "qwen3-moe"])
def test_piecewise_graphs_equal_eager_steps_while_batches_change(tiny_model, variant):
    """Steps are queued without a wait, so the host reuses its buffers while earlier ones run."""
    hidden = []
    for eager in (False, True):
        sizes = {"kv_cache_tokens": 1 << 17, "max_num_seqs": 200, "enforce_eager": eager}
        runner = small_runner(tiny_model(variant), **ON_GPU | sizes)
        assert (runner._piecewise is None) == eager
        driver, draws, seen = Driver(runner), random.Random(0), []
        for row in range(200):
            decodes = dict.fromkeys(draws.sample(range(row), min(row, draws.randint(0, 3))))
            plan = driver.plan(decodes | {row: random_prompt(draws.randint(1, 250))})
            runner.launch(
                plan, inspect_hidden=lambda states, seen=seen: seen.append(states.clone())
            )
        hidden.append(torch.cat(seen))
    assert relative_error(*hidden) < 1e-3


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    """Large enough for the kernels that only long prompts get."""
    folder = tmp_path_factory.mktemp("long")
    return save_tiny_model(folder, "qwen3", head_dim=64, max_position_embeddings=20480)


def long_runner(folder, **settings):
    sizes = {"kv_cache_tokens": 1 << 17, "max_num_seqs": 100, "max_num_batched_tokens": 3000}
    return small_runner(folder, **(ON_GPU | sizes | settings), dtype="bfloat16")


def test_a_long_prompt_in_bfloat16_stays_near_transformers(long_model):
    driver, prompt = Driver(long_runner(long_model)), random_prompt(2740)
    parts = prompt[:2700], prompt[2700:2720], *([token] for token in prompt[2720:])
    logits = torch.cat([driver.prompt_logits(0, part) for part in parts])
    assert relative_error(logits, oracle_logits(long_model, prompt)) < 0.06


@pytest.mark.parametrize("fp8", [{}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}])
def test_a_ready_runner_neither_compiles_nor_plans_nor_waits(long_model, monkeypatch, fp8):
    attend, planned, compiled = cudnn._with_lse, set(), []

    def note_plan(*tensors, causal):
        if not tensors[0].is_meta:  # cuDNN plans nothing in the dry run.
            planned.add((causal, *((each.shape, each.stride()) for each in tensors)))
        return attend(*tensors, causal)

    monkeypatch.setattr(cudnn, "_with_lse", note_plan)
    driver, draws = Driver(long_runner(long_model, **fp8)), random.Random(0)
    planned_at_start = set(planned)
    hooks = triton_modules()[0].knobs.runtime
    monkeypatch.setattr(hooks, "jit_cache_hook", lambda **call: compiled.append(call["repr"]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for row, length in enumerate([2600, 2048, 1100, *range(1, 300, 3)][:100]):
            decodes = dict.fromkeys(draws.sample(range(row), draws.randint(0, row)))
            adjust = draws.choice([None, lambda logits: None])
            driver.runner.launch(driver.plan(decodes | {row: random_prompt(length)}), adjust)
            driver.runner.launch(driver.plan(decodes), adjust)
        for length in (3000, 2999, 2100, 2600, 700, 40):  # These turns follow a long context.
            driver.runner.launch(driver.plan({0: random_prompt(length)}))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert compiled == [] and planned == planned_at_start
    assert {causal for causal, *_ in planned} == {True, False}
