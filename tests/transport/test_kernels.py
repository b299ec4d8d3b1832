"""The copy and checksum kernels: interpreted, compiled for other cards, and on a GPU."""

import numpy as np
import pytest

from hardware.checksums import page_shape, row_table, start_checksums
from hardware.copies import copy_on_gpu, copy_on_host
from hardware.memory import allocate_pool
from hardware.selfcheck import (
    ALIGNED_SPANS,
    LAYOUT,
    RAGGED_SPANS,
    ROWS,
    check_pool_kernels,
    wait_for_checksums,
)
from protocol.layout import PageRows, PoolLayout
from tests.engine.kernels.test_targets import PLATFORMS, launches_only_compile
from transport.peer import wait_for


def random_pool():
    pool = allocate_pool(LAYOUT.nbytes, None)
    pool.write(0, np.random.default_rng(1).bytes(pool.nbytes))
    return pool


def run_kernels(most_programs=1 << 17):
    """Both variants of both kernels on host memory. Gives the sums, and the pool after copying."""
    import torch

    from hardware import kernels

    pool, sums = random_pool(), []
    for index, kv_group in enumerate(LAYOUT.kv_groups):
        table = row_table(LAYOUT, index, ROWS[index]) + np.array([pool.address, 0, 0])
        result = torch.zeros(len(table) * kv_group.heads, dtype=torch.int64)
        kernels.launch_checksums(torch.from_numpy(table), result, page_shape(kv_group))
        sums.append(result.numpy().tobytes())
    for spans in (ALIGNED_SPANS, RAGGED_SPANS):
        table = torch.from_numpy(spans + np.array([pool.address, pool.address, 0]))
        kernels.launch_copy(table, int(spans[:, 2].max()), spans is ALIGNED_SPANS, most_programs)
    return sums, pool.read(0, pool.nbytes)


@pytest.mark.parametrize("most_programs", [1 << 17, 7, 2])
def test_kernels_equal_their_twins(interpreted, most_programs):
    sums, copied = interpreted(run_kernels, most_programs)
    pool = random_pool()
    assert sums == wait_for_checksums(pool)
    copy_on_host(pool.array, pool.array, np.concatenate([ALIGNED_SPANS, RAGGED_SPANS]))
    assert copied == pool.read(0, pool.nbytes)


def assembly_for(platform):
    built = {}

    def note(name, options, binary):
        built[name, options["ALIGN"]] = binary.asm.get("amdgcn") or binary.asm["ptx"]

    with launches_only_compile(platform, note):
        run_kernels()
    return built


@pytest.mark.parametrize("arch", PLATFORMS)
def test_kernels_compile_with_16_byte_loads(compiling, arch):
    platform = PLATFORMS[arch]
    wide_load = "ld.global.v4" if platform.kind == "cuda" else "global_load_dwordx4"
    built = compiling(assembly_for, platform)
    assert len(built) == 4
    assert wide_load in built["copy_kernel", 16]
    assert wide_load in built["checksum_kernel", 16]


@pytest.mark.gpu
@pytest.mark.parametrize("use_reference", [(), ("copy", "checksum")])
def test_the_gpu_agrees_with_the_host(use_reference):
    assert check_pool_kernels(0, use_reference) == {"copy": True, "checksum": True}


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    kv_group = LAYOUT.kv_groups[0]
    last = (9 << 30) // kv_group.page_bytes
    layout = PoolLayout((kv_group,), (last + 1,))
    pool, host = allocate_pool(layout.nbytes, 0), random_pool()
    pool.write(0, host.read(0, kv_group.page_bytes))
    spans = np.array([[0, last * kv_group.page_bytes, kv_group.page_bytes]])
    copied = copy_on_gpu(pool, pool.address, pool.address, spans, None)
    sums = wait_for(start_checksums(pool, layout, [[PageRows(last, 16, 16)]], copied).poll)
    assert sums == wait_for(start_checksums(host, layout, [[PageRows(0, 16, 16)]]).poll)
    pool.close()
