"""Answers a fetch from the prefix cache, or from its tier in host memory."""

import logging
from typing import NamedTuple

from engine.core.host_cache import HostCache
from engine.core.prefix_cache import PrefixCache
from hardware.pending import Pending
from kv_connector.context import WorkerContext
from kv_connector.kv_sender import GrantRefused, KVSender
from protocol.kv_transfer.handoff import TransferRequest, TransferResult
from protocol.kv_transfer.holder_pairing import HolderPairing
from protocol.kv_transfer.rank_ops import RankResult, ReloadPages, first_error
from protocol.layout import PageRows

log = logging.getLogger(__name__)

# A fetch crosses in pieces of about this size, so that a handoff's writes can go between them.
PIECE_BYTES = 64 << 20
PIECES_IN_FLIGHT = 2


def start_cache_sender(
    context: WorkerContext, pairing: HolderPairing, request: TransferRequest
) -> "CacheSender":
    """Find a prefix by the hashes that the receiver named, and no other way."""
    cache, hashes = context.engine.cache, request.block_hashes
    if (pages := cache.prefixes.resume_pages(hashes)) is not None:
        return CacheSender(context, pairing, request, cache.prefixes, pages)
    if cache.host and (pages := cache.host.prefixes.resume_pages(hashes)) is not None:
        return HostSender(context, pairing, request, cache.host, pages)
    raise GrantRefused("the prefix is no longer cached")


class CacheSender(KVSender):
    """Writes a prefix's cached pages.

    Its writes wait for no step. A block is cached only after the step that filled it has been
    read, and no later step writes to it.
    """

    def __init__(
        self,
        context: WorkerContext,
        pairing: HolderPairing,
        request: TransferRequest,
        tier: PrefixCache,
        pages: list[list[int]],
    ) -> None:
        self._cache, self._tier = context.engine.cache, tier
        super().__init__(context, pairing, request, len(request.block_hashes) * self._cache.block)
        # The whole prefix is held, so that its start is not evicted before the part that is sent.
        if not tier.hold(pages, self._spare if tier is self._cache.prefixes else 0):
            raise GrantRefused("its pool is too full")
        self._pages: list[list[int]] | None = pages

    @property
    def stopped(self) -> bool:
        return self._pages is None

    def stop(self) -> None:
        if self._pages is not None:
            self._tier.release(self._pages)
            self._pages = None

    def poll(self) -> TransferResult | None:
        self._finish_writes()
        self._send_more()
        if self.stopped or self.error or self.writing:
            return None
        self.stop()
        return self._result()

    @property
    def _spare(self) -> int:
        """Without a page to spare for each running sequence, a fetch could get one preempted."""
        return len(self._context.engine.scheduler.running)

    @property
    def _may_send(self) -> bool:
        wanted = any(self._unsent) and not (self.stopped or self.error)
        return wanted and len(self._writes) < PIECES_IN_FLIGHT

    def _send_more(self) -> None:
        while self._may_send:
            self._write(self._next_piece())

    def _next_piece(self) -> list[list[PageRows]]:
        """Return the next unsent rows, in the pages of the tier that has them."""
        assert self._pages is not None
        piece, room = [], PIECE_BYTES
        groups = zip(self._cache.kv_groups, self._pages, self._unsent, strict=True)
        for group, own, unsent in groups:
            parts = unsent[: max(0, -(-room // group.page_bytes))]
            room -= len(parts) * group.page_bytes
            first = len(own) - len(unsent)  # Both lists end with the prefix's last page.
            piece.append([part._replace(page=own[first + i]) for i, part in enumerate(parts)])
        return piece


class _Staged(NamedTuple):
    """A piece on its way from the host into the pool. It holds the pages at both ends."""

    reload: ReloadPages
    pending: Pending[list[RankResult]]


class HostSender(CacheSender):
    """Reloads each piece into spare pages of the pool, where it is verified, and writes it on.

    So the transports read only the pool, and a long prefix needs room there for two pieces.
    """

    def __init__(
        self,
        context: WorkerContext,
        pairing: HolderPairing,
        request: TransferRequest,
        host: HostCache,
        pages: list[list[int]],
    ) -> None:
        super().__init__(context, pairing, request, host.prefixes, pages)
        self._host = host
        self._staged: _Staged | None = None

    @property
    def writing(self) -> bool:
        return self._staged is not None or super().writing

    def _send_more(self) -> None:
        if self._staged and (results := self._staged.pending.poll()):
            reload, self._staged = self._staged.reload, None
            self._write_reloaded(reload, first_error(results))
        if self._may_send and not self._staged:
            self._stage()

    def _stage(self) -> None:
        rows, host_pages = [], []
        for pool, parts in zip(self._cache.pages, self._next_piece(), strict=True):
            pages = pool.allocate(max(0, min(len(parts), pool.available - self._spare)))
            rows.append([parts[i]._replace(page=page) for i, page in enumerate(pages)])
            host_pages.append([part.page for part in parts[: len(pages)]])
        if any(rows):
            self._tier.hold(host_pages)
            reload = ReloadPages(rows=rows, host_pages=host_pages)
            self._staged = _Staged(reload, self._context.rank_group.collective_rpc(reload))
        elif not self._writes:
            self.stop()  # The pool is full, and the receiver had better compute than wait.

    def _write_reloaded(self, reload: ReloadPages, error: str) -> None:
        self._tier.release(reload.host_pages)
        if error:
            log.warning("a reload for another worker failed: %s", error)
            self._context.counters.reload_failures += 1
            self.stop()
            self._host.forget(self._request.block_hashes)
        elif not (self.stopped or self.error):
            self._write(reload.rows)
        self._cache.release_rows(reload.rows)
