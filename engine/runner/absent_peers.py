"""Lets one card compute what a worker's first rank would, with no other rank."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hardware.distributed.parallel_state import ParallelState
from protocol.config import ParallelConfig


class AbsentPeers:
    """Stands in for a `ProcessGroup` whose other ranks all have this rank's tensors."""

    rank, backend = 0, "none"

    def __init__(self, size: int) -> None:
        self.size = size

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self.size, *x.shape)

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        return x

    def wait_for_pending(self) -> None:
        pass

    def close(self) -> None:
        pass


def first_rank_alone(parallel: ParallelConfig) -> ParallelState:
    groups: list[Any] = [
        AbsentPeers(size) if size > 1 else None for size in (parallel.tp, parallel.dp)
    ]
    return ParallelState(parallel, None, *groups)
