"""Tells routers which blocks are cached here, so that they can send like prompts after them."""

from engine.core.prefix_cache import PrefixCache
from protocol.prefix import short_hash
from protocol.requests import CacheEvents


class KVEventPublisher:
    """Gathers the prefix cache's changes between two messages."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._blocks: dict[bytes, bool] = {}
        self._windows: dict[bytes, bool] = {}
        cache.full.watchers.append(self._blocks.__setitem__)
        cache.windows.watchers.append(self._windows.__setitem__)

    def everything(self) -> CacheEvents:
        return CacheEvents(
            reset=True,
            stored=list(map(short_hash, self._cache.full.pages_of)),
            stored_windows=list(map(short_hash, self._cache.windows.pages_of)),
        )

    def news(self) -> CacheEvents | None:
        if not (self._blocks or self._windows):
            return None
        news = CacheEvents(
            evicted=_changed(self._blocks, False),
            stored=_changed(self._blocks, True),
            evicted_windows=_changed(self._windows, False),
            stored_windows=_changed(self._windows, True),
        )
        self._blocks.clear()
        self._windows.clear()
        return news


def _changed(changes: dict[bytes, bool], to: bool) -> list[int]:
    return [short_hash(block_hash) for block_hash, stored in changes.items() if stored is to]
