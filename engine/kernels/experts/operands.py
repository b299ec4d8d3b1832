"""The weights and settings that the grouped GEMM and the MoE kernels take."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.operands import FP4_GROUP, FP8_GROUP, fp8_divisor

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# A GEMM with up to this many rows for each matrix is bound by reading its weights, so rounding its
# inputs to FP8 would only cost a launch. Experts are many, and reach the other bound sooner.
FEW_ROWS, FEW_ROUTED_ROWS = 128, 16
# With `cublas_gemm`, more rows than this go to cuBLAS. It ends a class of tile sizes, so the
# warm-up still compiles each class that Triton keeps.
MOST_TRITON_ROWS = 2048
# This `order` of `quantize` interleaves a block's inputs as FP8 weights are.
INTERLEAVED_ORDER = (2, 1, 64)
# An output's FP4 exponents may exceed its least by this much, and still fit FP8 exactly.
WIDENED_EXPONENTS = 11
# Hopper's FP8 product divides by the weights' scales, which must not overflow its sums.
LEAST_SCALE = 2.0**-60


@dataclass
class GroupedWeight:
    """A stack of equal matrices that stay in their checkpoint's precision.

    Plain floats are [group, output, input]. FP8 (e4m3), MXFP4 (e2m1) and INT4 codes are
    [group, block of 128 inputs, output, codes], in one of two layouts:

    - Native: in the checkpoint's order, which the card's own conversions and matrix instructions
      take. FP8 has the card's FP8 dtype, and FP4 is uint8 with the low half first.
    - Interleaved: in int16 words. A block is cut into as many runs as a word has codes, and word i
      holds code i of each run, the first run's lowest. So shifting a tile of words gives a tile of
      consecutive inputs.

    Scales are [group, block, output]: a float32 for FP8, and for FP4 an int32 that holds the
    exponent byte of each 32 inputs. INT4 is always interleaved. Its code is its value plus 8, and
    its scales are floats [group, block, output, run of 32 inputs].
    """

    values: Tensor
    scales: Tensor | None
    outputs: int
    inputs: int
    # If this is set, a GEMM of many rows first rounds them to this FP8 dtype.
    input_dtype: torch.dtype | None = None
    # Every scale written so far is a power of two, as scaled matrix instructions require.
    exponent_scales: bool = True
    # The scales written so far let interleaved codes take FP8 inputs. For FP8, each 128 outputs
    # share theirs, as cuBLAS requires, and none is below LEAST_SCALE. For FP4, an output's
    # exponents are within WIDENED_EXPONENTS of its least.
    suits_fp8_inputs: bool = True
    # If interleaved FP4 may take FP8 inputs, this has each output's least exponent, as a byte.
    least_exponents: Tensor | None = None
    bias: Tensor | None = None  # It has one value for each output, counted through all groups.

    @classmethod
    def empty(
        cls,
        shape: tuple[int, int, int],
        bits: int | None,
        dtype: torch.dtype,
        device: torch.device,
        native_fp8: torch.dtype | None = None,
        int4_scales: torch.dtype | None = None,
    ) -> "GroupedWeight":
        """`bits` is 4 or 8, or None for plain floats of `dtype`.

        The layout is native if the card's FP8 dtype is given, and otherwise interleaved.
        4 bits are FP4, unless the dtype of INT4's scales is given.
        """
        groups, outputs, inputs = shape
        if bits is None:
            return cls(torch.empty(shape, dtype=dtype, device=device), None, outputs, inputs)
        blocked = (groups, -(-inputs // FP8_GROUP), outputs)
        codes = torch.empty((*blocked, FP8_GROUP * bits // 8), dtype=torch.uint8, device=device)
        if int4_scales:
            scales = codes.new_empty((*blocked, FP8_GROUP // FP4_GROUP), dtype=int4_scales)
            return cls(codes.view(torch.int16), scales, outputs, inputs)
        scales = codes.new_empty(blocked, dtype=torch.int32 if bits == 4 else torch.float32)
        stored = torch.int16 if native_fp8 is None else torch.uint8 if bits == 4 else native_fp8
        return cls(codes.view(stored), scales, outputs, inputs)

    @property
    def nbytes(self) -> int:
        """Count all but the bias."""
        held = self.values, self.scales, self.least_exponents
        return sum(tensor.nbytes for tensor in held if tensor is not None)

    @property
    def bits(self) -> int | None:
        if self.scales is None:
            return None
        return 8 * self.values.itemsize * self.values.shape[3] // FP8_GROUP

    @property
    def int4_scales(self) -> torch.dtype | None:
        """The dtype of the scales if the codes are INT4, and otherwise None."""
        return self.scales.dtype if self.scales is not None and self.scales.dim() == 4 else None

    @property
    def interleaved(self) -> bool:
        return self.values.dtype == torch.int16

    @property
    def rounded_row_bytes(self) -> int:
        """Return the most memory that rounding one row of inputs takes, with its scales."""
        return self.inputs + 4 * self.values.shape[1] if self.input_dtype else 0

    def rounds_inputs(self, rows_per_group: int, routed: bool) -> bool:
        few = FEW_ROUTED_ROWS if routed else FEW_ROWS
        if self.interleaved and not routed:  # Hopper gains less from FP8, and so gains later.
            few *= 2
        elif self.interleaved and self.bits == 4:  # FP4 widens to FP8 faster than to bfloat16.
            few //= 2
        suits = self.suits_fp8_inputs or not self.interleaved
        return self.input_dtype is not None and suits and rows_per_group > few

    def write(self, first: int, rows: Tensor) -> None:
        """Set outputs from `first` on, counted through all groups.

        Codes of 4 bits come packed into any integers, with the lowest bits first.
        """
        if self.bits is None:
            self.values.flatten(0, 1)[first : first + len(rows)] = rows
            return
        if (divisor := fp8_divisor(self.values.dtype)) > 1:
            rows = (rows.float() / divisor).to(self.values.dtype)
        codes, block_bytes = rows.view(torch.uint8), FP8_GROUP * self.bits // 8
        codes = F.pad(codes, (0, -codes.shape[1] % block_bytes)).unflatten(1, (-1, block_bytes))
        if self.interleaved:
            codes = _interleave(codes, self.bits)
        self._place(self.values.view(torch.uint8), first, codes)

    def write_scales(self, first: int, scales: Tensor) -> None:
        """Take one row of scales for each output: exponent bytes for FP4, and otherwise floats."""
        assert self.scales is not None
        if self.int4_scales:
            scales = F.pad(scales, (0, -scales.shape[1] % 4)).unflatten(1, (-1, 4))
        elif self.bits == 4:
            scales = scales.view(torch.uint8)
            if self.least_exponents is not None:
                least, most = scales.aminmax(dim=1)
                self.least_exponents[first : first + len(least)] = least
                self.suits_fp8_inputs &= bool((most - least).max() <= WIDENED_EXPONENTS)
            scales = F.pad(scales, (0, -scales.shape[1] % 4)).view(torch.int32)
        else:
            scales = scales.float() * fp8_divisor(self.values.dtype)
            # Only a positive power of two has no bit set outside its exponent.
            self.exponent_scales &= not (scales.view(torch.int32) & ~0x7F800000).any()
            if self.input_dtype and self.interleaved:
                leaders = scales[::FP8_GROUP].repeat_interleave(FP8_GROUP, dim=0)[: len(scales)]
                # Only a lone matrix may end within a block.
                whole = self.outputs % FP8_GROUP == 0 or len(self.values) == 1
                aligned = whole and first % FP8_GROUP == 0
                self.suits_fp8_inputs &= aligned and scales.equal(leaders)
                self.suits_fp8_inputs &= bool(scales.min() >= LEAST_SCALE)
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
        codes = self.values[group].view(torch.uint8).transpose(0, 1)
        scales = self.scales[group, :, :, None].transpose(0, 1)
        if self.interleaved:
            codes = _deinterleave(codes, self.bits)
        if self.int4_scales:
            values, scales = _nibbles(codes).unflatten(2, (-1, FP4_GROUP)) - 8.0, scales.mT
        elif self.bits == 4:
            magnitudes = torch.tensor(FP4_MAGNITUDES, device=codes.device)
            values = torch.cat([magnitudes, -magnitudes])[_nibbles(codes).long()]
            values = values.unflatten(2, (-1, FP4_GROUP))
            scales = torch.exp2(scales.view(torch.uint8) - 127.0)[..., None]
        else:
            values = codes.view(torch.float8_e4m3fn if self.interleaved else self.values.dtype)
        return (values.float() * scales).flatten(1)[:, : self.inputs]


def _nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2)


def _pairs(nibbles: Tensor) -> Tensor:
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4


def _transposed(blocks: Tensor, rows: int) -> Tensor:
    return blocks.unflatten(-1, (rows, -1)).mT.flatten(-2)


def _interleave(blocks: Tensor, bits: int | None) -> Tensor:
    return _pairs(_transposed(_nibbles(blocks), 4)) if bits == 4 else _transposed(blocks, 2)


def _deinterleave(blocks: Tensor, bits: int | None) -> Tensor:
    words = blocks.shape[-1] // 2
    return _pairs(_transposed(_nibbles(blocks), words)) if bits == 4 else _transposed(blocks, words)


class Routing(NamedTuple):
    """Says how a token's router logits become its `top_k` experts and their weights."""

    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"]
    renormalize: bool  # If so, a token's weights add up to `factor`.
    factor: float = 1.0
    bias: Tensor | None = None  # It counts in the choice of experts, but not in their weights.
    by_token_id: Tensor | None = None  # This int32 [vocabulary, top_k] fixes each token's choice.
    # The experts form equal groups, and only those of the `top_groups` best can be chosen. A group
    # is as good as the sum of its two best experts.
    groups: int = 1
    top_groups: int = 1


class ExpertWeights(NamedTuple):
    """The experts that this rank holds, which are the range `held` among `total` in all."""

    gate_up: GroupedWeight
    down: GroupedWeight
    limit: float  # Both factors of SwiGLU are clamped to this.
    held: range
    total: int
    # With gpt-oss's `alpha`, SwiGLU is gate * sigmoid(alpha * gate) * (up + 1).
    alpha: float | None = None
