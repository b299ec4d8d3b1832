"""Quantization methods. Each owns the layout of a weight in memory, and picks its GEMM kernel."""

import logging
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels import Kernels, onednn, reference
from engine.kernels.experts.operands import GroupedWeight
from engine.kernels.operands import LinearWeight, Norm, fp8_divisor

log = logging.getLogger(__name__)


class GemmOptions(NamedTuple):
    """What a linear layer does to the result of its GEMM, within the same kernel if it can."""

    bias: Tensor | None = None
    # With a limit, the result is SiLU of its first half times its second, both clamped to it.
    swiglu_limit: float | None = None
    out_dtype: torch.dtype | None = None


class QuantMethod(ABC):
    """Holds one linear layer's weight. The loader fills it, a run of output rows at a time."""

    weight: LinearWeight | GroupedWeight

    def __init__(self, kernels: Kernels, options: GemmOptions) -> None:
        self._kernels, self._options = kernels, options
        self._gated = options.swiglu_limit is not None

    @abstractmethod
    def write(self, first: int, rows: Tensor) -> None:
        """Set the outputs from `first` on. A quantized method quantizes rows of floats."""

    def write_scales(self, first: int, scales: Tensor) -> None:
        """Set the scales that came with quantized rows, as one row of them for each output."""
        raise NotImplementedError

    def after_load(self) -> None:  # noqa: B027
        """Prepare the complete weight for this device."""

    @abstractmethod
    def apply(self, x: Tensor, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        """Return `linear(norm(x))`, or add it to `add_to` in place and return that."""


class UnquantizedMethod(QuantMethod):
    """Keeps a weight [outputs, inputs] in the model's dtype.

    Triton takes small batches, where it fuses the norm and the activation, and on Hopper the gated
    GEMM of long prompts. The vendor's library takes the rest.
    """

    weight: LinearWeight

    def __init__(self, kernels: Kernels, options: GemmOptions, values: Tensor) -> None:
        super().__init__(kernels, options)
        self.weight = LinearWeight(values, options.bias)

    def write(self, first: int, rows: Tensor) -> None:
        self.weight.values[first : first + len(rows)].copy_(rows)

    def after_load(self) -> None:
        values, kernels = self.weight.values, self._kernels
        if values.is_cuda and values.shape not in kernels.warm_shapes:
            kernels.warm_shapes.add(values.shape)
            self._load_library_kernels()
        if kernels.uses_onednn:
            self.weight = onednn.pack(self.weight)

    def apply(self, x: Tensor, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        kernels, weight, gated = self._kernels, self.weight, self._gated
        if kernels.uses_triton_gemm and len(x) == 1:
            return kernels.gemv(x, weight, norm, gated, add_to)
        if norm is not None:
            x = kernels.rms_norm(x, norm)
        if kernels.uses_triton_gemm and len(x) <= kernels.few_tokens:
            return kernels.gemm(x, weight, gated, add_to)
        if gated and kernels.tma and kernels.tma.suits(x, weight):
            return kernels.gated_gemm(x, weight)
        y = (onednn if weight.values.is_mkldnn else reference).linear(x, weight, add_to)
        return kernels.silu_and_mul(y) if gated else y

    def _load_library_kernels(self) -> None:
        """The library picks a kernel by the number of tokens, and loading one stalls a step."""
        weight, (outputs, inputs) = self.weight, self.weight.values.shape
        counts = [n for n in (*range(33, 256), *range(256, 2048, 16)) if n * outputs < 1 << 26]
        x = weight.values.new_zeros(max(counts, default=0), inputs)
        for tokens in reversed(counts):
            reference.linear(x[:tokens], weight, add_to=reference.linear(x[:tokens], weight))


class Fp8Method(QuantMethod):
    """Multiplies FP8 weights by FP8 activations (W8A8), with one scale for each `group` inputs."""

    weight: LinearWeight

    def __init__(self, kernels: Kernels, options: GemmOptions, values: Tensor, group: int) -> None:
        super().__init__(kernels, options)
        outputs, inputs = values.shape
        scales = values.new_empty(-(-inputs // group), outputs, dtype=torch.float32)
        self.weight = LinearWeight(values, options.bias, scales)
        self._scales, self._group, self._divisor = scales.T, group, fp8_divisor(values.dtype)

    def write(self, first: int, rows: Tensor) -> None:
        values, outputs = self.weight.values, slice(first, first + len(rows))
        if rows.itemsize == 1:
            values[outputs] = (rows.to(values.device).float() / self._divisor).to(values.dtype)
        else:
            rows = rows.to(values.device, self._kernels.dtype)
            quantized = reference.quantize_groups(rows, values.dtype, self._group)
            values[outputs], self._scales[outputs] = quantized

    def write_scales(self, first: int, scales: Tensor) -> None:
        self._scales[first : first + len(scales)].copy_(scales * self._divisor)

    def apply(self, x: Tensor, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        kernels = self._kernels
        if norm is not None:
            x = kernels.rms_norm(x, norm)
        if kernels.uses_triton_gemm:
            return kernels.gemm(x, self.weight, self._gated, add_to)
        y = reference.linear(x, self.weight, add_to)
        return kernels.silu_and_mul(y) if self._gated else y


class GroupedMethod(QuantMethod):
    """Keeps a stack of float, FP8, MXFP4 or INT4 matrices for the grouped GEMM.

    This is the only method that takes several groups, a finite SwiGLU limit or another output
    dtype.
    """

    weight: GroupedWeight

    def __init__(self, kernels: Kernels, options: GemmOptions, weight: GroupedWeight) -> None:
        super().__init__(kernels, options)
        self.weight, weight.bias = weight, options.bias

    def write(self, first: int, rows: Tensor) -> None:
        rows = rows.to(self.weight.values.device)
        if self.weight.bits == 8 and rows.itemsize > 1:
            rows, scales = reference.quantize_groups(rows, torch.float8_e4m3fn)
            self.weight.write_scales(first, scales)
        self.weight.write(first, rows)

    def write_scales(self, first: int, scales: Tensor) -> None:
        self.weight.write_scales(first, scales.to(self.weight.values.device))

    def after_load(self) -> None:
        weight, kernels = self.weight, self._kernels
        if weight.input_dtype and not (weight.suits_fp8_inputs or kernels.met_unsuited_scales):
            kernels.met_unsuited_scales = True
            log.info("some weights keep 16-bit inputs: their scales do not suit fp8_activations")

    def apply(self, x: Tensor, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        kernels, (_, limit, dtype) = self._kernels, self._options
        if norm is not None:
            x = kernels.rms_norm(x, norm)
        return kernels.grouped_gemm(x, self.weight, limit=limit, dtype=dtype, add_to=add_to)
