"""Puts a checkpoint's tensors into packed matrices, and reads Qwen3-MoE's experts."""

import math

import torch
from torch import Tensor

from engine.kernels.experts.operands import BLOCK, Experts, Gate, Matrices
from engine.kernels.twins import quantize_groups
from engine.models.checkpoint import Weights
from engine.models.spec import ExpertsSpec
from protocol.errors import ConfigError


def write_weight(matrices: Matrices, first: int, weight: Tensor) -> None:
    """Plain floats are quantized on their way into FP8 matrices."""
    if matrices.bits and weight.itemsize > 1:
        weight, scales = quantize_groups(weight, torch.float8_e4m3fn, BLOCK)
        matrices.write_scales(first, scales)
    matrices.write(first, weight)


def write_scales(matrices: Matrices, first: int, outputs: int, scales: Tensor) -> None:
    if matrices.bits == 8:
        if scales.itemsize == 1:  # an exponent, and not the number itself
            scales = torch.exp2(scales.view(torch.uint8) - 127.0)
        scales = scales.repeat_interleave(BLOCK, dim=0)[:outputs]
    matrices.write_scales(first, scales)


def read_experts(
    weights: Weights, prefix: str, spec: ExpertsSpec, hidden: int, dtype: torch.dtype, fp8: bool
) -> Experts:
    router = weights.read(f"{prefix}.gate.weight", spec.count, hidden).to(dtype)

    def stack(parts: tuple[str, ...], outputs: int, inputs: int) -> Matrices:
        shape = spec.count, len(parts) * outputs, inputs
        matrices = Matrices.empty(shape, 8 if fp8 else None, dtype, router.device)
        names = (f"{prefix}.experts.{i}.{part}.weight" for i in range(spec.count) for part in parts)
        for index, name in enumerate(names):
            weight = weights.read(name, outputs, inputs)
            if weight.itemsize == 1:
                if not fp8 or weight.dtype != torch.float8_e4m3fn:
                    raise ConfigError(f"the tensor {name} is {weight.dtype}, against config.json")
                scales = weights.read(
                    f"{name}_scale_inv", -(-outputs // BLOCK), -(-inputs // BLOCK)
                )
                write_scales(matrices, index * outputs, outputs, scales)
            write_weight(matrices, index * outputs, weight)
        return matrices

    gate = Matrices(router[None], None, spec.count, hidden)
    return Experts(
        Gate(gate, spec.per_token, softmax=True, normalize=spec.normalize),
        stack(("gate_proj", "up_proj"), spec.width, hidden),
        stack(("down_proj",), hidden, spec.width),
        limit=math.inf,
    )
