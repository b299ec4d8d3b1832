"""Finds out whether a pool can be registered for RDMA, and if not, why.

MORI aborts the process on a refusal, and one errno stands for several causes. So a child process
picks the rank's NIC, asks it one question at a time, and then tries MORI itself. Last, the rank
registers the very regions of its pool without MORI, so that a refusal is only an errno.

The questions are a page of host memory, the same page without remote atomics, a page of GPU memory,
one inside an allocation, the largest single region, and a whole pool's worth. A worker adapts to
`region_limit`. Any other cause stops it, with the fix in the message.

- `region_limit`: One region cannot be as large as asked. That needs no fix, unless the pool would
  need over 4,096 regions.
- `total_limit`: The NIC cannot hold the pool, however it is cut. Lower `--kv-cache-tokens`, or give
  each worker its own NIC. For host memory, turn on huge pages.
- `memlock`: The process may not lock that much memory. Use `ulimit -l unlimited`, or `IPC_LOCK` in
  a container.
- `access_flags`: The NIC refuses remote atomics, which MORI always asks for. Update its driver and
  firmware, or choose another NIC.
- `gpu_direct`: Host memory registers and GPU memory does not. Load the peer-memory driver, or use a
  kernel and driver with dma-buf.
- `sub_range`: The NIC refuses a range that starts inside an allocation. Update the kernel and
  driver, or load the peer-memory driver.
- `no_device`: No chosen NIC has an active port. Load the driver, bring the port up, check
  `--rdma-devices`.
- `provider_mismatch`: The kernel lists NICs that libibverbs cannot open. Install the matching
  provider. In a container, pass in `/dev/infiniband`.
- `mori_missing`: `amd-mori` is absent, or older than 1.2.4. Install the extra.
- `mori_failed`: The NIC is fine, but MORI did not start. Read MORI's last output, which the message
  quotes.
"""

import errno
import mmap
import os
import resource
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hardware import runtime
from hardware.memory import Pool, allocate_pool
from hardware.vendor import mori_problem
from protocol.config import TransportConfig
from protocol.errors import ConfigError, KvferryError
from transport.backends.mori_engine import MoriEngine
from transport.child import Child, serve
from transport.rdma.affinity import assign_nics
from transport.rdma.regions import HUGE_PAGE_BYTES, MAX_REGIONS, first_refusal
from transport.rdma.verbs import READ_WRITE, Nic, open_nics, sysfs_devices

TIMEOUT_S = 900.0  # The child may have to pin as much memory as the pool holds.
PAGE = mmap.PAGESIZE
PROC_SELF = Path("/proc/self")
CAP_IPC_LOCK = 14

