"""Chooses how many drafts a step verifies, from their chances and what steps have cost.

A draft is worth its chance of being accepted, and it makes the step slower. The step takes the
likeliest drafts of all its sequences, as many as give the most expected tokens per second.
"""

import math

import numpy as np

# A measured time counts for this many steps. Costs drift as contexts grow and requests change.
MEMORY_STEPS = 500
SMOOTHING = 0.2
# Within a class of sizes a further draft seems free. It is not, so it needs at least this chance.
LEAST_CHANCE = 0.05


def _size_class(size: int) -> int:
    """Sizes within a factor of about 1.4 of each other share their measured time."""
    return math.ceil(2 * math.log2(size))


class _Times:
    """How long some work has lately taken at each size."""

    def __init__(self, unknown: float) -> None:
        self._unknown = unknown
        # This maps a class of sizes to its seconds, and to the step that last measured them.
        self._measured: dict[int, tuple[float, int]] = {}

    def note(self, size: int, seconds: float, step: int) -> None:
        self._measured = {key: m for key, m in self._measured.items() if m[1] > step - MEMORY_STEPS}
        if size:
            known, _ = self._measured.get(key := _size_class(size), (seconds, 0))
            # A stall, as when a grammar is compiled, must not make its size look slow for long.
            self._measured[key] = known + SMOOTHING * min(seconds - known, known), step

    def seconds(self, size: int) -> float:
        """A size that was not measured gets the least time it could take, so that it is tried.

        No size is faster than a smaller one, or cheaper for each token than a larger one.
        """
        if (key := _size_class(size)) in self._measured:
            return self._measured[key][0]
        bounds = (s * min(1, 2 ** ((key - known) / 2)) for known, (s, _) in self._measured.items())
        return max(bounds, default=self._unknown)


class DraftBudget:
    """Learns the times of the model and the drafter while serving, so it needs no profile.

    `chances` is [sequence, draft]: the chance that a draft is right when those before it are.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._model, self._drafter = _Times(unknown=1.0), _Times(unknown=0.0)

    def observe(self, tokens: int, model_s: float, drafted: int, drafter_s: float) -> None:
        """Note a step of `tokens` tokens, which then drafted for `drafted` sequences."""
        self._steps += 1
        self._model.note(tokens, model_s, self._steps)
        self._drafter.note(drafted, drafter_s, self._steps)

    def worth_drafting(self, chances: np.ndarray) -> bool:
        """Say whether such drafts would repay the drafter's time as well as their own."""
        sequences = len(chances)
        rate, _ = self._best(chances, self._drafter.seconds(sequences))
        return rate > sequences / self._model.seconds(sequences)

    def lengths(self, chances: np.ndarray, drafting: bool) -> list[int]:
        """Return how many of each sequence's drafts to verify, in a step that may draft again."""
        _, chosen = self._best(chances, self._drafter.seconds(len(chances)) if drafting else 0.0)
        return np.bincount(chosen // chances.shape[1], minlength=len(chances)).tolist()

    def _best(self, chances: np.ndarray, overhead_s: float) -> tuple[float, np.ndarray]:
        """Return the highest rate of tokens, and the flat indices of the drafts that give it."""
        sequences, worth = len(chances), np.cumprod(chances, axis=1).ravel()
        # Worth falls along a sequence, so a stable sort keeps its drafts in their order.
        order = np.argsort(-worth, kind="stable")
        expected = sequences + np.concatenate([[0], np.cumsum(worth[order])])
        most = sequences + int(np.count_nonzero(worth >= LEAST_CHANCE))
        classes = range(_size_class(sequences), _size_class(most) + 1)
        sizes = [min(most, int(2 ** (key / 2))) for key in classes]
        rates = {n: expected[n - sequences] / (self._model.seconds(n) + overhead_s) for n in sizes}
        best = max(rates, key=rates.__getitem__)
        return float(rates[best]), order[: best - sequences]
