"""What models hand to kernels."""

from typing import NamedTuple

from torch import Tensor

# A block-scaled FP8 checkpoint has one scale for each run of this many inputs.
FP8_GROUP = 128


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    scales: Tensor | None = None  # of an FP8 weight: float32 [input groups, outputs]

    @property
    def group(self) -> int:
        """How many inputs share a scale, in the weight and in what it multiplies."""
        return (
            FP8_GROUP if self.scales is not None and len(self.scales) > 1 else self.weight.shape[1]
        )


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Rotation(NamedTuple):
    cos: Tensor  # float32 [tokens, head_dim / 2]
    sin: Tensor


class KVCache(NamedTuple):
    """One layer's place in the pool."""

    pages: Tensor  # the whole KV group: [page, kv_head, layer, k/v, row, head_dim]
    kv_group: int
    layer: int  # among the KV group's layers
    window: int | None  # how many tokens a query sees, its own included

    @property
    def kv_heads(self) -> int:
        return self.pages.shape[1]

    @property
    def page_rows(self) -> int:
        return self.pages.shape[4]
