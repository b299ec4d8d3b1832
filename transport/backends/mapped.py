"""`shm` and `ipc`: the writer maps the target's pool, in host or GPU memory, and copies into it."""

import logging
import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct
from msgspec.msgpack import encode

from hardware import runtime
from hardware.copies import copy_on_gpu, copy_on_host
from hardware.memory import GpuPool, HostPool, Pool, map_host_memory
from hardware.pending import Pending
from protocol.errors import ConfigError, TransportError
from transport.host_memory import HostMemory
from transport.link import Backend, Link, ThreadedLink, decode
from transport.process import Process
from transport.spans import LENGTH, SOURCE, batches

if TYPE_CHECKING:
    from torch.cuda import Event

logger = logging.getLogger(__name__)

# Two threads share a larger write, since one core cannot use all of the memory's bandwidth.
TWO_THREAD_BYTES = 8 << 20


class MappedBackend(Backend):
    """A mapping cannot be revoked, so it is offered only to a process that we are able to kill."""

    def __init__(self, details: Struct) -> None:
        self.details = encode(details)
        self._killed: set[str] = set()

    def offer(self, writer_id: str, writer: Process) -> bytes:
        if not writer.is_visible():
            raise TransportError("the workers do not share a host, a pid namespace and a user")
        return self.details

    def fence(self, writer_id: str, writer: Process) -> bool:
        if writer.has_exited():
            return True
        if writer_id not in self._killed and writer != Process.current():
            logger.warning("killing process %d, the only way to fence %s", writer.pid, writer_id)
            self._killed.add(writer_id)
            writer.kill()
        return False

    def forget(self, writer_id: str) -> None:
        self._killed.discard(writer_id)


class ShmOffer(Struct, frozen=True):
    """Where a writer finds the target's pool under /proc."""

    pid: int
    fd: int
    inode: int  # It identifies the pool, as the pid and the descriptor may have been reused.


class ShmBackend(MappedBackend):
    """Shares a host pool's memfd, which the writer opens through /proc."""

    def __init__(self, pool: Pool) -> None:
        if not isinstance(pool, HostPool):
            raise ConfigError("shm moves host memory only. Use --transport ipc for GPUs.")
        if pool.fd is None:
            raise ConfigError("shm needs Linux. Use --transport tcp.")
        self._pool = pool
        super().__init__(ShmOffer(os.getpid(), pool.fd, os.fstat(pool.fd).st_ino))

    def connect(self, details: bytes) -> Link:
        return ShmLink(self._pool, map_host_pool(details))


def map_host_pool(details: bytes) -> np.ndarray:
    offer = decode(details, ShmOffer)
    path = f"/proc/{offer.pid}/fd/{offer.fd}"
    if not os.readlink(path).startswith("/memfd:"):
        raise TransportError("the target's pool is gone")
    with open(path, "r+b", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_ino != offer.inode:
            raise TransportError("the target's pool is gone")
        return map_host_memory(file.fileno(), status.st_size)


class ShmLink(ThreadedLink):
    """A write is a memory copy into the mapped pool."""

    def __init__(self, pool: HostPool, target: np.ndarray) -> None:
        super().__init__(pool, len(target))
        self._target = target
        self._helper = ThreadPoolExecutor(1, "shm")

    def _send(self, source: Pool, spans: np.ndarray, after: "Event | None") -> None:
        assert isinstance(source, HostPool)
        total = spans[:, LENGTH].sum()
        if total < TWO_THREAD_BYTES:
            copy_on_host(source.array, self._target, spans)
            return
        first, second = batches(spans, (total + 1) // 2, len(spans))
        helped = self._helper.submit(copy_on_host, source.array, self._target, second)
        copy_on_host(source.array, self._target, first)
        helped.result()

    def _release(self) -> None:
        self._helper.shutdown()
        del self._target


class IpcOffer(Struct, frozen=True):
    """The IPC handle and the size of the target's pool."""

    handle: bytes
    nbytes: int


class IpcBackend(MappedBackend):
    """Shares a GPU pool through a CUDA or HIP IPC handle."""

    def __init__(self, pool: Pool) -> None:
        if not isinstance(pool, GpuPool):
            raise ConfigError("ipc moves GPU memory only. Use --transport shm on the CPU.")
        self._pool = pool
        try:
            handle = runtime.export_memory(pool.gpu, pool.address)
        except runtime.GpuError as error:
            raise ConfigError(
                f"GPU {pool.gpu} cannot share its memory ({error}). On ROCm, try the other value "
                "of HSA_ENABLE_IPC_MODE_LEGACY. Otherwise use --transport mori or tcp."
            ) from error
        super().__init__(IpcOffer(handle, pool.nbytes))

    def connect(self, details: bytes) -> Link:
        return IpcLink(self._pool, *map_gpu_pool(self._pool.gpu, details))


def map_gpu_pool(gpu: int, details: bytes) -> tuple[int, int]:
    """Return the address at which this GPU finds another process's pool, and that pool's size."""
    offer = decode(details, IpcOffer)
    try:
        return runtime.map_memory(gpu, offer.handle), offer.nbytes
    except (runtime.GpuError, ValueError) as error:
        raise TransportError(f"cannot map the target's GPU memory: {error}") from error


class IpcLink(Link):
    """A write is one kernel launch, which the GPU orders behind the step."""

    _pool: GpuPool

    def __init__(self, pool: GpuPool, target: int, target_bytes: int) -> None:
        super().__init__(pool, target_bytes)
        self._target = target
        self._last_writes: dict[Pool, Event] = {}  # Each source has a stream of its own.

    def _start(self, source: Pool, spans: np.ndarray, after: "Event | None") -> Pending[float]:
        address, queue = source.address, None
        if isinstance(source, HostMemory):
            address, queue, spans = 0, source.reading, source.locate(spans, SOURCE)
        copied = copy_on_gpu(self._pool, address, self._target, spans, after, queue)
        self._last_writes[source] = copied
        return Pending(copied.query, time.monotonic)

    def _release(self) -> None:
        for write in self._last_writes.values():
            write.synchronize()
        runtime.unmap_memory(self._pool.gpu, self._target)
