"""Catches Triton's launches, so that they compile for an AMD card and need no driver."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

from hardware.vendor import triton_modules

triton, _ = triton_modules()
_run = triton.JITFunction.run
_targets: list[str] = []


class Launch:
    """One call of `kernel[grid](...)`."""

    def __init__(
        self, kernel: Any, grid: Any, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        self._kernel, self._positional, self._keywords = kernel, positional, keywords
        self.module: str = kernel.fn.__module__
        self.name: str = kernel.__name__
        named = {name: value for name, value in keywords.items() if name in kernel.arg_names}
        bound = kernel.signature.bind(*positional, **named)
        bound.apply_defaults()
        self.arguments: dict[str, Any] = bound.arguments
        self.grid: tuple[int, ...] = tuple(grid(self.arguments) if callable(grid) else grid)

    def compile(self) -> Any:
        """Return Triton's `CompiledKernel`. Call it while the launches are still intercepted."""
        return _run(self._kernel, *self._positional, grid=self.grid, warmup=True, **self._keywords)


@contextmanager
def intercepting(arch: str, handle: Callable[[Launch], None]) -> Iterator[None]:
    """Give every launch to `handle`, in place of running it."""
    # Triton 3.6 keeps the FP8 conversions of the first AMD target that a process compiles for. A
    # second target would get the wrong ones, and they would stay in Triton's cache on disk.
    if _targets and arch not in _targets:
        raise RuntimeError(f"this process compiles for {_targets[0]}; start another for {arch}")
    _targets[:] = [arch]
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("hip", arch, 64),
    )
    triton.runtime.driver.set_active(driver)

    def run(kernel: Any, *positional: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        handle(Launch(kernel, grid, positional, keywords))

    with mock.patch.object(triton.JITFunction, "run", run):
        yield


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *arguments).result()
