"""The GEMMs on AMD's own instructions round only where their reference does."""

from dataclasses import replace

import pytest
import torch

from engine.kernels.experts import reference
from engine.selfcheck.deepseek_v4 import V4Shape, V4Trial
from engine.selfcheck.kernels import relative_error
from hardware.tiles import TileTable
from protocol.config import EngineConfig
from tests.cdna.emulator.cards import worker_setup
from tests.cdna.emulator.dispatch import emulating

ROWS, OUTPUTS, INPUTS = 133, 72, 288  # None of them fills its last tile.


class OneTile(TileTable):
    """Launches every kernel with the same changes to its default tile."""

    def __init__(self, fields):
        self._fields = fields

    def launch(self, key, default, choices, run, out):
        run(default._replace(**self._fields))


def gemm_error(arch, bits, rows, groups, any_scales, tile):
    setup = replace(worker_setup(arch, EngineConfig(folder="")), tiles=OneTile(tile))
    trial = V4Trial(setup, V4Shape())
    weight = trial.matrices(groups, OUTPUTS, INPUTS, bits, any_scales)
    # Rows of very different sizes show a scale that is applied to another row.
    sizes = torch.exp2(trial.integers(40, rows, 1) - 25.0).bfloat16()
    x = trial.random(rows, groups * INPUTS) * sizes
    with emulating(arch) as launches:
        actual = trial.kernels.grouped_gemm(x, weight, dtype=torch.float32)
    expected = reference.grouped_gemm(x, weight, dtype=torch.float32)
    return relative_error(actual / sizes, expected / sizes), len(launches) == 2


@pytest.mark.parametrize(
    ("arch", "bits", "rows", "groups", "any_scales", "tile", "rounds"),
    [
        ("gfx942", 4, ROWS, 1, False, {}, False),
        ("gfx942", 8, 3, 2, True, {}, False),
        ("gfx942", 8, ROWS, 1, True, {}, True),
        ("gfx950", 4, 3, 1, False, {}, False),
        ("gfx950", 4, ROWS, 2, False, {"outputs": 256}, True),
        ("gfx950", 8, 3, 2, True, {}, False),
        ("gfx950", 8, ROWS, 1, True, {}, True),
        ("gfx950", 8, ROWS, 1, False, {"rows": 256, "outputs": 256}, True),
    ],
)
def test_a_gemm_equals_its_reference(
    rocm_triton, arch, bits, rows, groups, any_scales, tile, rounds
):
    error, rounded = rocm_triton(gemm_error, arch, bits, rows, groups, any_scales, tile)
    assert error < 1e-5
    assert rounded == rounds
