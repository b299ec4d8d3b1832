"""Computes one granted prompt, and writes each step's rows as soon as that step is launched."""

import time
from bisect import bisect_right
from collections import defaultdict, deque

import numpy as np

from engine.core.sequence import Sequence, SequenceStatus
from hardware.pending import Pending
from prefill_worker.context import PrefillContext
from protocol.kv_transfer import handoff
from protocol.kv_transfer.handoff import TransferRequest, TransferResult
from protocol.kv_transfer.head_mapping import Route
from protocol.kv_transfer.rank_ops import RankResult, WritePages, first_error
from protocol.layout import PageRows, PoolLayout, prefix_block
from protocol.status import ModelInfo


def validate_grant(request: TransferRequest, model: ModelInfo, target: PoolLayout) -> str | None:
    """Return why a peer's grant cannot be met, or None if it can."""
    length = len(request.tokens)
    if not 2 <= length <= model.max_model_len:
        return f"{length} tokens are outside this worker's range of 2 to {model.max_model_len}"
    if max(request.tokens) >= model.vocab_size:
        return f"token id {max(request.tokens)} is outside the vocabulary"
    if len(request.targets) != len(target.kv_groups):
        return f"the grant names {len(request.targets)} KV groups, not {len(target.kv_groups)}"
    block = prefix_block(target.kv_groups)
    for group, total, rows in zip(target.kv_groups, target.pages, request.targets, strict=True):
        if rows.start % group.rows_per_page:
            return f"row {rows.start} does not begin a page of KV group {group.name}"
        if not rows.start <= rows.end == group.live_rows(length - 1).stop:
            return f"rows {rows.start} to {rows.end} are not the end of KV group {group.name}"
        needed = len(handoff.granted_entries(group, rows.start, length - 1, block))
        if len(set(rows.pages)) != needed or len(rows.pages) != needed:
            return f"KV group {group.name} needs {needed} distinct pages"
        if max(rows.pages, default=-1) >= total:
            return f"page {max(rows.pages)} is outside the {total} pages of KV group {group.name}"
    return None


def _end_row(part: PageRows) -> int:
    return part.first_row + part.rows


class KVSender:
    """One attempt: the sequence that computes its prompt, and its writes in flight."""

    def __init__(
        self, context: PrefillContext, request: TransferRequest, pairing: str, routes: list[Route]
    ) -> None:
        self.error = ""  # Once a write has failed, some of its bytes may land at any time.
        self._context, self._request = context, request
        self._pairing, self._routes = pairing, routes
        self._engine = engine = context.engine
        # Each write holds its rows, since the sequence may be preempted or ended meanwhile.
        self._writes: deque[tuple[list[list[PageRows]], Pending[list[RankResult]]]] = deque()
        # For each KV group, these granted rows are still to be sent. The pages are the receiver's.
        self._unsent: list[list[PageRows]] = []
        for group, target in zip(engine.cache.kv_groups, request.targets, strict=True):
            tokens, block = len(request.tokens) - 1, engine.cache.block
            entries = handoff.granted_entries(group, target.start, tokens, block)
            self._unsent.append(handoff.granted_rows(group, target, entries))
        self._written = [(rows.start, rows.start) for rows in request.targets]
        self._granted_at = time.monotonic()
        self._prefill_s: float | None = None
        # The checksums so far are indexed by rank, then by KV group.
        self._sums = [[b""] * len(request.targets) for _ in context.rank_group.members]
        self._sequence = Sequence(
            tokens=request.tokens,
            prompt_length=len(request.tokens),
            sampling=None,
            cache_salt=request.cache_salt,
            top_prompt_logprobs=request.top_prompt_logprobs,
        )
        engine.scheduler.add(self._sequence)

    @property
    def writing(self) -> bool:
        return bool(self._writes)

    @property
    def computed(self) -> bool:
        return self._sequence.status is SequenceStatus.PREFILLED

    @property
    def stopped(self) -> bool:
        return self._sequence.status is SequenceStatus.FINISHED

    def stop(self) -> None:
        self._engine.scheduler.end(self._sequence)

    def poll(self) -> TransferResult | None:
        """Write what is ready. Once everything is written, stop and return the result."""
        sequence, request, counters = self._sequence, self._request, self._context.counters
        if self.computed and self._prefill_s is None:
            self._prefill_s = time.monotonic() - self._granted_at
        if sequence.status in (SequenceStatus.RUNNING, SequenceStatus.PREFILLED) and not self.error:
            self._write_ready_rows()
        while self._writes and (results := self._writes[0][1].poll()):
            self._finish_write(self._writes.popleft()[0], results)
        if not self.computed or self._writes or self.error:
            return None
        self.stop()
        counters.prompt_tokens += len(request.tokens)
        counters.cached_tokens += sequence.cached_tokens
        wants_logprobs = request.top_prompt_logprobs is not None
        return TransferResult(
            written=self._written,
            checksums=self._checksums() if request.checksums else None,
            cached_tokens=sequence.cached_tokens,
            prefill_s=self._prefill_s or 0.0,
            prompt_logprobs=sequence.prompt_logprobs if wants_logprobs else None,
        )

    def _write_ready_rows(self) -> None:
        sequence, cache = self._sequence, self._engine.cache
        rows: list[list[PageRows]] = []
        target_pages: list[list[int]] = []
        for index, (group, unsent) in enumerate(zip(cache.kv_groups, self._unsent, strict=True)):
            # A page waits until all its granted rows are computed, because it has one checksum.
            ready = bisect_right(unsent, sequence.computed // group.tokens_per_row, key=_end_row)
            rows.append(cache.locate_rows(sequence, index, unsent[:ready]))
            target_pages.append([part.page for part in unsent[:ready]])
            del unsent[:ready]
        if not any(rows):
            return
        step, checksums = self._engine.newest_step, self._request.checksums
        op = WritePages(self._pairing, rows, target_pages, checksums)
        cache.hold_rows(rows)
        pending = self._context.rank_group.collective_rpc(op, step.event if step else None)
        self._writes.append((rows, pending))

    def _finish_write(self, rows: list[list[PageRows]], results: list[RankResult]) -> None:
        """Record a write whose pages no rank reads any more, whether or not it succeeded."""
        self.error = self.error or first_error(results)
        for index, parts in enumerate(rows):
            if parts:
                self._written[index] = self._written[index][0], _end_row(parts[-1])
        for sums, result in zip(self._sums, results, strict=True):
            for index, more in enumerate(result.data):
                sums[index] += more
            for backend, size, seconds in result.writes:
                self._context.counters.count_write(backend, size, seconds)
        self._engine.cache.release_rows(rows)

    def _checksums(self) -> list[bytes]:
        """Reassemble our ranks' sums into what each target rank must find in each KV group."""
        kv_groups = self._engine.cache.kv_groups
        pieces: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)
        for route in self._routes:
            for index, (first, _, length) in enumerate(route.heads):
                sums = np.frombuffer(self._sums[route.source][index], np.uint64)
                by_page = sums.reshape(-1, kv_groups[index].heads)
                pieces[route.target, index].append(by_page[:, first : first + length])
        return [np.hstack(heads).tobytes() for heads in pieces.values()]
