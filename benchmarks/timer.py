"""Times any engine on fresh random prompts, which are all submitted at once."""

import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

from benchmarks.engines import Generate


class Timer:
    """Each measurement first runs its workload once or in small, so that nothing is cold."""

    def __init__(self, generate: Generate, vocab_size: int) -> None:
        self._generate, self._draws = generate, random.Random(0)
        self._tokens = range(10, vocab_size * 99 // 100)  # Special tokens lie at both ends.

    def fresh(self, length: int) -> list[int]:
        return self._draws.choices(self._tokens, k=length)

    def milliseconds(
        self,
        batch: int,
        prompt: int,
        answer: int,
        runs: int = 1,
        prefixes: Sequence[Sequence[int]] = ((),),
        **sampling: Any,
    ) -> float:
        """Return the median time for `batch` requests. Each has `prompt` tokens after a prefix."""
        times = []
        for _ in range(runs):
            prompts = [[*prefixes[i % len(prefixes)], *self.fresh(prompt)] for i in range(batch)]
            started = time.perf_counter()
            answers = self._generate(prompts, answer, **sampling)
            times.append(1000 * (time.perf_counter() - started))
            if any(len(tokens) != answer for tokens in answers):
                raise RuntimeError("an answer was cut short")
        return statistics.median(times)

    def first_token_ms(self, prompt: int, cached: int = 0, runs: int = 3) -> float:
        prefixes = [self.fresh(cached)]
        self.milliseconds(1, prompt, 1, 1, prefixes)
        return self.milliseconds(1, prompt, 1, runs, prefixes)

    def step_ms(self, batch: int, prompt: int, runs: int = 1, **options: Any) -> float:
        """The difference between long and short answers leaves out the time of the prompts."""
        self.milliseconds(batch, prompt, 64, **options)
        long, short = (self.milliseconds(batch, prompt, n, runs, **options) for n in (320, 64))
        return (long - short) / 256

    def step_after_prefix_ms(self, lengths: Sequence[int]) -> float:
        """Each request has one of these lengths of the same text, so only one prompt is long."""
        text = self.fresh(max(lengths))
        self.milliseconds(1, 128, 1, 1, [text])
        return self.step_ms(len(lengths), 128, prefixes=[text[:length] for length in lengths])

    def tokens_per_second(self, batch: int, prompt: int, answer: int) -> float:
        self.milliseconds(min(batch, 8), prompt, 4)
        return 1000 * batch * (prompt + answer) / self.milliseconds(batch, prompt, answer)
