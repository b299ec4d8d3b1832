"""The one place where GPU and NIC vendors' packages are imported, and only when asked for."""

import ctypes
import functools
import importlib
import importlib.metadata
import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

OLDEST_GLUON, NEWEST_GLUON = (3, 6), (3, 9)
GLUON_VERSIONS = "Triton {}.{} to {}.{}".format(*OLDEST_GLUON, *NEWEST_GLUON)


@functools.cache
def has_triton() -> bool:
    try:
        importlib.import_module("triton")
    except ImportError:
        return False
    return True


def triton_modules() -> tuple[Any, Any]:
    """Return `triton` and `triton.language`, for modules that define kernels.

    Without Triton it returns stubs, so such a module still imports. The platform's defaults then
    select none of its kernels.
    """
    if has_triton():
        return importlib.import_module("triton"), importlib.import_module("triton.language")
    return _stubs()


def has_gluon() -> bool:
    """Say whether our Gluon kernels are tested with this Triton. Gluon still changes its API."""
    if not has_triton():
        return False
    version = tuple(map(int, triton_modules()[0].__version__.split(".")[:2]))
    return OLDEST_GLUON <= version <= NEWEST_GLUON


def gluon_modules() -> tuple[Any, Any]:
    """Return Gluon, Triton's lower-level language, in the way of `triton_modules`."""
    if has_gluon():
        name = "triton.experimental.gluon"
        return importlib.import_module(name), importlib.import_module(f"{name}.language")
    return _stubs()


def _stubs() -> tuple[Any, Any]:
    def jit(kernel: Any = None, **_: Any) -> Any:
        return kernel or jit

    return SimpleNamespace(jit=jit), SimpleNamespace(constexpr=lambda value: value)


@functools.cache
def gpu_runtime() -> tuple[ctypes.CDLL, str]:
    """Return the CUDA or HIP runtime that torch has loaded, and the prefix of its functions."""
    import torch

    torch.cuda.init()
    name, prefix = ("libamdhip64", "hip") if torch.version.hip else ("libcudart", "cuda")
    loaded = re.search(rf"/.*/{name}[-.].*", Path("/proc/self/maps").read_text())
    return ctypes.CDLL(loaded.group() if loaded else f"{name}.so"), prefix


def mori_problem() -> str:
    """Return why MORI cannot be used, as far as that shows without loading it, or else ""."""
    if importlib.util.find_spec("mori") is None:
        return "amd-mori is not installed"
    for package in importlib.metadata.distributions(name="amd-mori"):
        if [int(part) for part in re.findall(r"\d+", package.version)] < [1, 2, 4]:
            return f"amd-mori {package.version} is older than 1.2.4"
    return ""


def mori_io() -> Any:
    return importlib.import_module("mori.io")


def verbs_library() -> ctypes.CDLL:
    """Load libibverbs, trying the same names in the same order as MORI does."""
    try:
        return ctypes.CDLL("libibverbs.so", use_errno=True)
    except OSError:
        return ctypes.CDLL("libibverbs.so.1", use_errno=True)
