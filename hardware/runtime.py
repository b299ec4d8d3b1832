"""The few calls of the CUDA or HIP runtime that torch does not offer. Both spell them alike."""

import ctypes
import weakref
from ctypes import byref, c_size_t, c_void_p
from typing import Any

from hardware.vendor import gpu_runtime

_DIRECTION_FROM_ADDRESSES = 4
_ENABLE_PEER_ACCESS = 1
_DMABUF_HANDLE = 1
_PORTABLE_AND_MAPPED = 3


class GpuError(RuntimeError):
    """A call of the CUDA or HIP runtime failed."""


class _IpcHandle(ctypes.Structure):
    """This mirrors cudaIpcMemHandle_t and hipIpcMemHandle_t, which are passed by value."""

    _fields_ = [("opaque", ctypes.c_ubyte * 64)]


def _call(gpu: int, name: str, *arguments: Any) -> None:
    import torch

    library, prefix = gpu_runtime()
    with torch.cuda.device(gpu):
        # Torch selects a device lazily, and a new thread has none.
        status = library[f"{prefix}SetDevice"](gpu) or library[prefix + name](*arguments)
        if status:
            library[f"{prefix}GetLastError"]()  # Otherwise torch's next call would report it.
            describe = library[f"{prefix}GetErrorString"]
            describe.restype = ctypes.c_char_p
            raise GpuError(f"{prefix}{name}: {describe(status).decode()}")


class Allocation:
    """Device memory that `torch.as_tensor` can wrap, freed with its last reference."""

    def __init__(self, gpu: int, nbytes: int) -> None:
        pointer = c_void_p()
        _call(gpu, "Malloc", byref(pointer), c_size_t(nbytes))
        weakref.finalize(self, _call, gpu, "Free", pointer).atexit = False
        self.address = pointer.value or 0
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }


def copy_async(gpu: int, target: int, source: int, nbytes: int, stream: int) -> None:
    ends = c_void_p(target), c_void_p(source)
    _call(gpu, "MemcpyAsync", *ends, c_size_t(nbytes), _DIRECTION_FROM_ADDRESSES, c_void_p(stream))


def pin_memory(gpu: int, address: int, nbytes: int) -> int:
    """Pin host memory, and return the address at which this GPU finds it."""
    pointer = c_void_p()
    _call(gpu, "HostRegister", c_void_p(address), c_size_t(nbytes), _PORTABLE_AND_MAPPED)
    _call(gpu, "HostGetDevicePointer", byref(pointer), c_void_p(address), 0)
    return pointer.value or 0


def unpin_memory(gpu: int, address: int) -> None:
    _call(gpu, "HostUnregister", c_void_p(address))


def export_memory(gpu: int, address: int) -> bytes:
    handle = _IpcHandle()
    _call(gpu, "IpcGetMemHandle", byref(handle), c_void_p(address))
    return bytes(handle)


def map_memory(gpu: int, exported: bytes) -> int:
    """Make another process's allocation addressable from this GPU."""
    pointer = c_void_p()
    handle = _IpcHandle.from_buffer_copy(exported)
    _call(gpu, "IpcOpenMemHandle", byref(pointer), handle, _ENABLE_PEER_ACCESS)
    return pointer.value or 0


def unmap_memory(gpu: int, address: int) -> None:
    _call(gpu, "IpcCloseMemHandle", c_void_p(address))


def pci_address(card: Any) -> str:
    """Spell the address in torch's properties of a GPU as sysfs does."""
    return f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"


def pci_addresses() -> list[str]:
    """Return the address of each visible GPU, without opening any."""
    import torch

    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [pci_address(card) for card in cards]


def export_dmabuf(gpu: int, address: int, nbytes: int) -> int:
    """Return a descriptor by which a NIC can register this memory with no peer-memory driver."""
    if gpu_runtime()[1] != "hip":
        raise GpuError("only HIP's runtime exports dma-buf")
    fd = ctypes.c_int()
    memory = c_void_p(address), c_size_t(nbytes)
    _call(gpu, "MemGetHandleForAddressRange", byref(fd), *memory, _DMABUF_HANDLE, c_size_t(0))
    return fd.value
