"""Explains why each computed token of a prompt was not served from a cache."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from router.routing.load import Demand, WorkerLoad

MissReason = Literal["new", "evicted", "window_gone", "other_worker"]
# The router remembers this many places where prompts ended or resumed, in some 30 MB.
REMEMBERED_PREFIXES = 1 << 18


class Reach(NamedTuple):
    """How many of a prompt's leading tokens each place had, when the prompt was placed."""

    reusable: int  # The worker that computes it could resume after these.
    matched: int  # That worker had these, but for their sliding windows.
    elsewhere: int  # Another worker could resume after these.
    seen: int  # An earlier prompt began with these.

    def explain(self, cached: int, tokens: int) -> dict[MissReason, int]:
        """Divide the tokens from `cached` to `tokens` among the reasons."""
        reasons: dict[MissReason, int] = {}
        stretches: list[tuple[MissReason, int]] = [
            ("evicted", self.reusable),  # They went while the prompt was waiting.
            ("window_gone", self.matched),
            ("other_worker", self.elsewhere),
            ("evicted", self.seen),
            ("new", tokens),
        ]
        for reason, end in stretches:
            if end > cached:
                reasons[reason] = reasons.get(reason, 0) + end - cached
                cached = end
        return reasons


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

    def reach(self, demand: Demand, worker: WorkerLoad, everyone: Sequence[WorkerLoad]) -> Reach:
        """Survey the caches for a prompt that `worker` may compute."""
        hashes = demand.hashes
        known = (end for end in range(len(hashes), 0, -1) if hashes[end - 1] in self._hashes)
        return Reach(
            reusable=demand.cached(worker),
            matched=demand.tokens - demand.to_fetch(worker),
            elsewhere=demand.most_cached(everyone),
            seen=next(known, 0) * demand.block,
        )
