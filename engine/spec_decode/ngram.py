"""Guesses how a text goes on, from what followed its last few tokens when they last came."""

from array import array
from weakref import WeakKeyDictionary

from engine.core.sequence import Sequence

NGRAM_SIZES = (4, 3, 2)
SEARCHED_TOKENS = 1 << 15  # This keeps the host's time for a step independent of the context.
_TOKEN_BYTES = array("I").itemsize


class NGrams:
    """Keeps each sequence's tokens as bytes, in which a search is fast."""

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Sequence, bytearray] = WeakKeyDictionary()

    def guess(self, sequence: Sequence, count: int) -> list[int]:
        """Return the `count` tokens that may follow those known, or none."""
        text = self._texts.setdefault(sequence, bytearray())
        text += array("I", sequence.tokens[len(text) // _TOKEN_BYTES :]).tobytes()
        oldest = max(0, len(text) - SEARCHED_TOKENS * _TOKEN_BYTES)
        for size in NGRAM_SIZES:
            place = text.rfind(text[-size * _TOKEN_BYTES :], oldest, len(text) - _TOKEN_BYTES)
            if place >= 0 and place % _TOKEN_BYTES == 0:
                start = place // _TOKEN_BYTES + size
                followed = sequence.tokens[start : start + count]
                return (followed * count)[:count]  # A short loop is repeated.
        return []
