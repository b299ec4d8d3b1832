"""Finds out whether a pool can be registered for RDMA, and if not, why.

MORI aborts the process on a refusal, and one errno stands for several causes. So a child process
asks the NIC one question at a time, and then tries MORI itself.
"""

import errno
import mmap
import os
import resource
from contextlib import closing
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hardware.memory import Pool, allocate_pool
from hardware.vendor import mori_problem
from protocol.config import TransportConfig
from protocol.errors import ConfigError, KvferryError
from transport.backends.mori_engine import MoriEngine
from transport.child import Child, serve
from transport.rdma.regions import HUGE_PAGE_BYTES, MAX_REGIONS
from transport.rdma.verbs import READ_WRITE, Nic, open_nics, sysfs_devices

TIMEOUT_S = 900.0  # The child may have to pin as much memory as the pool holds.
PAGE = mmap.PAGESIZE

Cause = Literal[
    "region_limit",
    "total_limit",
    "memlock",
    "access_flags",
    "gpu_direct",
    "no_device",
    "provider_mismatch",
    "mori_missing",
    "mori_failed",
]
FIXES: dict[Cause, str] = {
    "region_limit": "Update the NIC's driver and firmware, or lower --kv-cache-tokens.",
    "total_limit": (
        "Lower --kv-cache-tokens, or give each worker its own NIC with --rdma-devices. For host "
        "memory, write `advise` to /sys/kernel/mm/transparent_hugepage/shmem_enabled."
    ),
    "memlock": (
        "Set `ulimit -l unlimited`. In a container, add the IPC_LOCK capability or "
        "`--ulimit memlock=-1`."
    ),
    "access_flags": (
        "MORI always asks for remote atomics. Update the NIC's driver and firmware, or choose "
        "another NIC with --rdma-devices."
    ),
    "gpu_direct": (
        "Load the GPU's peer-memory driver, or use a kernel and NIC driver with dma-buf. If this "
        "NIC is not meant for GPUs, name the others in --rdma-devices."
    ),
    "no_device": (
        "Load the NIC's RDMA driver, bring its port up, and check --rdma-devices. Without an RDMA "
        "NIC, use another --transport."
    ),
    "provider_mismatch": (
        "Install libibverbs and the provider that matches the host's NIC driver. In a container, "
        "also pass in /dev/infiniband."
    ),
    "mori_missing": "Install the `mori` extra, which needs Python 3.10 or 3.12 and ROCm 7.",
    "mori_failed": (
        "Check that ROCm 7 sees a GPU, that `ulimit -l` is unlimited, and that the worker's "
        "address is an IPv4 address of this machine. MORI_GLOBAL_LOG_LEVEL=debug shows more."
    ),
}


class Finding(Struct, frozen=True):
    """What the probe found. With no cause, the pool can be registered as configured."""

    cause: Cause | None = None
    detail: str = ""
    region_bytes: int = 0  # The pool is registered in regions of this size. It is 0 on failure.
    passed_over: str = ""  # It says which of the chosen NICs cannot be opened, if others can.

    @property
    def fix(self) -> str:
        return FIXES[self.cause] if self.cause else ""

    def require(self) -> None:
        if not self.region_bytes:
            raise ConfigError(f"RDMA cannot work ({self.cause}): {self.detail}. {self.fix}")


def probe(pool_bytes: int, gpu: int | None, config: TransportConfig, host: str) -> Finding:
    names = chosen_devices(config)
    if isinstance(names, Finding):
        return names
    if problem := mori_problem():
        return Finding("mori_missing", problem)
    with closing(Child(__name__, TIMEOUT_S)) as child:
        try:
            answer = child.call("ask_nics", names, pool_bytes, gpu, config.rdma_region_bytes)
            finding = msgspec.convert(answer, Finding)
            if finding.region_bytes:
                child.call("start_mori", gpu, config, host)
        except KvferryError as error:
            return Finding("mori_failed", str(error))
    return finding


def chosen_devices(config: TransportConfig) -> list[str] | Finding:
    """Return the active NICs that --rdma-devices, or else MORI_RDMA_DEVICES, allows."""
    devices = dict(sysfs_devices())
    if not devices:
        return Finding("no_device", "this machine has no RDMA NIC")
    setting = ",".join(config.rdma_devices) or os.environ.get("MORI_RDMA_DEVICES", "")
    listed = [name.strip() for name in setting.removeprefix("^").split(",") if name.strip()]
    if not listed or setting.startswith("^"):
        names = [name for name in devices if name not in listed]
    elif unknown := set(listed) - set(devices):
        found = ", ".join(devices)
        return Finding("no_device", f"there is no NIC {', '.join(sorted(unknown))}, only {found}")
    else:
        names = listed
    active = [name for name in names if devices[name]]
    return active or Finding("no_device", f"no port is active on {', '.join(names) or 'any NIC'}")


