"""Moves the calling thread, and the processes that it starts, to a network with only loopback."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys

import pytest

CLONE_NEWNET = 0x40000000


@contextlib.contextmanager
def only_loopback():
    if sys.platform != "linux" or not shutil.which("ip"):
        pytest.skip("needs Linux and iproute2")
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as usual:
        if libc.unshare(CLONE_NEWNET):
            pytest.skip(f"cannot make a network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            assert libc.setns(usual.fileno(), CLONE_NEWNET) == 0
