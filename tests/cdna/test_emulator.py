"""The emulator runs each family of instructions rightly, and catches faults that are planted.

The emulator's instructions follow AMD's ISA manuals, and were never compared with a card. The
evidence for them is that they agree with the kernels' references. An instruction that it does not
know fails a test, even if it is never reached.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

from engine.selfcheck.kernels import relative_error
from hardware.vendor import triton_modules
from tests.cdna.emulator import dispatch
from tests.cdna.emulator.cards import CARDS
from tests.cdna.emulator.dispatch import emulating
from tests.cdna.emulator.memory import MemoryViolation
from tests.cdna.emulator.program import UnknownInstruction
from tests.cdna.trials import run_trial

triton, tl = triton_modules()

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
EXACT = 1e-5  # The inputs are exact in their formats, so only the sums round.


@triton.jit
def matmul(x, w, out, K: tl.constexpr, M: tl.constexpr, N: tl.constexpr, BLOCK_K: tl.constexpr):
    """`w` is [K, N], so it must be transposed on its way to the matrix units."""
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    acc = tl.zeros((M, N), tl.float32)
    for first in range(0, K, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        acc = tl.dot(tl.load(x + rows * K + k[None, :]), tl.load(w + k[:, None] * N + columns), acc)
    tl.store(out + rows * N + columns, acc)


@triton.jit
def scaled_matmul(
    x, x_scales, w, w_scales, out, K: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    X_FORMAT: tl.constexpr, W_FORMAT: tl.constexpr, PACKING: tl.constexpr,
):  # fmt: skip
    m, n = tl.arange(0, M), tl.arange(0, N)
    acc = tl.zeros((M, N), tl.float32)
    for first in range(0, K, 128):
        groups = first // 32 + tl.arange(0, 4)[None, :]
        a = tl.load(x + m[:, None] * K + first + tl.arange(0, 128)[None, :])
        b = tl.load(w + (n[None, :] * K + first) // PACKING + tl.arange(0, 128 // PACKING)[:, None])
        a_scales = None if x_scales is None else tl.load(x_scales + m[:, None] * (K // 32) + groups)
        b_scales = tl.load(w_scales + n[:, None] * (K // 32) + groups)
        acc = tl.dot_scaled(a, a_scales, X_FORMAT, b, b_scales, W_FORMAT, acc, fast_math=True)
    tl.store(out + m[:, None] * N + n[None, :], acc)


@triton.jit
def convert(x, out):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


@triton.jit
def tally(totals, counter, tickets):
    """The programs loop unequal times, so they part at a branch and meet again."""
    for turn in range(tl.program_id(0) % 5):
        tl.atomic_add(totals + tl.arange(0, 64) % 32, turn.to(tl.float32))
    tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))


@contextmanager
def loading(edit=lambda text: text, as_arch=None):
    """Edits each kernel's assembly before it runs. Gives a list of the texts."""
    load, texts = dispatch.load_kernel, []

    def edited(text, arch):
        texts.append(text)
        return load(edit(text), as_arch or arch)

    with mock.patch.object(dispatch, "load_kernel", edited):
        yield texts


def run_matmul(arch, dtype, shape=(64, 64, 64), direct=False, missing_rows=0, **options):
    """Gives the error, and the assembly."""
    torch.manual_seed(0)
    (m, n, block), k = shape, 512
    x, w, out = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype), torch.zeros(m, n)
    with emulating(arch), loading() as texts, triton.knobs.amd.scope():
        triton.knobs.amd.use_async_copy = direct
        matmul[(1,)](x[missing_rows:].clone(), w, out, k, m, n, block, **options)
    return relative_error(out, x.float() @ w.float()), texts[0]


