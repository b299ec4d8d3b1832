"""What `kvferry doctor` looks at."""

import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from hardware.platform import detect, gpu_count
from hardware.vendor import has_triton
from kvferry.doctor.fabric import judge, survey_here
from kvferry.doctor.ranks import check_collectives
from kvferry.doctor.verdict import Verdict, transfer_verdict
from protocol.cluster import ClusterConfig
from protocol.config import BackendName, EngineConfig, TransportConfig
from protocol.errors import KvferryError
from transport.check import check
from transport.rdma.probe import FIXES, Finding, memlock_limit, probe
from transport.rdma.verbs import sysfs_devices
from transport.survey import gpu_ordinals

SAMPLE_BYTES = 256 << 20  # A transfer is timed between pools of this size.
COLLECTIVE_BYTES = 64 << 20
SHARED_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")


def run_checks(
    config: TransportConfig,
    pool_bytes: int,
    kernels: bool,
    ray_address: str | None,
    ranks: int | None,
    cluster: ClusterConfig | None = None,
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
    sample_bytes = min(pool_bytes, SAMPLE_BYTES)
    for backend in backends:
        ends = (0, gpus - 1) if gpus and backend != "shm" else (None, None)
        yield transfer_verdict(backend, check(replace(config, backend=backend), sample_bytes, ends))
    wants_rdma = config.backend == "auto" and (sysfs_devices() or config.rdma_devices)
    if wants_rdma or config.backend == "mori":
        yield from _rdma(config, cluster, gpus, pool_bytes)
    if ranks or cluster or config.backend == "auto":
        yield _collectives(ranks or max(2, gpus), gpus, sample_bytes)
    if ray_address:
        yield from _nodes(ray_address, config, cluster, sample_bytes)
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
    limit = memlock_limit()
    detail = "unlimited" if limit is None else f"{limit:,} bytes"
    yield _advice("memlock", detail, FIXES["memlock"] if nics and limit is not None else "")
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


def _rdma(
    config: TransportConfig, cluster: ClusterConfig | None, gpus: int, pool_bytes: int
) -> Iterator[Verdict]:
    ordinals = gpu_ordinals(gpus)
    with ThreadPoolExecutor(len(ordinals)) as threads:  # A worker's ranks probe at once, too.
        found = list(threads.map(lambda gpu: probe(pool_bytes, gpu, config, "127.0.0.1"), ordinals))
    if found[0].passed_over:
        yield _advice("verbs", found[0].passed_over, FIXES["provider_mismatch"])
    # A fault of the whole machine is reported once.
    yield from (_registration(finding, pool_bytes) for finding in dict.fromkeys(found))
    if any(finding.region_bytes for finding in found):
        outcomes = survey_here(config, cluster, gpus, min(pool_bytes, SAMPLE_BYTES))
        yield from judge(outcomes, configured=cluster is not None)


def _registration(found: Finding, pool_bytes: int) -> Verdict:
    if not found.region_bytes:
        return Verdict("RDMA", "failed", f"{found.cause}: {found.detail}", found.fix, found.cause)
    regions = f"in regions of {found.region_bytes:,}"
    detail = f"a pool of {pool_bytes:,} bytes registers on {found.nic}, {regions}"
    if found.cause:
        return Verdict("RDMA", "note", f"{detail}, the NIC's limit", cause=found.cause)
    return Verdict("RDMA", "ok", detail)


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


def _nodes(
    address: str, config: TransportConfig, cluster: ClusterConfig | None, pool_bytes: int
) -> Iterator[Verdict]:
    from deploy.node_check import check_nodes

    try:
        outcomes = check_nodes(address, config, cluster, pool_bytes)
    except KvferryError as error:
        fix = "Check the address, and that RAY_AUTH_TOKEN and Ray's version are the cluster's."
        yield Verdict("Ray", "failed", str(error), fix)
        return
    if not outcomes:
        yield Verdict("Ray", "note", "workers would all run on one node, so no pair was tested")
    yield from judge(outcomes, configured=cluster is not None)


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
