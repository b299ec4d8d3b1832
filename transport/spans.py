"""Spans are what a link moves: int64 rows of (source offset, target offset, length) in bytes."""

from collections.abc import Iterator, Sequence

import numpy as np

from hardware.checksums import row_table
from protocol.errors import WireError
from protocol.kv_transfer.head_mapping import Heads
from protocol.layout import PageRows, PoolLayout

SOURCE, TARGET, LENGTH = range(3)


def page_spans(
    source: PoolLayout,
    target: PoolLayout,
    kv_group: int,
    rows: Sequence[PageRows],
    target_pages: Sequence[int],
    heads: Heads | None = None,
) -> np.ndarray:
    """Return the spans that put `rows[i]` into `target_pages[i]`, and touch nothing else."""
    if not 0 <= kv_group < min(len(source.kv_groups), len(target.kv_groups)):
        raise WireError(f"there is no KV group {kv_group}")
    shape, theirs = source.kv_groups[kv_group], target.kv_groups[kv_group]
    if shape != theirs and (heads is None or shape.whole != theirs.whole):
        raise WireError(f"the pools disagree on a KV group: {shape} and {theirs}")
    if len(rows) != len(target_pages):
        raise WireError(f"{len(target_pages)} target pages were named for {len(rows)} pages")
    offsets, first_rows, counts = row_table(source, kv_group, rows).T
    for page in (min(target_pages), max(target_pages)) if len(rows) else ():
        if not 0 <= page < target.pages[kv_group]:
            raise WireError(
                f"target page {page} is out of range: KV group {shape.name} has "
                f"{target.pages[kv_group]} pages"
            )
    heads = heads or Heads(0, 0, shape.heads)
    head_bytes = shape.page_bytes // shape.heads
    targets = target.offset(kv_group) + np.array(target_pages, np.int64) * theirs.page_bytes
    targets += heads.target * head_bytes + first_rows % shape.rows_per_page * shape.row_bytes
    sources = offsets + heads.source * head_bytes
    spans = np.stack([sources, targets, counts * shape.row_bytes], axis=1)

    whole = counts == shape.rows_per_page
    spans[whole, LENGTH] = heads.length * head_bytes
    planes = np.arange(heads.length * shape.layers * shape.parts)[:, None]
    shifts = planes * shape.rows_per_page * shape.row_bytes * [1, 1, 0]
    return np.concatenate([spans[whole], (spans[~whole, None] + shifts).reshape(-1, 3)])


def check_bounds(spans: np.ndarray, side: int, pool_bytes: int) -> None:
    offsets, lengths = spans[:, side], spans[:, LENGTH]
    bad = (offsets < 0) | (lengths < 0) | (lengths > pool_bytes - offsets)
    if bad.any():
        first = bad.argmax()
        raise WireError(
            f"{lengths[first]} bytes at offset {offsets[first]} lie outside the "
            f"{('source', 'target')[side]} pool of {pool_bytes} bytes"
        )


def merge(spans: np.ndarray) -> np.ndarray:
    """Join the spans that are neighbours in both pools."""
    if len(spans) < 2:
        return spans
    spans = spans[np.argsort(spans[:, SOURCE], kind="stable")]
    ends = spans[:-1, :LENGTH] + spans[:-1, LENGTH:]
    firsts = np.flatnonzero(np.r_[True, (ends != spans[1:, :LENGTH]).any(axis=1)])
    return np.column_stack([spans[firsts, :LENGTH], np.add.reduceat(spans[:, LENGTH], firsts)])


def cut(spans: np.ndarray, starts: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Split spans at the sorted `edges` inside them, if span i starts at `starts[i]`."""
    ends = starts + spans[:, LENGTH]
    first = np.searchsorted(edges, starts, "right")
    pieces = np.searchsorted(edges, ends, "left") - first + 1
    owner = np.repeat(np.arange(len(spans)), pieces)
    gap = np.arange(len(owner)) + (first - np.cumsum(pieces) + pieces)[owner]
    bounds = np.r_[0, edges, np.iinfo(np.int64).max]
    low = np.maximum(starts[owner], bounds[gap])
    high = np.minimum(ends[owner], bounds[gap + 1])
    return np.column_stack([spans[owner, :LENGTH] + (low - starts[owner])[:, None], high - low])


def packed_offsets(spans: np.ndarray) -> np.ndarray:
    """Return where each span starts when they are laid end to end."""
    return np.cumsum(spans[:, LENGTH]) - spans[:, LENGTH]


def batches(spans: np.ndarray, most_bytes: int, most_spans: int) -> Iterator[np.ndarray]:
    edges = np.arange(most_bytes, spans[:, LENGTH].sum(), most_bytes)
    spans = cut(spans, packed_offsets(spans), edges)
    for group in np.split(spans, np.searchsorted(packed_offsets(spans), edges)):
        for first in range(0, len(group), most_spans):
            yield group[first : first + most_spans]
