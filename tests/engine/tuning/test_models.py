"""Tunes whole models. Triton's interpreter has no times, so a cost stands in for the clock."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from engine import tuning
from engine.runner.startup import load_runner
from engine.selfcheck.deepseek_v4 import V4_TRIALS
from hardware.platform import resolve
from hardware.vendor import triton_modules
from protocol.config import EngineConfig, ParallelConfig
from tests.engine.deepseek_v4.published import FLASH, FP4
from tests.engine.deepseek_v4.tiny import VARIANTS, save_tiny_v4
from tests.engine.driver import SMALL, Driver, small_runner
from tests.support.oracle import oracle_logits, random_prompt
from tests.support.tiny_models import save_tiny_model

ATTENTION = dict.fromkeys(["decode_attention", "prefill_attention"], "triton")
LIMITS = {"max_num_seqs": 1, "max_num_batched_tokens": 12, "max_model_len": 24}


def tune_then_serve(folder, kernels, prompt, parallel=None):
    """The first other tile that a key is timed with wins, so that no default survives."""
    path, stages = Path(folder, "tiles.json"), []
    settings = SMALL | LIMITS | {"kernels": kernels, "parallel": parallel or ParallelConfig()}
    setup = resolve(EngineConfig(folder=str(folder), load_format="dummy", **settings))
    times = []

    def progress(*stage):
        stages.append(stage)
        times[:] = [1, 2]

    with mock.patch("engine.tuning.tuner.microseconds", lambda _: times.pop() if times else 2):
        added = tuning.tune(setup, path, progress)
        assert stages[-1][1:] == (len(added), len(added))
        assert tuning.tune(setup, path, progress) == {}
    if parallel:
        return added, None
    runner = small_runner(folder, kernels=kernels, tuned_tiles=str(path), **LIMITS)
    assert runner.kernels["tiles"] == "tuned"
    return added, Driver(runner).prompt_logits(0, prompt)


def kinds(added):
    return {key.split(",")[0] for key in added}


@pytest.mark.parametrize("linear", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_a_dense_model_on_tuned_tiles_equals_transformers(interpreted, tmp_path, linear):
    folder, prompt = save_tiny_model(tmp_path, num_hidden_layers=2), random_prompt(12)
    added, logits = interpreted(tune_then_serve, folder, ATTENTION | {"linear": linear}, prompt)
    gemms = {"gemm", "gated gemm", "gemv", "gated gemv"} if linear == "triton" else set()
    assert kinds(added) == {"prefill attention", "decode attention", *gemms}
    assert {(tile.microseconds, tile.default_microseconds) for tile in added.values()} == {(1, 2)}
    torch.testing.assert_close(logits, oracle_logits(folder, prompt), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [None, ParallelConfig(tp=2, dp=2)])
def test_deepseek_v4_on_tuned_tiles_equals_transformers(interpreted, tmp_path, parallel):
    layers = {"num_hidden_layers": 1, "compress_ratios": [4], "index_topk": 2}
    folder, prompt = save_tiny_v4(tmp_path, VARIANTS["flash"] | layers), random_prompt(12)
    kernels = dict.fromkeys(V4_TRIALS, "triton")
    added, logits = interpreted(tune_then_serve, folder, kernels, prompt, parallel)
    assert kinds(added) >= {"grouped gemm", "routed gemm", "routed gated gemm", "sparse attention"}
    if parallel is None:
        torch.testing.assert_close(logits, oracle_logits(folder, prompt), atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.timeout(1800)
def test_a_worker_with_a_table_from_the_command_compiles_nothing_once_ready(tmp_path, monkeypatch):
    small = {"num_hidden_layers": 4, "n_routed_experts": 16, "vocab_size": 1000}
    (tmp_path / "config.json").write_text(json.dumps(FLASH | FP4 | small))
    path, limits = tmp_path / "tiles.json", {"max_num_seqs": 4, "max_num_batched_tokens": 100}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in limits.items()]
    command = [sys.executable, "-m", "kvferry", "tune", tmp_path, "--output", path, *flags]
    subprocess.run(command, check=True)
    settings = {"kv_cache_tokens": 8192, "memory_bytes": 8 << 30, "tuned_tiles": str(path)}
    runner = load_runner(
        EngineConfig(folder=str(tmp_path), load_format="dummy", **settings, **limits)
    )
    compiled, knobs, driver = [], triton_modules()[0].knobs, Driver(runner)
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **job: compiled.append(job["repr"]))
    for length in (3, 17, 40, 100):
        runner.launch(driver.plan({0: random_prompt(length)})).result()
    assert runner.kernels["tiles"] == "tuned"
    assert compiled == []
