"""Compiles a rank's kernels on several threads, before the warm-up would compile them one by one.

A second runner does its warm-up on the meta device, where tensors have shapes and no memory. Its
launches only ask for kernels, so none has to wait for the one before it.
"""

import logging
import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from engine.models.loader import load_model
from engine.runner.absent_peers import first_rank_alone
from engine.runner.model_runner import ModelRunner, ReportStage, silent
from hardware.platform import GRAPH_KERNELS, ResolvedConfig
from hardware.tiles import TileTable
from hardware.vendor import triton_modules
from protocol.errors import ConfigError

log = logging.getLogger(__name__)

# Triton's front end holds the GIL, so more threads would only take memory.
THREADS = 8
_replacing_launches = threading.Lock()


def on_meta(setup: ResolvedConfig) -> ResolvedConfig:
    """Return a setup that launches the same kernels, but needs no device and no other rank."""
    return replace(
        setup,
        platform=replace(setup.platform, on_meta=True),
        # The experts get the same shapes as with routed dispatch, which reads values on the host.
        kernels=setup.kernels | {"dispatch": "broadcast"},
        graphs=False,
        ranks=first_rank_alone(setup.ranks.parallel),
        tiles=TileTable(setup.tiles.tuned),
    )


def _signature(argument: Any) -> Hashable:
    """Reduce an argument to what it shares with its like in other layers."""
    if isinstance(argument, tuple):
        return tuple(map(_signature, argument))
    tensor = getattr(argument, "base", argument)  # A TMA descriptor wraps a tensor.
    return (tensor.dtype, tensor.shape) if isinstance(tensor, Tensor) else argument


@contextmanager
def _launches_only_compile() -> Iterator[None]:
    """Triton has a switch for this in each call, but none for a thread's calls."""
    kernel_class, thread = triton_modules()[0].JITFunction, threading.get_ident()
    with _replacing_launches:
        launch, met = kernel_class.run, set()

        def run(kernel: Any, *arguments: Any, **options: Any) -> Any:
            if threading.get_ident() != thread:
                return launch(kernel, *arguments, **options)
            # Triton takes long to recognize a kernel that is still compiling, and layers repeat.
            signature = id(kernel), _signature((*arguments, *options.values()))
            if signature not in met:
                met.add(signature)
                launch(kernel, *arguments, **options | {"warmup": True})
            return None

        kernel_class.run = run
        try:
            yield
        finally:
            kernel_class.run = launch


def _compile(setup: ResolvedConfig, progress: ReportStage) -> None:
    triton, _ = triton_modules()
    with (
        ThreadPoolExecutor(THREADS, "compiling") as threads,
        # Triton 3.6 would stay in this mode for good if it raised an error on leaving it.
        triton.AsyncCompileMode(threads, ignore_errors=True) as compiling,
    ):
        with _launches_only_compile():
            ModelRunner(load_model(setup, silent), setup)
        kernels = list(compiling.raw_futures)
        for done, _ in enumerate(as_completed(kernels), 1):
            progress(f"compiling kernels {done}/{len(kernels)}")
    for kernel in kernels:
        kernel.result()  # This raises the error of one that failed.


def precompile(setup: ResolvedConfig, progress: ReportStage) -> None:
    """Fill Triton's caches. This only saves time: the warm-up compiles whatever is missing."""
    reads_values = any(setup.kernels[name] == "torch" for name in GRAPH_KERNELS)
    if setup.platform.gpu is None or reads_values:
        return
    progress("compiling kernels")
    try:
        _compile(on_meta(setup), progress)
    except ConfigError:
        pass  # The real runner refuses the same config, and its message counts the other ranks.
    except Exception as error:  # Torch may lack an operation on the meta device, for example.
        log.warning("some kernels will compile one by one, which is slower: %r", error)
