"""The hit rate that no cache can beat."""

from bisect import bisect_left

import numpy as np

from kvferry.bench.traces.blocks import scramble
from kvferry.bench.traces.conversation import Turn


class BestHit:
    """A cache that never evicts and holds a prompt from the moment it is sent.

    With `page_size`, a hit is rounded down to whole pages, as in a server.
    """

    def __init__(self, page_size: int = 1) -> None:
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self._page_size = page_size
        # This maps the hash of a prefix of blocks to its length, since the last block may be
        # partial.
        self._lengths: dict[int, int] = {}

    @property
    def rate(self) -> float:
        return self.cached_tokens / max(1, self.prompt_tokens)

    def add(self, turn: Turn, scope: int) -> int:
        """Add a turn, in the order sent, and return how many of its tokens could be cached."""
        ids, ends = turn.spans()
        key = np.uint64(scope ^ turn.blocks.namespace)
        placed = scramble((scramble(ids) ^ key) + np.arange(len(ids), dtype=np.uint64))
        prefixes = np.cumsum(placed)
        lengths = self._lengths
        # Every prefix of a known prefix is known, so a binary search finds the longest.
        known = bisect_left(prefixes, True, key=lambda prefix: int(prefix) not in lengths)
        hit = 0
        if known:
            last, end = int(prefixes[known - 1]), int(ends[known - 1])
            hit = min(lengths[last], end)
            lengths[last] = max(lengths[last], end)
        lengths.update(zip(prefixes[known:].tolist(), ends[known:].tolist(), strict=True))
        # The last token is always computed, because the answer starts from its logits.
        hit = min(hit, turn.prompt_len - 1) // self._page_size * self._page_size
        self.prompt_tokens += turn.prompt_len
        self.cached_tokens += hit
        return hit
