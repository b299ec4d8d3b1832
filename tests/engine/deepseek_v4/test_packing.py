"""The packed formats, byte by byte."""

import pytest
import torch

from engine.kernels.deepseek_v4.reference import decode, encode
from engine.kernels.experts.operands import GroupedWeight
from engine.kernels.operands import RowFormat
from tests.engine.driver import Driver, small_runner
from tests.support.oracle import oracle_logits, random_prompt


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


def test_fp4_comes_low_half_first_with_the_sign_in_the_top_bit():
    matrices = GroupedWeight.empty((1, 1, 64), 4, torch.float32, torch.device("cpu"))
    matrices.write(0, torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x9F, 0, 0, 0] * 4]).byte())
    matrices.write_scales(0, torch.tensor([[127, 125]]).byte())
    sixteen = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -6, -0.5, 0, 0, 0, 0, 0, 0]
    assert matrices.read(0)[0].tolist() == 2 * sixteen + 2 * [value / 4 for value in sixteen]
