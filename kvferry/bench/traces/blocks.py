"""The ids by which a trace says which parts of two prompts are the same."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True, eq=False)
class Blocks:
    """The block ids of one prompt.

    They are kept as runs of consecutive ids, because a published set has over 100 million.
    """

    run_starts: np.ndarray
    run_lengths: np.ndarray
    size: float  # A block has this many tokens. Scaling may make it a fraction.
    namespace: int = 0  # It sets apart a subagent that numbers its blocks on its own.

    @classmethod
    def of(cls, hash_ids: Sequence[int], size: float, namespace: int = 0) -> "Blocks":
        """Build from at least one id. The last block reaches to the end of the prompt."""
        ids = np.fromiter(hash_ids, np.int64, len(hash_ids))
        firsts = np.concatenate(([0], np.flatnonzero(ids[1:] != ids[:-1] + 1) + 1, [len(ids)]))
        return cls(ids[firsts[:-1]], np.diff(firsts), size, namespace)

    def spans(self, prompt_len: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the id of each block that has tokens, and the position at which it ends."""
        firsts = np.cumsum(self.run_lengths) - self.run_lengths
        ids = np.repeat(self.run_starts - firsts, self.run_lengths)
        ids += np.arange(len(ids))
        ends = np.minimum((np.arange(1, len(ids) + 1) * self.size).astype(np.int64), prompt_len)
        ends[-1] = prompt_len
        has_tokens = np.diff(ends, prepend=0) > 0
        return ids[has_tokens], ends[has_tokens]


def scramble(values: np.ndarray) -> np.ndarray:
    """Hashes each 64-bit integer with SplitMix64's finalizer."""
    mixed = values.astype(np.uint64)
    mixed ^= mixed >> np.uint64(30)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> np.uint64(27)
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return mixed
