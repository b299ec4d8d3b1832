"""Runs the collectives between processes on this machine, as the ranks of a worker would."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from hardware.distributed.mesh import open_rendezvous
from hardware.platform import detect
from protocol.config import ParallelConfig
from protocol.errors import ConfigError
from transport.child import Child, serve

if TYPE_CHECKING:
    import torch

    from hardware.distributed.collectives import ProcessGroup

HOST = "127.0.0.1"
TIMEOUT_S = 120.0
ROUNDS = 3


def check_collectives(ranks: int, gpus: int, nbytes: int) -> dict[str, Any]:
    """Return one rank's report once all have passed, or raise the first failure."""
    secret = secrets.token_hex(16)
    # The children end first, which frees the threads that still wait for them.
    with ThreadPoolExecutor(ranks) as threads, ExitStack() as stack:
        started = (Child(__name__, 2 * TIMEOUT_S) for _ in range(ranks))
        children = [stack.enter_context(closing(child)) for child in started]
        rendezvous = children[0].call("open")
        calls = [
            threads.submit(child.call, "run", rank, ranks, gpus, rendezvous, secret, nbytes)
            for rank, child in enumerate(children)
        ]
        reports = [call.result() for call in as_completed(calls)]
    return reports[0]


class CollectiveTester:
    """Runs in each child process, where it joins the other ranks and times the collectives."""

    def open(self) -> str:
        return open_rendezvous(HOST)

    def run(
        self, rank: int, size: int, gpus: int, rendezvous: str, secret: str, nbytes: int
    ) -> dict[str, Any]:
        import torch

        from hardware.distributed.bootstrap import join_ranks

        platform = detect("cuda", rank % gpus) if gpus else detect("cpu")
        if gpus:
            torch.cuda.set_device(platform.device)
        parallel = ParallelConfig(tp=size, rank=rank, rendezvous=rendezvous, timeout_s=TIMEOUT_S)
        # The groups must stay open until every rank is done.
        self._ranks = join_ranks(parallel, platform, HOST, secret)
        [group] = self._ranks.groups
        gb_per_s = time_all_reduce(group, torch.device(platform.device), nbytes)
        if group.backend == "nccl":
            prove_replay(group)
        return {"backend": group.backend, "gb_per_s": gb_per_s}


def time_all_reduce(group: "ProcessGroup", device: "torch.device", nbytes: int) -> float:
    import torch

    values = torch.ones(-(-nbytes // 4), device=device)
    group.all_reduce(values)[0].item()
    start = time.perf_counter()
    for _ in range(ROUNDS):
        group.all_reduce(values)
    values[0].item()
    seconds = time.perf_counter() - start
    if not (values == group.size ** (1 + ROUNDS)).all():
        raise ConfigError(f"an all-reduce of {nbytes:,} bytes over {group.backend} gave wrong sums")
    return float(f"{ROUNDS * values.nbytes / seconds / 1e9:.3g}")


def prove_replay(group: "ProcessGroup") -> None:
    """Check that collectives replay correctly in a CUDA graph, as decode steps need."""
    import torch

    each, given = [1] * group.size, torch.zeros(group.size, device="cuda")
    group.wait_for_pending()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        sums = group.all_reduce(group.all_to_all(given, each, each))
    for value in (1, 2):
        given.fill_(value)
        graph.replay()
        if not (sums == value * group.size).all():
            raise ConfigError("collectives replay wrongly in a graph: serve with --enforce-eager")


if __name__ == "__main__":
    serve(CollectiveTester())
