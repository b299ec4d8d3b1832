import logging
import os
import re
from unittest import mock

import pytest

from deploy.controller.budgets import DeviceInfo, fix_budgets
from hardware import platform
from hardware.platform import KERNEL_CHOICES, Platform, defaults, free_memory, gpu_count, resolve
from protocol.cluster import PoolConfig
from protocol.config import EngineConfig
from protocol.errors import ConfigError

CPU = Platform("cpu", onednn=True)
H100 = Platform("cuda", "H100", 0, "sm_90", 90, cuda_version=13)
A100 = Platform("cuda", "A100", 0, "sm_80", 80)
MI300 = Platform("rocm", "MI300X", 0, "gfx942")


def setup_on(card, **settings):
    return resolve(EngineConfig(folder="", memory_bytes=1 << 30, **settings), card)


@pytest.mark.parametrize("card", [CPU, H100, A100, MI300])
def test_every_default_is_logged_with_its_reason(card, caplog):
    with caplog.at_level(logging.INFO):
        setup_on(card)
    for name, (value, reason) in defaults(card).items():
        assert re.search(rf" {name}(, \w+)* = {value} \({re.escape(reason)}\)", caplog.text)


@pytest.mark.parametrize("operation", KERNEL_CHOICES)
def test_an_explicit_kernel_beats_the_table(operation, caplog):
    for choice in KERNEL_CHOICES[operation]:
        with caplog.at_level(logging.INFO):
            card = CPU if choice == "onednn" else H100
            assert setup_on(card, kernels={operation: choice}).kernels[operation] == choice
        assert f"{operation} = {choice} (set explicitly)" in caplog.text


@pytest.mark.parametrize(
    ("card", "given", "expected", "logged"),
    [
        (MI300, None, "1", ["1 (RCCL needs it"]),
        (MI300, "0", "0", ["0 (set explicitly"]),
        (H100, None, None, []),
    ],
)
def test_rccls_variable_is_set_before_the_runtime_starts_unless_the_user_has_set_it(
    monkeypatch, caplog, card, given, expected, logged
):
    name, seen = "HSA_NO_SCRATCH_RECLAIM", []
    monkeypatch.setattr("torch.version.hip", "7.2" if card.kind == "rocm" else None)
    monkeypatch.setattr("torch.cuda.device_count", lambda: seen.append(os.getenv(name)) or 8)
    with mock.patch.dict(os.environ), caplog.at_level(logging.INFO):
        os.environ.pop(name, None)
        os.environ.update({name: given} if given else {})
        gpu_count("cuda")
        setup_on(card)
    assert seen == [expected]
    assert re.findall(rf"{name} = (\d \((?:RCCL needs it|set explicitly))", caplog.text) == logged


def test_a_budget_from_the_controller_is_not_logged_as_the_users_setting(caplog):
    with caplog.at_level(logging.INFO):
        setup_on(CPU)
    assert "(this rank's share of the memory)" in caplog.text
    assert "set explicitly" not in caplog.text


def test_rocm_gets_no_kernel_that_is_written_for_nvidia():
    kernels = setup_on(MI300).kernels
    assert set(kernels.values()) == {"triton", "on", "off", "routed"}
    assert [name for name in kernels if kernels[name] == "off"] == [
        "cublas_gemm",
        "dependent_launch",
        "aux_stream",
    ]


@pytest.mark.parametrize(
    ("version", "choice"), [("3.5.1", "triton"), ("3.6.0", "gluon"), ("3.10.0", "triton")]
)
def test_gluon_is_chosen_only_with_a_triton_that_it_is_tested_with(
    monkeypatch, caplog, version, choice
):
    monkeypatch.setattr("triton.__version__", version)
    with caplog.at_level(logging.INFO):
        assert setup_on(H100).kernels["mla"] == choice
    assert ("gluon needs Triton 3.6 to 3.9" in caplog.text) == (choice == "triton")


@pytest.mark.parametrize("settings", [{"kernels": {"native_gemm": "off"}}, {"dtype": "float16"}])
def test_activations_are_not_rounded_without_the_native_gemm(settings):
    kernels = setup_on(MI300, **settings).kernels
    assert (kernels["native_gemm"], kernels["fp8_activations"]) == ("off", "off")


