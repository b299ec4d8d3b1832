"""Mixtures of experts, and products with matrices that stay packed.

Only weights are quantized: activations keep the model's dtype.
"""

import functools

import torch
from torch import Tensor

from engine.kernels import bind_kernel
from engine.kernels.experts import twins
from engine.kernels.experts.operands import Experts
from hardware.platform import Setup


class ExpertKernels:
    def __init__(self, setup: Setup) -> None:
        bind = functools.partial(bind_kernel, setup, twins=twins)
        self.product = bind("experts", "experts.product", "product")
        self.route = bind("experts", "experts.routing", "route")
        self.add_chosen = bind("experts", "experts.routing", "add_chosen")

    def add_experts(self, x: Tensor, experts: Experts, token_ids: Tensor, add_to: Tensor) -> None:
        logits = self.product(x, experts.gate.matrix, dtype=torch.float32)
        self.add_chosen(x, experts, *self.route(logits, experts.gate, token_ids), add_to)
