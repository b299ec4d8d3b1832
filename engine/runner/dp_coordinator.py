"""Keeps a worker's data-parallel schedulers in step, since each step needs every rank's experts.

A scheduler with work starts a step by sending the others its load. Each answers with its own, which
may be empty, and then all launch. While nobody has work, nothing is sent and nothing runs.
"""

import msgspec

from engine.core.scheduler_output import SchedulerOutput, StepLoad
from hardware.distributed.mesh import Mesh


class DPCoordinator:
    """One scheduler's end of that exchange."""

    def __init__(self, mesh: Mesh) -> None:
        parallel = mesh.parallel
        self._mesh = mesh
        self._others = [
            rank for rank in range(0, parallel.size, parallel.tp) if rank != parallel.rank
        ]
        self._decoder = msgspec.msgpack.Decoder(StepLoad)
        self.wakers = [mesh.descriptor(rank) for rank in self._others]

    def peer_is_waiting(self) -> bool:
        return self._mesh.has_message(self._others)

    def agree(self, plan: SchedulerOutput) -> list[StepLoad]:
        """Exchange loads with the other schedulers. This blocks until each has room for a step."""
        mesh, own = self._mesh, plan.load
        frame = msgspec.msgpack.encode(own)
        for rank in self._others:
            mesh.send(rank, frame)
        answers = [mesh.receive(rank, mesh.parallel.timeout_s) for rank in self._others]
        loads = list(map(self._decoder.decode, answers))
        loads.insert(mesh.parallel.dp_rank, own)
        return loads
