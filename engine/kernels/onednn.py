"""Matrix products on a CPU through oneDNN, on weights laid out for it once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.kernels.operands import Linear

# A hint for the layout, which then serves any number of tokens.
USUAL_TOKENS = 16


def pack(linear: Linear) -> Linear:
    packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight, USUAL_TOKENS)
    return linear._replace(weight=packed)


def linear(x: Tensor, linear: Linear, add_to: Tensor | None = None) -> Tensor:
    # oneDNN keeps over half a megabyte for each shape that it has met, so it meets only a few.
    tokens = len(x)
    if spare := -tokens % (1 << max(0, tokens.bit_length() - 3)):
        x = F.pad(x, (0, 0, 0, spare))
    y = torch.ops.mkldnn._linear_pointwise(x, linear.weight, linear.bias, "none", [], "")[:tokens]
    return y if add_to is None else add_to.add_(y)
