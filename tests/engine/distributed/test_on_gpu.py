"""What one card can show: two ranks that share it over gloo, and NCCL with a group of one."""

import json
from dataclasses import replace

import pytest
import torch

from engine.engine import Engine
from engine.models.loader import load_model
from engine.runner.model_runner import ModelRunner
from hardware.distributed import collectives
from hardware.distributed.mesh import Mesh, open_rendezvous
from hardware.distributed.parallel_state import ParallelState
from hardware.platform import resolve
from hardware.vendor import triton_modules
from kvferry.doctor.ranks import check_collectives, prove_replay
from protocol.config import EngineConfig, ParallelConfig
from protocol.requests import SamplingParams
from tests.engine.deepseek_v4.published import FLASH, FP4
from tests.engine.distributed.test_tokens import (
    PROMPTS,
    assert_answers,
    note_drafts,
    prompt_logprobs,
)
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.ranks import HOST, SECRET, SMALL, Group

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "memory_bytes": 12 << 30, "max_num_batched_tokens": 64}


@pytest.mark.parametrize(
    ("model", "tp", "dp"),
    [("llama", 2, 1), ("qwen3-moe", 2, 1), ("qwen3-moe", 1, 2), ("v4", 2, 1), ("v4", 1, 2)],
)
def test_two_ranks_on_one_card_equal_the_oracle(tiny_model, with_head, model, tp, dp):
    folder, drafts = (with_head.folder, 2) if model == "v4" else (tiny_model(model), None)
    with Group(folder, tp, dp, speculative_tokens=drafts, timeout_s=400, **ON_GPU) as group:
        kernels = group.runners[0].kernels
        assert (kernels["collectives"], kernels["graphs"]) == ("gloo", "off")
        assert kernels["experts"] == kernels["decode_attention"] == "triton"
        assert_answers(folder, group, [PROMPTS, [random_prompt(5)]][:dp])


def test_at_real_widths_two_ranks_stay_near_one_and_nothing_compiles_late(tmp_path, monkeypatch):
    small = {"num_hidden_layers": 4, "n_routed_experts": 16, "vocab_size": 1000}
    (tmp_path / "config.json").write_text(json.dumps(FLASH | FP4 | small))
    settings = ON_GPU | {"dtype": "bfloat16", "load_format": "dummy", "enforce_eager": True}
    settings |= {"max_num_batched_tokens": 256, "timeout_s": 400}
    logprobs, compiled, knobs = [], [], triton_modules()[0].knobs
    for tp, dp in (1, 1), (2, 1), (1, 2):
        with Group(tmp_path, tp, dp, **settings) as group, monkeypatch.context() as patch:
            patch.setattr(
                knobs.runtime, "jit_cache_hook", lambda **job: compiled.append(job["repr"])
            )
            logprobs.append(prompt_logprobs(group, random_prompt(300)))
    for divided in logprobs[1:]:
        assert (divided - logprobs[0]).abs().median() < 0.05 * logprobs[0].std()
    assert compiled == []


@pytest.fixture
def nccl_ranks():
    """One rank, whose model calls every collective as if it had peers."""
    mesh = Mesh(parallel := ParallelConfig(rendezvous=open_rendezvous(HOST)), HOST, SECRET)
    groups = [
        collectives.ProcessGroup(mesh, name, range(1), "nccl", HOST) for name in ("tensor", "data")
    ]
    for group in groups:
        collectives.prove(group, torch.device("cuda"))
    ranks = ParallelState(parallel, mesh, *groups)
    yield ranks
    ranks.close()


@pytest.mark.parametrize("model", ["qwen3-moe", "v4"])
def test_nccl_is_captured_and_replays_equal_to_eager_steps(
    tiny_model, with_head, nccl_ranks, monkeypatch, model
):
    folder, drafts = (with_head.folder, 2) if model == "v4" else (tiny_model(model), None)
    config = EngineConfig(folder=folder, speculative_tokens=drafts, **(SMALL | ON_GPU))
    setup, calls, run = (
        replace(resolve(config), ranks=nccl_ranks),
        [],
        collectives.ProcessGroup._run,
    )

    def note_call(group, call, *tensors, **options):
        calls.append((call, torch.cuda.is_current_stream_capturing()))
        return run(group, call, *tensors, **options)

    monkeypatch.setattr(collectives.ProcessGroup, "_run", note_call)
    loaded = load_model(setup, lambda stage: None)
    engines = [Engine(ModelRunner(loaded, replace(setup, graphs=on))) for on in (True, False)]
    captured = {call.__name__ for call, capturing in calls if capturing}
    assert {"all_reduce", "all_to_all_single", "broadcast"} < captured

    results, counts = [], []
    for engine in engines:
        calls.clear()
        noted = note_drafts(engine) if drafts else []
        results.append((engine.generate(PROMPTS, SamplingParams(max_tokens=40)), noted))
        counts.append(len(calls))
    engines[0].runner.close()
    assert results[0] == results[1]
    assert counts[0] < counts[1] / 4  # the others were replayed
    for prompt, answer in zip(PROMPTS, results[0][0], strict=True):
        assert_greedy(folder, prompt, answer)


def test_the_doctors_checks_of_collectives(nccl_ranks):
    prove_replay(nccl_ranks.tensor)
    assert check_collectives(ranks=2, gpus=1, nbytes=1 << 20)["backend"] == "gloo"
