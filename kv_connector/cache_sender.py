"""Answers a fetch from the prefix cache, or from its tier in host memory."""

from msgspec.structs import replace

from engine.core.prefix_cache import PrefixCache
from kv_connector.context import WorkerContext
from kv_connector.kv_sender import GrantRefused, KVSender
from protocol.kv_transfer.handoff import TransferRequest, TransferResult
from protocol.kv_transfer.holder_pairing import HolderPairing
from protocol.layout import PageRows

# A fetch crosses in pieces of about this size, so that a handoff's writes can go between them.
PIECE_BYTES = 64 << 20
PIECES_IN_FLIGHT = 2


def start_cache_sender(
    context: WorkerContext, pairing: HolderPairing, request: TransferRequest
) -> "CacheSender":
    """Find a prefix by the hashes that the receiver named, and no other way."""
    refusal = "the prefix is no longer cached"
    for tier in context.engine.cache.tiers:
        if (pages := tier.resume_pages(request.block_hashes)) is not None:
            try:
                return CacheSender(context, pairing, request, tier, pages)
            except GrantRefused as error:  # A full pool still leaves the copy in host memory.
                refusal = str(error)
    raise GrantRefused(refusal)


class CacheSender(KVSender):
    """Writes a prefix's cached pages, straight from the tier that has them.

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
        tokens = len(request.block_hashes) * context.engine.cache.block
        super().__init__(context, pairing, request, tokens, tier)
        # Without a page to spare for each running sequence, a fetch could get one preempted.
        spare = 0 if self._from_host else len(context.engine.scheduler.running)
        # The whole prefix is held, so that its start is not evicted before the part that is sent.
        if not tier.hold(pages, spare):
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
        while self._may_send:
            self._write(self._next_piece())
        if self.stopped or self.error or self.writing:
            return None
        return self._result()

    @property
    def _may_send(self) -> bool:
        wanted = any(self._unsent) and not (self.stopped or self.error)
        return wanted and len(self._writes) < PIECES_IN_FLIGHT

    def _next_piece(self) -> list[list[PageRows]]:
        """Return the next unsent rows, in the pages of the tier that has them."""
        assert self._pages is not None
        cuts = next(self._context.engine.runner.layout.pieces(self._unsent, PIECE_BYTES))
        piece = []
        for own, unsent, cut in zip(self._pages, self._unsent, cuts, strict=True):
            first = len(own) - len(unsent)  # Both lists end with the prefix's last page.
            piece.append([replace(part, page=own[first + i]) for i, part in enumerate(unsent[cut])])
        return piece
