"""Chooses how many drafts a step verifies, from their confidences and what steps have cost.

A draft is worth its chance of being accepted, and it makes the step slower. The step takes the
likeliest drafts of all its sequences, as many as give the most expected tokens per second.
"""

import math

import numpy as np

# A measured time counts for this many steps. Costs drift as contexts grow and requests change.
MEMORY_STEPS = 500
SMOOTHING = 0.2


def _size_class(tokens: int) -> int:
    """Steps within a factor of about 1.4 of each other share their measured time."""
    return math.ceil(2 * math.log2(tokens))


class DraftBudget:
    """Learns the time of each size of decode step while serving, so it needs no profile."""

    def __init__(self) -> None:
        self._steps = 0
        # This maps a class of sizes to its seconds, and to the step that last measured them.
        self._measured: dict[int, tuple[float, int]] = {}

    def observe(self, tokens: int, seconds: float) -> None:
        self._steps += 1
        oldest = self._steps - MEMORY_STEPS
        self._measured = {size: m for size, m in self._measured.items() if m[1] > oldest}
        known, _ = self._measured.get(size := _size_class(tokens), (seconds, 0))
        self._measured[size] = known + SMOOTHING * (seconds - known), self._steps

    def lengths(self, confidences: list[list[float]]) -> list[int]:
        """Return how many of each sequence's drafts to verify."""
        chances = np.cumprod(np.nan_to_num(confidences), axis=1)
        sequences, each = chances.shape
        # Chances fall along a sequence, so a stable sort keeps its drafts in their order.
        order = np.argsort(-chances, axis=None, kind="stable")
        expected = sequences + np.concatenate([[0], np.cumsum(chances.flat[order])])
        most = sequences + np.count_nonzero(chances)
        classes = range(_size_class(sequences), _size_class(most) + 1)
        sizes = [min(most, int(2 ** (size / 2))) for size in classes]
        best = max(sizes, key=lambda n: expected[n - sequences] / self._seconds(_size_class(n)))
        return np.bincount(order[: best - sequences] // each, minlength=sequences).tolist()

    def _seconds(self, size: int) -> float:
        """A size that was not measured gets the least time it could take, so that it is tried.

        No step is faster than a smaller one, or cheaper for each token than a larger one.
        """
        if size in self._measured:
            return self._measured[size][0]
        bounds = (s * min(1, 2 ** ((size - known) / 2)) for known, (s, _) in self._measured.items())
        return max(bounds, default=1.0)
