"""Guesses how a text goes on, from what followed its last few tokens when they last came."""

from engine.core.sequence import Sequence

NGRAM_SIZES = (4, 3, 2)
SEARCHED_TOKENS = 1 << 15  # This keeps the host's time for a step independent of the context.


def guess_by_ngrams(sequence: Sequence, count: int) -> list[int]:
    """Return the `count` tokens that may follow those known, or none."""
    tokens = memoryview(sequence.tokens)[-SEARCHED_TOKENS:]
    text, width = tokens.tobytes(), tokens.itemsize  # A search in bytes is fast.
    for size in NGRAM_SIZES:
        place = text.rfind(text[-size * width :], 0, len(text) - width)
        if place >= 0 and place % width == 0:
            start = place // width + size
            return (tokens[start : start + count].tolist() * count)[:count]  # A short loop repeats.
    return []
