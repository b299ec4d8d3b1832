"""What membership costs a real controller and a real router, with simulated workers of DP 8.

    python -m benchmarks.membership [--workers 64] [--seconds 24]

One Ray actor answers for all the ranks, so the controller pays for each of its calls to Ray. The
router keeps a connection for each scheduler. The exit status is 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import aiohttp
import msgspec
import psutil
from msgspec.structs import replace
from tokenizers import Tokenizer, decoders, models

from benchmarks.router import Figure
from benchmarks.router_workers import MODEL, SECRET, DecodeWorker, PrefillWorker
from deploy import control_plane
from deploy.controller.budgets import DeviceInfo
from deploy.controller.placement import GroupSpec
from deploy.controller.pool_state import PoolState, build_digest
from deploy.runtime.driver import start_ray
from deploy.runtime.launcher import clean_up, make_ray_folder
from deploy.runtime.messages import DesiredState, ProcessStatus, RankStatus
from deploy.runtime.reports import write_report
from hardware.platform import KERNEL_CHOICES
from protocol.cluster import ROLES, ClusterConfig, PoolConfig
from protocol.status import PairStatus, WorkerStatus
from protocol.wire import PROTOCOL_VERSION
from router.config import RouterConfig
from router.server import serve

DP, STEP_S = 8, 0.02


class SimulatedRanks:
    """Answers as every rank's actor would. A rank pairs with its peers as soon as it has them."""

    def __init__(self, address: str) -> None:
        self._address, self._turns = address, itertools.count()
        self._peers: dict[str, tuple[int, list[PairStatus]]] = defaultdict(lambda: (0, []))

    def tell(self, rank: int, desired: bytes) -> bytes:
        return msgspec.msgpack.encode(self._answer([rank], desired)[0])

    def tell_all(self, desired: bytes, others: list[str]) -> bytes:
        return msgspec.msgpack.encode(self._answer([*range(DP)], desired))

    def stop(self) -> None:
        pass

    def _answer(self, ranks: list[int], encoded: bytes) -> list[ProcessStatus]:
        desired = msgspec.msgpack.decode(encoded, type=DesiredState)
        if desired.peers is not None:
            ids = [s.id for w in desired.peers if w.role != desired.role for s in w.schedulers]
            pairs = [PairStatus(peer=peer, healthy=True, transport="mori") for peer in ids]
            self._peers[desired.worker_id] = desired.peers_digest, pairs
        digest, pairs = self._peers[desired.worker_id]
        status = WorkerStatus(
            id=desired.worker_id,
            role=desired.role,
            state="ready",
            dp=DP,
            address=self._address,
            protocol=PROTOCOL_VERSION,
            model=MODEL,
            kernels={operation: choices[0] for operation, choices in KERNEL_CHOICES.items()},
            pairs=pairs,
            max_num_seqs=256,
            max_num_batched_tokens=8192,
            kv_cache_tokens=1 << 20,
            min_fetch_tokens=256,
            turns=next(self._turns),
        )
        device = DeviceInfo(host="127.0.0.1", gpu=0, free_memory=0, cores=1)
        report = RankStatus(status=status, device=device, peers_digest=digest)
        reports = (replace(report, status=replace(status, dp_rank=rank)) for rank in ranks)
        return [ProcessStatus(report=write_report(each, desired)) for each in reports]


def run_controller(config: ClusterConfig, address: str, folder: Path) -> None:
    """Start Ray, store a cluster that is running, and let a controller adopt it."""
    os.setsid()
    start_ray(folder, {"namespace": "benchmark", "logging_level": logging.ERROR})
    import ray

    from benchmarks import membership
    from deploy.controller.controller import STATE_KEY, Controller
    from deploy.controller.state_store import StateStore

    ranks: Any = ray.remote(membership.SimulatedRanks).remote(address)
    ray.get(ranks.stop.remote())
    state = PoolState(started=True)
    state.resize({role: config.pool(role).workers for role in ROLES}, {})
    for slot in state.slots:
        slot.group, slot.build = slot.status.id, build_digest(config, slot.role, SECRET)
        slot.request = GroupSpec(bundle={}, ranks=DP, one_node=True, avoid=[])
    StateStore().write(STATE_KEY, state)

    def get_actor(name: str) -> SimpleNamespace:
        tell = SimpleNamespace(remote=partial(ranks.tell.remote, int(name.rpartition("/")[2])))
        return SimpleNamespace(tell=tell, tell_all=ranks.tell_all, stop=ranks.stop)

    async def run() -> None:
        controller = Controller(config, SECRET, persistent=True)
        logging.disable(logging.INFO)
        await controller.start(config.control_address or "")
        await controller.run()

    with mock.patch.multiple(ray, get_actor=get_actor, kill=mock.DEFAULT):
        asyncio.run(run())


