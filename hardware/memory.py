"""A worker's pool: one flat buffer, in host or GPU memory, that peers can map."""

import ctypes
import functools
import mmap
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np

from hardware import runtime
from hardware.vendor import has_triton
from protocol.errors import ConfigError

if TYPE_CHECKING:
    import torch


class Pool:
    """The memory that holds one rank's KV pages, addressed by byte offsets."""

    nbytes: int
    gpu: int | None
    address: int

    @property
    def tensor(self) -> "torch.Tensor":
        """This views the whole pool as flat uint8. It starts out zero."""
        raise NotImplementedError

    def read(self, offset: int, nbytes: int) -> bytes:
        raise NotImplementedError

    def write(self, offset: int, data: bytes) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Let go of the memory, which is freed when the last view of it is gone."""
        raise NotImplementedError

    def _slice(self, offset: int, nbytes: int) -> slice:
        if not 0 <= offset <= offset + nbytes <= self.nbytes:
            raise ValueError(f"{nbytes} bytes at {offset} lie outside a pool of {self.nbytes}")
        return slice(offset, offset + nbytes)


class HostPool(Pool):
    """A pool in host memory. On Linux it is a memfd, so no crash can leave a file behind."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self.gpu = nbytes, None
        self.fd: int | None = None
        if hasattr(os, "memfd_create"):
            self.fd = os.memfd_create("kvferry-pool")
        try:
            if self.fd is not None:
                os.ftruncate(self.fd, nbytes)
            self.array = map_host_memory(self.fd, nbytes)
        except (OSError, OverflowError) as error:
            self.close()
            raise ConfigError(f"cannot map a KV pool of {nbytes:,} bytes: {error}") from error
        self.address = self.array.ctypes.data

    @property
    def tensor(self) -> "torch.Tensor":
        import torch

        return torch.from_numpy(self.array)

    def read(self, offset: int, nbytes: int) -> bytes:
        return self.array[self._slice(offset, nbytes)].tobytes()

    def write(self, offset: int, data: bytes) -> None:
        self.array[self._slice(offset, len(data))] = np.frombuffer(data, np.uint8)

    def close(self) -> None:
        self.array = np.empty(0, np.uint8)
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None


class GpuPool(Pool):
    """A pool in GPU memory.

    It is allocated outside torch, whose expandable segments cannot be shared or registered.
    """

    gpu: int

    def __init__(self, nbytes: int, gpu: int, use_reference: Collection[str]) -> None:
        try:
            import torch
        except ImportError as error:
            raise ConfigError("a pool in GPU memory needs torch") from error
        if not 0 <= gpu < torch.cuda.device_count():
            raise ConfigError(f"there is no GPU {gpu}: torch sees {torch.cuda.device_count()}")
        self.nbytes, self.gpu = nbytes, gpu
        self.use_reference = frozenset(use_reference if has_triton() else ("copy", "checksum"))
        torch.cuda.empty_cache()
        try:
            allocation = runtime.Allocation(gpu, nbytes)
        except runtime.GpuError as error:
            raise ConfigError(
                f"cannot allocate a KV pool of {nbytes:,} bytes on GPU {gpu}: {error}"
            ) from error
        self.address = allocation.address
        self._tensor = torch.as_tensor(allocation, device=torch.device("cuda", gpu)).zero_()
        torch.cuda.synchronize(gpu)
        # Work on these high-priority CUDA streams never queues behind the engine's steps.
        side_stream = functools.partial(torch.cuda.Stream, gpu, priority=-1)
        self._access_stream = side_stream()
        self.copy_stream = side_stream()
        self.checksum_stream = side_stream()

    @property
    def tensor(self) -> "torch.Tensor":
        return self._tensor

    def read(self, offset: int, nbytes: int) -> bytes:
        source = self.address + self._slice(offset, nbytes).start
        data = ctypes.create_string_buffer(nbytes)
        self._copy(ctypes.addressof(data), source, nbytes)
        return data.raw

    def write(self, offset: int, data: bytes) -> None:
        target = self.address + self._slice(offset, len(data)).start
        self._copy(target, np.frombuffer(data, np.uint8).ctypes.data, len(data))

    def close(self) -> None:
        self._tensor = self._tensor.new_empty(0)
        self.nbytes = 0

    @contextmanager
    def working_on(self, stream: "torch.cuda.Stream") -> Iterator[None]:
        """Select the stream and its GPU. Otherwise a new thread would leave a context on GPU 0."""
        import torch

        with torch.cuda.device(self.gpu), torch.cuda.stream(stream):
            yield

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        runtime.copy_async(self.gpu, target, source, nbytes, self._access_stream.cuda_stream)
        self._access_stream.synchronize()


class MetaPool(Pool):
    """A pool with a size and no memory, for a runner that only compiles."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes

    @property
    def tensor(self) -> "torch.Tensor":
        import torch

        return torch.empty(self.nbytes, dtype=torch.uint8, device="meta")


class SideQueue:
    """Runs copies and checksums apart from those of handoffs, so that neither waits for the other.

    On a GPU, a copy uses at most `programs` programs, and leaves the rest of it to the steps.
    """

    def __init__(self, gpu: int | None, programs: int) -> None:
        self.thread = ThreadPoolExecutor(1, "side queue")
        self.programs, self._on_gpu = programs, gpu is not None
        if self._on_gpu:
            import torch

            self.copy_stream = torch.cuda.Stream(gpu, priority=-1)
            self.checksum_stream = torch.cuda.Stream(gpu, priority=-1)

    def copied(self) -> "torch.cuda.Event | None":
        """Mark the end of the copies so far. The thread needs no mark, since it keeps its order."""
        return self.copy_stream.record_event() if self._on_gpu else None


def allocate_pool(nbytes: int, gpu: int | None, use_reference: Collection[str] = ()) -> Pool:
    """`use_reference` may name "copy" and "checksum", which then run without Triton."""
    return HostPool(nbytes) if gpu is None else GpuPool(nbytes, gpu, use_reference)


def map_host_memory(fd: int | None, nbytes: int) -> np.ndarray:
    """Map a file, or fresh memory. It is unmapped when the last view of the result is gone."""
    # Linux gives huge pages to private memory more readily than to shared.
    mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE) if fd is None else mmap.mmap(fd, nbytes)
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_DONTFORK)  # A fork would copy every private page that is pinned.
    # Some NICs can register only a few GiB of small pages. Not every kernel has huge ones.
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)
