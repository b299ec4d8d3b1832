"""Tells routers which blocks are cached here, so that they can send like prompts after them."""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from engine.core.kv_cache_manager import KVCacheManager
from engine.core.prefix_cache import PrefixCache
from protocol.prefix import short_hashes
from protocol.requests import CacheEvents


class KVEventPublisher:
    """Gathers the changes of a scheduler's caches between two messages."""

    def __init__(self, cache: KVCacheManager) -> None:
        self._device = _TierEvents(cache.prefixes)
        self._host = _TierEvents(cache.host.prefixes) if cache.host else None

    def everything(self) -> CacheEvents:
        return replace(self._device.everything(), host=self._host and self._host.everything())

    def news(self) -> CacheEvents | None:
        device, host = self._device.news(), self._host and self._host.news()
        return replace(device or CacheEvents(), host=host) if host else device


class _TierEvents:
    """The changes of one tier's prefix cache."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._blocks: dict[bytes, bool] = {}
        self._windows: dict[bytes, bool] = {}
        cache.full.watchers.append(partial(_note, self._blocks))
        cache.windows.watchers.append(partial(_note, self._windows))

    def everything(self) -> CacheEvents:
        return CacheEvents(
            reset=True,
            stored=short_hashes(self._cache.full.pages_of),
            stored_windows=short_hashes(self._cache.windows.pages_of),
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


def _note(changes: dict[bytes, bool], hashes: Iterable[bytes], stored: bool) -> None:
    changes.update(dict.fromkeys(hashes, stored))


def _changed(changes: dict[bytes, bool], to: bool) -> list[int]:
    return short_hashes(block_hash for block_hash, stored in changes.items() if stored is to)
