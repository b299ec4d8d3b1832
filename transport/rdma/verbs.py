"""Binds enough of libibverbs to ask a NIC what it will register, and get an errno if it won't."""

import ctypes
import errno
import functools
import os
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from hardware import runtime
from hardware.memory import Pool
from hardware.vendor import verbs_library

SYSFS = Path("/sys/class/infiniband")
READ_WRITE = 7
READ_WRITE_ATOMIC = 15  # MORI always asks for these access flags.


class Device(NamedTuple):
    """An RDMA NIC as sysfs lists it."""

    name: str
    active: bool


def sysfs_devices() -> list[Device]:
    """Return the RDMA NICs that the kernel knows, even those that this process cannot open."""
    return [
        Device(path.name, any("ACTIVE" in port.read_text() for port in path.glob("ports/*/state")))
        for path in sorted(SYSFS.glob("*"))
    ]


@functools.cache
def _verbs() -> Any:
    library = verbs_library()
    signatures: list[tuple[Any, ...]] = [
        ("ibv_get_device_list", POINTER(c_void_p), POINTER(c_int)),
        ("ibv_get_device_name", c_char_p, c_void_p),
        ("ibv_open_device", c_void_p, c_void_p),
        ("ibv_alloc_pd", c_void_p, c_void_p),
        ("ibv_reg_mr", c_void_p, c_void_p, c_void_p, c_size_t, c_int),
        ("ibv_reg_dmabuf_mr", c_void_p, c_void_p, c_uint64, c_size_t, c_uint64, c_int, c_int),
        ("ibv_dereg_mr", c_int, c_void_p),
    ]
    for name, result, *arguments in signatures:
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


class Nic:
    """An open NIC, with the regions registered on it. It stays open until the process ends."""

    def __init__(self, name: str, domain: int) -> None:
        self.name, self._domain = name, domain
        self._regions: list[int] = []

    def register(
        self, pool: Pool, nbytes: int, flags: int = READ_WRITE_ATOMIC, offset: int = 0
    ) -> int:
        """Register a range of a pool as MORI would, and return 0 or the errno."""
        address = pool.address + offset
        region = _verbs().ibv_reg_mr(self._domain, address, nbytes, flags)
        refusal = ctypes.get_errno() or errno.EINVAL
        if not region and pool.gpu is not None:
            try:
                # A dma-buf covers a whole allocation, within which the NIC is given an offset.
                fd = runtime.export_dmabuf(pool.gpu, pool.address, pool.nbytes)
            except runtime.GpuError:
                return refusal
            region = _verbs().ibv_reg_dmabuf_mr(self._domain, offset, nbytes, address, fd, flags)
            os.close(fd)
        if not region:
            return refusal
        self._regions.append(region)
        return 0

    def release(self) -> None:
        while self._regions:
            _verbs().ibv_dereg_mr(self._regions.pop())


def open_nics(names: list[str]) -> list[Nic]:
    """Return the named NICs that can be opened, or raise OSError if libibverbs is missing."""
    verbs, count = _verbs(), c_int()
    devices = verbs.ibv_get_device_list(ctypes.byref(count))
    nics = []
    for device in devices[: count.value] if devices else []:
        name = verbs.ibv_get_device_name(device).decode()
        context = verbs.ibv_open_device(device) if name in names else None
        if context and (domain := verbs.ibv_alloc_pd(context)):
            nics.append(Nic(name, domain))
    return nics
