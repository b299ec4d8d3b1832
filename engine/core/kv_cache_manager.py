"""Gives sequences their pages in every KV group, and finds prefixes that are already there.

One rule keeps pages safe: none is reused while a step or a transfer can still touch it. A
transfer takes references of its own. For steps, each release is deferred until every step that was
launched before it has ended.
"""

import math
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, takewhile

from msgspec.structs import replace

from engine.core.conversations import EndedSequence, RecentConversations
from engine.core.host_cache import HostCache
from engine.core.page_pool import PagePool, Pages
from engine.core.prefix_cache import Blocks, CachedBlocks, PrefixCache
from engine.core.retention import ResumePoints
from engine.core.scheduler_output import PageCopy, TableWrite
from engine.core.sequence import PageTable, Sequence
from protocol.kv_transfer.handoff import TargetRows, granted_entries, granted_rows
from protocol.layout import PageRows, PoolLayout, prefix_block, prefix_rule
from protocol.prefix import Match, PrefixHashes
from protocol.status import PageCounts

NOT_HELD = -1
UNKNOWN_TOKEN = array("I", [0xFFFFFFFF])


class KVCacheManager:
    """Keeps the page tables of a scheduler's sequences, from their admission to their release."""

    def __init__(self, layout: PoolLayout, prefix_caching: bool = True) -> None:
        self.kv_groups = layout.kv_groups
        self.prefixes = PrefixCache(layout)
        self.host: HostCache | None = None  # It is set if there is a tier in host memory.
        self.conversations = RecentConversations()
        # These hear of each sequence that ends, while it still holds its pages.
        self.end_watchers: list[Callable[[EndedSequence], None]] = [self.conversations.add]
        self.pages = self.prefixes.pools
        self.block = prefix_block(layout.kv_groups)
        # A page can fill up, or a window slide, only at a multiple of this many tokens.
        self.page_edge = math.gcd(*(group.page_tokens for group in layout.kv_groups))
        self._prefix_caching = prefix_caching
        self._rule = prefix_rule(layout.kv_groups)
        self._resume_points: ResumePoints | None = None
        if self._rule.window_blocks:
            self._resume_points = ResumePoints(layout.kv_groups, self.prefixes.windows)
        # For each step in flight, these are the pages to release once it has ended.
        self._deferred: deque[list[tuple[PagePool, Pages]]] = deque()

    @property
    def tiers(self) -> list[PrefixCache]:
        return [self.prefixes, self.host.prefixes] if self.host else [self.prefixes]

    def counts(self) -> PageCounts:
        counts = [pages.counts() for pages in self.pages]
        return PageCounts(
            total=sum(count.total for count in counts),
            free=sum(count.free for count in counts),
            cached=sum(count.cached for count in counts),
            held=sum(count.held for count in counts),
        )

    def begin_step(self) -> None:
        self._deferred.append([])

    def cancel_step(self) -> None:
        """Undo `begin_step`, because that step has nothing to compute."""
        for pages, released in self._deferred.pop():
            self._release(pages, released)

    def end_step(self) -> None:
        for pages, released in self._deferred.popleft():
            pages.release(released)

    @property
    def releasing(self) -> bool:
        """Whether a KV group that has run out gets pages back as steps and offloads end."""
        return any(not pages.available for pages, _ in self._coming_releases())

    def find_cached_prefix(self, sequence: Sequence) -> Match:
        """Match all of a sequence's tokens but the last, which must be computed to sample from."""
        if not self._prefix_caching:
            return Match(0, 0)
        blocks = (len(sequence.tokens) - 1) // self.block
        match = self.prefixes.match(self.block_hashes(sequence, blocks))
        return match if sequence.top_prompt_logprobs is None else match._replace(hit=0)

    def find_offloaded_prefix(self, sequence: Sequence) -> int:
        """Return the tokens after which a sequence could resume from host memory."""
        if self.host is None or sequence.top_prompt_logprobs is not None:
            return 0
        hashes = self.block_hashes(sequence, (len(sequence.tokens) - 1) // self.block)
        return self.host.prefixes.match(hashes).hit * self.block

    def longest_hit(self, hashes: list[bytes]) -> int:
        """Return the blocks after which either tier could resume."""
        return max(tier.match(hashes).hit for tier in self.tiers)

    def block_hashes(self, sequence: Sequence, blocks: int) -> list[bytes]:
        return self._hashes(sequence, blocks)[:blocks]

    def has_room(self, pages_needed: list[int], spare: int) -> bool:
        pools = zip(pages_needed, self.pages, strict=True)
        return all(needed + spare <= pages.available for needed, pages in pools)

    def shortfall(self, pages_needed: list[int], spare: int) -> list[int]:
        """Count the pages that each KV group will still lack once steps and offloads end."""
        pools = zip(pages_needed, self.pages, strict=True)
        lacking = {pages: needed + spare - pages.available for needed, pages in pools}
        drops = {pages: Counter[int]() for pages in self.pages}
        for pages, released in self._coming_releases():
            drops[pages].update(released)
        for pages, counts in drops.items():
            lacking[pages] -= sum(pages.ref_count(page) == count for page, count in counts.items())
        return list(lacking.values())

    def count_unshared(self, sequence: Sequence) -> list[int]:
        """Count the pages that releasing a sequence would free in each KV group."""
        tables = zip(self.pages, sequence.kv.tables, strict=True)
        return [pages.count(table.held, references=1) for pages, table in tables]

    def allocate(self, sequence: Sequence, match: Match, resume_at: int, spare: int) -> bool:
        """Give a sequence pages for its known tokens, if that leaves `spare` in each KV group.

        It will compute from `resume_at` on. Of the rows that it needs there, each group takes what
        is cached, and a peer must fill the rest. A sliding window gets no pages for later tokens,
        since `extend` adds those as it slides.
        """
        plans, pages_needed = [], []
        for index, (group, pages) in enumerate(zip(self.kv_groups, self.pages, strict=True)):
            reach = sequence.target_length if group.keep_tokens is None else resume_at
            # The window has left these pages, but the last resume point needs them.
            behind = group.resume_pages(resume_at, self.block)
            live = range(group.first_live_page(resume_at), group.pages_for(reach))
            found = self._cached_pages(index, sequence, match, resume_at)
            plans.append((behind, live, found))
            pages_needed.append(
                len(behind) + len(live) - len(found) + pages.count(found, references=0)
            )
        if not self.has_room(pages_needed, spare):
            sequence.kv.pages_needed = pages_needed
            return False
        sequence.kv.pages_needed = None
        # An eviction takes a block from several KV groups, so all hits are held before the first.
        for pages, (_, _, found) in zip(self.pages, plans, strict=True):
            pages.add_refs(found)
        for group, pages, (behind, live, found) in zip(
            self.kv_groups, self.pages, plans, strict=True
        ):
            owned = array("i", found + pages.allocate(len(behind) + len(live) - len(found)))
            entries = array("i", [NOT_HELD]) * live.start + owned[len(behind) :]
            entries[behind.start : behind.start + len(behind)] = owned[: len(behind)]
            beyond = len(found) - len(behind)
            first_missing = behind[len(found)] if beyond < 0 else live.start + beyond
            if sequence.sampling is None:  # A peer may ask for the last resume point.
                behind = group.resume_pages(sequence.target_length, self.block)
            sequence.kv.tables.append(PageTable(entries, live.start, first_missing, pinned=behind))
        sequence.kv.matched_blocks, sequence.kv.cached_blocks = match
        self._value_resume_points(sequence, range(max(1, match.hit), match.hit + 1))
        return True

    def reserve(self, hashes: list[bytes], spare: int) -> Sequence | None:
        """Find pages for a prefix that no request has asked for, which a peer is to fill.

        The sequence only holds them, and must not reach a scheduler: its tokens are unknown. It
        ends in `adopt` or `release`.
        """
        tokens = len(hashes) * self.block
        sequence = Sequence(UNKNOWN_TOKEN * (tokens + 1), tokens + 1, None, computed=tokens)
        sequence.kv.hashes = PrefixHashes.of(self.block, hashes)
        allocated = self.allocate(sequence, self.prefixes.match(hashes), tokens, spare)
        return sequence if allocated else None

    def adopt(self, reserved: Sequence) -> int:
        """Cache a reserved prefix whose pages have been verified. Return the tokens gained."""
        gained = reserved.computed - reserved.kv.matched_blocks * self.block
        self.mark_computed(reserved, reserved.computed)
        self.announce_end(reserved)
        self.release(reserved)
        return gained

    def extend(self, sequence: Sequence, tokens: int, copies: list[PageCopy]) -> bool:
        """Add pages for up to `tokens` tokens. Return False, and change nothing, if none fits."""
        parts = list(zip(self.kv_groups, self.pages, sequence.kv.tables, strict=True))
        for group, pages, table in parts:
            table.forked = table.forked and pages.ref_count(table.pages[-1]) > 1
            room = len(table.pages) - table.forked + pages.available
            tokens = min(tokens, room * group.page_tokens)
        if tokens <= sequence.computed:
            return False
        for index, (group, pages, table) in enumerate(parts):
            if table.forked:
                shared = table.pages.pop()
                table.pages.extend(pages.allocate(1))
                table.forked = False
                copies.append(PageCopy(index, shared, table.pages[-1]))
                self._release(pages, [shared])
            table.pages.extend(pages.allocate(max(0, group.pages_for(tokens) - len(table.pages))))
        sequence.kv.capacity = min(
            len(table.pages) * group.page_tokens for group, _, table in parts
        )
        return True

    def mark_computed(self, sequence: Sequence, tokens: int) -> None:
        """The first `tokens` tokens are in the pool: cache full blocks, and slide the windows."""
        if self._prefix_caching and tokens // self.block > sequence.kv.cached_blocks:
            self._cache_blocks(sequence, tokens // self.block)
        for group, pages, table in zip(self.kv_groups, self.pages, sequence.kv.tables, strict=True):
            first = group.first_live_page(tokens)
            if table.pinned and sequence.sampling is not None:
                self._release(pages, table.pages[table.pinned.start : table.pinned.stop].tolist())
                table.pinned = range(0)
            if first > table.first:
                passed = [entry for entry in range(table.first, first) if entry not in table.pinned]
                self._release(pages, [table.pages[entry] for entry in passed])
                table.first = first

    def take_table_writes(self, sequence: Sequence, req_index: int) -> Iterator[TableWrite]:
        """Yield the entries of a sequence's page tables that the runner does not have yet."""
        for index, table in enumerate(sequence.kv.tables):
            if (first := max(table.first, table.uploaded)) < len(table.pages):
                table.uploaded = len(table.pages)
                yield TableWrite(index, req_index, first, table.pages[first:].tolist())

    def forget_uploads(self, sequence: Sequence) -> None:
        """Note that the runner no longer has a sequence's page tables."""
        sequence.kv.capacity = 0
        for table in sequence.kv.tables:
            table.uploaded = 0

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Let a choice share its prompt's pages. It copies the last one before it writes there."""
        for group, pages, table in zip(self.kv_groups, self.pages, parent.kv.tables, strict=True):
            entries = table.pages[: group.pages_for(parent.computed)]
            pages.add_refs(entries[table.first :])
            partial = parent.computed % group.page_tokens != 0
            child.kv.tables.append(PageTable(entries, table.first, forked=partial))
        child.kv.hashes = parent.kv.hashes and parent.kv.hashes.fork()
        child.kv.cached_blocks = parent.kv.cached_blocks

    def announce_end(self, sequence: Sequence) -> None:
        kv = sequence.kv
        if kv.tables and kv.cached_blocks:
            hashes = self.block_hashes(sequence, kv.cached_blocks)
            ended = EndedSequence(hashes, kv.matched_blocks, self._prompt_end(sequence))
            for watcher in self.end_watchers:
                watcher(ended)

    def release(self, sequence: Sequence) -> None:
        for pages, table in zip(self.pages, sequence.kv.tables, strict=False):
            self._release(pages, table.held)
        sequence.kv.tables = []
        sequence.kv.capacity = 0

    def missing_rows(self, sequence: Sequence) -> tuple[list[TargetRows], list[list[PageRows]]]:
        """Return what a peer must fill in each KV group: as a grant names it, and page by page."""
        targets, rows, tokens = [], [], sequence.computed
        for group, table in zip(self.kv_groups, sequence.kv.tables, strict=True):
            start, end = table.found * group.rows_per_page, group.live_rows(tokens).stop
            entries = granted_entries(group, start, tokens, self.block)
            targets.append(TargetRows(start, end, [table.pages[entry] for entry in entries]))
            rows.append(granted_rows(group, targets[-1], entries))
        return targets, rows

    def locate_rows(self, sequence: Sequence, group: int, rows: list[PageRows]) -> list[PageRows]:
        """Find rows that a peer has named by its own pages in this sequence's pages."""
        pages, size = sequence.kv.tables[group].pages, self.kv_groups[group].rows_per_page
        return [replace(part, page=pages[part.first_row // size]) for part in rows]

    def hold_rows(self, rows: Iterable[list[PageRows]]) -> None:
        """Keep the pages of a transfer, which may outlive its sequence. `rows` is by KV group."""
        self.prefixes.hold_rows(rows)

    def release_rows(self, rows: Iterable[list[PageRows]]) -> None:
        # This needs no deferring: the sequence's own references protect the steps in flight.
        self.prefixes.release_rows(rows)

    def _coming_releases(self) -> Iterator[tuple[PagePool, Iterable[int]]]:
        """Yield the references that end with no peer's help, and so are worth waiting for."""
        yield from chain.from_iterable(self._deferred)
        for offload in self.host.offloads if self.host else ():
            for pages, rows in zip(self.pages, offload.rows, strict=True):
                if rows:
                    yield pages, (part.page for part in rows)

    def _release(self, pages: PagePool, released: Pages) -> None:
        if self._deferred:
            self._deferred[-1].append((pages, released))
        else:
            pages.release(released)

    def _hashes(self, sequence: Sequence, blocks: int) -> list[bytes]:
        """Return the sequence's block hashes, of which there are at least `blocks`."""
        if sequence.kv.hashes is None:
            sequence.kv.hashes = PrefixHashes(self.block, sequence.cache_salt, self._rule.lookahead)
        sequence.kv.hashes.extend(sequence.tokens, blocks * self.block)
        return sequence.kv.hashes.digests

    def _cached_pages(self, index: int, sequence: Sequence, match: Match, tokens: int) -> list[int]:
        """Return a KV group's cached pages for resuming after `tokens`, up to the first missing."""
        if not self._prefix_caching:
            return []
        group, point = self.kv_groups[index], tokens // self.block
        hashes = self._hashes(sequence, point)
        if group.keep_tokens is None:
            return self.prefixes.full.pages(index, hashes[: min(point, match.blocks)])
        windows, first = self.prefixes.windows, group.first_live_page(point * self.block)
        first_block, offset = divmod(first, self.block // group.page_tokens)
        uncached = self.block // group.page_tokens - group.cached_pages_per_block(self.block)
        cached = takewhile(windows.pages_of.__contains__, hashes[first_block:point])
        return windows.pages(index, cached)[max(0, offset - uncached) :]

    def _cache_blocks(self, sequence: Sequence, blocks: int) -> None:
        full, windows = self.prefixes.full, self.prefixes.windows
        hashes, first = self._hashes(sequence, blocks), sequence.kv.cached_blocks
        if sequence.kv.matched_blocks >= first:  # Others may have cached more of it meanwhile.
            since = takewhile(full.pages_of.__contains__, hashes[sequence.kv.matched_blocks :])
            sequence.kv.matched_blocks += len(list(since))
        for part in full, windows:
            if held := self._held_blocks(part, sequence, hashes, range(first, blocks)):
                part.store(held, replace_unused=part is full)
        sequence.kv.cached_blocks = blocks
        self._value_resume_points(sequence, range(first + 1, blocks + 1))

    def _held_blocks(
        self, part: CachedBlocks, sequence: Sequence, hashes: list[bytes], blocks: range
    ) -> Blocks:
        """Return those of these blocks of which a sequence holds one whole part."""
        held: Iterable[int] = blocks
        columns: list[Pages] = []  # Each has the page at one place in every block.
        for index, place in part.slices.items():
            table = sequence.kv.tables[index]
            stride = self.block // self.kv_groups[index].page_tokens
            uncached = stride - (place.stop - place.start)
            if table.first > blocks.start * stride:
                held = [block for block in held if table.holds(block * stride + uncached)]
            entries = table.pages[blocks.start * stride : blocks.stop * stride]
            columns += (entries[offset::stride] for offset in range(uncached, stride))
        pages = list(zip(*columns, strict=True))
        return {hashes[block]: pages[block - blocks.start] for block in held} if columns else {}

    def _prompt_end(self, sequence: Sequence) -> int:
        return (sequence.prompt_length - 1) // self.block

    def _value_resume_points(self, sequence: Sequence, points: range) -> None:
        if self._resume_points and sequence.kv.hashes:
            hashes = sequence.kv.hashes.digests
            prompt_end = self._prompt_end(sequence)
            for point in points:
                self._resume_points.reached(hashes, point, sequence.kv.matched_blocks, prompt_end)