def diagnose(nic: Nic, host_page: Pool, sample: Pool, pool_bytes: int) -> Finding:
    """Try a page, a region and a pool's worth. `sample` is one region of the pool's own kind."""

    def refusal(cause: Cause, what: str, error: int, held: int, asked: int) -> Finding:
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if error in (errno.ENOMEM, errno.EPERM) and held <= limit < held + asked + PAGE:
            return Finding("memlock", f"only {limit:,} bytes may be locked, of {pool_bytes:,}")
        return Finding(cause, f"{nic.name} refuses {what} ({os.strerror(error)})")

    if error := nic.register(host_page, PAGE):
        if not nic.register(host_page, PAGE, READ_WRITE):
            return Finding("access_flags", f"{nic.name} refuses regions with remote atomics")
        return refusal("total_limit", "even one page", error, 0, PAGE)
    if sample.gpu is not None and (error := nic.register(sample, PAGE)):
        return refusal("gpu_direct", "even one page of GPU memory", error, PAGE, PAGE)

    region_bytes = _largest_region(nic, sample)
    held = 0
    # The NIC counts memory again each time that it is registered, so one region stands for all.
    while held < min(pool_bytes, MAX_REGIONS * region_bytes):
        nbytes = min(region_bytes, pool_bytes - held)
        if error := nic.register(sample, nbytes):
            what = f"to hold more than {held:,} of the pool's {pool_bytes:,} bytes"
            return refusal("total_limit", what, error, held, nbytes)
        held += nbytes
    if region_bytes == sample.nbytes:
        return Finding(region_bytes=region_bytes)
    detail = f"the largest region that {nic.name} accepts has {region_bytes:,} bytes"
    if held < pool_bytes:
        return Finding("region_limit", f"{detail}, and the pool needs over {MAX_REGIONS} of those")
    return Finding("region_limit", detail, region_bytes)


def _largest_region(nic: Nic, sample: Pool) -> int:
    def accepted(nbytes: int) -> bool:
        nic.release()
        return not nic.register(sample, nbytes)

    unit = HUGE_PAGE_BYTES
    if accepted(sample.nbytes):
        unit, low, high = sample.nbytes, 1, 1
    elif sample.nbytes > unit and accepted(unit):
        low, high = 1, -(-sample.nbytes // unit)
    else:
        unit, low, high = PAGE, 1, -(-min(sample.nbytes, HUGE_PAGE_BYTES) // PAGE)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if accepted(middle * unit) else (low, middle)
    nic.release()
    return low * unit


class _Prober:
    """Runs in the child process, where an abort by MORI or the driver does no harm."""

    def ask_nics(
        self, names: list[str], pool_bytes: int, gpu: int | None, region_bytes: int
    ) -> Finding:
        """Return the worst finding, because MORI may pick any of these NICs."""
        listed = f"the kernel lists {', '.join(names)}"
        try:
            nics = open_nics(names)
        except (OSError, AttributeError) as error:
            return Finding("provider_mismatch", f"{listed}, but libibverbs is unusable: {error}")
        if not nics:
            return Finding("provider_mismatch", f"{listed}, but libibverbs can open none")
        self._memory = allocate_pool(PAGE, None), allocate_pool(min(region_bytes, pool_bytes), gpu)
        findings = []
        for index, nic in enumerate(nics):
            # The last NIC keeps its regions, so that MORI's queues must fit beside a full pool.
            nics[index - 1].release()
            findings.append(diagnose(nic, *self._memory, pool_bytes))
        worst = min(findings, key=lambda finding: finding.region_bytes)
        opened = [nic.name for nic in nics]
        if len(opened) == len(set(names)):
            return worst
        # A pod is often given only some of its host's NICs, so this stops nothing.
        return replace(
            worst, passed_over=f"{listed}, but libibverbs opens only {', '.join(opened)}"
        )

    def start_mori(self, gpu: int | None, config: dict[str, Any], host: str) -> None:
        settings = msgspec.convert(config, TransportConfig)
        self._page = allocate_pool(PAGE, gpu)
        self._engine = MoriEngine(self._page, settings, host, PAGE)


if __name__ == "__main__":
    serve(_Prober())
