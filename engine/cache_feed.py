"""Tells routers which prefixes are cached here, so that they can send like prompts after them."""

from engine.cache import Cache
from protocol.prefix import short_hash
from protocol.requests import CacheEvents


class CacheFeed:
    def __init__(self, cache: Cache) -> None:
        # A stream that keeps everything has whole prefixes, where a window has only their ends.
        lead = min(
            range(len(cache.streams)), key=lambda i: cache.streams[i].keep_tokens is not None
        )
        self._pages = cache.pages[lead]
        self._changes: dict[bytes, bool] = {}
        self._pages.watcher = self._changes.__setitem__

    def everything(self) -> CacheEvents:
        return CacheEvents(reset=True, stored=[short_hash(key) for key in self._pages.prefixes()])

    def news(self) -> CacheEvents | None:
        if not self._changes:
            return None
        news = CacheEvents(
            evicted=[short_hash(key) for key, stored in self._changes.items() if not stored],
            stored=[short_hash(key) for key, stored in self._changes.items() if stored],
        )
        self._changes.clear()
        return news
