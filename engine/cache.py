"""Gives sequences their pages in every stream, and finds prefixes that are already there.

One rule keeps pages safe: none is reused while a step or a transfer can still touch it. A
transfer holds its pages itself. For steps, a release waits for every step launched before it.
"""

import math
from collections import deque
from collections.abc import Iterable

from engine.pages import Pages
from engine.plan import PageCopy
from engine.sequence import PageTable, Sequence
from protocol.layout import PageRows, PoolLayout, Stream, prefix_block
from protocol.prefix import PrefixHashes
from protocol.status import PageCounts

NOT_HELD = -1


class Cache:
    def __init__(self, layout: PoolLayout, prefix_caching: bool = True) -> None:
        self.streams = layout.streams
        self.pages = [Pages(total) for total in layout.pages]
        # Pages fill up only at multiples of this many tokens.
        self.block = math.gcd(*(stream.page_tokens for stream in layout.streams))
        self._prefix_caching = prefix_caching
        self._hit_stride = prefix_block(layout.streams)
        self._after_step: deque[list[tuple[Pages, list[int]]]] = deque()

    def counts(self) -> PageCounts:
        counts = [pages.counts() for pages in self.pages]
        return PageCounts(
            total=sum(count.total for count in counts),
            free=sum(count.free for count in counts),
            cached=sum(count.cached for count in counts),
            held=sum(count.held for count in counts),
        )

    def begin_step(self) -> None:
        self._after_step.append([])

    def cancel_step(self) -> None:
        """The step begun last will not be launched."""
        for pages, released in self._after_step.pop():
            self._release(pages, released)

    def end_step(self) -> None:
        for pages, released in self._after_step.popleft():
            pages.release(released)

    @property
    def releasing(self) -> bool:
        """Whether a stream that has run out gets pages back when the steps in flight end."""
        return any(not pages.available for step in self._after_step for pages, _ in step)

    def longest_hit(self, sequence: Sequence) -> int:
        """The most leading tokens, short of the last, after which every stream can resume."""
        if sequence.top_prompt_logprobs is not None:
            return 0
        hit = (len(sequence.tokens) - 1) // self._hit_stride * self._hit_stride
        while hit:
            for stream, pages in zip(self.streams, self.pages, strict=True):
                found = self._cached_run(stream, pages, sequence, hit)
                reach = (stream.first_live_page(hit) + len(found)) * stream.page_tokens
                if reach < hit:
                    hit = reach // self._hit_stride * self._hit_stride
                    break
            else:
                break
        return hit

    def admit(self, sequence: Sequence, resume_at: int, spare: int) -> bool:
        """Give a sequence the pages to reach its goal, if that leaves `spare` in each stream.

        It will compute from `resume_at` on. Of the rows that are live there, each stream takes
        what it has cached, and a peer must fill the rest. A windowed stream gets no pages beyond
        them, since it grows as it slides.
        """
        plans = []
        for stream, pages in zip(self.streams, self.pages, strict=True):
            first = stream.first_live_page(resume_at)
            found = self._cached_run(stream, pages, sequence, resume_at)
            reach = sequence.goal if stream.keep_tokens is None else resume_at
            missing = stream.pages_for(reach) - first - len(found)
            revived = sum(not pages.holders(page) for page in found)
            if missing + revived + spare > pages.available:
                return False
            plans.append((first, found, missing))
        for stream, pages, (first, found, missing) in zip(
            self.streams, self.pages, plans, strict=True
        ):
            pages.hold(found)
            entries = [NOT_HELD] * first + found + pages.allocate(missing)
            # A received page that starts before the window lacks its first rows for good.
            first_whole = -(-stream.live_rows(resume_at).start // stream.rows_per_page)
            published = max(first + len(found), first_whole)
            sequence.tables.append(PageTable(entries, first, published, first + len(found)))
        return True

    def grow(self, sequence: Sequence, tokens: int, copies: list[PageCopy]) -> bool:
        """Raise a sequence's capacity towards `tokens`. False, and no change, if nothing fits."""
        parts = list(zip(self.streams, self.pages, sequence.tables, strict=True))
        for stream, pages, table in parts:
            table.forked = table.forked and pages.holders(table.pages[-1]) > 1
            room = len(table.pages) - table.forked + pages.available
            tokens = min(tokens, room * stream.page_tokens)
        if tokens <= sequence.computed:
            return False
        for index, (stream, pages, table) in enumerate(parts):
            if table.forked:
                shared = table.pages.pop()
                table.pages += pages.allocate(1)
                table.forked = False
                copies.append(PageCopy(index, shared, table.pages[-1]))
                self._release(pages, [shared])
            table.pages += pages.allocate(max(0, stream.pages_for(tokens) - len(table.pages)))
        sequence.capacity = min(len(table.pages) * stream.page_tokens for stream, _, table in parts)
        return True

    def settle(self, sequence: Sequence, tokens: int) -> None:
        """The first `tokens` tokens are in the pool: share full pages, and slide the windows."""
        for stream, pages, table in zip(self.streams, self.pages, sequence.tables, strict=True):
            full = tokens // stream.page_tokens
            if self._prefix_caching and full > table.published:
                size, keeps_all = stream.page_tokens, stream.keep_tokens is None
                for entry in range(table.published, full):
                    end = (entry + 1) * size
                    # A page that no hit can need would only push out those that one can.
                    if keeps_all or entry >= stream.first_live_page(end + -end % self._hit_stride):
                        pages.publish(table.pages[entry], self._name(stream, sequence, end))
                table.published = full
            first = stream.first_live_page(tokens)
            if first > table.first:
                self._release(pages, table.pages[table.first : first])
                table.first = first

    def fork(self, parent: Sequence, child: Sequence) -> None:
        for stream, pages, table in zip(self.streams, self.pages, parent.tables, strict=True):
            entries = table.pages[: stream.pages_for(parent.computed)]
            pages.hold(entries[table.first :])
            partial = parent.computed % stream.page_tokens != 0
            child.tables.append(PageTable(entries, table.first, table.published, forked=partial))

    def release(self, sequence: Sequence) -> None:
        for pages, table in zip(self.pages, sequence.tables, strict=False):
            self._release(pages, table.held)
        sequence.tables = []
        sequence.capacity = 0

    def hold_rows(self, rows: Iterable[list[PageRows]]) -> None:
        """For a transfer, which may outlive the sequence. `rows` has one list for each stream."""
        for pages, listed in zip(self.pages, rows, strict=True):
            pages.hold(part.page for part in listed)

    def release_rows(self, rows: Iterable[list[PageRows]]) -> None:
        # No step waits on a transfer's hold: the sequence's own release covers those.
        for pages, listed in zip(self.pages, rows, strict=True):
            pages.release([part.page for part in listed])

    def _release(self, pages: Pages, released: list[int]) -> None:
        if self._after_step:
            self._after_step[-1].append((pages, released))
        else:
            pages.release(released)

    def _name(self, stream: Stream, sequence: Sequence, end: int) -> bytes:
        """Of the page that ends after `end` tokens."""
        hashes = sequence.hashes
        if hashes is None:
            hashes = sequence.hashes = PrefixHashes(self._hit_stride, sequence.cache_salt)
        if end >= (len(hashes.digests) + 1) * self._hit_stride:
            hashes.extend(sequence.tokens, len(sequence.tokens))
        name = hashes.ending_at(sequence.tokens, end)
        return name + sequence.tokens[end].to_bytes(4, "little") if stream.looks_ahead else name

    def _cached_run(
        self, stream: Stream, pages: Pages, sequence: Sequence, tokens: int
    ) -> list[int]:
        """The whole pages that are live after `tokens` tokens, up to the first that is missing."""
        if not self._prefix_caching:
            return []
        found = []
        for entry in range(stream.first_live_page(tokens), tokens // stream.page_tokens):
            page = pages.find(self._name(stream, sequence, (entry + 1) * stream.page_tokens))
            if page is None:
                break
            found.append(page)
        return found
