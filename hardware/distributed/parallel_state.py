"""A rank's place among its worker's ranks, and its connections to them. It needs no torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hardware.distributed.mesh import Mesh
from protocol.config import ParallelConfig

if TYPE_CHECKING:
    from hardware.distributed.collectives import ProcessGroup


@dataclass(frozen=True)
class ParallelState:
    """One rank's mesh and process groups. The default is a worker of a single rank."""

    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    mesh: Mesh | None = None
    # The TP group is the ranks that share this rank's scheduler.
    tensor: "ProcessGroup | None" = None
    # The DP group has, from each scheduler, the rank with this one's `tp_rank`.
    data: "ProcessGroup | None" = None

    @property
    def groups(self) -> "list[ProcessGroup]":
        return [group for group in (self.tensor, self.data) if group]

    def exchange(self, data: bytes) -> list[bytes]:
        """All-gather bytes at start-up. Every rank of the worker must call it."""
        return self.mesh.exchange(data) if self.mesh else [data]

    def least(self, number: int) -> int:
        """Return the smallest `number` of any rank. Every rank of the worker must call it."""
        return min(map(int, self.exchange(b"%d" % number)))

    def close(self) -> None:
        for group in self.groups:
            group.close()
        if self.mesh:
            self.mesh.close()
