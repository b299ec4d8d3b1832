"""The packed formats, byte by byte."""

import pytest
import torch

from engine.kernels.deepseek_v4.reference import decode, encode
from engine.kernels.experts.operands import GroupedWeight
from engine.kernels.operands import RowFormat
from engine.kernels.reference import round_to_fp8
from tests.engine.driver import Driver, small_runner
from tests.support.oracle import oracle_logits, random_prompt

CPU = torch.device("cpu")
LAYOUTS = pytest.mark.parametrize("native_fp8", [None, torch.float8_e4m3fn, torch.float8_e4m3fnuz])


def test_a_packed_row_is_448_fp8_then_64_bfloat16_then_7_exponents():
    sizes = 2.0 ** torch.arange(8).repeat_interleave(64)
    row = encode(448 * sizes[None], RowFormat(512, torch.float8_e4m3fn, fine=64, scaled=True))[0]
    assert row[:448].view(torch.float8_e4m3fn).tolist() == [448] * 448
    assert row[448:576].view(torch.bfloat16).tolist() == [448 * 128] * 64
    assert row[576:].tolist() == [127, 128, 129, 130, 131, 132, 133, 0]


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
@pytest.mark.parametrize("size", [0, 1e-3, 1, 1e6])
def test_packed_rows_keep_three_bits_at_any_size(fp8, size):
    values = size * torch.randn(50, 512, generator=torch.Generator().manual_seed(0))
    form = RowFormat(512, fp8, fine=64, scaled=True)
    restored = decode(encode(values, form), form)
    torch.testing.assert_close(restored, values, rtol=2**-4, atol=size * 1e-4)
    assert torch.equal(restored[:, 448:], values[:, 448:].bfloat16().float())


def test_an_fp8_cache_stays_near_the_exact_logits(tiny_v4):
    folder, prompt = tiny_v4("pro"), random_prompt(140)
    logits = Driver(small_runner(folder, kv_cache_dtype="fp8")).prompt_logits(0, prompt)
    # The median, since rounding sends a few tokens to other experts or entries.
    assert 1e-4 < (logits - oracle_logits(folder, prompt)).abs().median() < 0.05


@LAYOUTS
def test_fp4_comes_low_half_first_with_the_sign_in_the_top_bit(native_fp8):
    matrices = GroupedWeight.empty((1, 1, 64), 4, torch.float32, CPU, native_fp8)
    matrices.write(0, torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x9F, 0, 0, 0] * 4]).byte())
    matrices.write_scales(0, torch.tensor([[127, 125]]).byte())
    sixteen = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -6, -0.5, 0, 0, 0, 0, 0, 0]
    assert matrices.read(0)[0].tolist() == 2 * sixteen + 2 * [value / 4 for value in sixteen]


@LAYOUTS
def test_every_fp8_code_keeps_its_value(native_fp8):
    """In gfx942's format, the code of a checkpoint's negative zero would be NaN."""
    codes = torch.arange(256).byte().view(torch.float8_e4m3fn)[None]
    matrices = GroupedWeight.empty((1, 1, 256), 8, torch.float32, CPU, native_fp8)
    matrices.write(0, codes)
    matrices.write_scales(0, torch.tensor([[0.25, 4.0]]))
    expected = codes.float() * torch.tensor([0.25, 4.0]).repeat_interleave(128)
    torch.testing.assert_close(matrices.read(0), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("scale", [0.3, -0.5])
def test_one_scale_that_is_no_power_of_two_rules_out_the_scaled_instructions(scale):
    matrices = GroupedWeight.empty((1, 3, 128), 8, torch.float32, CPU, torch.float8_e4m3fn)
    matrices.write_scales(0, torch.tensor([[0.5]]))
    assert matrices.exponent_scales
    matrices.write_scales(1, torch.tensor([[scale]]))
    matrices.write_scales(2, torch.tensor([[2.0]]))
    assert not matrices.exponent_scales


def test_activations_are_scaled_by_the_least_power_of_two_that_fits_128_of_them():
    x = torch.zeros(1, 258)
    # FP8's least step is 2**-9, so it survives beside 448 and is rounded away beside 449.
    x[0, :2], x[0, 128:130] = torch.tensor([448, 2**-9]), torch.tensor([449, 2**-9])
    x[0, 256:] = torch.tensor([17.0, 19.5])
    rounded = round_to_fp8(x)[0]
    assert rounded[[0, 1, 128, 129, 256, 257]].tolist() == [448, 2**-9, 448, 0, 16, 20]
