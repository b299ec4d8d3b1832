"""A model's state as KV groups of position-addressed rows, and where those rows lie in a pool.

Allocation, prefix caching, transfer and the fingerprint work from these and know no model's name.
"""

import math
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from protocol.prefix import PrefixRule

GROUP_ALIGNMENT = 4096
# Every pool ends with this much scratch space, which the test transfers between workers use.
SCRATCH_BYTES = 1 << 20
# A small pool has sliding windows for one running sequence in this many tokens, but at least 16.
TOKENS_PER_SEQUENCE, LEAST_SEQUENCES = 2048, 16
# A small pool holds short conversations, so its first resume points come at this closer spacing.
SMALL_POOL_POINTS, SMALL_POOL_TOKENS_PER_POINT = 256, 512


class Retention(Struct, frozen=True):
    """How much of a sliding window's past the prefix cache keeps, so that prompts can resume."""

    # Beside the ends of turns and the places where prefixes part, it is kept at this interval.
    interval: int = 8192
    # The pool has room for one cached window for each run of this many tokens.
    tokens_per_window: int = 8192


class KVCacheGroup(Struct, frozen=True, kw_only=True):
    """The layers that keep the same kind of state, and so share their pages and page tables.

    Llama has one group, and a model that mixes full attention and sliding windows has two. A row
    is one KV entry, and a page is laid out as [head, layer, part, row, row_bytes].
    """

    name: str
    heads: int
    layers: int
    parts: int  # This is 2 where keys and values are stored apart.
    row_bytes: int  # This covers one head, layer and part, and is a multiple of 4.
    rows_per_page: int
    tokens_per_row: int = 1  # It is more where the model compresses several tokens into a row.
    # A token reads this many earlier ones, in a sliding window. None means full attention.
    keep_tokens: int | None = None
    # The window slides by this many tokens at once, where the model compresses that many together.
    slide_tokens: int = 1
    # This applies to a sliding window only, since full-attention state is cached whole.
    retention: Retention = Retention()
    # Each row depends on the following token too, so that token is part of a block's hash.
    looks_ahead: bool = False
    # The model has this many heads, of which tensor parallelism leaves this rank only `heads`.
    all_heads: int | None = None

    @property
    def whole(self) -> "KVCacheGroup":
        """The same group without tensor parallelism, by which two workers compare their layouts."""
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
        """The most pages that one sequence needs of a windowed KV group to take its next step."""
        return self.pages_for((self.keep_tokens or 0) + self.slide_tokens - 1) + 2

    def first_live_page(self, tokens: int) -> int:
        return self.live_rows(tokens).start // self.rows_per_page

    def pages_for(self, tokens: int) -> int:
        """The length of a page table that covers `tokens` tokens."""
        return -(-tokens // self.page_tokens)

    def resume_pages(self, tokens: int, block: int) -> range:
        """The pages that resuming at the last whole block needs, but the next token does not.

        They cross with a handoff too, so that a later turn can resume there on the receiver.
        """
        point = tokens - tokens % block
        end = min(point // self.page_tokens, self.first_live_page(tokens))
        return range(self.first_live_page(point), end)

    def cached_pages_per_block(self, block: int) -> int:
        """How many of a block's pages, counted from its last, a prefix hit can need."""
        return block // self.page_tokens - self.first_live_page(block)


class PageRows(Struct, frozen=True, array_like=True, gc=False):
    """Consecutive rows within one page. The page's other rows may be someone else's.

    A long prompt has thousands. As tuples, they would set off a full garbage collection.
    """

    page: int
    first_row: int  # This counts from the start of the sequence.
    rows: int

    @property
    def end_row(self) -> int:
        return self.first_row + self.rows


class PoolLayout(Struct, frozen=True):
    """Where everything lies in a rank's KV pool: each group's pages in turn, then the scratch."""

    kv_groups: tuple[KVCacheGroup, ...]
    pages: tuple[int, ...]

    def offset(self, group: int) -> int:
        """Where a KV group's page 0 starts, in bytes."""
        sizes = (self.kv_groups[i].page_bytes * self.pages[i] for i in range(group))
        return sum(-(-size // GROUP_ALIGNMENT) * GROUP_ALIGNMENT for size in sizes)

    @property
    def scratch_offset(self) -> int:
        return self.offset(len(self.kv_groups))

    @property
    def nbytes(self) -> int:
        return self.scratch_offset + SCRATCH_BYTES

    def bytes_of(self, rows: Sequence[Sequence[PageRows]]) -> int:
        """Return the size of some rows, given as one list for each KV group."""
        return sum(
            group.planes * group.row_bytes * sum(part.rows for part in parts)
            for group, parts in zip(self.kv_groups, rows, strict=True)
        )

    def pieces(self, rows: Sequence[Sequence[PageRows]], nbytes: int) -> Iterator[list[slice]]:
        """Cut each KV group's list of pages, so that a piece ends once it has `nbytes` in all."""
        starts = [0] * len(rows)
        while any(start < len(parts) for start, parts in zip(starts, rows, strict=True)):
            piece, room = [], nbytes
            for group, start, parts in zip(self.kv_groups, starts, rows, strict=True):
                count = min(len(parts) - start, max(0, -(-room // group.page_bytes)))
                room -= count * group.page_bytes
                piece.append(slice(start, start + count))
            starts = [part.stop for part in piece]
            yield piece

    @property
    def tokens(self) -> int:
        """The tokens that its largest KV group has room for."""
        sizes = zip(self.kv_groups, self.pages, strict=True)
        return max(group.page_tokens * pages for group, pages in sizes)

    @property
    def longest_sequence(self) -> int | None:
        """The most tokens that one sequence can reach here, or None if windows lift the limit."""
        limits = [
            pages * group.page_tokens
            for group, pages in zip(self.kv_groups, self.pages, strict=True)
            if group.keep_tokens is None or pages < group.window_pages
        ]
        return min(limits, default=None)


def held_heads(heads: int, tp: int, tp_rank: int) -> range:
    """A rank's share of the KV heads. With more ranks than heads, neighbours hold the same one."""
    first = tp_rank * heads // tp
    return range(first, first + max(1, heads // tp))


def layout_for_tokens(
    kv_groups: Sequence[KVCacheGroup], tokens: int, max_num_seqs: int, max_num_batched_tokens: int
) -> PoolLayout:
    """Size every KV group for `tokens` tokens.

    Beside full attention, a sliding window gets what a full batch and two steps of
    prompt tokens can use, and room for its cached windows. In a small pool that batch is smaller
    too, or its windows would leave no room for a long context.
    """
    sequences = min(max_num_seqs, max(LEAST_SEQUENCES, tokens // TOKENS_PER_SEQUENCE))
    rule, block = prefix_rule(kv_groups), prefix_block(kv_groups)
    pages = []
    for group in kv_groups:
        count = group.pages_for(tokens)
        if rule.full_attention and group.keep_tokens is not None:
            in_use = sequences * group.window_pages + 2 * group.pages_for(max_num_batched_tokens)
            # During a handoff, each sequence also holds the window of its last resume point.
            points = sequences + resume_points(group, tokens)
            per_point = rule.window_blocks * group.cached_pages_per_block(block)
            count = min(count, in_use + points * per_point)
        pages.append(count)
    return PoolLayout(tuple(kv_groups), tuple(pages))


def resume_points(group: KVCacheGroup, tokens: int) -> int:
    """How many cached windows a pool of `tokens` tokens has room for beside a full batch."""
    # Long windows would take a small pool's whole memory at the closer spacing.
    spacing = max(SMALL_POOL_TOKENS_PER_POINT, 4 * (group.keep_tokens or 0))
    return tokens // group.retention.tokens_per_window + min(SMALL_POOL_POINTS, tokens // spacing)


def prefix_block(kv_groups: Sequence[KVCacheGroup]) -> int:
    """The tokens under one prefix hash: each multiple of it ends a page in every KV group."""
    return math.lcm(*(math.lcm(group.page_tokens, group.slide_tokens) for group in kv_groups))


def prefix_rule(kv_groups: Sequence[KVCacheGroup]) -> PrefixRule:
    windows = [group.keep_tokens for group in kv_groups if group.keep_tokens is not None]
    return PrefixRule(
        lookahead=int(any(group.looks_ahead for group in kv_groups)),
        window_blocks=-(-max(windows, default=0) // prefix_block(kv_groups)),
        full_attention=len(windows) < len(kv_groups),
    )
