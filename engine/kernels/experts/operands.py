"""The weights and settings that the grouped GEMM and the MoE kernels take."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.operands import FP8_GROUP

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class GroupedWeight(NamedTuple):
    """A stack of equal matrices that stay in their checkpoint's precision.

    `values` are plain floats [group, output, input], or FP8 (e4m3) or MXFP4 (e2m1) codes in int16
    words.

    Words are [group, block of 128 inputs, output, word]. A block is cut into as many runs as a
    word has codes, and word i holds code i of each run, the first run's lowest. So shifting a
    tile of words gives a tile of consecutive inputs. Scales are [group, block, output]: a float32
    for FP8, and for FP4 an int32 that holds each run's exponent byte.
    """

    values: Tensor
    scales: Tensor | None
    outputs: int
    inputs: int

    @classmethod
    def empty(
        cls, shape: tuple[int, int, int], bits: int | None, dtype: torch.dtype, device: torch.device
    ) -> "GroupedWeight":
        """`bits` is 4 or 8, or None for plain floats of `dtype`."""
        groups, outputs, inputs = shape
        if bits is None:
            return cls(torch.empty(shape, dtype=dtype, device=device), None, outputs, inputs)
        blocked = (groups, -(-inputs // FP8_GROUP), outputs)
        words = torch.empty((*blocked, FP8_GROUP * bits // 16), dtype=torch.int16, device=device)
        scale_dtype = torch.int32 if bits == 4 else torch.float32
        return cls(words, words.new_empty(blocked, dtype=scale_dtype), outputs, inputs)

    @property
    def bits(self) -> int | None:
        return None if self.scales is None else 16 * self.values.shape[3] // FP8_GROUP

    def write(self, first: int, rows: Tensor) -> None:
        """Set outputs from `first` on, counted through all groups.

        FP4 comes two to a byte, with the low half first.
        """
        if self.bits is None:
            self.values.flatten(0, 1)[first : first + len(rows)] = rows
            return
        codes = rows.view(torch.uint8)
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
        codes = F.pad(codes, (0, -codes.shape[1] % FP8_GROUP))
        runs = codes.view(len(rows), -1, 16 // self.bits, self.values.shape[3])
        if self.bits == 4:
            runs = runs[:, :, 0::2] | runs[:, :, 1::2] << 4
        self._place(self.values, first, runs.mT.flatten(2).view(torch.int16))

    def write_scales(self, first: int, scales: Tensor) -> None:
        """Take one row of scales for each output: floats for FP8, and exponent bytes for FP4."""
        assert self.scales is not None
        if self.bits == 4:
            scales = F.pad(scales.view(torch.uint8), (0, -scales.shape[1] % 4)).view(torch.int32)
        self._place(self.scales, first, scales)

    def _place(self, blocked: Tensor, first: int, rows: Tensor) -> None:
        """`rows` lie within one group, or are whole groups."""
        group, first = divmod(first, self.outputs)
        for index, part in enumerate(rows.split(self.outputs), group):
            blocked[index, :, first : first + len(part)] = part.transpose(0, 1)

    def read(self, group: int) -> Tensor:
        """Dequantize one matrix."""
        if self.scales is None:
            return self.values[group]
        runs = self.values[group].view(torch.uint8).unflatten(2, (-1, 2)).permute(1, 0, 3, 2)
        scales = self.scales[group, :, :, None].transpose(0, 1)
        if self.bits == 4:
            codes = torch.stack([runs & 15, runs >> 4], dim=3).flatten(2, 3)
            magnitudes = torch.tensor(FP4_MAGNITUDES, device=codes.device)
            values = torch.cat([magnitudes, -magnitudes])[codes.long()]
            scales = torch.exp2(scales.view(torch.uint8) - 127.0)
        else:
            values = runs.view(torch.float8_e4m3fn).float()
        return (values * scales[..., None]).flatten(1)[:, : self.inputs]


class Routing(NamedTuple):
    """Says how a token's router logits become its `top_k` experts and their weights."""

    top_k: int
    scoring: Literal["softmax", "sqrtsoftplus"]
    renormalize: bool  # If so, a token's weights add up to `factor`.
    factor: float = 1.0
    bias: Tensor | None = None  # It counts in the choice of experts, but not in their weights.
    by_token_id: Tensor | None = None  # This int32 [vocabulary, top_k] fixes each token's choice.


class ExpertWeights(NamedTuple):
    """The experts that this rank holds, which are the range `held` among `total` in all."""

    gate_up: GroupedWeight
    down: GroupedWeight
    limit: float  # Both factors of SwiGLU are clamped to this.
    held: range
    total: int
