"""Divides the memory of each device and the cores of each host among the ranks on them."""

import logging
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from hardware.platform import free_memory, memory_share
from protocol.cluster import PoolConfig
from protocol.errors import ConfigError

_PROCESS_BYTES = 256 << 20  # Python, Ray and torch, before any model

log = logging.getLogger(__name__)


class Site(Struct, frozen=True, kw_only=True):
    """Where a rank landed, as it saw it before it took memory."""

    node: str = ""  # Ray's id: two pods can have one address, and each a GPU 0 of its own
    host: str
    gpu: int | None
    gpus: int = 1  # that it sees
    free_memory: int
    cores: int

    @property
    def device(self) -> tuple[str, str, int | None]:
        return self.node, self.host, self.gpu

    def __str__(self) -> str:
        return self.host if self.gpu is None else f"GPU {self.gpu} of {self.host}"


class Budget(Struct, frozen=True, kw_only=True):
    site: Site  # with the memory that was free before any rank loaded there
    memory_bytes: int
    cpu_threads: int
    filled: bool  # whether its pool grows to take all of it


def check_host_fits(processes: int) -> None:
    """Budgets are fixed once the processes run, which is too late if even they do not fit."""
    free = free_memory(None)
    if processes * _PROCESS_BYTES > free:
        raise ConfigError(
            f"too little memory for {processes} workers or ranks: this host has {free >> 20:,} MiB "
            f"free, and each needs over {_PROCESS_BYTES >> 20} before it loads a model, "
            f"so at most {free // _PROCESS_BYTES} could start"
        )


def fix_budgets(
    ranks: Sequence[tuple[PoolConfig, Site]], held: Sequence[Budget] = ()
) -> list[Budget]:
    """For ranks that have yet to load. The budgets of those that have, `held`, never change."""
    budgets = {}
    hosts = [site.device[:2] for site in (*(s for _, s in ranks), *(b.site for b in held))]
    for device in dict.fromkeys(site.device for _, site in ranks):
        here = {i: rank for i, rank in enumerate(ranks) if rank[1].device == device}
        holders = [budget for budget in held if budget.site.device == device]
        # The last to look saw what the others' GPU contexts had taken.
        site = min((site for _, site in here.values()), key=lambda site: site.free_memory)
        asked = [pool.gpu_memory_utilization for pool, _ in here.values()]
        if holders:
            sizes = _beside(holders, asked, site)
            site = replace(site, free_memory=holders[0].site.free_memory)
        else:
            sizes = [share * site.free_memory for share in _shares(asked, site)]
        for (i, (pool, _)), size in zip(here.items(), sizes, strict=True):
            budgets[i] = Budget(
                site=site,
                memory_bytes=int(size),
                cpu_threads=pool.cpu_threads or max(1, site.cores // hosts.count(device[:2])),
                filled=site.gpu is not None and pool.kv_cache_tokens is None,
            )
    return [budgets[i] for i in range(len(ranks))]


def warn_of_sharing(new: Sequence[Budget], held: Sequence[Budget] = ()) -> None:
    devices = [budget.site.device for budget in (*new, *held)]
    for device, site in {budget.site.device: budget.site for budget in new}.items():
        if site.gpu is not None and (sharers := devices.count(device)) > 1:
            log.warning("%d workers or ranks share %s, and slow each other down", sharers, site)


def _shares(asked: list[float | None], site: Site) -> list[float]:
    """Ranks that asked for nothing split what the others leave of the default."""
    claimed = round(sum(share or 0 for share in asked), 6)
    if claimed > 1 or (None in asked and claimed >= memory_share(site.gpu)):
        raise ConfigError(
            f"{len(asked)} workers share the memory of {site}, and --gpu-memory-utilization "
            f"gives away {claimed:g} of it. It is each worker's own share: "
            "set it for each role, so that the sum stays within 1"
        )
    return [share or (memory_share(site.gpu) - claimed) / asked.count(None) for share in asked]


def _beside(holders: list[Budget], asked: list[float | None], site: Site) -> list[float]:
    """Latecomers get what is not given away, or else what the holders have left unused."""
    whole = holders[0].site.free_memory
    taken = sum(budget.memory_bytes for budget in holders)
    usual = min(budget.memory_bytes for budget in holders)
    sizes = [share * whole if share else usual for share in asked]
    if taken + sum(sizes) <= whole * (1 if any(asked) else memory_share(site.gpu)) + len(sizes):
        return sizes
    if any(asked) or any(budget.filled for budget in holders):
        raise ConfigError(
            f"the memory of {site} is given away: {len(holders)} workers or ranks hold "
            f"{taken / whole:.2f} of it. To leave room for more, start the cluster with "
            "a smaller --gpu-memory-utilization, or with --kv-cache-tokens and no share"
        )
    return [min(usual, site.free_memory * memory_share(site.gpu) / len(asked))] * len(asked)
