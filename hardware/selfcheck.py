"""Checks the GPU's copy and checksum kernels against their references on the host."""

import time

import numpy as np

from hardware.checksums import start_checksums
from hardware.copies import copy_on_gpu, copy_on_host
from hardware.memory import GpuPool, HostPool, Pool
from protocol.layout import KVCacheGroup, PageRows, PoolLayout

LAYOUT = PoolLayout(
    (
        KVCacheGroup(name="wide", heads=2, layers=3, parts=2, row_bytes=528, rows_per_page=16),
        KVCacheGroup(name="unaligned", heads=3, layers=2, parts=1, row_bytes=20, rows_per_page=12),
    ),
    (6, 5),
)
ROWS = [
    [PageRows(4, 3, 13), PageRows(0, 16, 16), PageRows(5, 1 << 33, 1)],
    [PageRows(1, 7, 5), PageRows(4, 12, 12), PageRows(2, 24, 7)],
]
ALIGNED_SPANS = np.array([[0, 600_000, 200_000], [300_000, 500_000, 16], [320_000, 810_000, 4096]])
RAGGED_SPANS = np.array([[1, 900_003, 50_001], [70_000, 999_999, 1]])


def check_pool_kernels(gpu: int, use_reference: tuple[str, ...] = ()) -> dict[str, bool]:
    """Return, for each operation, whether the results are equal to the last bit."""
    device, host = GpuPool(LAYOUT.nbytes, gpu, use_reference), HostPool(LAYOUT.nbytes)
    try:
        data = np.random.default_rng(0).bytes(LAYOUT.nbytes)
        device.write(0, data)
        host.write(0, data)
        sums_match = wait_for_checksums(device) == wait_for_checksums(host)
        for spans in (ALIGNED_SPANS, RAGGED_SPANS):
            copy_on_gpu(device, device.address, device.address, spans, None).synchronize()
            copy_on_host(host.array, host.array, spans)
        return {
            "copy": device.read(0, len(data)) == host.read(0, len(data)),
            "checksum": sums_match,
        }
    finally:
        device.close()
        host.close()


def wait_for_checksums(pool: Pool) -> list[bytes] | None:
    pending, deadline = start_checksums(pool, LAYOUT, ROWS), time.monotonic() + 300
    while pending.poll() is None and time.monotonic() < deadline:
        time.sleep(0.001)
    return pending.poll()
