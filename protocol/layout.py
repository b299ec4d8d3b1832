"""A model's state as streams of position-addressed rows, and where those rows lie in a pool.

Allocation, prefix caching, transfer and the fingerprint work from these and know no model's name.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

STREAM_ALIGNMENT = 4096
# Every pool ends with this much scratch, through which pairs prove their data path.
SCRATCH_BYTES = 1 << 20
TOKENS_PER_WINDOW = 2048
LEAST_WINDOWS = 16


class Stream(Struct, frozen=True, kw_only=True):
    """One kind of state. A page of it is laid out as [head, layer, part, row, row_bytes]."""

    name: str
    heads: int
    layers: int
    parts: int  # 2 for keys and values
    row_bytes: int  # of one head, layer and part; a multiple of 4
    rows_per_page: int
    tokens_per_row: int = 1
    # How many earlier tokens the next token reads; None for all of them.
    keep_tokens: int | None = None
    # A window slides by this many tokens at once, for rows that are read a whole group at a time.
    slide_tokens: int = 1
    # Each row depends on the following token too, so that token is part of a page's name.
    looks_ahead: bool = False
    # The model's heads, where tensor parallelism may leave this rank only `heads` of them.
    all_heads: int | None = None

    @property
    def whole(self) -> "Stream":
        """As a worker of one rank would hold it."""
        return replace(self, heads=self.all_heads or self.heads, all_heads=None)

    @property
    def page_tokens(self) -> int:
        return self.rows_per_page * self.tokens_per_row

    @property
    def planes(self) -> int:
        """How many separate runs of rows a page holds."""
        return self.heads * self.layers * self.parts

    @property
    def page_bytes(self) -> int:
        return self.planes * self.rows_per_page * self.row_bytes

    def live_rows(self, tokens: int) -> range:
        """The rows that a sequence needs in order to go on after `tokens` tokens."""
        first = 0 if self.keep_tokens is None else max(0, tokens - self.keep_tokens)
        first -= first % self.slide_tokens
        return range(first // self.tokens_per_row, tokens // self.tokens_per_row)

    @property
    def window_pages(self) -> int:
        """The most pages that one sequence needs of a windowed stream to take its next step."""
        return self.pages_for((self.keep_tokens or 0) + self.slide_tokens - 1) + 2

    def first_live_page(self, tokens: int) -> int:
        return self.live_rows(tokens).start // self.rows_per_page

    def pages_for(self, tokens: int) -> int:
        """The length of a page table that covers `tokens` tokens."""
        return -(-tokens // self.page_tokens)


class PageRows(NamedTuple):
    """Consecutive rows within one page. The page's other rows may be someone else's."""

    page: int
    first_row: int  # counted from the start of the sequence
    rows: int


class PoolLayout(Struct, frozen=True):
    """One buffer: each stream's pages in turn, then the scratch."""

    streams: tuple[Stream, ...]
    pages: tuple[int, ...]

    def offset(self, stream: int) -> int:
        """Where a stream's page 0 starts, in bytes."""
        sizes = (self.streams[i].page_bytes * self.pages[i] for i in range(stream))
        return sum(-(-size // STREAM_ALIGNMENT) * STREAM_ALIGNMENT for size in sizes)

    @property
    def scratch_offset(self) -> int:
        return self.offset(len(self.streams))

    @property
    def nbytes(self) -> int:
        return self.scratch_offset + SCRATCH_BYTES

    def bytes_of(self, rows: Sequence[Sequence[PageRows]]) -> int:
        """`rows` has one list for each stream."""
        return sum(
            stream.planes * stream.row_bytes * sum(part.rows for part in parts)
            for stream, parts in zip(self.streams, rows, strict=True)
        )

    @property
    def longest_sequence(self) -> int | None:
        """The most tokens that one sequence can reach here, or None if windows lift the limit."""
        limits = [
            pages * stream.page_tokens
            for stream, pages in zip(self.streams, self.pages, strict=True)
            if stream.keep_tokens is None or pages < stream.window_pages
        ]
        return min(limits, default=None)


def held_heads(heads: int, tp: int, tp_rank: int) -> range:
    """A rank's share of the KV heads. With more ranks than heads, neighbours hold the same one."""
    first = tp_rank * heads // tp
    return range(first, first + max(1, heads // tp))


def layout_for_tokens(
    streams: Sequence[Stream], tokens: int, max_num_seqs: int, max_num_batched_tokens: int
) -> PoolLayout:
    """Size every stream for `tokens` tokens.

    Beside a stream that keeps everything, a windowed one gets only what a full batch can use,
    doubled to leave room for cached tails and for pages that a step in flight still reads. In a
    small pool that batch is smaller too, or its windows would leave no room for a long context.
    """
    sequences = min(max_num_seqs, max(LEAST_WINDOWS, tokens // TOKENS_PER_WINDOW))
    keeps_all = any(stream.keep_tokens is None for stream in streams)
    pages = []
    for stream in streams:
        count = stream.pages_for(tokens)
        if keeps_all and stream.keep_tokens is not None:
            windows = sequences * stream.window_pages
            count = min(count, 2 * (windows + stream.pages_for(max_num_batched_tokens)))
        pages.append(count)
    return PoolLayout(tuple(streams), tuple(pages))


def prefix_block(streams: Sequence[Stream]) -> int:
    """The tokens under one prefix hash: each multiple of it ends a page in every stream."""
    return math.lcm(*(stream.page_tokens for stream in streams))
