"""Verifies a transfer over each of many paths between GPUs, several at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from msgspec import Struct

from protocol.cluster import ROLES, ClusterConfig
from protocol.errors import KvferryError
from transport.check import failure
from transport.peer import Callee, measure

MOST_AT_ONCE = 64


class End(NamedTuple):
    """A process with a pool on one GPU of a node, or in its host memory."""

    node: str
    gpu: int | None
    twin: bool = False  # It is a second process on that GPU, so that a NIC can write to itself.


Path = tuple[End, End]


class Outcome(Struct, frozen=True):
    """What happened on one path."""

    writer: End
    target: End
    nics: tuple[str, str]  # Each end's NIC is named if it has opened one.
    report: dict[str, Any]  # It is as `transport.check` gives it.


def used_paths(nodes: Mapping[str, int], cluster: ClusterConfig | None) -> list[Path]:
    """Return the paths that a cluster may use among nodes with so many GPUs each.

    Fetches go between any two workers, so roles do not matter. With no cluster, it is every path
    between two nodes.
    """
    stride, worker_ranks = 1, max([1, *nodes.values()])
    if cluster:
        pools = [pool for pool in map(cluster.pool, ROLES) if pool.workers]
        worker_ranks = math.gcd(*(pool.ranks_together for pool in pools))
        # Between equal sizes, a tensor-parallel rank writes only to the rank of the same number.
        if len({pool.tp for pool in pools}) == 1:
            stride = math.gcd(worker_ranks, *nodes.values())
            stride = stride if cluster.same_rail else math.gcd(stride, pools[0].tp)

    def is_used(writer: End, target: End) -> bool:
        ours, theirs = writer.gpu or 0, target.gpu or 0
        one_worker = writer.node == target.node and ours // worker_ranks == theirs // worker_ranks
        return not one_worker and (ours - theirs) % stride == 0

    ends = [End(node, gpu) for node, gpus in nodes.items() for gpu in gpu_ordinals(gpus)]
    return [path for path in itertools.product(ends, ends) if is_used(*path)]


def gpu_ordinals(gpus: int) -> Sequence[int | None]:
    """A node with no GPU has one end, in host memory."""
    return range(gpus) or [None]


def survey(paths: Sequence[Path], open_end: Callable[[End], Callee], nbytes: int) -> list[Outcome]:
    """`open_end` returns a CheckPeer with an open pool of `nbytes`, and runs on several threads."""
    peers: dict[End, Callee] = {}
    nics: dict[End, str] = {}
    unusable: dict[End, KvferryError] = {}

    def start(end: End) -> None:
        try:
            peers[end] = open_end(end)
            nics[end] = peers[end].call("on_endpoint", "nic")
        except KvferryError as error:
            unusable[end] = error

    def test(path: Path) -> Outcome:
        writer, target = path
        try:
            error = unusable.get(writer) or unusable.get(target)
            report = failure(error) if error else measure(peers[writer], peers[target], nbytes)
        except KvferryError as error:
            report = failure(error)
        return Outcome(writer, target, (nics.get(writer, ""), nics.get(target, "")), report)

    with ThreadPoolExecutor(MOST_AT_ONCE) as threads:
        list(threads.map(start, set(itertools.chain(*paths))))
        outcomes = {
            path: outcome
            for together in _rounds(paths)
            for path, outcome in zip(together, threads.map(test, together), strict=True)
        }
    return [outcomes[path] for path in paths]


def _rounds(paths: Sequence[Path]) -> Iterator[list[Path]]:
    """Split the paths into groups in which no two share an end."""
    while paths:
        busy: set[End] = set()
        now, later = [], []
        for path in paths:
            if busy.isdisjoint(path):
                busy.update(path)
                now.append(path)
            else:
                later.append(path)
        yield now
        paths = later