@pytest.mark.parametrize(
    ("card", "dtype", "operation", "message"),
    [
        (A100, "auto", "native_gemm", "a GPU with FP8 arithmetic"),
        (MI300, "float32", "native_gemm", "needs bfloat16"),
        (A100, "auto", "fp8_activations", "needs native_gemm = on, or bfloat16 on Hopper"),
        (H100, "float16", "fp8_activations", "needs native_gemm = on, or bfloat16 on Hopper"),
    ],
)
def test_a_gemm_that_cannot_run_is_refused(card, dtype, operation, message):
    with pytest.raises(ConfigError, match=message):
        setup_on(card, dtype=dtype, kernels={operation: "on"})


def test_a_gpu_without_triton_runs_the_references_and_says_so(caplog):
    with mock.patch.object(platform, "has_triton", lambda: False):
        setup = setup_on(H100)
    assert set(setup.kernels.values()) == {"torch", "off", "routed"}
    assert not setup.graphs and "graphs are off" in caplog.text


def test_graphs_need_a_gpu_and_yield_to_enforce_eager():
    assert setup_on(MI300).graphs and setup_on(MI300, kernels={"norm": "torch"}).graphs
    assert not setup_on(MI300, enforce_eager=True).graphs and not setup_on(CPU).graphs


@pytest.mark.parametrize(
    ("card", "settings", "message"),
    [
        (CPU, {"kernels": {"nrom": "torch"}}, "no operation 'nrom'"),
        (CPU, {"kernels": {"norm": "fast"}}, "must be triton or torch"),
        (CPU, {"kernels": {"norm": "triton"}}, "needs a GPU"),
        (H100, {"kernels": {"linear": "onednn"}}, "x86 CPU"),
        (MI300, {"kernels": {"prefill_attention": "cudnn"}}, "needs CUDA"),
        (H100, {"kernels": {"prefill_attention": "cudnn"}, "dtype": "float32"}, "16-bit"),
        (A100, {"kernels": {"dependent_launch": "on"}}, "capability 9.0"),
        (MI300, {"kernels": {"mla": "gluon"}}, "a Hopper GPU"),
        (H100, {"kernels": {"mla": "gluon"}, "dtype": "float16"}, "bfloat16 and Triton 3.6 to"),
        (A100, {"kv_cache_dtype": "fp8"}, "no FP8"),
    ],
)
def test_an_impossible_choice_is_refused(card, settings, message, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ConfigError, match=message):
        setup_on(card, **settings)


def test_asking_for_a_gpu_that_is_absent_is_an_error():
    with mock.patch("torch.cuda.device_count", return_value=0):
        assert gpu_count("auto") == gpu_count("cpu") == 0
        with pytest.raises(ConfigError, match="sees no GPU"):
            gpu_count("cuda")


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "9000", "memory.current": "5000", "memory.stat": "inactive_file 300"},
        {
            "memory.max": "max",
            "memory/memory.limit_in_bytes": "9000",
            "memory/memory.usage_in_bytes": "5000",
            "memory/memory.stat": "total_active_file 100\ntotal_inactive_file 200",
        },
    ],
)
def test_free_memory_keeps_within_a_container_limit(tmp_path, monkeypatch, files):
    (tmp_path / "memory").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(platform, "CGROUP_ROOT", tmp_path)
    assert free_memory(None) == 4300


@pytest.mark.parametrize(
    ("card", "share"), [(Platform("cpu"), 0.5), (Platform("cuda", gpu=0), 0.9)]
)
def test_an_engine_and_the_controller_take_the_documented_share(monkeypatch, card, share):
    monkeypatch.setattr("hardware.platform.free_memory", lambda gpu: 1000)
    site = DeviceInfo(host="a", gpu=card.gpu, free_memory=1000, cores=1)
    (budget,) = fix_budgets([(PoolConfig(), site)])
    assert (
        resolve(EngineConfig(folder=""), card).memory_bytes == budget.memory_bytes == 1000 * share
    )
