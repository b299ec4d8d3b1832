"""Every kernel compiles at Flash's widths for cards that this machine lacks."""

from dataclasses import replace

import pytest

from engine.selfcheck.deepseek_v4 import V4_TRIALS, V4Shape, V4Trial
from tests.cdna.conftest import rocm_triton as triton_3_6  # noqa: F401
from tests.engine.kernels.test_targets import PLATFORMS, compile_kernels, launched_kernels

FLASH = V4Shape(
    experts=2,
    per_token=2,
    weight_bits=(4,),
    token_counts=(3, 130),
    decode_positions=(5,),
    chunks=((0, 2),),
)
PACKED = replace(FLASH, fp8=True, weight_bits=(None, 8))


@pytest.mark.parametrize(
    "arch", ["gfx942", "gfx950", pytest.param("sm_90", marks=pytest.mark.slow)]
)
def test_every_kernel_compiles_and_fits(compiling, arch):
    platform, built = PLATFORMS[arch], []
    for shape in (FLASH, PACKED):
        trials = tuple(V4_TRIALS), "bfloat16", V4_TRIALS, V4Trial
        built += compiling(compile_kernels, platform, shape, *trials)
    packages = "engine.kernels.deepseek_v4", "engine.kernels.experts", "engine.kernels.mla"
    launched = {name for package in packages for name in compiling(launched_kernels, package)}
    # cuBLAS cannot run here, and _dequantize runs only beside it.
    expected = (launched | {"_quantize"}) - {"_dequantize"}
    assert {name for name, _ in built} == expected
    assert [kernel for kernel in built if kernel[1] > platform.shared_memory] == []


@pytest.mark.parametrize("fixture", ["compiling", "triton_3_6"])
def test_hoppers_own_mla_compiles_with_the_oldest_and_the_newest_gluon(request, fixture):
    hopper, trials = PLATFORMS["sm_90"], (("mla",), "bfloat16", V4_TRIALS, V4Trial, "gluon")
    built = dict(request.getfixturevalue(fixture)(compile_kernels, hopper, PACKED, *trials))
    assert {"hopper_mla", "hopper_expanded_mla"} <= set(built) and "_mla" not in built
    assert max(built.values()) <= hopper.shared_memory


@pytest.mark.slow
def test_mla_fits_a_card_after_hopper(compiling):
    b200 = replace(PLATFORMS["sm_90"], arch="sm_100", capability=100)
    built = compiling(compile_kernels, b200, FLASH, ("mla",), "bfloat16", V4_TRIALS, V4Trial)
    assert max(shared for _, shared in built) <= b200.shared_memory
