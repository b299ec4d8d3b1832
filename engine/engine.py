"""The one loop behind both roles: plan a step, launch it, and read it a step later."""

from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from engine.cache import Cache
from engine.flight import Flight
from engine.grammar import Grammars
from engine.logit_edits import LogitEdits
from engine.runner import Runner
from engine.scheduler import Progress, Scheduler
from engine.sequence import Sequence
from engine.speculation import Speculation
from protocol.pairing import full_fingerprint
from protocol.requests import SamplingParams


class Engine:
    def __init__(
        self, runner: Runner, prefix_caching: bool = True, tokenizer_file: Path | None = None
    ) -> None:
        self.runner = runner
        self.fingerprint = full_fingerprint(runner.fingerprint, runner.layout)
        self.card = _card(runner.device)
        self.cache = Cache(runner.layout, prefix_caching)
        self.scheduler = Scheduler(
            self.cache, runner.max_num_seqs, runner.max_num_batched_tokens, runner.head_drafts
        )
        self.speculation: Speculation | None = None
        if runner.speculative_tokens:
            self.speculation = Speculation(runner.speculative_tokens, runner.info.eos_token_ids)
        self._edits = LogitEdits(runner, Grammars(tokenizer_file, runner.info))
        self._flights: deque[Flight] = deque()

    @property
    def newest_step(self) -> Flight | None:
        """Once it is done, every token counted as computed really is."""
        return self._flights[-1] if self._flights else None

    def turn(self, may_launch: Callable[[], bool] = lambda: True) -> Progress:
        """Read what has finished, and launch a step if there is room. Never waits for a GPU."""
        progress = Progress()
        self._read(progress)
        if self._has_room() and may_launch() and (step := self.scheduler.schedule(progress)):
            self._flights.append(flight := Flight(step, self.runner, self._edits))
            for sequence, reason in flight.failures:
                self.scheduler.end(sequence)
                progress.failed.append((sequence, reason))
            progress.stepped = progress.launched = True
            self._read(progress)
        return progress

    def generate(self, prompts: Iterable[list[int]], sampling: SamplingParams) -> list[list[int]]:
        """Answer a batch on this engine alone, for tests and benchmarks."""
        sequences = [Sequence(list(prompt), len(prompt), sampling) for prompt in prompts]
        for sequence in sequences:
            self.scheduler.add(sequence)
        while self.scheduler.waiting or self.scheduler.active or self._flights:
            if not self.turn().stepped and self._flights:
                self._flights[0].wait()
        return [sequence.answer for sequence in sequences]

    def _has_room(self) -> bool:
        """Under speculation, the next positions depend on how many drafts a step accepts."""
        if self.speculation and any(flight.step.plan.sampled for flight in self._flights):
            return False
        return len(self._flights) < self.runner.depth

    def _read(self, progress: Progress) -> None:
        while self._flights and self._flights[0].done():
            flight = self._flights.popleft()
            self.scheduler.finish(flight.step, *flight.read(), progress)
            if self.speculation:
                self.speculation.prepare(flight.step, flight.launched.drafts())
            progress.stepped = True


def _card(device: torch.device) -> str:
    """The same for all workers on one GPU, whatever ordinal they know it by. Empty on a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
