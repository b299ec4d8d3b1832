"""Copies the blocks of ended sequences to host memory, and back when a prompt needs them."""

import logging
from typing import NamedTuple

from engine.core.conversations import EndedSequence
from engine.core.host_cache import HostCache, Offload
from engine.core.scheduler import EngineOutput
from engine.core.sequence import Sequence, SequenceStatus
from hardware.pending import Pending
from kv_connector.context import WorkerContext
from protocol.kv_transfer import rank_ops
from protocol.kv_transfer.rank_ops import RankResult, first_error
from protocol.layout import PageRows

log = logging.getLogger(__name__)


class _Reload(NamedTuple):
    """One sequence's copy from the host. It holds the pages at both ends until it is over."""

    sequence: Sequence
    hashes: list[bytes]
    rows: list[list[PageRows]]
    held_on_host: list[list[int]]
    began_at: float


class Offloader:
    """Has every rank make the copies that the host cache and the scheduler decide on.

    The leader's copies wait for no step: a block is cached only after the step that filled it has
    been read, and a page is allocated only after every step that could touch it has ended. A
    follower's offload waits for its own newest step.
    """

    def __init__(self, context: WorkerContext, host: HostCache) -> None:
        self._context, self._host = context, host
        self._cache, self._scheduler = context.engine.cache, context.engine.scheduler
        self._offloads: dict[Pending[list[RankResult]], Offload] = {}
        self._reloads: dict[Pending[list[RankResult]], _Reload] = {}
        self._cache.end_watchers.append(self._offload)

    @property
    def copying(self) -> bool:
        return bool(self._offloads or self._reloads)

    def poll(self, now: float) -> None:
        for pending in list(self._offloads):
            if results := pending.poll():
                self._finish_offload(self._offloads.pop(pending), first_error(results))
        for pending in list(self._reloads):
            if results := pending.poll():
                self._finish_reload(self._reloads.pop(pending), first_error(results), now)

    def advance(self, output: EngineOutput, now: float) -> None:
        for sequence in output.reloading:
            self._reload(sequence, now)

    def _offload(self, sequence: EndedSequence) -> None:
        offload = self._host.begin_offload(sequence)
        if not offload.blocks:
            self._host.end_offload(offload, copied=True)  # This still counts as a use.
            return
        op = rank_ops.OffloadPages(rows=offload.rows, host_pages=offload.host_pages)
        self._offloads[self._context.rank_group.collective_rpc(op)] = offload

    def _finish_offload(self, offload: Offload, error: str) -> None:
        self._host.end_offload(offload, copied=not error)
        if error:
            log.warning("a copy to host memory failed: %s", error)
        else:
            self._context.counters.offloaded_bytes += self._bytes_of(offload.rows)

    def _reload(self, sequence: Sequence, now: float) -> None:
        hashes = self._cache.block_hashes(sequence, sequence.computed // self._cache.block)
        if (held := self._host.prefixes.resume_pages(hashes)) is None:
            self._scheduler.fetch_failed(sequence)  # An offload has just taken its room.
            return
        _, rows = self._cache.missing_rows(sequence)
        # Both lists of a KV group end with the prefix's last page.
        pages = [own[len(own) - len(parts) :] for own, parts in zip(held, rows, strict=True)]
        self._host.prefixes.hold(held)
        self._cache.hold_rows(rows)
        op = rank_ops.ReloadPages(rows=rows, host_pages=pages)
        pending = self._context.rank_group.collective_rpc(op)
        self._reloads[pending] = _Reload(sequence, hashes, rows, held, now)

    def _finish_reload(self, reload: _Reload, error: str, now: float) -> None:
        counters = self._context.counters
        wanted = reload.sequence.status is SequenceStatus.RECEIVING
        self._host.prefixes.release(reload.held_on_host)
        if error:
            log.warning("a reload failed, so its tokens are computed: %s", error)
            counters.reload_failures += 1
            self._host.forget(reload.hashes)
            if wanted:
                self._scheduler.fetch_failed(reload.sequence)
        elif wanted:
            counters.reloads += 1
            counters.reloaded_tokens += self._scheduler.fetched(reload.sequence)
            counters.reloaded_bytes += self._bytes_of(reload.rows)
            counters.reload_s += now - reload.began_at
        self._cache.release_rows(reload.rows)

    def _bytes_of(self, rows: list[list[PageRows]]) -> int:
        return self._context.engine.runner.layout.bytes_of(rows) * len(self._context.rank_group)
