"""Runs GEMMs on a CPU through oneDNN, on weights that are packed for it once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.operands import LinearWeight

# This is only a hint for the layout, which then serves any number of tokens.
USUAL_TOKENS = 16


def pack(linear: LinearWeight) -> LinearWeight:
    packed = torch.ops.mkldnn._reorder_linear_weight(linear.values, USUAL_TOKENS)
    return linear._replace(values=packed)


def linear(x: Tensor, linear: LinearWeight, add_to: Tensor | None = None) -> Tensor:
    # oneDNN keeps over half a megabyte for each shape that it has met, so we pad to a few sizes.
    tokens = len(x)
    if spare := -tokens % (1 << max(0, tokens.bit_length() - 3)):
        x = F.pad(x, (0, 0, 0, spare))
    y = torch.ops.mkldnn._linear_pointwise(x, linear.values, linear.bias, "none", [], "")[:tokens]
    return y if add_to is None else add_to.add_(y)
