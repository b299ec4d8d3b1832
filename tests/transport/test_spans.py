"""Seeded properties of cutting, merging and splitting, checked byte by byte or edge by edge."""

import mmap

import numpy as np
import pytest

from protocol.errors import WireError
from protocol.layout import KVCacheGroup, PageRows, PoolLayout
from transport.rdma.regions import HUGE_PAGE_BYTES, region_edges, split_by_region
from transport.spans import batches, merge, page_spans

GIB = 1 << 30
KV_GROUP = KVCacheGroup(name="kv", heads=2, layers=3, parts=2, row_bytes=8, rows_per_page=4)
OTHER = KVCacheGroup(name="other", heads=1, layers=1, parts=1, row_bytes=12, rows_per_page=3)
SOURCE, TARGET = PoolLayout((OTHER, KV_GROUP), (5, 6)), PoolLayout((OTHER, KV_GROUP), (400, 9))


def byte_pairs(spans):
    return sorted((start + i, to + i) for start, to, n in spans.tolist() for i in range(n))


def canonical(spans):
    """The same for any two lists of disjoint spans that move the same bytes once each."""
    runs = []
    for start, to, length in sorted(spans):
        assert length > 0
        if runs and runs[-1][:2] == [start - runs[-1][2], to - runs[-1][2]]:
            runs[-1][2] += length
        else:
            runs.append([start, to, length])
    return runs


def random_regions(draws, nbytes):
    address = int(draws.integers(1, 1 << 34)) * 256
    limit = max(mmap.PAGESIZE, int(nbytes * 2 ** draws.uniform(-9, 1)))
    edges = region_edges(address, nbytes, limit)
    sizes = np.diff(edges)
    assert (edges[0], edges[-1]) == (0, nbytes)
    assert sizes.min() > 0 and sizes.max() <= limit
    assert len(sizes) <= 2 * nbytes // limit + 2
    alignment = HUGE_PAGE_BYTES if limit >= HUGE_PAGE_BYTES else mmap.PAGESIZE
    assert not ((address + edges[1:-1]) % alignment).any()
    return edges


@pytest.mark.parametrize("seed", range(10))
def test_split_writes_cover_each_byte_once_and_cross_no_edge(seed):
    draws = np.random.default_rng(seed)
    for _ in range(60):
        page = int(2 ** draws.uniform(0, 31))
        counts = draws.integers(1, 150, 2)
        edges = [random_regions(draws, int(n * page + draws.integers(page))) for n in counts]
        listed = draws.integers(counts.min() + 1)
        pages = [draws.permutation(n)[:listed] for n in counts]
        if draws.random() < 0.5:
            pages = [np.sort(ids) for ids in pages]  # so that many are neighbours
        spans = np.column_stack([pages[0] * page, pages[1] * page, np.full(listed, page)])

        moved = []
        for source, target, pieces in split_by_region(merge(spans), *edges):
            for start, to, length in pieces.tolist():
                assert 0 <= start <= edges[0][source + 1] - edges[0][source] - length
                assert 0 <= to <= edges[1][target + 1] - edges[1][target] - length
                moved.append((edges[0][source] + start, edges[1][target] + to, length))
        assert canonical(moved) == canonical(spans.tolist()) == merge(spans).tolist()


@pytest.mark.parametrize("seed", range(5))
def test_batches_keep_their_limits_and_every_byte(seed):
    draws = np.random.default_rng(seed)
    for _ in range(50):
        spans = draws.integers(1, 60, (draws.integers(30), 3))
        most_bytes, most_spans = draws.integers(1, 200), draws.integers(1, 8)
        parts = list(batches(spans, most_bytes, most_spans))
        assert all(0 < len(part) <= most_spans and part[:, 2].sum() <= most_bytes for part in parts)
        assert byte_pairs(np.concatenate([spans[:0], *parts])) == byte_pairs(spans)


def test_a_pool_of_nearly_7_gib_becomes_seven_regions():
    edges = region_edges(0x7F00_0000_0000, 7_345_537_024, GIB)
    assert np.diff(edges).tolist() == [GIB] * 6 + [7_345_537_024 - 6 * GIB]


def row_bytes(layout, page, first_row, rows):
    offsets = layout.offset(1) + np.arange(layout.pages[1] * KV_GROUP.page_bytes)
    pages = offsets.reshape(-1, KV_GROUP.planes, KV_GROUP.rows_per_page, KV_GROUP.row_bytes)
    return pages[page, :, first_row % KV_GROUP.rows_per_page :][:, :rows].ravel().tolist()


def test_page_spans_hold_the_listed_rows_and_no_others():
    parts, pages = [(5, 9, 3), (0, 12, 4), (2, 16, 1)], [8, 3, 0]
    rows = [PageRows(*listed) for listed in parts]
    expected = [
        pair
        for listed, page in zip(parts, pages, strict=True)
        for pair in zip(
            row_bytes(SOURCE, *listed), row_bytes(TARGET, page, *listed[1:]), strict=True
        )
    ]
    spans = page_spans(SOURCE, TARGET, 1, rows, pages)
    assert byte_pairs(spans) == sorted(expected)
    assert len(spans) == 1 + 2 * KV_GROUP.planes
    empty = page_spans(SOURCE, TARGET, 1, [], [])
    assert (empty.shape, empty.dtype) == ((0, 3), np.int64)


@pytest.mark.parametrize(
    ("kv_group", "rows", "pages"),
    [
        (1, (6, 0, 4), [0]),
        (1, (-1, 0, 4), [0]),
        (1, (2**64, 0, 4), [0]),
        (1, (0, -4, 4), [0]),
        (1, (0, 1, 4), [0]),
        (1, (0, 0, 0), [0]),
        (1, (0, 1, 2**63 - 1), [0]),
        (1, (0, 0, 4), [9]),
        (1, (0, 0, 4), [-1]),
        (1, (0, 0, 4), [2**64]),
        (1, (0, 0, 4), [0, 1]),
        (2, (0, 0, 4), [0]),
        (-1, (0, 0, 4), [0]),
    ],
)
def test_pages_and_rows_out_of_range_are_refused(kv_group, rows, pages):
    with pytest.raises(WireError):
        page_spans(SOURCE, TARGET, kv_group, [PageRows(*rows)], pages)
