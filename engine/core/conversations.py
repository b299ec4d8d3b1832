"""Remembers which conversations a scheduler has served of late, so that a drain can move them."""

from collections import OrderedDict
from typing import NamedTuple

from protocol.prefix import HASH_BYTES

MAX_CONVERSATIONS = 1 << 14
MAX_HASH_BYTES = 32 << 20


class EndedSequence(NamedTuple):
    """A sequence's cached blocks, and what `ResumePoints` needs to know to value their windows."""

    hashes: list[bytes]
    matched: int
    prompt_end: int


class RecentConversations:
    """The latest turn of each conversation. The caches may have evicted any part of one.

    A turn is filed under its prompt's last block, since the next one may not repeat its answer.
    """

    def __init__(self) -> None:
        # Each turn has its hashes, joined, and its prompt's blocks. The latest comes last.
        self._turns: OrderedDict[bytes, tuple[bytes, int]] = OrderedDict()
        self._nbytes = 0

    def __len__(self) -> int:
        return len(self._turns)

    def add(self, turn: EndedSequence, as_latest: bool = True) -> None:
        self.forget(turn.hashes)
        prompt_end = min(turn.prompt_end, len(turn.hashes)) or len(turn.hashes)
        self._turns[key := turn.hashes[prompt_end - 1]] = b"".join(turn.hashes), prompt_end
        self._turns.move_to_end(key, last=as_latest)
        self._nbytes += HASH_BYTES * len(turn.hashes)
        while len(self._turns) > MAX_CONVERSATIONS or self._nbytes > MAX_HASH_BYTES:
            self._remove(next(iter(self._turns)))

    def forget(self, hashes: list[bytes]) -> None:
        """Drop the turns that these blocks continue or repeat."""
        for key in self._turns.keys() & hashes:
            self._remove(key)

    def pop_latest(self) -> EndedSequence:
        joined, prompt_end = self._remove(next(reversed(self._turns)))
        hashes = [joined[i : i + HASH_BYTES] for i in range(0, len(joined), HASH_BYTES)]
        return EndedSequence(hashes, 0, prompt_end)

    def _remove(self, key: bytes) -> tuple[bytes, int]:
        turn = self._turns.pop(key)
        self._nbytes -= len(turn[0])
        return turn
