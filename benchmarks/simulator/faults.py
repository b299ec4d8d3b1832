"""Decides from a seed what goes wrong, and counts it."""

import random
from collections import Counter
from collections.abc import Mapping
from typing import Literal

Fault = Literal[
    "lost message",
    "late message",
    "repeated message",
    "late peers",  # A worker hears of the membership after the others.
    "stalled write",
    "late write",  # It is reported as failed, and lands afterwards.
    "lost write",  # It is reported as complete, and never lands.
    "damaged write",
    "damaged host page",
]


class Violation(Exception):
    """The product has broken one of its rules."""


class Faults:
    """With no chances given, nothing goes wrong."""

    def __init__(
        self, seed: int = 0, chances: Mapping[Fault, float] | None = None, longest_s: float = 0.0
    ) -> None:
        self.chances = dict(chances or {})
        self.counts: Counter[str] = Counter()
        self._random = random.Random(f"faults {seed}")
        self._longest_s = longest_s

    def strikes(self, fault: Fault) -> bool:
        if fault not in self.chances or self._random.random() >= self.chances[fault]:
            return False
        self.counts[fault] += 1
        return True

    def delay(self) -> float:
        """Most delays are shorter than any time-out, and some outlast them all."""
        return self._longest_s * self._random.random() ** 3
