"""The one place where GPU and NIC vendors' packages are imported, and only when asked for."""

import functools
import importlib
from types import SimpleNamespace
from typing import Any


@functools.cache
def has_triton() -> bool:
    try:
        importlib.import_module("triton")
    except ImportError:
        return False
    return True


def triton_modules() -> tuple[Any, Any]:
    """`triton` and `triton.language`, for modules that define kernels.

    Without Triton such a module still imports, and the platform table selects none of its kernels.
    """
    if has_triton():
        return importlib.import_module("triton"), importlib.import_module("triton.language")

    def jit(kernel: Any = None, **_: Any) -> Any:
        return kernel or jit

    return SimpleNamespace(jit=jit), SimpleNamespace(constexpr=lambda value: value)
