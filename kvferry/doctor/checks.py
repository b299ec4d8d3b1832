"""What `kvferry doctor` looks at. A "note" is a limit that need not stop anyone from serving."""

import re
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from hardware.platform import detect, gpu_count
from hardware.vendor import has_triton
from kvferry.doctor.ranks import check_collectives
from protocol.config import BackendName, EngineConfig, TransportConfig
from protocol.errors import KvferryError
from transport.check import check, describe
from transport.rdma.probe import FIXES, Finding, probe
from transport.rdma.verbs import sysfs_devices

SAMPLE_BYTES = 256 << 20  # A transfer is timed between pools of this size.
COLLECTIVE_BYTES = 64 << 20
SHARED_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")


class Verdict(Struct, frozen=True, omit_defaults=True):
    """The outcome of one check, which is one line of the doctor's output."""

    name: str
    status: Literal["ok", "note", "failed"]
    detail: str
    fix: str = ""
    cause: str | None = None
    gb_per_s: float | None = None


def run_checks(
    config: TransportConfig,
    pool_bytes: int,
    kernels: bool,
    ray_address: str | None,
    ranks: int | None,
) -> Iterator[Verdict]:
    gpus = gpu_count("auto")
    gpu = 0 if gpus else None
    yield from _gpus(gpus)
    yield from _host()
    backends: list[BackendName] = ["shm" if gpu is None else "ipc", "tcp"]
    if config.backend != "auto":
        backends = [] if config.backend == "mori" else [config.backend]
    elif sys.platform != "linux":
        backends = ["tcp"]
    wants_rdma = config.backend == "auto" and (sysfs_devices() or config.rdma_devices)
    if wants_rdma or config.backend == "mori":
        found = probe(pool_bytes, gpu, config, "127.0.0.1")
        if found.passed_over:
            yield _advice("verbs", found.passed_over, FIXES["provider_mismatch"])
        yield _registration(found, pool_bytes)
        if found.region_bytes:
            backends.append("mori")
    sample_bytes = min(pool_bytes, SAMPLE_BYTES)
    for backend in backends:
        ends = (0, gpus - 1) if gpus and backend != "shm" else (None, None)
        yield _transfer(backend, check(replace(config, backend=backend), sample_bytes, ends))
    if ranks or config.backend == "auto":
        yield _collectives(ranks or max(2, gpus), gpus, sample_bytes)
    if ray_address:
        yield from _nodes(ray_address, config, sample_bytes)
    if kernels:
        yield from _kernels(gpu)


def _gpus(count: int) -> Iterator[Verdict]:
    if not count:
        fix = "If this machine has one, install its driver and the ROCm or CUDA build of torch."
        yield Verdict("GPU", "note", "none is visible, so models run on the CPU", fix)
        return
    import torch

    stack = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    yield Verdict("torch", "ok", f"{torch.__version__} with {stack}")
    for gpu in range(count):
        card, memory = detect("cuda", gpu), torch.cuda.get_device_properties(gpu).total_memory
        yield Verdict(f"GPU {gpu}", "ok", f"{card.name} ({card.arch}), {memory / 2**30:.0f} GiB")
    if not has_triton():
        fix = "Install the Triton that belongs to this build of torch."
        yield Verdict("Triton", "note", "not installed, so slow torch references run instead", fix)


def _host() -> Iterator[Verdict]:
    nics = sysfs_devices()
    for name, active in nics:
        fix = "" if active else "Bring its port up, if it should carry KV pages."
        yield _advice("NIC", f"{name} is {'up' if active else 'down'}", fix)
    if not nics:
        yield Verdict("NIC", "note", "no RDMA NIC, so pages cross between machines over TCP")

    # Both limits matter only to RDMA.
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    unlimited = limit == resource.RLIM_INFINITY
    detail = "unlimited" if unlimited else f"{limit:,} bytes"
    yield _advice("memlock", detail, FIXES["memlock"] if nics and not unlimited else "")
    try:
        mode = re.findall(r"\[(\w+)\]", SHARED_HUGE_PAGES.read_text())[0]
    except (OSError, IndexError):
        yield Verdict("huge pages", "note", "this kernel has no transparent huge pages")
        return
    enabled = mode not in ("never", "deny")
    detail = f"{'on' if enabled else 'off'} for pools in host memory ({mode})"
    fix = f"Some NICs hold under 4 GiB of small pages. Write `advise` to {SHARED_HUGE_PAGES}."
    yield _advice("huge pages", detail, fix if nics and not enabled else "")


