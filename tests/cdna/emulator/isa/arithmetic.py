"""The vector ALU operations in which each lane computes a function of its own operands."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, float64, int32, int64, ndarray, uint8, uint32, uint64

from tests.cdna.emulator.isa.formats import narrow, widen
from tests.cdna.emulator.waves import LANES

Function = Callable[..., Any]
SMALLEST_NORMAL = float32(2**-126)
LOWER_LANES = (uint64(1) << LANES.astype(uint64)) - 1  # Each lane's mask of the lanes below it.


class Operation(NamedTuple):
    """A function, and the types of its results and sources in the order of the operands."""

    results: list[str]
    sources: list[str]
    function: Function


OPERATIONS: dict[str, Operation] = {}


def _define(types: str, **functions: Function) -> None:
    sources, results = (side.split() for side in types.split("->"))
    for opcode, function in functions.items():
        OPERATIONS[opcode] = Operation(results, sources, function)


def _bits_of(x: ndarray) -> ndarray:
    """Add an axis of the value's bits, the lowest first."""
    return np.unpackbits(x[..., None].copy().view(uint8), axis=-1, bitorder="little")


def count_ones(x: ndarray) -> ndarray:
    return _bits_of(x).sum(axis=-1, dtype=uint32)


def reverse_bits(x: ndarray) -> ndarray:
    return np.packbits(_bits_of(x)[..., ::-1], axis=-1, bitorder="little").view(x.dtype)[..., 0]


def trailing_zeros(x: ndarray) -> ndarray:
    """Zero gives -1."""
    return np.where(x == 0, -1, _bits_of(x).argmax(axis=-1)).astype(uint32)


def leading_zeros(x: ndarray) -> ndarray:
    return trailing_zeros(reverse_bits(x))


def _permute_bytes(a: ndarray, b: ndarray, selectors: ndarray) -> ndarray:
    """Selectors 0 to 7 pick a byte of a:b, 8 to 11 a word's sign, 12 zeros, and the rest ones."""
    both, result = a.astype(uint64) << 32 | b, np.zeros((1, 1), uint32)
    for shift in (0, 8, 16, 24):
        selector = selectors >> shift & 0xFF
        byte = both >> 8 * (selector & 7) & 0xFF
        if selector.max() > 7:
            sign = both >> 16 * (selector & 3) + 15 & 1
            special = 0xFF * np.where(selector < 12, sign, selector > 12)
            byte = np.where(selector < 8, byte, special)
        result = result | byte.astype(uint32) << shift
    return result


def _u24(x: ndarray) -> ndarray:
    return x & 0xFFFFFF


def _i24(x: ndarray) -> ndarray:
    return x << 8 >> 8


def _multiply_high(a: ndarray, b: ndarray) -> ndarray:
    return (a.astype(int64) * b >> 32).astype(a.dtype)


def _of_three(pick: Function) -> Function:
    return lambda a, b, c: pick(pick(a, b), c)


