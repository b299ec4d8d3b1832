import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

ROCM_TRITON = Path(sys.prefix, "rocm-triton")


@pytest.fixture(scope="package")
def rocm_triton():
    """Calls `function(arch, ...)` in that card's own process, which has the ROCm image's Triton."""
    if not ROCM_TRITON.exists():
        pytest.skip(f"needs the Triton that `make test` installs in {ROCM_TRITON}")
    spawn, children = multiprocessing.get_context("spawn"), {}

    def call(function, arch, *arguments):
        if arch not in children:
            children[arch] = stack.enter_context(ProcessPoolExecutor(1, spawn))
        with pytest.MonkeyPatch.context() as patch:  # A child inherits both as it starts.
            patch.syspath_prepend(ROCM_TRITON)
            patch.setenv("TRITON_INTERPRET", "0")
            future = children[arch].submit(function, arch, *arguments)
        return future.result()

    with ExitStack() as stack:
        yield call