def _advice(name: str, detail: str, fix: str) -> Verdict:
    return Verdict(name, "note" if fix else "ok", detail, fix)


def _registration(found: Finding, pool_bytes: int) -> Verdict:
    if not found.region_bytes:
        return Verdict("RDMA", "failed", f"{found.cause}: {found.detail}", found.fix, found.cause)
    detail = f"a pool of {pool_bytes:,} bytes registers, in regions of {found.region_bytes:,}"
    if found.cause:
        return Verdict("RDMA", "note", f"{detail}, the NIC's limit", cause=found.cause)
    return Verdict("RDMA", "ok", detail)


def _transfer(name: str, report: dict[str, Any]) -> Verdict:
    if report["ok"]:
        return Verdict(name, "ok", describe(report), gb_per_s=report["gb_per_s"])
    return Verdict(name, "failed", report["detail"], report["fix"], report["cause"])


def _collectives(ranks: int, gpus: int, nbytes: int) -> Verdict:
    try:
        report = check_collectives(ranks, gpus, min(nbytes, COLLECTIVE_BYTES))
    except KvferryError as error:
        fix = "Only a worker with TP or DP needs them. On GPUs, set NCCL_DEBUG and NCCL_DEBUG_FILE."
        return Verdict("collectives", "failed", str(error), fix)
    backend, gb_per_s = report["backend"], report["gb_per_s"]
    detail = f"verified among {ranks} ranks over {backend}, all-reduce at {gb_per_s} GB/s"
    if gpus and backend == "gloo":
        fix = "Ranks that share a GPU run slowly and without graphs. Give each its own."
        return Verdict("collectives", "note", detail, fix, gb_per_s=gb_per_s)
    return Verdict("collectives", "ok", detail, gb_per_s=gb_per_s)


def _nodes(address: str, config: TransportConfig, pool_bytes: int) -> Iterator[Verdict]:
    from deploy.node_check import check_nodes

    try:
        reports = check_nodes(address, config, pool_bytes)
    except KvferryError as error:
        fix = "Check the address, and that RAY_AUTH_TOKEN and Ray's version are the cluster's."
        yield Verdict("Ray", "failed", str(error), fix)
        return
    if not reports:
        yield Verdict("Ray", "note", "workers would all run on one node, so no pair was tested")
    for report in reports:
        yield _transfer(f"{report['writer']} -> {report['target']}", report)


def _kernels(gpu: int | None) -> Iterator[Verdict]:
    if gpu is None or not has_triton():
        fix = "Run this where the workers run, with the ROCm or CUDA build of torch and its Triton."
        yield Verdict("kernels", "failed", "they need a GPU and Triton", fix)
        return
    from engine.selfcheck import check_engine
    from hardware.selfcheck import check_pool_kernels

    try:
        for name, equal in check_pool_kernels(gpu).items():
            yield _kernel(name, equal, f"{'equals' if equal else 'differs from'} its reference")
        for trial in check_engine(EngineConfig(folder="", device="cuda", gpu=gpu)):
            detail = f"relative error {trial.error:.1e}, of {trial.tolerance:.0e} allowed"
            yield _kernel(trial.name, trial.passed, detail)
    except Exception as error:  # Compilers and drivers share no type of error.
        fix = "Switch the kernel that it names to `torch` under `kernels` in the config file."
        yield Verdict("kernels", "failed", f"{type(error).__name__}: {error}", fix)


def _kernel(name: str, passed: bool, detail: str) -> Verdict:
    if passed:
        return Verdict(name, "ok", detail)
    if name == "graphs":
        return Verdict(name, "failed", detail, "Serve with --enforce-eager.")
    return Verdict(name, "failed", detail, f"Set `kernels.{name}` to `torch` in the config file.")
