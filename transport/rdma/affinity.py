"""Which NIC each GPU uses.

MORI chooses by the same measures, but does not tell its choice. It also serves the GPUs in order,
so one NIC that is down or slow can move several GPUs onto their neighbours' rails.
"""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from transport.rdma import verbs

PCI_DEVICES = Path("/sys/bus/pci/devices")


def assign_nics(gpus: Sequence[str], nics: Sequence[str]) -> list[str]:
    """Return a NIC for each GPU's PCI address: the least shared, then fastest, then nearest."""
    rates = {nic: _gbps(verbs.SYSFS / nic) for nic in nics}
    distances = {
        (gpu, nic): _distance(PCI_DEVICES / address, verbs.SYSFS / nic / "device")
        for gpu, address in enumerate(gpus)
        for nic in nics
    }
    chosen: dict[int, str] = {}
    users: Counter[str] = Counter()
    while len(chosen) < len(gpus):
        *_, gpu, nic = min(
            (users[nic], -rates[nic], distance, gpu, nic)
            for (gpu, nic), distance in distances.items()
            if gpu not in chosen
        )
        chosen[gpu] = nic
        users[nic] += 1
    return [chosen[gpu] for gpu in range(len(gpus))]


def _gbps(nic: Path) -> float:
    """The files read like "400 Gb/sec (4X NDR)"."""
    return max(
        (float(_read(rate).partition(" ")[0] or 0) for rate in nic.glob("ports/*/rate")), default=0
    )


def _distance(gpu: Path, nic: Path) -> tuple[bool, int]:
    """Return whether they are on different NUMA nodes, and the PCI hops between them."""
    route = Path(os.path.relpath(gpu.resolve(), nic.resolve()))
    return _read(gpu / "numa_node") != _read(nic / "numa_node"), len(route.parts)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # A virtual device has no such file, and a port that is down has no rate.
        return ""
