"""Every Triton kernel's gfx942 and gfx950 assembly gives what its reference gives."""

import ast
import functools
import importlib
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from tests.cdna.emulator.cards import CARDS
from tests.cdna.emulator.dispatch import emulating
from tests.cdna.trials import NAMES, run_trial
from tests.transport import test_kernels as pool_kernels

ROOT = Path(__file__).parents[2]
NVIDIA_ONLY = {
    "engine.kernels.tma._gated_gemm",
    "engine.kernels.cudnn._merge_piece",
    "engine.kernels.experts.cublas._dequantize",
}
# These trials read no cache, and so do the same at both precisions.
REPEATS = ("norm-fp8", "activation-fp8", "sample-fp8", "experts-fp8", "hyper_connections-fp8")
DISTINCT = [name for name in NAMES if not name.endswith(REPEATS)]
# As in gpt-oss, the experts' widths end in half a block of 128.
GPT_OSS = {
    "dense-prefill_attention-bf16": {"sinks": True, "head_dim": 64, "window": 128},
    "dense-decode_attention-fp8": {"sinks": True, "head_dim": 64},
    "v4-experts-bf16": {"biases": True, "hidden": 192, "inner": 192, "weight_bits": (4,)},
}


@functools.cache
def outcome(arch, name):
    return run_trial(arch, name)


@functools.cache
def pool_outcome(arch):
    """Gives the sums and the copies, and the launches. The kernels find the pool by its address."""
    pool = pool_kernels.random_pool()
    with (
        mock.patch.object(pool_kernels, "random_pool", return_value=pool),
        emulating(arch, [range(pool.address, pool.address + pool.nbytes)]) as launches,
    ):
        return pool_kernels.run_kernels(most_programs=7), launches


def triton_version(arch):
    return importlib.import_module("triton").__version__


def project_kernels():
    """The project's Triton functions, but for those that only other Triton functions use."""
    listed = subprocess.check_output(["git", "ls-files", "*.py", ":!tests"], cwd=ROOT, text=True)
    defined, used_inside, launched = {}, set(), set()
    for path in listed.splitlines():
        module = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        for node in ast.walk(ast.parse((ROOT / path).read_text())):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript):
                launched.add(f"{module}.{ast.unparse(node.func.value)}")
            decorators = map(ast.unparse, getattr(node, "decorator_list", []))
            if any(decorator.startswith("triton.jit") for decorator in decorators):
                defined[f"{module}.{node.name}"] = node.name
                used_inside |= {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
    return {full for full, name in defined.items() if full in launched or name not in used_inside}


def test_the_compiler_is_that_of_the_rocm_image(rocm_triton):
    assert rocm_triton(triton_version, "gfx942").startswith("3.6.")


@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("arch", CARDS)
def test_assembly_matches_the_reference(rocm_triton, arch, name):
    check, launches = rocm_triton(outcome, arch, name)
    assert launches
    assert check.passed, check


@pytest.mark.parametrize("name", ["v4-sparse_attention-bf16", "v4-indexer-fp8", "v4-mla-fp8"])
def test_nothing_is_read_ahead_of_a_context_that_has_no_entry_yet(rocm_triton, name):
    """The emulator refuses any access outside a kernel's tensors, which a GPU seldom notices."""
    trial = functools.partial(run_trial, decode_positions=(2,), chunks=((0, 2),))
    check, _ = rocm_triton(trial, "gfx950", name)
    assert check.passed, check


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.parametrize("arch", CARDS)
def test_assembly_matches_the_reference_at_real_widths(rocm_triton, arch, name):
    check, _ = rocm_triton(run_trial, arch, name, True)
    assert check.passed, check


@pytest.mark.slow
@pytest.mark.parametrize("name", GPT_OSS)
@pytest.mark.parametrize("arch", CARDS)
def test_sinks_and_biased_experts_match_the_reference(rocm_triton, arch, name):
    check, _ = rocm_triton(functools.partial(run_trial, **GPT_OSS[name]), arch, name)
    assert check.passed, check


@pytest.mark.parametrize("arch", CARDS)
def test_copies_and_checksums_equal_the_hosts(rocm_triton, arch):
    (sums, copied), _ = rocm_triton(pool_outcome, arch)
    pool = pool_kernels.random_pool()
    assert sums == pool_kernels.wait_for_checksums(pool)
    for spans in (pool_kernels.ALIGNED_SPANS, pool_kernels.RAGGED_SPANS):
        pool_kernels.copy_on_host(pool.array, pool.array, spans)
    assert copied == pool.read(0, pool.nbytes)


def test_no_kernel_is_left_out(rocm_triton):
    """If this fails, give the kernel a trial in engine/selfcheck, or a shape that reaches it."""
    ran = set()
    for arch in CARDS:
        ran.update(rocm_triton(pool_outcome, arch)[1])
        for name in DISTINCT:
            ran.update(rocm_triton(outcome, arch, name)[1])
    assert ran == project_kernels() - NVIDIA_ONLY