def run_router(folder: str, listener: socket.socket, control_address: str) -> None:
    import uvloop

    membership = (state.membership async for state in control_plane.watch(control_address, SECRET))
    config = RouterConfig(folder=folder, served_model_name="model")
    uvloop.run(serve(config, SECRET, listener, membership))


async def until_paired(control_address: str, workers: int) -> None:
    """Wait until so many workers are ready, and each has exactly the pairs that it should."""
    async with contextlib.aclosing(control_plane.watch(control_address, SECRET)) as states:
        async for state in states:
            ready = [worker for worker in state.membership.workers if worker.state == "ready"]
            decodes = sum(worker.role == "decode" for worker in ready)
            pairs = 2 * DP * DP * decodes * (workers - decodes)
            if len(ready) == workers and sum(len(worker.pairs) for worker in ready) == pairs:
                return


def cpu_seconds(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


@contextlib.asynccontextmanager
async def cpu_shares(
    processes: dict[str, int], when: str, figures: list[Figure], **target: float
) -> AsyncIterator[None]:
    def used() -> dict[str, float]:
        return {name: cpu_seconds(pid) for name, pid in processes.items()}

    before, began = used(), time.monotonic()
    yield
    seconds = time.monotonic() - began
    for name, after in used().items():
        share = 100 * (after - before[name]) / seconds
        figures.append(Figure(f"{name}: % of a core {when}", round(share, 1), **target))


async def stalls(session: aiohttp.ClientSession, router: int, done: asyncio.Event) -> list[Figure]:
    """Read one stream until `done`. Unlike the wait, the router's work ignores a busy machine."""
    times, body = [], {"prompt": [0], "max_tokens": MODEL.max_model_len - 1, "stream": True}
    async with session.post("/v1/completions", json=body) as reply:
        async for _ in reply.content.iter_any():
            times.append((time.monotonic(), cpu_seconds(router)))
            if done.is_set():
                break
        else:
            raise RuntimeError("the stream ended early")
    wait, work = (
        round(1000 * max(b - a for a, b in itertools.pairwise(clock)))
        for clock in zip(*times, strict=True)
    )
    return [
        Figure(f"most ms between two tokens, which are sent {1000 * STEP_S:g} apart", wait),
        Figure("most ms of the router's CPU time between two tokens", work, at_most=50),
    ]


async def measure(folder: Path, workers: int, seconds: float) -> list[Figure]:
    prefill, decode = PrefillWorker("prefill", tokens_per_s=1e9), DecodeWorker([0], STEP_S, [])
    decode.prefills = defaultdict(lambda: prefill)
    with socket.create_server(("127.0.0.1", 0)) as free:
        control = f"127.0.0.1:{free.getsockname()[1]}"
    pool = PoolConfig(workers=workers, dp=DP, max_workers=workers)
    config = ClusterConfig(
        model="model", prefill=pool, decode=pool, ray_address="auto", control_address=control
    )
    spawn, figures = multiprocessing.get_context("spawn").Process, list[Figure]()
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.callback(prefill.close)
        cleanup.callback(decode.close)
        listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        ray_folder = make_ray_folder()
        controller = spawn(target=run_controller, args=(config, decode.address, ray_folder))
        router = spawn(target=run_router, args=(str(folder), listener, control))
        controller.start()
        assert controller.pid
        cleanup.callback(clean_up, controller.pid, ray_folder)
        router.start()
        assert router.pid
        cleanup.callback(router.kill)
        processes = {"controller": controller.pid, "router": router.pid}
        await until_paired(control, 2 * workers)
        while len(decode.watchers) < 2 * workers * DP:
            await asyncio.sleep(0.1)
        async with cpu_shares(processes, "at rest", figures, at_most=5):
            await asyncio.sleep(seconds)

        session = aiohttp.ClientSession(f"http://127.0.0.1:{listener.getsockname()[1]}")
        await cleanup.enter_async_context(session)
        stream = asyncio.create_task(stalls(session, router.pid, done := asyncio.Event()))
        async with cpu_shares(processes, "with a stream, while a worker leaves", figures):
            await control_plane.call(control, SECRET, "scale", b'{"prefill": %d}' % (workers - 1))
            await until_paired(control, 2 * workers - 1)
        async with session.get("/v1/cluster") as reply:
            size = sum([len(piece) async for piece in reply.content.iter_any()])
        done.set()
        figures.append(Figure("MB of /v1/cluster, which is read after that", round(size / 1e6)))
        return figures + await stream


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, default=64, help="in each pool, and at least 2")
    parser.add_argument("--seconds", type=float, default=24, help="to measure at rest")
    flags = parser.parse_args()
    if flags.workers < 2:
        parser.error("--workers must be at least 2, since one of them leaves")
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "config.json").write_text("{}")
        tokenizer = Tokenizer(models.BPE({"a": 0}, []))
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.save(f"{name}/tokenizer.json")
        figures = asyncio.run(measure(Path(name), flags.workers, flags.seconds))
    met = [figure.report() for figure in figures]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
