"""Collectives over a worker's ranks: NCCL or RCCL between GPUs, and otherwise gloo.

They use none of torch's global state, and meet through the mesh instead of torch's open store.
"""

import os
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from hardware.distributed.mesh import Mesh
from hardware.runtime import pci_address
from protocol.errors import ConfigError, RankError

# torch 2.13 renamed this function.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class _MeshStore(dist.Store):
    """The key-value store through which torch sets up a process group, carried by the mesh."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__()
        self._mesh = mesh

    def set(self, key: str, value: Any) -> None:
        self._mesh.publish(key, bytes(value))

    def get(self, key: str) -> bytes:
        return self._mesh.look_up(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._mesh.look_up(key)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._mesh.published for key in keys)

    def clone(self) -> "_MeshStore":
        return self


class ProcessGroup:
    """Runs collectives among some of a worker's ranks.

    Each call is queued on the current CUDA stream, and fails after `ParallelConfig.timeout_s`.
    """

    def __init__(self, mesh: Mesh, name: str, members: range, backend: str, host: str) -> None:
        self.rank, self.size = members.index(mesh.parallel.rank), len(members)
        self.backend = backend
        self._store = _MeshStore(mesh)  # torch does not keep the Python object alive.
        store = dist.PrefixStore(f"{name}{members.start}", self._store)
        gloo, kinds = backend == "gloo", dist.ProcessGroup.BackendType
        build: Any = dist.ProcessGroupGloo if gloo else dist.ProcessGroupNCCL
        options = build._Options() if gloo else build.Options()
        options._timeout = timedelta(seconds=mesh.parallel.timeout_s)
        if gloo:
            options._devices, options._threads = [build.create_device(hostname=host)], 1
        elif "NCCL_SOCKET_IFNAME" not in os.environ:
            os.environ["NCCL_SOCKET_IFNAME"] = f"={_interface(host)}"
        try:
            built = build(store, self.rank, self.size, options)
        except RuntimeError as error:
            raise RankError(f"{backend} could not connect the ranks: {error}") from error
        device, kind = ("cpu", kinds.GLOO) if gloo else ("cuda", kinds.NCCL)
        group = dist.ProcessGroup(store, self.rank, self.size)
        group._set_default_backend(kind)
        group._register_backend(torch.device(device), kind, built)
        self._group: dist.ProcessGroup | None = group

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, in place."""
        return self._run(dist.all_reduce, x)

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite `x` with that of the group's first rank."""
        return self._run(dist.broadcast, x, group_src=0)

    def all_gather(self, x: Tensor) -> Tensor:
        """Return every rank's `x`, stacked in rank order."""
        gathered = x.new_empty(self.size * len(x), *x.shape[1:])
        return self._run(_all_gather, gathered, x).view(self.size, *x.shape)

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send `sent[i]` rows of `x` to rank i, and return the `received[i]` rows from each."""
        out = x.new_empty(sum(received), *x.shape[1:])
        splits = {"output_split_sizes": list(received), "input_split_sizes": list(sent)}
        return self._run(dist.all_to_all_single, out, x, **splits)

    def wait_for_pending(self) -> None:
        """Wait for earlier collectives. Call this before capturing a CUDA graph.

        Until then a thread of torch's polls their events, and on ROCm a poll during a capture
        aborts the process.
        """
        if self._group is not None and self.backend == "nccl":
            self._group._wait_for_pending_works()

    def close(self) -> None:
        """Leave without waiting for other ranks. gloo hangs up when its last reference goes."""
        if self._group is not None:
            self._group.abort()
            self._group = None

    def _run(self, call: Callable[..., Any], out: Tensor, *given: Tensor, **options: Any) -> Tensor:
        if self._group is None:
            raise RankError("this rank has left its group")
        try:
            if self.backend == "gloo" and out.is_cuda:
                call(host := out.cpu(), *(x.cpu() for x in given), group=self._group, **options)
                return out.copy_(host)
            call(out, *given, group=self._group, **options)
            return out
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RankError(f"{call.__name__} failed over {self.backend}: {error}") from error


def prove(group: ProcessGroup, device: torch.device) -> None:
    """Check each collective's result. This also makes NCCL connect, which a CUDA graph cannot."""
    rank, size = group.rank, group.size
    numbers = torch.arange(1.0, size + 1, device=device)
    own = numbers[rank : rank + 1]
    results = {
        "all-reduce": (group.all_reduce(own.clone()), numbers.sum()[None]),
        "broadcast": (group.broadcast(own.clone()), numbers[:1]),
        "all-gather": (group.all_gather(own.clone()).flatten(), numbers),
        "all-to-all": (
            group.all_to_all(size * own + numbers, [1] * size, [1] * size),
            size * numbers + own,
        ),
    }
    for name, (got, expected) in results.items():
        if not torch.equal(got, expected):
            raise ConfigError(
                f"{name} over {group.backend} gave {got.tolist()} and not {expected.tolist()}"
            )


def card_id(device: torch.device) -> str:
    """Return a name for the GPU that is the same in every process, or "" for a CPU.

    ROCm gives some cards no UUID, while the partitions of a card may differ in nothing else.
    """
    if device.type != "cuda":
        return ""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    card = torch.cuda.get_device_properties(device)
    return f"{boot}/{pci_address(card)}/{card.uuid}"


def _interface(host: str) -> str:
    address = socket.gethostbyname(host)
    for name, addresses in psutil.net_if_addrs().items():
        if any(own.address == address for own in addresses):
            return name
    raise ConfigError(f"no network interface has the address {host}: set NCCL_SOCKET_IFNAME")