def run_scaled_matmul(arch, x_format, w_format, m):
    torch.manual_seed(0)
    n, k, out = 64, 256, torch.zeros(m, 64)

    def operand(rows, form):
        if form == "bf16":
            values = torch.randn(rows, k).bfloat16()
            return values, None, values.float()
        scales = torch.randint(124, 130, (rows, k // 32), dtype=torch.uint8)
        if form == "e4m3":
            codes = torch.randn(rows, k).to(torch.float8_e4m3fn)
            values = codes.float()
        else:
            codes = torch.randint(256, (rows, k // 2), dtype=torch.uint8)
            values = E2M1[torch.stack([codes & 15, codes >> 4], dim=2).flatten(1).long()]
        return codes, scales, values * torch.exp2(scales - 127.0).repeat_interleave(32, dim=1)

    (*x, x_values), (*w, w_values) = operand(m, x_format), operand(n, w_format)
    with emulating(arch), loading() as texts:
        scaled_matmul[(1,)](*x, *w, out, k, m, n, x_format, w_format, k // w[0].shape[1])
    return relative_error(out, x_values @ w_values.T), texts[0]


@pytest.mark.parametrize(
    ("arch", "dtype", "options", "opcode"),
    [
        ("gfx942", torch.float8_e4m3fnuz, {}, "v_mfma_f32_32x32x16_fp8_fp8"),
        ("gfx950", torch.float8_e4m3fn, {}, "v_mfma_f32_32x32x64_f8f6f4"),
        ("gfx950", torch.float8_e4m3fn, {}, "ds_read_b64_tr_b8"),
        ("gfx950", torch.bfloat16, {}, "ds_read_b64_tr_b16"),
        ("gfx950", torch.bfloat16, {"direct": True, "shape": (64, 64, 128)}, " lds"),
        ("gfx942", torch.float16, {"shape": (128, 128, 32), "waves_per_eu": 8}, "scratch_load"),
    ],
)
def test_matmul(rocm_triton, arch, dtype, options, opcode):
    error, assembly = rocm_triton(partial(run_matmul, **options), arch, dtype)
    assert opcode in assembly
    assert error < EXACT


@pytest.mark.parametrize(
    ("arch", "x_format", "w_format", "rows", "opcode"),
    [
        ("gfx942", "bf16", "e2m1", 16, "v_mfma_f32_16x16x16_bf16"),
        ("gfx950", "bf16", "e2m1", 16, "v_cvt_scalef32_pk_bf16_fp4"),
        ("gfx950", "bf16", "e4m3", 16, "v_cvt_scalef32_pk_bf16_fp8"),
        ("gfx950", "e4m3", "e2m1", 16, "v_mfma_scale_f32_16x16x128_f8f6f4"),
        ("gfx950", "e4m3", "e2m1", 64, "v_mfma_scale_f32_32x32x64_f8f6f4"),
        ("gfx950", "e4m3", "e4m3", 64, "v_mfma_scale_f32_32x32x64_f8f6f4"),
    ],
)
def test_scaled_matmul(rocm_triton, arch, x_format, w_format, rows, opcode):
    error, assembly = rocm_triton(run_scaled_matmul, arch, x_format, w_format, rows)
    assert opcode in assembly
    assert error < EXACT


def test_only_gfx950_has_over_64_kib_of_lds(rocm_triton):
    run = partial(run_matmul, shape=(32, 128, 256))
    error, _ = rocm_triton(run, "gfx950", torch.bfloat16)
    assert error < EXACT
    with pytest.raises(MemoryViolation, match="needs 81920 bytes of LDS, but gfx942 has 65536"):
        rocm_triton(run, "gfx942", torch.bfloat16)


def converted(arch, x, dtype):
    out = torch.empty_like(x, dtype=dtype)
    with emulating(arch), loading() as texts:
        convert[(len(x) // 1024,)](x, out)
    return out.float().numpy(), texts[0]


@pytest.mark.parametrize("arch", CARDS)
def test_every_finite_bfloat16_rounds_to_fp8_as_in_torch(rocm_triton, arch):
    x = torch.arange(1 << 16).short().view(torch.bfloat16).nan_to_num()
    fp8 = CARDS[arch].fp8
    expected = x.float().clamp(-torch.finfo(fp8).max, torch.finfo(fp8).max).to(fp8)
    actual, assembly = rocm_triton(converted, arch, x, fp8)
    assert "_pk_fp8_" in assembly
    assert (actual == expected.float().numpy()).all()


def enter(arch, other):
    with emulating(arch), emulating(other):
        pass


def test_a_process_compiles_for_one_card_only(rocm_triton):
    with pytest.raises(RuntimeError, match="compiles for gfx942; start another for gfx950"):
        rocm_triton(enter, "gfx942", "gfx950")


def run_tally(arch, programs):
    totals, tickets = torch.zeros(32), torch.zeros(programs, dtype=torch.int32)
    with emulating(arch):
        tally[(programs,)](totals, torch.zeros(1, dtype=torch.int32), tickets)
    return totals.tolist(), tickets.tolist()


def test_atomics_in_loops_of_unequal_length(rocm_triton):
    programs = dispatch.WORKGROUPS_AT_ONCE + 2
    totals, tickets = rocm_triton(run_tally, "gfx950", programs)
    assert totals == [2 * sum(sum(range(program % 5)) for program in range(programs))] * 32
    assert sorted(tickets) == list(range(programs))


def trial_with_fault(arch, name, old="", new="", as_arch=None):
    with loading(lambda text: text.replace(old, new), as_arch):
        return run_trial(arch, name)[0]


def test_missing_barriers_are_caught(rocm_triton):
    name = "dense-decode_attention-bf16"
    assert rocm_triton(trial_with_fault, "gfx942", name).passed
    assert not rocm_triton(trial_with_fault, "gfx942", name, "s_barrier", "s_nop 0").passed


def test_the_wrong_fp8_format_is_caught(rocm_triton):
    assert rocm_triton(trial_with_fault, "gfx942", "dense-rope-fp8").passed
    assert not rocm_triton(trial_with_fault, "gfx942", "dense-rope-fp8", "", "", "gfx950").passed


def test_a_read_out_of_bounds_is_caught(rocm_triton):
    with pytest.raises(MemoryViolation, match=r"buffer_load.* outside the kernel's tensors"):
        rocm_triton(partial(run_matmul, missing_rows=1), "gfx942", torch.float8_e4m3fnuz)


@pytest.mark.parametrize(
    "line",
    [
        "v_sad_u8 v0, v1, v2, v3",
        "v_add_f32_e64 v0, v1, v2 mul:2",
        "s_memtime s[0:1]",
        "ds_add_u32 v0, v1",
        "global_atomic_inc v0, v1, s[0:1]",
        "v_mfma_i32_16x16x32_i8 v[0:3], v[4:5], v[6:7], 0",
    ],
)
def test_an_unknown_instruction_fails_even_if_it_is_never_reached(rocm_triton, line):
    with pytest.raises(UnknownInstruction, match=line.split()[0]):
        rocm_triton(trial_with_fault, "gfx942", "dense-norm-bf16", "s_endpgm", f"s_endpgm\n{line}")
