"""Moves scattered pages of an 8B model between two processes, beside a plain copy and NIXL.

    pip install --no-deps nixl nixl-cu13
    python -m benchmarks.transport           # shm and tcp
    python -m benchmarks.transport --gpu 0   # ipc and tcp, with both pools on one card

Each figure is a median, after warming up. The exit status is 1 if a target is missed.
"""

import argparse
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from secrets import token_hex

import numpy as np

from benchmarks.transport_peers import KV_GROUP, PAGE
from protocol.config import TransportConfig
from protocol.layout import PoolLayout
from transport.child import Child
from transport.peer import pair

NIXL_SETTINGS = {
    "NIXL shared memory": {"UCX_TLS": "sm,self,tcp"},
    "NIXL tuned TCP": {
        "UCX_TLS": "tcp,self",
        "UCX_TCP_TX_SEG_SIZE": "256k",
        "UCX_TCP_RX_SEG_SIZE": "256k",
    },
}
# Ours, the other, and the least ratio of our speed to its speed.
TARGETS = [
    ("shm", "memcpy", 0.8),
    ("shm", "NIXL shared memory", 1.5),
    ("tcp", "NIXL tuned TCP", 1.5),
    ("ipc", "device copy", 0.85),
]
MOST_HANDOFF_S = 0.005


@contextmanager
def two_processes(environment: dict[str, str] | None = None) -> Iterator[tuple[Child, Child]]:
    def start() -> closing[Child]:
        return closing(Child("benchmarks.transport_peers", 600, environment))

    with start() as writer, start() as target:
        yield writer, target


class Workload:
    def __init__(self, tokens: int, repeats: int) -> None:
        count = KV_GROUP.pages_for(tokens)
        self.pool_pages, self.nbytes, self.repeats = 3 * count, count * PAGE, repeats
        draws = np.random.default_rng(0)
        self.sources, self.targets = (
            draws.permutation(self.pool_pages)[:count].tolist() for _ in range(2)
        )

    def median(self, run: Callable[[], list[float]]) -> float:
        """`run` returns when it began and ended."""
        timings = [run() for _ in range(2 + self.repeats)][2:]
        return statistics.median(timing[1] - timing[0] for timing in timings)

    def memcpy(self) -> dict[str, float]:
        """The faster of one contiguous copy and a copy for each page."""
        source, target = np.ones((2, self.pool_pages, PAGE), np.uint8)

        def copy(pieces: list[tuple[slice | int, slice | int]]) -> list[float]:
            began = time.monotonic()
            for start, to in pieces:
                target[to] = source[start]
            return [began, time.monotonic()]

        whole, pages = slice(len(self.sources)), list(zip(self.sources, self.targets, strict=True))
        ways = lambda: copy([(whole, whole)]), lambda: copy(pages)
        return {"memcpy": min(map(self.median, ways))}

    def ours(self, backend: str, gpu: int | None) -> dict[str, float]:
        nbytes = PoolLayout((KV_GROUP,), (self.pool_pages,)).nbytes
        config, secret = TransportConfig(backend=backend), token_hex(16)

        def prepare(peer: Child, seed: int) -> None:
            peer.call("open", nbytes, gpu, config, "127.0.0.1", secret)
            peer.call("lay_out", self.pool_pages)
            peer.call("randomize", seed)

        def send(checksums: bool, behind_step: bool = gpu is not None) -> list[float]:
            began, ended, sent = writer.call(
                "send", self.sources, self.targets, checksums, behind_step
            )
            if checksums:
                ended, landed = target.call("checksums", self.targets)
                assert landed == sent, f"{backend} changed the pages"
            return [began, ended]

        with two_processes() as (writer, target), ThreadPoolExecutor() as threads:
            list(threads.map(prepare, (writer, target), (1, 2)))
            pair(writer, target)
            seconds = {
                backend: self.median(lambda: send(False)),
                f"{backend} with checksums": self.median(lambda: send(True)),
            }
            if backend == "ipc":
                seconds["ipc from an idle GPU"] = self.median(lambda: send(False, False))
                seconds["device copy"] = self.median(
                    lambda: writer.call("device_copy", self.nbytes)
                )
        return seconds

    def nixl(self, name: str) -> dict[str, float]:
        """The faster of writing and reading."""
        with two_processes(NIXL_SETTINGS[name] | {"UCX_NET_DEVICES": "lo"}) as (writer, target):
            writers = writer.call("open_nixl", "writer", self.pool_pages, 1)
            writer.call("meet_nixl", *target.call("open_nixl", "target", self.pool_pages, 2))
            target.call("meet_nixl", *writers)
            ways = (
                lambda: writer.call("move_nixl", "WRITE", self.sources, self.targets),
                lambda: target.call("move_nixl", "READ", self.targets, self.sources),
            )
            seconds = min(map(self.median, ways))
            landed = target.call("digest_nixl", self.targets)
            assert landed == writer.call("digest_nixl", self.sources), f"{name} changed the pages"
        return {name: seconds}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", type=int)
    parser.add_argument("--tokens", type=int, help="default: 8192 on a GPU, otherwise 2048")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=["shm", "ipc", "tcp", "nixl"])
    arguments = parser.parse_args()
    gpu = arguments.gpu
    work = Workload(arguments.tokens or (2048 if gpu is None else 8192), arguments.repeats)
    contenders = arguments.only or (["shm", "tcp", "nixl"] if gpu is None else ["ipc", "tcp"])
    if "nixl" in contenders and importlib.util.find_spec("nixl") is None:
        parser.error("install NIXL (pip install --no-deps nixl nixl-cu13), or use --only shm tcp")

    print(f"{len(work.sources)} pages of {PAGE:,} bytes, {work.nbytes / 1e9:.2f} GB")
    seconds = work.memcpy() if gpu is None else {}
    for contender in contenders:
        if contender == "nixl":
            for name in NIXL_SETTINGS:
                seconds |= work.nixl(name)
        else:
            seconds |= work.ours(contender, gpu)
    for name, taken in seconds.items():
        print(f"{name:24} {taken * 1e3:9.2f} ms {work.nbytes / taken / 1e9:9.2f} GB/s")

    results = [
        (f"{ours} / {other} = {ratio:.2f}, at least {least}", ratio >= least)
        for ours, other, least in TARGETS
        if ours in seconds and (ratio := seconds.get(other, 0) / seconds[ours])
    ]
    if handoff := seconds.get("ipc with checksums"):
        claim = f"end of the step to verified pages = {handoff * 1e3:.2f} ms, at most 5"
        results.append((claim, handoff <= MOST_HANDOFF_S))
    for claim, met in results:
        print("met   " if met else "MISSED", claim)
    return not all(met for _, met in results)


if __name__ == "__main__":
    sys.exit(main())
