"""Every kernel compiles for cards that this machine lacks, as the engine would launch it there."""

import importlib
import pkgutil
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from engine.selfcheck.kernels import TRIALS, Trial, TrialShape
from hardware.platform import Platform, setup_without_device
from hardware.vendor import triton_modules
from protocol.config import EngineConfig

PLATFORMS = {
    "gfx942": Platform("rocm", arch="gfx942", cores=304),
    "gfx950": Platform("rocm", arch="gfx950", cores=256, shared_memory=160 << 10),
    "sm_90": Platform("cuda", arch="sm_90", capability=90, cores=132, shared_memory=232448),
}


def pretend_card(platform):
    """Gives Triton a driver that names this card, and that can launch nothing."""
    triton, _ = triton_modules()
    cuda = platform.kind == "cuda"
    card = ("cuda", platform.capability, 32) if cuda else ("hip", platform.arch, 64)
    driver = SimpleNamespace(
        get_current_device=lambda: platform.card,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget(*card),
    )
    triton.runtime.driver.set_active(driver)


@contextmanager
def launches_only_compile(platform, note):
    """Calls `note` with each kernel's name, its options and its binary."""
    triton, _ = triton_modules()
    pretend_card(platform)
    launch = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        binary = launch(kernel, *arguments, warmup=True, **options)
        assert binary.asm["cubin" if platform.kind == "cuda" else "hsaco"]
        note(kernel.__name__, options, binary)

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield


@contextmanager
def compiling_for(platform):
    """Gives a list that gains (name, shared memory) for each variant that is launched."""
    built, met = [], set()

    def note(name, _, binary):
        if binary.hash not in met:
            met.add(binary.hash)
            built.append((name, binary.metadata.shared))

    with launches_only_compile(platform, note):
        yield built


def compile_kernels(
    platform,
    shape,
    operations=tuple(TRIALS),
    dtype="bfloat16",
    trials=TRIALS,
    trial=Trial,
    mla="triton",
):
    """What the trials launch."""
    kernels = {"prefill_attention": "triton", "mla": mla}
    setup = setup_without_device(EngineConfig(folder=""), platform, dtype, **kernels)
    with (
        compiling_for(platform) as built,
        mock.patch("torch.nn.functional.one_hot"),  # of tokens that were never written
    ):
        for operation in operations:
            list(trials[operation](trial(setup, shape)))
    return built


def launched_kernels(package="engine.kernels"):
    """The names of all Triton functions that are launched somewhere in the package."""
    triton, _ = triton_modules()
    names = set()
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        module = importlib.import_module(f"{package}.{found.name}")
        source = module.__loader__.get_source(module.__name__)
        names |= {
            name
            for name, value in vars(module).items()
            if isinstance(value, triton.JITFunction) and f"{name}[" in source
        }
    return names


@pytest.mark.parametrize("arch", PLATFORMS)
def test_every_kernel_compiles_and_fits(compiling, arch):
    platform = PLATFORMS[arch]
    plain = TrialShape(inner=256, token_counts=(1, 20, 1024), chunks=((2100, 3),))
    built = compiling(compile_kernels, platform, plain)
    fp8 = replace(
        plain, fp8=True, window=100, qk_norms=False, biases=True, sinks=True, token_counts=(300,)
    )
    operations = ("linear", "rope", "decode_attention", "prefill_attention")
    built += compiling(compile_kernels, platform, fp8, operations)
    # cuDNN cannot run here, and its merge runs only beside it.
    unused = {"_merge_piece", *(["_gated_gemm"] if platform.kind == "rocm" else [])}
    assert {name for name, _ in built} == compiling(launched_kernels) - unused
    assert [kernel for kernel in built if kernel[1] > platform.shared_memory] == []


def test_a_gemv_narrower_than_one_prefetch_compiles(compiling):
    shape = TrialShape(hidden=16, inner=16, token_counts=(1,))
    built = compiling(compile_kernels, PLATFORMS["sm_90"], shape, ("linear",))
    assert {name for name, _ in built} == {"_gemv"}


def test_attention_fits_a_card_before_ampere(compiling):
    t4 = Platform("cuda", arch="sm_75", capability=75, cores=40, shared_memory=64 << 10)
    shape = TrialShape(chunks=((0, 40),))
    built = dict(compiling(compile_kernels, t4, shape, ("prefill_attention",), "float16"))
    assert max(built["_prefill"], built["_decode"]) <= t4.shared_memory
