"""Connects the ranks of a worker at start-up, and builds their process groups."""

from contextlib import ExitStack

import torch

from hardware.distributed.collectives import ProcessGroup, card_id, prove
from hardware.distributed.mesh import Mesh
from hardware.distributed.parallel_state import ParallelState
from hardware.platform import Platform
from protocol.config import ParallelConfig


def join_ranks(
    parallel: ParallelConfig, platform: Platform, host: str, secret: str
) -> ParallelState:
    """Wait for the worker's other ranks, and check every collective with them."""
    with ExitStack() as on_failure:
        mesh = Mesh(parallel, host, secret)
        on_failure.callback(mesh.close)
        cards = mesh.exchange(card_id(torch.device(platform.device)).encode())
        # NCCL refuses two ranks on one GPU.
        backend = "nccl" if all(cards) and len(set(cards)) == len(cards) else "gloo"
        first = parallel.rank - parallel.tp_rank

        def group(name: str, members: range) -> ProcessGroup | None:
            if len(members) == 1:
                return None
            joined = ProcessGroup(mesh, name, members, backend, host)
            on_failure.callback(joined.close)
            prove(joined, torch.device(platform.device))
            return joined

        tensor = group("tensor", range(first, first + parallel.tp))
        data = group("data", range(parallel.tp_rank, parallel.size, parallel.tp))
        on_failure.pop_all()
    return ParallelState(parallel, mesh, tensor, data)
