"""Explains why each computed token of a prompt was not served from a cache."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from protocol.config import Role

MissReason = Literal["new", "evicted", "window_gone", "other_worker"]
# The router remembers this many places where prompts ended or resumed, in some 30 MB.
REMEMBERED_PREFIXES = 1 << 18


class CacheSurvey(NamedTuple):
    """How many of a prompt's leading tokens each cache had, when the prompt was placed."""

    reusable: dict[Role, int]  # Each chosen worker could resume after these.
    matched: dict[Role, int]  # Each chosen worker had these, except for their sliding windows.
    elsewhere: int  # Some worker could resume after these.
    seen: int  # An earlier prompt began with these.
    cached_limit: int  # Any hit beyond these may be the work of this request's earlier attempts.

    def explain(self, role: Role, cached: int, tokens: int) -> Iterator[tuple[MissReason, int]]:
        """Divide the tokens from `cached` to `tokens`, which `role` computed, among the reasons."""
        stretches: list[tuple[MissReason, int]] = [
            ("evicted", self.reusable[role]),  # These were evicted while the prompt was waiting.
            ("window_gone", self.matched[role]),
            ("other_worker", self.elsewhere),
            ("evicted", self.seen),
            ("new", tokens),
        ]
        for reason, end in stretches:
            if end > cached:
                yield reason, end - cached
                cached = end


class SeenPrefixes:
    """Remembers earlier prompts, to tell tokens that were evicted from those that are new."""

    def __init__(self) -> None:
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def add(self, hashes: Sequence[int], cached_blocks: int) -> None:
        """Remember where a prompt ended, and where it parted from an earlier one."""
        for block_hash in (*hashes[max(0, cached_blocks - 1) : cached_blocks], *hashes[-2:]):
            self._hashes[block_hash] = None
            self._hashes.move_to_end(block_hash)
        while len(self._hashes) > REMEMBERED_PREFIXES:
            self._hashes.popitem(last=False)

    def longest(self, hashes: Sequence[int]) -> int:
        """Return the number of blocks in the longest prefix that is remembered."""
        return next((n for n in range(len(hashes), 0, -1) if hashes[n - 1] in self._hashes), 0)