Cause = Literal[
    "region_limit",
    "total_limit",
    "memlock",
    "access_flags",
    "gpu_direct",
    "sub_range",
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
    "sub_range": (
        "Update the kernel and the NIC's driver, or load the GPU's peer-memory driver. For host "
        "memory, lower --rdma-region-bytes."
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
    nic: str = ""  # This NIC was probed, and MORI must be given no other.

    @property
    def fix(self) -> str:
        return FIXES[self.cause] if self.cause else ""

    def require(self) -> None:
        if not self.region_bytes:
            raise ConfigError(f"RDMA cannot work ({self.cause}): {self.detail}. {self.fix}")


def probe_pool(pool: Pool, config: TransportConfig, host: str) -> Finding:
    finding = probe(pool.nbytes, pool.gpu, config, host)
    if not finding.region_bytes:
        return finding
    nics = open_nics([finding.nic])
    if not nics:
        return Finding("provider_mismatch", f"libibverbs can no longer open {finding.nic}")
    return rehearse(nics[0], pool, finding.region_bytes) or finding


def probe(pool_bytes: int, gpu: int | None, config: TransportConfig, host: str) -> Finding:
    """Probe for a pool that need not exist. It allocates only one region."""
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
                child.call("start_mori", gpu, replace(config, rdma_devices=(finding.nic,)), host)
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


def memlock_limit() -> int | None:
    """Return how many bytes this process may pin, if that is limited."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY or _may_lock_any_amount() else limit


def _may_lock_any_amount() -> bool:
    """The kernel honours CAP_IPC_LOCK only in the first user namespace, which maps every id."""
    try:
        status, ids = (PROC_SELF / "status").read_text(), (PROC_SELF / "uid_map").read_text()
    except OSError:
        return False
    effective = int(status.partition("CapEff:")[2].split()[0], 16)
    return bool(effective >> CAP_IPC_LOCK & 1) and ids.split() == ["0", "0", str(2**32 - 1)]


def diagnose(nic: Nic, host_page: Pool, sample: Pool, pool_bytes: int) -> Finding:
    """Try a page, a region and a pool's worth. `sample` is one region of the pool's own kind."""

    def refusal(cause: Cause, what: str, error: int, held: int, asked: int) -> Finding:
        limit = memlock_limit()
        at_limit = limit is not None and held <= limit < held + asked + PAGE
        if at_limit and error in (errno.ENOMEM, errno.EPERM):
            return Finding("memlock", f"only {limit:,} bytes may be locked, of {pool_bytes:,}")
        return Finding(cause, f"{nic.name} refuses {what} ({os.strerror(error)})")

    if error := nic.register(host_page, PAGE):
        if not nic.register(host_page, PAGE, READ_WRITE):
            return Finding("access_flags", f"{nic.name} refuses regions with remote atomics")
        return refusal("total_limit", "even one page", error, 0, PAGE)
    if sample.gpu is not None and (error := nic.register(sample, PAGE)):
        return refusal("gpu_direct", "even one page of GPU memory", error, PAGE, PAGE)
    if sample.nbytes >= 2 * PAGE and (error := nic.register(sample, PAGE, offset=PAGE)):
        return refusal("sub_range", "a page inside an allocation", error, 2 * PAGE, PAGE)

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


def rehearse(nic: Nic, pool: Pool, region_bytes: int) -> Finding | None:
    """Return why the NIC refuses one of the pool's own regions, if it does."""
    if not (refusal := first_refusal(nic, pool, region_bytes)):
        return None
    start, end, error = refusal
    try:
        alone = nic.register(pool, end - start, offset=start)
    finally:
        nic.release()
    detail = f"{nic.name} refuses bytes {start:,} to {end:,} of the pool"
    cause: Cause = "sub_range" if alone else "total_limit"
    return Finding(cause, f"{detail} ({os.strerror(error)})", nic=nic.name)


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


def _host_nic(names: list[str]) -> str:
    """Return the NIC that MORI's variable picks for host memory, or else the first."""
    by_index = {str(index): name for index, name in enumerate(names)}
    return by_index.get(os.environ.get("MORI_IO_RDMA_NIC_IDX", ""), names[0])


class _Prober:
    """Runs in the child process, where an abort by MORI or the driver does no harm."""

    def ask_nics(
        self, names: list[str], pool_bytes: int, gpu: int | None, region_bytes: int
    ) -> Finding:
        """Pick the NIC for this memory, and probe no other."""
        listed = f"the kernel lists {', '.join(names)}"
        try:
            nics = {nic.name: nic for nic in open_nics(names)}
        except (OSError, AttributeError) as error:
            return Finding("provider_mismatch", f"{listed}, but libibverbs is unusable: {error}")
        if not nics:
            return Finding("provider_mismatch", f"{listed}, but libibverbs can open none")
        self._memory = allocate_pool(PAGE, None), allocate_pool(min(region_bytes, pool_bytes), gpu)
        opened = [name for name in dict.fromkeys(names) if name in nics]
        if gpu is not None:
            name = assign_nics(runtime.pci_addresses(), opened)[gpu]
        else:
            name = _host_nic(opened)
        # The NIC keeps its regions, so that MORI's queues must fit beside a full pool.
        finding = replace(diagnose(nics[name], *self._memory, pool_bytes), nic=name)
        if len(opened) == len(set(names)):
            return finding
        # A pod is often given only some of its host's NICs, so this stops nothing.
        return replace(
            finding, passed_over=f"{listed}, but libibverbs opens only {', '.join(opened)}"
        )

    def start_mori(self, gpu: int | None, config: dict[str, Any], host: str) -> None:
        settings = msgspec.convert(config, TransportConfig)
        self._page = allocate_pool(PAGE, gpu)
        self._engine = MoriEngine(self._page, settings, host, PAGE)


if __name__ == "__main__":
    serve(_Prober())
