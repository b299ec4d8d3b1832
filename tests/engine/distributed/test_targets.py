"""One of eight ranks at the published widths, on AMD cards that this machine lacks.

Its tensors have shapes and no memory, and its launches only compile. Triton's AMD back end has a
variant of each kernel for tensors over 2 GiB, which no tiny model meets.
"""

import json
from dataclasses import replace

import pytest

from engine.core.scheduler_output import SchedulerOutput, StepLoad
from engine.models.loader import load_model
from engine.runner.model_runner import ModelRunner, silent
from engine.runner.precompile import on_meta
from hardware.distributed.parallel_state import ParallelState
from hardware.platform import resolve
from protocol.config import EngineConfig, ParallelConfig
from tests.engine.deepseek_v4.published import FLASH, FP4, FP8, HEAD, PRO, add_dspark
from tests.engine.kernels.test_targets import PLATFORMS, compiling_for

RANKS = 8
LAYERS = {"num_hidden_layers": 2, "compress_ratios": [128, 4, 0], "num_hash_layers": 1}
CONFIGS = {
    "flash-fp8": FLASH | FP8 | HEAD | LAYERS,
    "pro-fp4": PRO | FP4 | HEAD | LAYERS,
    "flash-fp4-dspark": add_dspark(FLASH | FP4 | LAYERS, targets=2),
}
LENGTHS = (1, 3, 50, 100, 300, 700, 1500, 2200, 3000, 4000, 5500, 7000, 8191)


class Shapes:
    """A group that gives results of the right shape."""

    rank, size, backend = 0, RANKS, "nccl"
    all_reduce = broadcast = staticmethod(lambda x: x)

    def all_gather(self, x):
        return x.new_empty(RANKS, *x.shape)

    def all_to_all(self, x, sent, received):
        return x.new_empty(sum(received), *x.shape[1:])


def steps(dp):
    """Many short prompts. Then long ones, beside idle peers and full ones, and then none."""
    idle, full = StepLoad(0, 0, True), StepLoad(8192, 1, False)
    for count in (3, 7, 13, 25, 27, 50, 100, 200):  # A drafter's work follows the sequences.
        entries = list(range(count))
        yield SchedulerOutput(entries, [0] * count, [2] * count, [0] * 2 * count, sampled=entries)
    for length in LENGTHS:
        plan = SchedulerOutput([0], [0], [length], [0] * length, sampled=[0])
        if dp == 1:
            yield plan
            continue
        for peers in range(dp):
            yield replace(plan, loads=[plan.load, *[full] * peers, *[idle] * (dp - 1 - peers)])
        yield SchedulerOutput(loads=[idle, plan.load, *[idle] * (dp - 2)])


def compile_rank(folder, platform, tp, dp):
    """The kernels that its warm-up compiles, and those that later steps add."""
    config = EngineConfig(
        folder=str(folder),
        load_format="dummy",
        memory_bytes=250 << 30,
        speculative_tokens=2,
    )
    ranks = ParallelState(
        ParallelConfig(tp=tp, dp=dp), **{"tensor" if tp > 1 else "data": Shapes()}
    )
    setup = replace(on_meta(resolve(config, replace(platform, gpu=0))), ranks=ranks)
    with compiling_for(platform) as built:
        runner = ModelRunner(load_model(setup, silent), setup)
        warm = len(built)
        for plan in steps(dp):
            runner.launch(plan)
    return built[:warm], built[warm:]


@pytest.mark.slow
@pytest.mark.parametrize("arch", PLATFORMS)
@pytest.mark.parametrize(("tp", "dp"), [(RANKS, 1), (1, RANKS)])
@pytest.mark.parametrize("config", CONFIGS)
def test_a_ranks_kernels_compile_and_fit_and_none_is_late(
    compiling, tmp_path, config, tp, dp, arch
):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[config]))
    warm, late = compiling(compile_rank, tmp_path, PLATFORMS[arch], tp, dp)
    assert {"_grouped_gemm", "_sparse_attention", "_add_weighted"} < {name for name, _ in warm}
    assert [kernel for kernel in warm if kernel[1] > PLATFORMS[arch].shared_memory] == []
    assert late == []
