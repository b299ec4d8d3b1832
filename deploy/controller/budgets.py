"""Divides the memory of each device and the cores of each host among the ranks on them.

The workers that start on a node measure their devices' free memory before any of them loads, and
the controller then fixes the budgets. A replacement on the same device inherits its predecessor's.
By default the workers on one GPU split 0.9 of that memory evenly, and those on one host's CPU split
0.5. Unlike vLLM's, the share is of free memory, not of the total. If the workers on a device all
ask for one share, and together for more than there is, they split that share.

A worker that is added later gets its share, or as much as the smallest budget on that device, if
that much is not given away. If the others leave their budgets partly unused, as on a CPU or with
`--kv-cache-tokens`, one with no share of its own takes from what is then free.
"""

import logging
from collections.abc import Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from hardware.platform import free_memory, memory_share
from protocol.cluster import PoolConfig
from protocol.errors import ConfigError
from transport.host_tier import GIB, check_host_has

_PROCESS_BYTES = 256 << 20  # Python, Ray and torch take this much before any model loads.

log = logging.getLogger(__name__)


class DeviceInfo(Struct, frozen=True, kw_only=True):
    """The GPU or host that a rank landed on, as the rank saw it before it took any memory."""

    node: str = ""  # Ray's id tells apart two pods that have one address and a GPU 0 each.
    host: str
    gpu: int | None
    gpus: int = 1  # The rank sees this many GPUs.
    free_memory: int
    cores: int

    @property
    def key(self) -> tuple[str, str, int | None]:
        return self.node, self.host, self.gpu

    def __str__(self) -> str:
        return self.host if self.gpu is None else f"GPU {self.gpu} of {self.host}"


class Budget(Struct, frozen=True, kw_only=True):
    """The memory and CPU threads that one rank may use, fixed for as long as it runs."""

    # Its `free_memory` is what was free before any rank loaded a model there.
    device: DeviceInfo = field(name="site")
    memory_bytes: int
    cpu_threads: int
    filled: bool  # If so, its KV pool grows to take all of that memory.


def check_host_fits(processes: int, offloading_gib: float = 0.0) -> None:
    """Refuse to start more processes, or larger host tiers, than the host has memory for.

    Budgets cannot catch this, because they are fixed only once the processes run.
    """
    free = free_memory(None)
    if processes * _PROCESS_BYTES > free:
        raise ConfigError(
            f"too little memory for {processes} workers or ranks: this host has {free >> 20:,} MiB "
            f"free, and each needs over {_PROCESS_BYTES >> 20} before it loads a model, "
            f"so at most {free // _PROCESS_BYTES} could start"
        )
    check_host_has(int(offloading_gib * GIB), free - processes * _PROCESS_BYTES)


def fix_budgets(
    ranks: Sequence[tuple[PoolConfig, DeviceInfo]], held: Sequence[Budget] = ()
) -> list[Budget]:
    """Return budgets for ranks that have yet to load. Those already `held` never change."""
    budgets = {}
    hosts = [device.key[:2] for device in (*(s for _, s in ranks), *(b.device for b in held))]
    for key in dict.fromkeys(device.key for _, device in ranks):
        here = {i: rank for i, rank in enumerate(ranks) if rank[1].key == key}
        holders = [budget for budget in held if budget.device.key == key]
        # The smallest figure is the latest, and excludes what the ranks' GPU contexts have taken.
        device = min((device for _, device in here.values()), key=lambda device: device.free_memory)
        asked = [pool.gpu_memory_utilization for pool, _ in here.values()]
        if holders:
            sizes = _beside(holders, asked, device)
            device = replace(device, free_memory=holders[0].device.free_memory)
        else:
            sizes = [share * device.free_memory for share in _shares(asked, device)]
        for (i, (pool, _)), size in zip(here.items(), sizes, strict=True):
            budgets[i] = Budget(
                device=device,
                memory_bytes=int(size),
                cpu_threads=pool.cpu_threads or max(1, device.cores // hosts.count(key[:2])),
                filled=device.gpu is not None and pool.kv_cache_tokens is None,
            )
    return [budgets[i] for i in range(len(ranks))]


def warn_of_sharing(new: Sequence[Budget], held: Sequence[Budget] = ()) -> None:
    keys = [budget.device.key for budget in (*new, *held)]
    for key, device in {budget.device.key: budget.device for budget in new}.items():
        if device.gpu is not None and (sharers := keys.count(key)) > 1:
            log.warning("%d workers or ranks share %s, and slow each other down", sharers, device)


def _shares(asked: list[float | None], device: DeviceInfo) -> list[float]:
    """Return each rank's share. Those that asked for none split what is left of the default."""
    claimed = round(sum(share or 0 for share in asked), 6)
    if claimed > 1 and len(set(asked)) == 1:  # It was meant for the whole device, as in vLLM.
        share = claimed / len(asked)
        log.warning("%d workers or ranks split a share of %g of %s", len(asked), share, device)
        return [share / len(asked)] * len(asked)
    if claimed > 1 or (None in asked and claimed >= memory_share(device.gpu)):
        raise ConfigError(
            f"{len(asked)} workers share the memory of {device}, and --gpu-memory-utilization "
            f"gives away {claimed:g} of it. It is each worker's own share: "
            "set it for each role, so that the sum stays within 1"
        )
    return [share or (memory_share(device.gpu) - claimed) / asked.count(None) for share in asked]


def _beside(holders: list[Budget], asked: list[float | None], device: DeviceInfo) -> list[float]:
    """Size the budgets of ranks that join a device on which others already hold budgets.

    They get memory that is in no budget, or else part of what the holders have left unused.
    """
    whole = holders[0].device.free_memory
    taken = sum(budget.memory_bytes for budget in holders)
    usual = min(budget.memory_bytes for budget in holders)
    sizes = [share * whole if share else usual for share in asked]
    if taken + sum(sizes) <= whole * (1 if any(asked) else memory_share(device.gpu)) + len(sizes):
        return sizes
    if any(asked) or any(budget.filled for budget in holders):
        raise ConfigError(
            f"the memory of {device} is given away: {len(holders)} workers or ranks hold "
            f"{taken / whole:.2f} of it. To leave room for more, start the cluster with "
            "a smaller --gpu-memory-utilization, or with --kv-cache-tokens and no share"
        )
    return [min(usual, device.free_memory * memory_share(device.gpu) / len(asked))] * len(asked)
