import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest


def child_process(interpret):
    """Triton decides at import whether to interpret, so each mode needs a process of its own."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, set_interpreter, (interpret,)) as child:
        yield lambda function, *arguments: child.submit(function, *arguments).result()


def set_interpreter(value):
    os.environ["TRITON_INTERPRET"] = value


@pytest.fixture(scope="module")
def interpreted():
    yield from child_process("1")


@pytest.fixture(scope="module")
def compiling():
    yield from child_process("0")
