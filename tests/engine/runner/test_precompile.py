"""The dry run that compiles a worker's kernels on threads, for cards that this machine lacks."""

import json
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import TestCase, mock

import pytest

from benchmarks.shapes import MODELS
from engine.models.loader import load_model
from engine.runner.model_runner import ModelRunner, silent
from engine.runner.precompile import on_meta, precompile
from hardware.distributed.parallel_state import ParallelState
from hardware.platform import resolve
from hardware.vendor import triton_modules
from protocol.config import EngineConfig, ParallelConfig
from tests.cdna.conftest import rocm_triton as triton_3_6  # noqa: F401
from tests.engine.deepseek_v4.published import FLASH, FP4, add_dspark
from tests.engine.kernels.test_targets import PLATFORMS, launches_only_compile, pretend_card

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "kv_cache_tokens": 1024}
V4_LAYERS = {"num_hidden_layers": 2, "compress_ratios": [128, 4, 0], "num_hash_layers": 1}
PUBLISHED = {
    "v4": add_dspark(FLASH | FP4 | V4_LAYERS, targets=2),
    "glm": MODELS["glm"],
    "r1": MODELS["v3"],
    "qwen3": MODELS["0.6B"] | {"num_hidden_layers": 2},
}


def card_setup(arch, name, folder, **settings):
    """Triton keeps kernels for each card, so under a new `name` it starts with none."""
    platform = replace(PLATFORMS[arch], name=name, gpu=0, cuda_version=13)
    pretend_card(platform)
    return resolve(EngineConfig(folder=str(folder), memory_bytes=250 << 30, **settings), platform)


def published_setup(arch, name, folder, family, **settings):
    (folder / "config.json").write_text(json.dumps(PUBLISHED[family]))
    return card_setup(arch, name, folder, load_format="dummy", kv_cache_dtype="fp8", **settings)


@contextmanager
def noting_compiles():
    """Gives a list that gains the thread's name for each kernel, which is never really built."""
    threads = []

    def note(*_, **__):
        threads.append(threading.current_thread().name)
        return mock.MagicMock()

    with (
        mock.patch.object(triton_modules()[0].compiler, "compile", note),
        TestCase().assertNoLogs(level=logging.WARNING),
    ):
        yield threads


def compiles_of_a_start(arch, folder):
    """The runner that follows the dry run has real tensors, though in host memory."""
    kernels = {"prefill_attention": "triton"}  # cuDNN takes no host memory.
    setup, stages = card_setup(arch, "tiny", folder, **SMALL, kernels=kernels), []
    with noting_compiles() as threads:
        precompile(setup, stages.append)
        setup = replace(setup, platform=replace(setup.platform, gpu=None), graphs=False)
        with launches_only_compile(setup.platform, lambda *_: None):
            ModelRunner(load_model(setup, silent), setup)._warm_up(silent)
    return threads, stages


def test_the_warm_up_finds_every_kernel_compiled(triton_3_6, tiny_v4):  # noqa: F811
    threads, stages = triton_3_6(compiles_of_a_start, "gfx950", tiny_v4())
    assert len(threads) > 10 and all(name.startswith("compiling") for name in threads)
    assert stages[-1] == f"compiling kernels {len(threads)}/{len(threads)}"


def compiles_of_a_rank(folder, family, parallel):
    setup = published_setup("sm_90", family, folder, family, speculative_tokens=2)
    with noting_compiles() as threads:
        precompile(replace(setup, ranks=ParallelState(parallel)), silent)
    return len(threads)


@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("v4", ParallelConfig(dp=8, rank=3)),
        ("glm", ParallelConfig(tp=8, rank=3)),
        ("r1", ParallelConfig(dp=8)),
        ("qwen3", ParallelConfig()),
    ],
)
def test_a_dry_run_needs_no_values_and_no_other_rank(compiling, tmp_path, family, parallel):
    assert compiling(compiles_of_a_rank, tmp_path, family, parallel) > 10


def launches_around_a_failed_dry_run(folder):
    """Gives the warning, and whether each launch only compiled."""
    from engine.kernels.rowwise import _rms_norm

    def launch():
        _rms_norm[(1,)]()

    def fail(*_):
        launch()
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(launch).result()
        raise NotImplementedError("no such operation")

    with (
        mock.patch.object(triton_modules()[0].JITFunction, "run") as run,
        mock.patch.object(ModelRunner, "_warm_up", fail),
        TestCase().assertLogs(level=logging.WARNING) as logs,
    ):
        precompile(card_setup("sm_90", "failing", folder, **SMALL), silent)
        launch()
    return logs.output, [call.kwargs["warmup"] for call in run.call_args_list]


def test_a_dry_run_holds_back_only_its_own_launches_and_may_fail(compiling, tiny_model):
    [warning], only_compiled = compiling(launches_around_a_failed_dry_run, tiny_model())
    assert "one by one" in warning and "no such operation" in warning
    assert only_compiled == [True, False, False]


def warnings_without_a_compiler(folder):
    with (
        mock.patch.object(triton_modules()[0].compiler, "compile", side_effect=OSError("no ptxas")),
        TestCase().assertLogs(level=logging.WARNING) as logs,
    ):
        precompile(card_setup("sm_90", "no compiler", folder, **SMALL), silent)
    return logs.output


def test_kernels_that_fail_on_their_threads_give_one_warning(compiling, tiny_model):
    [warning] = compiling(warnings_without_a_compiler, tiny_model())
    assert "one by one" in warning and "no ptxas" in warning


def compiles_with_settings(folder, settings):
    setup = card_setup("sm_90", str(settings), folder, **SMALL | settings)
    with noting_compiles() as threads:
        precompile(setup, silent)
    return threads


@pytest.mark.parametrize(
    "settings", [{"kernels": {"sample": "torch"}}, {"kv_cache_tokens": 1 << 40}], ids=str
)
def test_no_dry_run_for_references_or_a_config_that_is_refused(compiling, tiny_model, settings):
    assert compiling(compiles_with_settings, tiny_model(), settings) == []


def binaries_of_a_start(arch, folder, on_threads):
    name, binaries = f"threads {on_threads}", {}
    setup = published_setup(arch, name, folder, "v4", max_num_batched_tokens=2048)

    def note(_name, _options, binary):
        binaries[binary.hash] = binary.kernel

    with (
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(folder / name)),
        TestCase().assertNoLogs(level=logging.WARNING),
    ):
        if on_threads:
            precompile(setup, silent)
        with launches_only_compile(setup.platform, note):
            ModelRunner(load_model(on_meta(setup), silent), on_meta(setup))
    return binaries


@pytest.mark.slow
@pytest.mark.parametrize("arch", PLATFORMS)
def test_threads_build_the_same_binaries(triton_3_6, tmp_path, arch):  # noqa: F811
    """LLVM's options are global, and AMD's linker resets them while other threads compile."""
    alone, together = (triton_3_6(binaries_of_a_start, arch, tmp_path, on) for on in (False, True))
    assert len(alone) > 100 and together == alone
