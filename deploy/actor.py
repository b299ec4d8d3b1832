"""The Ray actor around one worker. Its loop has a thread of its own, so calls return at once."""

import importlib
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import psutil
import ray

from deploy import download
from deploy.budgets import Budget, Site
from deploy.logs import log_to_stderr
from hardware.platform import free_memory, gpu_count
from protocol.cluster import ClusterConfig
from protocol.config import Role
from protocol.status import WorkerStatus

if TYPE_CHECKING:
    from deploy.worker import Worker

STOP_TIMEOUT_S = 3.0
# Ray still reserves GPUs, but hides none: a worker can map a peer's pool only if it sees that GPU.
KEEP_GPUS_VISIBLE = {
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    "RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES": "1",
}


class WorkerActor:
    def __init__(self, worker_id: str, role: Role, config: ClusterConfig, secret: str) -> None:
        log_to_stderr(worker_id)
        self._id, self._role, self._config, self._secret = worker_id, role, config, secret
        self._worker: Worker | None = None
        self._thread: threading.Thread | None = None

    def survey(self, shared_card: int | None) -> Site:
        """Starts the download, and meanwhile imports the engine and looks at the device."""
        self._folder = download.fetch_small_files(self._config)
        self._weights: Future[None] = ThreadPoolExecutor(1).submit(
            download.fetch_weights, self._config, self._folder
        )
        importlib.import_module("deploy.worker")  # not at the top: the controller needs no torch
        gpu = None
        if gpus := gpu_count(self._config.device):
            gpu = reserved_gpu() if shared_card is None else shared_card % gpus
        self._site = Site(
            host=ray.util.get_node_ip_address(),
            gpu=gpu,
            free_memory=free_memory(gpu),
            cores=_usable_cores(),
        )
        return self._site

    def report(self, budget: Budget, peers: list[WorkerStatus] | None) -> WorkerStatus:
        """The first call after the download starts the worker. `peers` is None if unchanged."""
        if self._worker is None:
            if not self._weights.done():
                size = download.downloaded_bytes(self._folder) / 1e6
                detail = f"downloading the weights ({size:,.0f} MB so far)"
                return WorkerStatus(
                    id=self._id, role=self._role, state="starting", detail=detail, pid=os.getpid()
                )
            self._weights.result()
            self._worker = self._start(budget)
        if peers is not None:
            self._worker.set_peers(peers)
        return self._worker.status()

    def stop(self) -> None:
        """Lets the worker release what `ray.kill` would leave behind."""
        if self._worker and self._thread:
            self._worker.stop()
            self._thread.join(STOP_TIMEOUT_S)

    def _start(self, budget: Budget) -> "Worker":
        from deploy.worker import Worker

        config = self._config.worker(
            self._id,
            self._role,
            self._site.host,
            folder=str(self._folder),
            gpu=self._site.gpu,
            memory_bytes=budget.memory_bytes,
            cpu_threads=budget.cpu_threads,
        )
        worker = Worker(config, self._secret)
        self._thread = threading.Thread(target=worker.run, name="worker", daemon=True)
        self._thread.start()
        return worker


def reserved_gpu() -> int:
    """Ray names the GPU by its entry in the node's list of visible ones, and torch by position."""
    reserved = str(ray.get_gpu_ids()[0])
    visible = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(reserved) if visible else int(reserved)


def _usable_cores() -> int:
    """Ray knows a container's quota. Hyperthreads do not speed matrix products up."""
    here = ray.get_runtime_context().get_node_id()
    quota = next(node["Resources"].get("CPU", 1) for node in ray.nodes() if node["NodeID"] == here)
    limits = [int(quota), psutil.cpu_count(logical=False)]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    return min(filter(None, limits), default=1)
