"""Hopper's assembly has no spills in MLA, nor the race that Triton 3.6 can put into a loop."""

from dataclasses import replace
from unittest import mock

import pytest

from engine.selfcheck.deepseek_v4 import V4_TRIALS, V4Shape, V4Trial
from engine.selfcheck.kernels import TRIALS, Trial, TrialShape
from hardware.platform import setup_without_device
from protocol.config import EngineConfig
from tests.cdna.conftest import rocm_triton as triton_3_6  # noqa: F401
from tests.engine.kernels.hazards import disassemble, overwritten_operands
from tests.engine.kernels.test_targets import PLATFORMS, launches_only_compile

NO_MODEL = EngineConfig(folder="")
LOOP = """
.L_x_0:
    /*00*/ LDS.128 R8, [R2] ;
    /*10*/ QGMMA.64x16x32.F32.E4M3.E4M3 R24, R8, gdesc[UR4], R24, gsb0 ;
    /*20*/ WARPGROUP.DEPBAR.LE gsb0, {pending} ;
    /*30*/ @P0 BRA `(.L_x_0) ;
    /*40*/ EXIT ;
"""


def test_a_write_in_the_next_turn_is_found():
    assert overwritten_operands(LOOP.format(pending="0x1")) == ["LDS.128 R8, [R2]"]
    assert overwritten_operands(LOOP.format(pending="0x0")) == []


def hazards(arch, launch, *arguments):
    """Gives those of each kernel that uses the warp group's matrix instructions."""
    platform, found = PLATFORMS[arch], {}
    setup = setup_without_device(NO_MODEL, platform, "bfloat16", prefill_attention="triton")

    def note(name, _, binary):
        if "wgmma" in binary.asm["ptx"] and (name, binary.hash) not in found:
            found[name, binary.hash] = overwritten_operands(disassemble(binary.asm["cubin"]))

    with launches_only_compile(platform, note), mock.patch("torch.nn.functional.one_hot"):
        launch(setup, *arguments)
    return list(found.values())


def quantized_gemms(setup, bits):
    trial = V4Trial(setup, V4Shape())
    weight = trial.matrices(1, 4096, 1024, bits)
    for tokens in (16, 600):  # Only the second has its inputs rounded to FP8.
        trial.kernels.grouped_gemm(trial.random(tokens, 1024), weight)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_gemms_have_no_hazard(triton_3_6, bits):  # noqa: F811
    assert triton_3_6(hazards, "sm_90", quantized_gemms, bits) == [[], []]


def spills_of_mla(fp8, rounds):
    """Says for each of Hopper's own kernels whether it stores registers in local memory."""
    platform, found = PLATFORMS["sm_90"], {}
    setup = setup_without_device(NO_MODEL, platform, "bfloat16", fp8_activations=rounds)

    def note(name, _, binary):
        if name.startswith("hopper"):
            found[name] = found.get(name) or " STL" in disassemble(binary.asm["cubin"])

    with launches_only_compile(platform, note):
        trial = V4Trial(setup, V4Shape(fp8=fp8, chunks=((0, 2),)))
        list(V4_TRIALS["mla"](trial))
        small_pages = trial.cache(trial.latent_format, 16, lambda start, end: range(end))
        queries = trial.latent_queries(), trial.random(trial.tokens, trial.shape.heads, 64)
        trial.mla.attention(*queries, 0.1, small_pages, None, trial.batch)
    return found


@pytest.mark.parametrize("fixture", ["compiling", "triton_3_6"])
@pytest.mark.parametrize(("fp8", "rounds"), [(False, "on"), (True, "on"), (True, "off")])
def test_hoppers_own_mla_spills_nothing(request, fixture, fp8, rounds):
    found = request.getfixturevalue(fixture)(spills_of_mla, fp8, rounds)
    assert found == {"hopper_mla": False, "hopper_expanded_mla": False}


def trials(setup, operation, fp8):
    if operation == "portable mla":
        operation, setup = "mla", replace(setup, kernels=setup.kernels | {"mla": "triton"})
    if operation in V4_TRIALS:
        shape = V4Shape(1024, 512, experts=8, per_token=2, token_counts=(40, 150, 600), fp8=fp8)
        list(V4_TRIALS[operation](V4Trial(setup, shape)))
    else:
        shape = TrialShape(inner=256, token_counts=(20, 1024), fp8=fp8)
        list(TRIALS[operation](Trial(setup, shape)))


@pytest.mark.slow
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    "operation",
    [
        "experts",
        "indexer",
        "sparse_attention",
        "mla",
        "portable mla",
        "linear",
        "prefill_attention",
    ],
)
def test_no_kernel_has_a_hazard(triton_3_6, operation, fp8):  # noqa: F811
    found = triton_3_6(hazards, "sm_90", trials, operation, fp8)
    assert found and not any(found)
