"""Checks this machine's kernels and CUDA graphs, with no model to download."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from msgspec import structs
from torch import Tensor

from engine.core.scheduler_output import NewRequest, SchedulerOutput, TableWrite
from engine.models.loader import load_model
from engine.runner.model_runner import ModelRunner
from engine.selfcheck.deepseek_v4 import V4_TRIALS, V4Shape, check_v4_kernel
from engine.selfcheck.kernels import (
    TOLERANCES,
    TRIALS,
    KernelCheck,
    TrialShape,
    check_kernel,
    relative_error,
)
from hardware.platform import ResolvedConfig, resolve
from protocol.config import EngineConfig
from protocol.requests import SamplingParams

REQUESTS, PAGE_TOKENS, REQUEST_PAGES = 12, 16, 4
MODEL = {
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 5000,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}


def check_engine(config: EngineConfig) -> Iterator[KernelCheck]:
    """Check each selected kernel against its reference, and graph replay against eager steps.

    The config's folder is not read. On a CPU there is nothing to check.
    """
    setup = resolve(config)
    if setup.platform.gpu is None:
        return
    torch.cuda.set_device(setup.platform.gpu)
    shape = TrialShape(fp8="fp8" in (config.quantization, config.kv_cache_dtype))
    for operation in TRIALS:
        if setup.kernels[operation] != "torch":
            yield check_kernel(operation, setup, shape)
    for operation in V4_TRIALS:
        if setup.kernels[operation] != "torch":
            yield check_v4_kernel(operation, setup, V4Shape(fp8=shape.fp8))
    if setup.graphs:
        yield check_graphs(setup)


def check_graphs(setup: ResolvedConfig) -> KernelCheck:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        config = structs.replace(
            setup.config,
            folder=folder,
            load_format="dummy",
            block_size=PAGE_TOKENS,
            kv_cache_tokens=REQUESTS * REQUEST_PAGES * PAGE_TOKENS,
            max_model_len=None,
        )
        setup = replace(setup, config=config, max_num_seqs=REQUESTS, max_num_batched_tokens=64)
        model = load_model(setup, lambda stage: None)
    replayed, eager = (
        _decode(ModelRunner(model, replace(setup, graphs=on))) for on in (True, False)
    )
    return KernelCheck("graphs", relative_error(replayed, eager), TOLERANCES[setup.dtype])


def _decode(runner: ModelRunner) -> Tensor:
    """Return the hidden states of steps whose requests keep changing, launched without a wait."""
    runner.pool.tensor.fill_(0xFF)
    lengths, hidden = [0] * REQUESTS, []
    for step in range(REQUEST_PAGES * PAGE_TOKENS):
        running = [(step + 5 * i) % REQUESTS for i in range(1 + step * 7 % REQUESTS)]
        plan = SchedulerOutput(
            running, [lengths[index] for index in running], [1] * len(running), decodes=len(running)
        )
        plan.decodes -= step % 3 == 0  # A step with a prompt's token replays piecewise graphs.
        plan.sampled = list(range(len(running)))
        plan.token_ids = [step * REQUESTS + index for index in running]
        for index in running:
            entry, within = divmod(lengths[index], PAGE_TOKENS)
            if lengths[index] == 0:
                plan.new_requests.append(NewRequest(index, SamplingParams(max_tokens=1), index))
            if within == 0:
                plan.table_writes.append(TableWrite(0, index, entry, [entry * REQUESTS + index]))
            lengths[index] += 1
        runner.launch(plan, inspect_hidden=lambda states: hidden.append(states.clone()))
    return torch.cat(hidden)
