"""One granted prompt: its rows go out as soon as the step that computes them is launched."""

import time
from bisect import bisect_right
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from engine.core.sequence import Sequence, SequenceStatus
from engine.engine import Engine
from protocol.kv_transfer.handoff import (
    TransferRequest,
    TransferResult,
    granted_entries,
    granted_rows,
)
from protocol.kv_transfer.head_mapping import Route
from protocol.kv_transfer.rank_ops import Ship
from protocol.layout import PageRows, PoolLayout, prefix_block
from protocol.status import ModelInfo, WorkerCounters
from transport.ranks.rank_group import Errand, RankGroup, first_error


@dataclass(slots=True)
class _Shipment:
    rows: list[list[PageRows]]  # held, since the sequence may be preempted or ended meanwhile
    errand: Errand


def find_fault(order: TransferRequest, model: ModelInfo, target: PoolLayout) -> str | None:
    length = len(order.tokens)
    if not 2 <= length <= model.max_model_len:
        return f"{length} tokens are outside this worker's range of 2 to {model.max_model_len}"
    if max(order.tokens) >= model.vocab_size:
        return f"token id {max(order.tokens)} is outside the vocabulary"
    if len(order.targets) != len(target.kv_groups):
        return f"the grant names {len(order.targets)} KV groups, not {len(target.kv_groups)}"
    block = prefix_block(target.kv_groups)
    for kv_group, total, rows in zip(target.kv_groups, target.pages, order.targets, strict=True):
        if rows.start % kv_group.rows_per_page:
            return f"row {rows.start} does not begin a page of KV group {kv_group.name}"
        if not rows.start <= rows.end == kv_group.live_rows(length - 1).stop:
            return f"rows {rows.start} to {rows.end} are not the end of KV group {kv_group.name}"
        needed = len(granted_entries(kv_group, rows.start, length - 1, block))
        if len(set(rows.pages)) != needed or len(rows.pages) != needed:
            return f"KV group {kv_group.name} needs {needed} distinct pages"
        if max(rows.pages, default=-1) >= total:
            return (
                f"page {max(rows.pages)} is outside the {total} pages of KV group {kv_group.name}"
            )
    return None


def _end_row(part: PageRows) -> int:
    return part.first_row + part.rows


class KVSender:
    def __init__(
        self,
        order: TransferRequest,
        pairing: str,
        routes: list[Route],
        engine: Engine,
        rank_group: RankGroup,
        counters: WorkerCounters,
    ) -> None:
        self.error = ""  # then some of its writes may still land
        self._order = order
        self._engine = engine
        self._pairing = pairing
        self._routes = routes
        self._rank_group = rank_group
        self._counters = counters
        self._shipments: deque[_Shipment] = deque()
        # For each KV group, the granted rows that are still to be sent, in the receiver's pages.
        self._unsent: list[list[PageRows]] = []
        for kv_group, target in zip(engine.cache.kv_groups, order.targets, strict=True):
            tokens, block = len(order.tokens) - 1, engine.cache.block
            entries = granted_entries(kv_group, target.start, tokens, block)
            self._unsent.append(granted_rows(kv_group, target, entries))
        self._written = [rows.start for rows in order.targets]
        self._granted_at = time.monotonic()
        self._prefill_s: float | None = None
        self._sums = [
            [b""] * len(order.targets) for _ in rank_group.members
        ]  # by rank and KV group
        self._sequence = Sequence(
            tokens=order.tokens,
            prompt_length=len(order.tokens),
            sampling=None,
            cache_salt=order.cache_salt,
            top_prompt_logprobs=order.top_prompt_logprobs,
        )
        engine.scheduler.add(self._sequence)

    @property
    def writing(self) -> bool:
        return bool(self._shipments)

    @property
    def computed(self) -> bool:
        return self._sequence.status is SequenceStatus.PREFILLED

    @property
    def stopped(self) -> bool:
        return self._sequence.status is SequenceStatus.FINISHED

    def stop(self) -> None:
        self._engine.scheduler.end(self._sequence)

    def poll(self) -> TransferResult | None:
        """Gives the receipt, and stops, once everything is written."""
        sequence = self._sequence
        if self.computed and self._prefill_s is None:
            self._prefill_s = time.monotonic() - self._granted_at
        if sequence.status in (SequenceStatus.RUNNING, SequenceStatus.PREFILLED) and not self.error:
            self._ship()
        while self._shipments and self._has_arrived(self._shipments[0]):
            self._engine.cache.release_rows(self._shipments.popleft().rows)
        if not self.computed or self._shipments or self.error:
            return None
        self.stop()
        order = self._order
        self._counters.prompt_tokens += len(order.tokens)
        self._counters.cached_tokens += sequence.cached_tokens
        return TransferResult(
            written=[
                (rows.start, end) for rows, end in zip(order.targets, self._written, strict=True)
            ],
            checksums=self._checksums() if order.checksums else None,
            cached_tokens=sequence.cached_tokens,
            prefill_s=self._prefill_s or 0.0,
            prompt_logprobs=None if order.top_prompt_logprobs is None else sequence.prompt_logprobs,
        )

    def _ship(self) -> None:
        sequence = self._sequence
        rows: list[list[PageRows]] = []
        target_pages: list[list[int]] = []
        cache = self._engine.cache
        for index, (group, unsent) in enumerate(zip(cache.kv_groups, self._unsent, strict=True)):
            # A page goes in one piece, under one checksum.
            ready = bisect_right(unsent, sequence.computed // group.tokens_per_row, key=_end_row)
            rows.append(cache.locate_rows(sequence, index, unsent[:ready]))
            target_pages.append([part.page for part in unsent[:ready]])
            del unsent[:ready]
        if not any(rows):
            return
        step, checksums = self._engine.newest_step, self._order.checksums
        ship = Ship(
            pairing=self._pairing, rows=rows, target_pages=target_pages, checksums=checksums
        )
        self._engine.cache.hold_rows(rows)
        self._shipments.append(
            _Shipment(rows, self._rank_group.ask(ship, step.event if step else None))
        )

    def _has_arrived(self, shipment: _Shipment) -> bool:
        """Whether no rank reads its pages any more."""
        if not (results := shipment.errand.poll()):
            return False
        self.error = self.error or first_error(results)
        for index, parts in enumerate(shipment.rows):
            self._written[index] = _end_row(parts[-1]) if parts else self._written[index]
        for sums, done in zip(self._sums, results, strict=True):
            for index, more in enumerate(done.data):
                sums[index] += more
            for backend, size, seconds in done.writes:
                self._counters.count_write(backend, size, seconds)
        return True

    def _checksums(self) -> list[bytes]:
        """What each target rank must find in each KV group, put together from its sources' sums."""
        kv_groups = self._engine.cache.kv_groups
        pieces: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)
        for route in self._routes:
            for index, (first, _, length) in enumerate(route.heads):
                sums = np.frombuffer(self._sums[route.source][index], np.uint64)
                by_page = sums.reshape(-1, kv_groups[index].heads)
                pieces[route.target, index].append(by_page[:, first : first + length])
        return [np.hstack(heads).tobytes() for heads in pieces.values()]
