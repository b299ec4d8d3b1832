"""Fetches a draining worker's conversations into this worker's cache, when it is asked to."""

from dataclasses import dataclass

from engine.core.sequence import Sequence
from kv_connector.context import WorkerContext
from kv_connector.fetcher import Fetcher
from protocol.kv_transfer.adoption import Adopt, AdoptReply
from protocol.status import WorkerStatus
from transport.channel import Address

MAX_ADOPTIONS = 256  # There is at most one for each draining scheduler.
MAX_FETCHING = 4
# Drains may fill the free pages, and this share of the cached ones. The rest are likely to be
# more recent than what would take their place.
EVICTABLE_SHARE = 0.5


@dataclass(slots=True)
class _Adoption:
    """One Adopt, and the resume points that are left of it."""

    caller: Address
    message: Adopt
    points: list[int]
    waiting_since: float


class Adopter:
    """Answers each Adopt once its fetches have ended. It is the `FetchOwner` of those."""

    def __init__(self, context: WorkerContext, fetcher: Fetcher) -> None:
        self.accepting = True  # A worker that is draining itself takes nothing.
        self._context, self._fetcher, self._cache = context, fetcher, context.engine.cache
        self._waiting: list[_Adoption] = []
        self._fetching: dict[Sequence, _Adoption] = {}
        self._peers: set[str] = set()
        self._donors: set[str] = set()  # Until these have all left, they share `_room`.
        self._room = 0  # It is in tokens.

    def set_peers(self, peers: list[WorkerStatus]) -> None:
        self._peers = {peer.id for peer in peers}
        self._donors &= self._peers

    def handle(self, sender: Address, message: Adopt, now: float) -> None:
        under_way = [*self._waiting, *self._fetching.values()]
        if any(each.caller == sender for each in under_way):
            return
        if len(under_way) >= MAX_ADOPTIONS:
            self._context.channel.send(sender, AdoptReply(refusal="it is too busy", temporary=True))
        else:
            self._waiting.append(_Adoption(sender, message, message.points[:], now))

    def poll(self, now: float) -> None:
        waiting, self._waiting = self._waiting, []
        for adoption in waiting:
            if not (self.accepting and self._context.reuse.kv_fetch):
                self._reply(adoption, "it is draining, or does not fetch")
            elif now - adoption.waiting_since > self._context.reuse.fetch_timeout_s:
                self._reply(adoption, "it has no pages to spare")
            else:
                self._advance(adoption)

    def fetched(self, sequence: Sequence) -> int:
        adoption = self._fetching.pop(sequence)
        adoption.waiting_since = self._context.clock()
        self._waiting.append(adoption)
        tokens = self._cache.adopt(sequence)
        self._context.counters.adopted_tokens += tokens
        return tokens

    def fetch_failed(self, sequence: Sequence) -> None:
        self._cache.release(sequence)
        self._reply(self._fetching.pop(sequence), "a fetch failed", temporary=True)

    def _advance(self, adoption: _Adoption) -> None:
        """Begin the next fetch, or leave the adoption waiting, or end it."""
        cache, holder = self._cache, adoption.message.holder
        while adoption.points and not self._lacks(self._next_prefix(adoption)):
            del adoption.points[0]
        if not adoption.points:
            return self._reply(adoption)
        if holder not in self._peers or len(self._fetching) >= MAX_FETCHING:
            return self._waiting.append(adoption)
        if not self._donors:
            self._room = max(tier.room(EVICTABLE_SHARE) for tier in cache.tiers)
        self._donors.add(holder)
        hashes = self._next_prefix(adoption)
        new = (len(hashes) - max(tier.match(hashes).blocks for tier in cache.tiers)) * cache.block
        if new > self._room:
            return self._reply(adoption, "its cache is full")
        scheduler = self._context.engine.scheduler
        # Requests that wait for pages come first.
        starved = any(each.kv.pages_needed for each in scheduler.waiting[:1])
        spare = len(scheduler.running) + len(scheduler.receiving)
        if starved or (sequence := cache.reserve(hashes, spare)) is None:
            return self._waiting.append(adoption)
        del adoption.points[0]
        self._room -= new
        self._fetching[sequence] = adoption
        return self._fetcher.start(sequence, holder, self, self._context.clock())

    def _next_prefix(self, adoption: _Adoption) -> list[bytes]:
        return adoption.message.block_hashes[: adoption.points[0]]

    def _lacks(self, hashes: list[bytes]) -> bool:
        """Return whether a prefix is not cached here, although a prompt could go on from it."""
        fits = len(hashes) * self._cache.block < self._context.engine.runner.info.max_model_len
        return fits and self._cache.longest_hit(hashes) < len(hashes)

    def _reply(self, adoption: _Adoption, refusal: str = "", temporary: bool = False) -> None:
        reply = AdoptReply(refusal=refusal, temporary=temporary)
        self._context.channel.send(adoption.caller, reply)
