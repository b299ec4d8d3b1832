"""Makes up a prompt for a turn, since traces hold no text."""

import numpy as np

from kvferry.bench.traces.blocks import scramble
from kvferry.bench.traces.conversation import Turn


def prompt_tokens(turn: Turn, scope: int, vocabulary: np.ndarray) -> np.ndarray:
    """Return tokens from `vocabulary` that depend only on the scope and the blocks' ids and places.

    Two blocks in one place differ from their first token on, unless their ids are a multiple of the
    vocabulary's size apart. Then they share that token, and the rest differ as random ones do.
    """
    ids, ends = turn.spans()
    lengths = np.diff(ends, prepend=0)
    starts = ends - lengths
    key = np.uint64(scope ^ turn.blocks.namespace)
    block_seeds = scramble(scramble(ids) ^ key) - starts.astype(np.uint64)
    counters = np.repeat(block_seeds, lengths)
    counters += np.arange(turn.prompt_len, dtype=np.uint64)
    # Multiplying the top 32 bits maps them onto the vocabulary, and is faster than a remainder.
    picks = scramble(counters)
    picks >>= np.uint64(32)
    picks *= np.uint64(len(vocabulary))
    picks >>= np.uint64(32)
    # With one shift for all blocks, some scopes would get equal prompts from blocks of one token.
    shifts = scramble(scramble(starts) ^ key) % np.uint64(len(vocabulary))
    picks[starts] = (ids + shifts.view(np.int64)) % len(vocabulary)
    return vocabulary[picks.view(np.int64)]
