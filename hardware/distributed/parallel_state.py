"""What one rank holds of its worker's others. Needs no torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hardware.distributed.mesh import Mesh
from protocol.config import ParallelConfig

if TYPE_CHECKING:
    from hardware.distributed.collectives import ProcessGroup


@dataclass(frozen=True)
class ParallelState:
    """By default, a worker of one rank."""

    place: ParallelConfig = field(default_factory=ParallelConfig)
    mesh: Mesh | None = None
    tensor: "ProcessGroup | None" = None  # the ranks that share this one's scheduler
    data: "ProcessGroup | None" = None  # of each scheduler, the rank with this one's `tp_rank`

    @property
    def groups(self) -> "list[ProcessGroup]":
        return [group for group in (self.tensor, self.data) if group]

    def exchange(self, data: bytes) -> list[bytes]:
        """At start-up: what each of the worker's ranks gave. All of them must call it."""
        return self.mesh.exchange(data) if self.mesh else [data]

    def least(self, number: int) -> int:
        return min(map(int, self.exchange(b"%d" % number)))

    def close(self) -> None:
        for group in self.groups:
            group.close()
        if self.mesh:
            self.mesh.close()
