"""Puts a checkpoint's tensors into packed matrices, and reads Qwen3-MoE's experts."""

import itertools
import math

import torch
from torch import Tensor

from engine.kernels.experts.operands import BLOCK, Experts, Gate, Matrices
from engine.kernels.twins import quantize_groups
from engine.models.checkpoint import Weights
from engine.models.sharding import Share, block_scales
from engine.models.spec import ExpertsSpec
from protocol.config import ParallelConfig
from protocol.errors import ConfigError


def write_weight(matrices: Matrices, first: int, weight: Tensor) -> None:
    """Plain floats are quantized on their way into FP8 matrices."""
    if matrices.bits and weight.itemsize > 1:
        weight, scales = quantize_groups(weight, torch.float8_e4m3fn, BLOCK)
        matrices.write_scales(first, scales)
    matrices.write(first, weight)


def expert_values(place: ParallelConfig, per_token: int, hidden: int, width: int) -> int:
    """The activations for each of a rank's tokens, when every data-parallel peer sends as many."""
    in_transit = 5 * hidden if place.dp > 1 else 0
    return place.dp * (per_token * (hidden + width) + in_transit)


def read_experts(
    weights: Weights,
    prefix: str,
    spec: ExpertsSpec,
    held: range,
    hidden: int,
    dtype: torch.dtype,
    fp8: bool,
) -> Experts:
    router = weights.read(f"{prefix}.gate.weight", spec.count, hidden).to(dtype)

    def stack(parts: tuple[str, ...], outputs: int, inputs: int) -> Matrices:
        shape = len(held), len(parts) * outputs, inputs
        matrices = Matrices.empty(shape, 8 if fp8 else None, dtype, router.device)
        first = 0
        for expert, part in itertools.product(range(spec.count), parts):
            name = f"{prefix}.experts.{expert}.{part}.weight"
            if expert not in held:
                weights.skip(name)
                weights.skip(f"{name}_scale_inv")
                continue
            weight = weights.read(name, outputs, inputs)
            if weight.itemsize == 1:
                if not fp8 or weight.dtype != torch.float8_e4m3fn:
                    raise ConfigError(f"the tensor {name} is {weight.dtype}, against config.json")
                scales = weights.read(
                    f"{name}_scale_inv", -(-outputs // BLOCK), -(-inputs // BLOCK)
                )
                whole = Share.whole(outputs), Share.whole(inputs)
                matrices.write_scales(first, block_scales(scales, *whole))
            write_weight(matrices, first, weight)
            first += outputs
        return matrices

    gate = Matrices(router[None], None, spec.count, hidden)
    return Experts(
        Gate(gate, spec.per_token, softmax=True, normalize=spec.normalize),
        stack(("gate_proj", "up_proj"), spec.width, hidden),
        stack(("down_proj",), hidden, spec.width),
        limit=math.inf,
        first=held.start,
    )
