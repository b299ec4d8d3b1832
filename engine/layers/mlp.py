"""The dense feed-forward block."""

import math

from torch import Tensor

from engine.batch import Batch
from engine.kernels.operands import Norm
from engine.layers.linear import Linear
from engine.model_loader import WeightLoader
from engine.model_loader.sharding import mlp_shard

# Checkpoints use one of these sets of names for an MLP's gate, up and down matrices.
PROJ_NAMES = ("gate_proj", "up_proj", "down_proj")
W_NAMES = ("w1", "w3", "w2")


class GatedMLP:
    """Computes `down(silu(gate(x)) * up(x))`. It takes the same call as `MoE`."""

    def __init__(
        self,
        loader: WeightLoader,
        prefix: str,
        width: int,
        names: tuple[str, str, str] = PROJ_NAMES,
        bias: bool = False,
        limit: float = math.inf,
    ) -> None:
        config, (gate, up, down) = loader.config, (f"{prefix}.{name}" for name in names)
        hidden = config.hidden_size
        inner = mlp_shard(loader.parallel, width, config.num_attention_heads)
        self.gate_up = Linear(
            loader, {gate: inner, up: inner}, hidden, bias=bias, swiglu_limit=limit
        )
        self.down = Linear(loader, {down: hidden}, inner, bias=bias)
        # The grouped GEMM's own kernel fuses the activation, and never writes out gate and up.
        fused = config.grouped_gemm and not loader.kernels.uses_cublas
        loader.reserve_activations("mlp", hidden + width if fused else 4 * inner.size)

    def __call__(
        self, x: Tensor, batch: Batch, norm: Norm | None = None, add_to: Tensor | None = None
    ) -> Tensor:
        return self.down(self.gate_up(x, norm), add_to=add_to)
