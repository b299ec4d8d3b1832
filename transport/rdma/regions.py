"""A pool as the NIC sees it: regions small enough to register, which no write may cross."""

import itertools
import mmap

import numpy as np

from hardware.memory import Pool
from transport.rdma.verbs import Nic
from transport.spans import SOURCE, TARGET, cut

HUGE_PAGE_BYTES = 2 << 20
# Every offer lists the regions, and some NICs run out of keys for them.
MAX_REGIONS = 4096


def edge_alignment(region_bytes: int) -> int:
    """A NIC maps a region with one page size, so an edge in a huge page forces small ones."""
    return HUGE_PAGE_BYTES if region_bytes >= HUGE_PAGE_BYTES else mmap.PAGESIZE


def region_edges(address: int, nbytes: int, region_bytes: int) -> np.ndarray:
    """Return the offsets at which regions start and end, from 0 to `nbytes`."""
    alignment = edge_alignment(region_bytes)
    step = region_bytes // alignment * alignment
    if nbytes <= region_bytes:
        return np.array([0, nbytes])
    return np.r_[0, np.arange(step - address % alignment, nbytes, step), nbytes]


def first_refusal(nic: Nic, pool: Pool, region_bytes: int) -> tuple[int, int, int] | None:
    """Register the regions that MORI will, and release them. A refusal is (start, end, errno)."""
    edges = region_edges(pool.address, pool.nbytes, region_bytes).tolist()
    try:
        for start, end in itertools.pairwise(edges):
            if error := nic.register(pool, end - start, offset=start):
                return start, end, error
    finally:
        nic.release()
    return None


def split_by_region(
    spans: np.ndarray, source_edges: np.ndarray, target_edges: np.ndarray
) -> list[tuple[int, int, np.ndarray]]:
    """Return (source region, target region, spans with offsets into those two) for each pair."""
    if not len(spans):
        return []
    spans = cut(spans, spans[:, SOURCE], source_edges)
    spans = cut(spans, spans[:, TARGET], target_edges)
    sources = np.searchsorted(source_edges, spans[:, SOURCE], "right") - 1
    targets = np.searchsorted(target_edges, spans[:, TARGET], "right") - 1
    spans[:, SOURCE] -= source_edges[sources]
    spans[:, TARGET] -= target_edges[targets]
    pairs = sources * len(target_edges) + targets
    order = np.argsort(pairs, kind="stable")
    distinct, firsts = np.unique(pairs[order], return_index=True)
    groups = zip(distinct.tolist(), np.split(spans[order], firsts[1:]), strict=True)
    return [(pair // len(target_edges), pair % len(target_edges), group) for pair, group in groups]
