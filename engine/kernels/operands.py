"""The tensors and settings that layers hand to kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

# Block-scaled FP8 weights have one scale for each run of this many inputs, and MXFP4 for this many.
FP8_GROUP, FP4_GROUP = 128, 32
# In a packed KV row, this many FP8 channels share an exponent byte.
SCALE_GROUP = 64
# DeepSeek's reference scales a group so that its largest magnitude, or at least LEAST_AMAX, fits.
FP8_MAX, LEAST_AMAX = 448.0, 1e-4


def fp8_divisor(dtype: torch.dtype) -> int:
    """gfx942's FP8 format (fnuz) holds exactly the halves of a checkpoint's values."""
    return 2 if dtype == torch.float8_e4m3fnuz else 1


class LinearWeight(NamedTuple):
    """A matrix [outputs, inputs]. If it is FP8, its scales are float32 [input groups, outputs]."""

    values: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None

    @property
    def nbytes(self) -> int:
        """Count all but the bias."""
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)

    @property
    def group(self) -> int:
        """The number of inputs that share a scale, in the weight and in the activations."""
        grouped = self.scales is not None and len(self.scales) > 1
        return FP8_GROUP if grouped else self.values.shape[1]


class Norm(NamedTuple):
    """The parameters of an RMSNorm."""

    weight: Tensor
    eps: float


class Rotation(NamedTuple):
    """The cosines and sines of RoPE for a step, each float32 [tokens, rotated channels / 2]."""

    cos: Tensor
    sin: Tensor


class RowFormat(NamedTuple):
    """Says how a KV row of `width` channels is stored: simply as `dtype`, or packed.

    An FP8 row is packed if it has `fine` channels or is `scaled`. It then holds the FP8 channels,
    the last `fine` channels as bfloat16, and any exponents, padded to a multiple of 4 bytes.
    Without scales, the writer must keep the values within FP8's range.
    """

    width: int
    dtype: torch.dtype
    fine: int = 0
    scaled: bool = False

    @property
    def coarse(self) -> int:
        """The number of FP8 channels in a packed row, or 0 if the row is not packed."""
        packed = self.dtype.itemsize == 1 and (self.scaled or self.fine)
        return self.width - self.fine if packed else 0

    @property
    def row_bytes(self) -> int:
        if not self.coarse:
            return self.width * self.dtype.itemsize
        used = self.width + self.fine + (-(-self.coarse // SCALE_GROUP) if self.scaled else 0)
        return used + -used % 4


class KVCache(NamedTuple):
    """One layer's view of one KV group. Every model and kernel sees the pool through it."""

    pages: Tensor  # This is the whole group, as [page, KV head, layer, part, row, element].
    kv_group: int  # This picks the group's page table in a `Batch`.
    layer: int  # It counts only the layers that are in the group.
    format: RowFormat
    window: int | None = None  # A query sees this many tokens, its own included, or else all.

    @property
    def kv_heads(self) -> int:
        return self.pages.shape[1]

    @property
    def page_rows(self) -> int:
        return self.pages.shape[4]