def _median(a: ndarray, b: ndarray, c: ndarray) -> ndarray:
    """If any is NaN, the result is the least of the others."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle == middle, middle, np.fmin(np.fmin(a, b), c))


def _fma(a: ndarray, b: ndarray, c: ndarray) -> ndarray:
    return a.astype(float64) * b + c


def _flush(x: ndarray) -> ndarray:
    """The transcendental instructions treat denormals as zero."""
    return np.where(abs(x) < SMALLEST_NORMAL, x * 0, x)


def _to_integer(x: ndarray, dtype: type[np.integer]) -> ndarray:
    limits = np.iinfo(dtype)
    return np.nan_to_num(x.astype(float64)).clip(limits.min, limits.max).astype(dtype)


def _is_in_class(x: ndarray, classes: ndarray) -> ndarray:
    """Bit 1 stands for NaN, and bits 2 to 9 run from -infinity through both zeros to infinity."""
    size = np.select([x == 0, abs(x) < SMALLEST_NORMAL, abs(x) < np.inf], [0, 1, 2], 3)
    bit = np.where(np.isnan(x), 1, np.where(np.signbit(x), 5 - size, 6 + size))
    return classes >> bit & 1 == 1


def _with_carry(exact: ndarray) -> tuple[ndarray, ndarray]:
    return exact.astype(uint32), exact >> 32 != 0


def _mad_u64(a: ndarray, b: ndarray, c: ndarray) -> tuple[ndarray, ndarray]:
    total = a.astype(uint64) * b + c
    return total, total < c


def _dot2(form: str, a: ndarray, b: ndarray, c: ndarray) -> ndarray:
    low = _fma(widen(a, form), widen(b, form), c)
    return _fma(widen(a >> 16, form), widen(b >> 16, form), low)


def _same(x: ndarray) -> ndarray:
    return x


_define(
    "u32 -> u32",
    v_mov_b32=_same,
    v_accvgpr_mov_b32=_same,
    v_accvgpr_read_b32=_same,
    v_accvgpr_write_b32=_same,
    v_not_b32=np.invert,
    v_bfrev_b32=reverse_bits,
    v_ffbh_u32=leading_zeros,
    v_ffbl_b32=trailing_zeros,
)
_define(
    "u32 u32 -> u32",
    v_add_u32=np.add,
    v_add_i32=np.add,
    v_sub_u32=np.subtract,
    v_sub_i32=np.subtract,
    v_subrev_u32=lambda a, b: b - a,
    v_and_b32=np.bitwise_and,
    v_or_b32=np.bitwise_or,
    v_xor_b32=np.bitwise_xor,
    v_xnor_b32=lambda a, b: ~(a ^ b),
    v_lshlrev_b32=lambda a, b: b << (a & 31),
    v_lshrrev_b32=lambda a, b: b >> (a & 31),
    v_bfm_b32=lambda a, b: (1 << (a & 31)) - 1 << (b & 31),
    v_max_u32=np.maximum,
    v_min_u32=np.minimum,
    v_mul_lo_u32=np.multiply,
    v_mul_hi_u32=_multiply_high,
    v_mul_u32_u24=lambda a, b: _u24(a) * _u24(b),
    v_mul_hi_u32_u24=lambda a, b: _multiply_high(_u24(a), _u24(b)),
    v_bcnt_u32_b32=lambda a, b: count_ones(a) + b,
    v_mbcnt_lo_u32_b32=lambda a, b: count_ones(a & LOWER_LANES) + b,
    v_mbcnt_hi_u32_b32=lambda a, b: count_ones(a & LOWER_LANES >> 32) + b,
)
_define(
    "i32 i32 -> i32",
    v_ashrrev_i32=lambda a, b: b >> (a & 31),
    v_max_i32=np.maximum,
    v_min_i32=np.minimum,
    v_mul_hi_i32=_multiply_high,
    v_mul_i32_i24=lambda a, b: _i24(a) * _i24(b),
    v_mul_hi_i32_i24=lambda a, b: _multiply_high(_i24(a), _i24(b)),
)
_define(
    "u32 u32 u32 -> u32",
    v_add3_u32=lambda a, b, c: a + b + c,
    v_or3_b32=lambda a, b, c: a | b | c,
    v_and_or_b32=lambda a, b, c: a & b | c,
    v_xad_u32=lambda a, b, c: (a ^ b) + c,
    v_add_lshl_u32=lambda a, b, c: (a + b) << (c & 31),
    v_lshl_add_u32=lambda a, b, c: (a << (b & 31)) + c,
    v_lshl_or_b32=lambda a, b, c: a << (b & 31) | c,
    v_bfe_u32=lambda a, b, c: a >> (b & 31) & (1 << (c & 31)) - 1,
    v_bfi_b32=lambda a, b, c: a & b | ~a & c,
    v_perm_b32=_permute_bytes,
    v_alignbit_b32=lambda a, b, c: ((a.astype(uint64) << 32 | b) >> (c & 31)).astype(uint32),
    v_mad_u32_u24=lambda a, b, c: _u24(a) * _u24(b) + c,
    v_max3_u32=_of_three(np.maximum),
    v_min3_u32=_of_three(np.minimum),
    v_med3_u32=_median,
)
_define(
    "i32 i32 i32 -> i32",
    v_bfe_i32=lambda a, b, c: a >> (b & 31) << 32 - (c & 31) >> 32 - (c & 31),
    v_mad_i32_i24=lambda a, b, c: _i24(a) * _i24(b) + c,
    v_max3_i32=_of_three(np.maximum),
    v_min3_i32=_of_three(np.minimum),
    v_med3_i32=_median,
)
_define("u32 u32 mask -> u32", v_cndmask_b32=lambda a, b, mask: np.where(mask, b, a))
_define(
    "u32 u32 -> u32 mask",
    v_add_co_u32=lambda a, b: _with_carry(a.astype(int64) + b),
    v_sub_co_u32=lambda a, b: _with_carry(a.astype(int64) - b),
    v_subrev_co_u32=lambda a, b: _with_carry(b.astype(int64) - a),
)
_define(
    "u32 u32 mask -> u32 mask",
    v_addc_co_u32=lambda a, b, carry: _with_carry(a.astype(int64) + b + carry),
    v_subb_co_u32=lambda a, b, borrow: _with_carry(a.astype(int64) - b - borrow),
    v_subbrev_co_u32=lambda a, b, borrow: _with_carry(b.astype(int64) - a - borrow),
)

_define(
    "u16 u16 -> u16",
    v_add_u16=np.add,
    v_sub_u16=np.subtract,
    v_subrev_u16=lambda a, b: b - a,
    v_mul_lo_u16=np.multiply,
    v_max_u16=np.maximum,
    v_min_u16=np.minimum,
    v_lshlrev_b16=lambda a, b: b << (a & 15),
    v_lshrrev_b16=lambda a, b: b >> (a & 15),
)
_define(
    "i16 i16 -> i16",
    v_add_i16=np.add,
    v_sub_i16=np.subtract,
    v_max_i16=np.maximum,
    v_min_i16=np.minimum,
    v_ashrrev_i16=lambda a, b: b >> (a & 15),
)
_define(
    "u16 u16 u16 -> u16",
    v_mad_u16=lambda a, b, c: a * b + c,
    v_mad_legacy_u16=lambda a, b, c: a * b + c,
)
_define("u16 u16 -> u32", v_pack_b32_f16=lambda a, b: a | b << 16)

_define("u64 -> u64", v_mov_b64=_same)
_define(
    "u32 u64 -> u64",
    v_lshlrev_b64=lambda a, b: b << (a & 63),
    v_lshrrev_b64=lambda a, b: b >> (a & 63),
)
_define("i32 i64 -> i64", v_ashrrev_i64=lambda a, b: b >> (a & 63))
_define("u64 u32 u64 -> u64", v_lshl_add_u64=lambda a, b, c: (a << (b & 7)) + c)
_define("u32 u32 u64 -> u64 mask", v_mad_u64_u32=_mad_u64)
_define(
    "i32 i32 i64 -> i64 mask", v_mad_i64_i32=lambda a, b, c: (a.astype(int64) * b + c, LANES < 0)
)

_define(
    "f32 -> f32",
    v_exp_f32=lambda a: _flush(np.exp2(a)),
    v_log_f32=lambda a: np.log2(_flush(a)),
    v_rcp_f32=lambda a: _flush(1 / _flush(a)),
    v_rcp_iflag_f32=lambda a: 1 / a,
    v_rsq_f32=lambda a: 1 / np.sqrt(_flush(a)),
    v_sqrt_f32=lambda a: np.sqrt(_flush(a)),
    v_trunc_f32=np.trunc,
    v_floor_f32=np.floor,
    v_ceil_f32=np.ceil,
    v_rndne_f32=np.rint,
    v_frexp_mant_f32=lambda a: np.frexp(a)[0],
)
for _type in ("f32", "f16"):
    _binary: dict[str, Function] = {
        "add": np.add,
        "sub": np.subtract,
        "subrev": lambda a, b: b - a,
        "mul": np.multiply,
        "max": np.fmax,
        "min": np.fmin,
    }
    _define(f"{_type} {_type} -> {_type}", **{f"v_{n}_{_type}": f for n, f in _binary.items()})
_define("f16 f16 f16 -> f16", v_fma_f16=_fma)
_define(
    "f32 f32 f32 -> f32",
    v_fma_f32=_fma,
    v_fmac_f32=_fma,
    v_fmaak_f32=_fma,
    v_fmamk_f32=_fma,
    v_med3_f32=_median,
    v_max3_f32=_of_three(np.fmax),
    v_min3_f32=_of_three(np.fmin),
    v_maximum3_f32=_of_three(np.maximum),
    v_minimum3_f32=_of_three(np.minimum),
)
_define("f32 i32 -> f32", v_ldexp_f32=np.ldexp)
_define(
    "u32 u32 f32 -> f32",
    v_dot2_f32_f16=functools.partial(_dot2, "f16"),
    v_dot2c_f32_f16=functools.partial(_dot2, "f16"),
    v_dot2_f32_bf16=functools.partial(_dot2, "bf16"),
    v_dot2c_f32_bf16=functools.partial(_dot2, "bf16"),
)
# These three occur only together, in a sequence that gives the correctly rounded quotient. So the
# last one divides, and the scaling by which the card avoids overflow on the way is left out.
_define("f32 f32 f32 -> f32 mask", v_div_scale_f32=lambda a, b, c: (a, LANES < 0))
_define("f32 f32 f32 -> f32", v_div_fmas_f32=_fma, v_div_fixup_f32=lambda _, b, a: a / b)

_define(
    "u32 -> f32",
    v_cvt_f32_u32=_same,
    v_cvt_f32_bf16=lambda a: widen(a, "bf16"),
    v_cvt_f32_ubyte0=lambda a: a & 0xFF,
    v_cvt_f32_ubyte1=lambda a: a >> 8 & 0xFF,
    v_cvt_f32_ubyte2=lambda a: a >> 16 & 0xFF,
    v_cvt_f32_ubyte3=lambda a: a >> 24,
)
_define("i32 -> f32", v_cvt_f32_i32=_same)
_define("f16 -> f32", v_cvt_f32_f16=_same)
_define("f32 -> f16", v_cvt_f16_f32=_same)
_define("f32 -> u32", v_cvt_u32_f32=lambda a: _to_integer(a, uint32))
_define(
    "f32 -> i32",
    v_cvt_i32_f32=lambda a: _to_integer(a, int32),
    v_frexp_exp_i32_f32=lambda a: np.frexp(a)[1],
)
_define(
    "f32 f32 -> u32",
    v_cvt_pk_bf16_f32=lambda a, b: narrow(a, "bf16") | narrow(b, "bf16") << 16,
    v_cvt_pk_f16_f32=lambda a, b: narrow(a, "f16") | narrow(b, "f16") << 16,
)

# With NaN, only the comparisons that are negated (n) or unordered (u) hold.
COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "neq": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lg": lambda a, b: (a < b) | (a > b),
    "nlt": lambda a, b: ~(a < b),
    "nle": lambda a, b: ~(a <= b),
    "ngt": lambda a, b: ~(a > b),
    "nge": lambda a, b: ~(a >= b),
    "nlg": lambda a, b: ~((a < b) | (a > b)),
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
}
for _type in ("u16", "i16", "f16", "u32", "i32", "f32", "u64", "i64"):
    _define(f"{_type} {_type} -> mask", **{f"v_cmp_{n}_{_type}": f for n, f in COMPARISONS.items()})
_define("f32 u32 -> mask", v_cmp_class_f32=_is_in_class)

# These add to their destination, which is thus their last source too.
ACCUMULATING = {"v_fmac_f32", "v_dot2c_f32_f16", "v_dot2c_f32_bf16"}
# With the modifier `clamp`, these integer operations saturate.
SATURATING: dict[str, Function] = {
    "v_add_u32": lambda a, b: a + np.minimum(~a, b),
    "v_sub_u32": lambda a, b: a - np.minimum(a, b),
    "v_sub_u16": lambda a, b: a - np.minimum(a, b),
}


def bitop3(truth_table: int, type_name: str) -> Operation:
    """Return the operation whose result bit is the bit number a:b:c of `truth_table`."""
    rows = [row for row in range(8) if truth_table >> row & 1]

    def function(a: ndarray, b: ndarray, c: ndarray) -> ndarray:
        terms = ((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows)
        return functools.reduce(np.bitwise_or, terms)

    return Operation([type_name], [type_name] * 3, function)
