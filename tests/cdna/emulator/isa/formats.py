"""The narrow floating-point formats, as conversions between float32 and their bits."""

import functools

import numpy as np
import torch
from numpy import ndarray

from tests.cdna.emulator.cards import CARDS

FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "f4")
E8M0_VALUES = np.append(np.exp2(np.arange(255.0) - 127), np.nan)
BITS = {"f32": 32, "xf32": 32, "f16": 16, "bf16": 16, "fp8": 8, "fp4": 4}


@functools.cache
def _fp8_values(arch: str) -> ndarray:
    return torch.arange(256, dtype=torch.uint8).view(CARDS[arch].fp8).float().numpy()


def widen(codes: ndarray, form: str, arch: str = "") -> ndarray:
    """Return the float32 values of the lowest bits of `codes`. Only FP8 depends on the card."""
    match form:
        case "f32":
            return codes.view(np.float32)
        case "xf32":  # It has only ten bits of mantissa.
            return (codes & 0xFFFFE000).view(np.float32)
        case "bf16":
            return (codes.astype(np.uint32) << 16).view(np.float32)
        case "f16":
            return codes.astype(np.uint16).view(np.float16).astype(np.float32)
        case "fp8":
            return _fp8_values(arch).take(codes & 0xFF)
        case "fp4":
            return FP4_VALUES.take(codes & 0xF)
    raise KeyError(form)


def narrow(values: ndarray, form: str) -> ndarray:
    """Round to the nearest f32, f16 or bf16, with ties to even, and return its bits as uint32."""
    if form == "f16":
        return values.astype(np.float16).view(np.uint16).astype(np.uint32)
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    if form == "f32":
        return bits
    return np.where(np.isnan(values), np.uint32(0x7FFF), bits + 0x7FFF + (bits >> 16 & 1) >> 16)


def narrow_to_fp8(values: ndarray, saturate: ndarray, arch: str) -> ndarray:
    """A finite value that is too large becomes the largest where `saturate` is set, or else NaN."""
    dtype = CARDS[arch].fp8
    largest = torch.finfo(dtype).max
    half_step = 2 ** np.floor(np.log2(largest)) / 16
    fits = np.where(saturate, np.isfinite(values), abs(values) <= largest + half_step)
    clipped = np.where(fits, values.clip(-largest, largest), np.nan).astype(np.float32)
    return torch.from_numpy(clipped).to(dtype).view(torch.uint8).numpy().astype(np.uint32)


def split_bytes(data: ndarray, bits: int) -> ndarray:
    """View the last axis of uint8 `data` as codes of `bits` each, the lowest first."""
    if bits == 4:
        return np.stack([data & 0xF, data >> 4], axis=-1).reshape(*data.shape[:-1], -1)
    return data.view(f"u{bits // 8}")
