"""Answers a fetch from the prefix cache."""

from kv_connector.context import WorkerContext
from kv_connector.kv_sender import GrantRefused, KVSender
from protocol.kv_transfer.handoff import TransferRequest, TransferResult
from protocol.kv_transfer.holder_pairing import HolderPairing
from protocol.layout import PageRows

# A fetch crosses in pieces of about this size, so that a handoff's writes can go between them.
PIECE_BYTES = 64 << 20
PIECES_IN_FLIGHT = 2


class CacheSender(KVSender):
    """Writes cached pages, which it finds by the hashes that the receiver named and no other way.

    Its writes wait for no step. A block is cached only after the step that filled it has been
    read, and no later step writes to it.
    """

    def __init__(
        self, context: WorkerContext, pairing: HolderPairing, request: TransferRequest
    ) -> None:
        self._cache = cache = context.engine.cache
        super().__init__(context, pairing, request, len(request.block_hashes) * cache.block)
        pages = cache.prefixes.resume_pages(request.block_hashes)
        if pages is None:
            raise GrantRefused("the prefix is no longer cached")
        # Without a page to spare for each running sequence, the fetch could get one preempted.
        if not cache.hold_cached(pages, spare=len(context.engine.scheduler.running)):
            raise GrantRefused("its pool is too full")
        # The whole prefix is held, so that its start is not evicted before the part that is sent.
        self._pages: list[list[int]] | None = pages

    @property
    def stopped(self) -> bool:
        return self._pages is None

    def stop(self) -> None:
        if self._pages is not None:
            self._cache.release_cached(self._pages)
            self._pages = None

    def poll(self) -> TransferResult | None:
        self._finish_writes()
        if self._pages is None or self.error:
            return None
        while any(self._unsent) and len(self._writes) < PIECES_IN_FLIGHT:
            self._write(self._next_piece(self._pages))
        if self._writes:
            return None
        self.stop()
        return self._result()

    def _next_piece(self, pages: list[list[int]]) -> list[list[PageRows]]:
        piece, room = [], PIECE_BYTES
        for group, own, unsent in zip(self._cache.kv_groups, pages, self._unsent, strict=True):
            parts = unsent[: max(0, -(-room // group.page_bytes))]
            room -= len(parts) * group.page_bytes
            first = len(own) - len(unsent)  # Both lists end with the prefix's last page.
            piece.append([part._replace(page=own[first + i]) for i, part in enumerate(parts)])
        return piece
