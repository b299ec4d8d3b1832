"""Divides the memory of each device and the cores of each host among the workers on them."""

import logging
from collections.abc import Sequence

from msgspec import Struct

from hardware.platform import free_memory
from protocol.cluster import PoolConfig
from protocol.errors import ConfigError

# A host's memory also serves the page cache, Ray, the router and the user.
GPU_SHARE = 0.9
HOST_SHARE = 0.5
_PROCESS_BYTES = 256 << 20  # Python, Ray and torch, before any model

log = logging.getLogger(__name__)


class Site(Struct, frozen=True, kw_only=True):
    """Where a worker landed, as it saw it before any worker took memory."""

    host: str
    gpu: int | None
    free_memory: int
    cores: int

    @property
    def device(self) -> str:
        return self.host if self.gpu is None else f"GPU {self.gpu} of {self.host}"


class Budget(Struct, frozen=True, kw_only=True):
    device: str
    memory_bytes: int
    cpu_threads: int


def check_host_fits(workers: int) -> None:
    """Budgets are fixed once the processes run, which is too late if even they do not fit."""
    free = free_memory(None)
    if workers * _PROCESS_BYTES > free:
        raise ConfigError(
            f"too little memory for {workers} workers: this host has {free >> 20:,} MiB free, "
            f"and each needs over {_PROCESS_BYTES >> 20} before it loads a model"
        )


def fix_budgets(workers: Sequence[tuple[PoolConfig, Site]]) -> list[Budget]:
    budgets = {}
    for device in dict.fromkeys(site.device for _, site in workers):
        here = {i: worker for i, worker in enumerate(workers) if worker[1].device == device}
        sites = [site for _, site in here.values()]
        on_gpu = sites[0].gpu is not None
        if on_gpu and len(here) > 1:
            log.warning("%d workers share %s, so they slow each other down", len(here), device)
        asked = [pool.gpu_memory_utilization for pool, _ in here.values()]
        shares = _shares(asked, GPU_SHARE if on_gpu else HOST_SHARE, device)
        # The last to look saw what the others' GPU contexts had taken.
        free = min(site.free_memory for site in sites)
        neighbours = sum(site.host == sites[0].host for _, site in workers)
        for (i, (pool, site)), share in zip(here.items(), shares, strict=True):
            threads = pool.cpu_threads or max(1, site.cores // neighbours)
            budgets[i] = Budget(device=device, memory_bytes=int(free * share), cpu_threads=threads)
    return [budgets[i] for i in range(len(workers))]


def _shares(asked: list[float | None], default_total: float, device: str) -> list[float]:
    """Workers that asked for nothing split what the others leave of the default."""
    claimed = round(sum(share or 0 for share in asked), 6)
    if claimed > 1 or (None in asked and claimed >= default_total):
        raise ConfigError(
            f"{len(asked)} workers share the memory of {device}, and --gpu-memory-utilization "
            f"gives away {claimed:g} of it. It is each worker's own share: "
            "set it for each role, so that the sum stays within 1"
        )
    return [share or (default_total - claimed) / asked.count(None) for share in asked]
