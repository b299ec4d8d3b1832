"""Adds a block's output to the residual stream."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hardware.distributed.collectives import ProcessGroup


def add_block(
    tp_group: ProcessGroup | None, hidden: Tensor, block: Callable[..., Tensor], *inputs: Any
) -> None:
    """Compute `hidden += block(*inputs)`. On one rank, the block's last kernel does the sum."""
    if tp_group is None:
        block(*inputs, add_to=hidden)
    else:
        hidden += tp_group.all_reduce(block(*inputs))
