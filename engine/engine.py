"""The one loop behind both roles: plan a step, launch it, and read it a step later."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path

from engine.core.kv_cache_manager import Cache
from engine.core.scheduler import Progress, Scheduler
from engine.core.sequence import Sequence
from engine.core.step_builder import Step
from engine.runner.dp_coordinator import Lockstep
from engine.runner.in_flight_step import Flight
from engine.runner.model_runner import LaunchedStep, Runner
from engine.sample.grammar import Grammars
from engine.sample.logits_processor import LogitEdits
from engine.spec_decode.drafts import Speculation
from hardware.distributed.collectives import card_id
from protocol.errors import RankError
from protocol.kv_transfer.pairing import full_fingerprint
from protocol.requests import SamplingParams


class Engine:
    def __init__(
        self,
        runner: Runner,
        prefix_caching: bool = True,
        tokenizer_file: Path | None = None,
        relay: Callable[[bytes], None] | None = None,
    ) -> None:
        """`relay` carries each step to the `Follower` of every other tensor-parallel rank."""
        self.runner = runner
        self.fingerprint = full_fingerprint(runner.fingerprint, runner.layout)
        self.card = card_id(runner.device)
        self.cache = Cache(runner.layout, prefix_caching)
        self.scheduler = Scheduler(
            self.cache, runner.max_num_seqs, runner.max_num_batched_tokens, runner.head_drafts
        )
        self.speculation: Speculation | None = None
        if runner.speculative_tokens:
            self.speculation = Speculation(runner.speculative_tokens, runner.info.eos_token_ids)
        self._edits = LogitEdits(runner, Grammars(tokenizer_file, runner.info))
        self._flights: deque[Flight] = deque()
        self._relay = relay
        mesh = runner.ranks.mesh
        self._lockstep = Lockstep(mesh) if mesh and mesh.place.dp > 1 else None
        # When one of these descriptors is readable, another scheduler waits for a `turn`.
        self.wakers = self._lockstep.wakers if self._lockstep else []

    @property
    def newest_step(self) -> LaunchedStep | None:
        """Once it is done, every token counted as computed really is."""
        return self._flights[-1].launched if self._flights else None

    def turn(self, may_launch: Callable[[], bool] = lambda: True) -> Progress:
        """Read what has finished, and launch a step if there is room. Never waits for a GPU."""
        progress = Progress()
        self._read(progress)
        if self._has_room() and (step := self._plan(progress, may_launch)):
            self._flights.append(flight := Flight(step, self.runner, self._edits, self._relay))
            for sequence, reason in flight.failures:
                self.scheduler.end(sequence)
                progress.failed.append((sequence, reason))
            progress.stepped, progress.launched = True, bool(step.sequences)
            self._read(progress)
        return progress

    def generate(self, prompts: Iterable[list[int]], sampling: SamplingParams) -> list[list[int]]:
        """Answer a batch on this engine alone, for tests and benchmarks."""
        sequences = [Sequence(list(prompt), len(prompt), sampling) for prompt in prompts]
        for sequence in sequences:
            self.scheduler.add(sequence)
        while self.scheduler.waiting or self.scheduler.active or self._flights:
            if not self.turn().stepped and self._flights:
                self._flights[0].launched.wait()
        return [sequence.answer for sequence in sequences]

    def _plan(self, progress: Progress, may_launch: Callable[[], bool]) -> Step | None:
        """A step that another scheduler calls runs anyway, so this one's work may as well join."""
        called = self._lockstep is not None and self._lockstep.called()
        if not (called or may_launch()):
            return None
        step = self.scheduler.schedule(progress, even_if_empty=called)
        if step and self._lockstep:
            step.plan.loads = self._lockstep.agree(step.plan)
        return step

    def _has_room(self) -> bool:
        """Under speculation, the next positions depend on how many drafts a step accepts."""
        if self.speculation and any(flight.step.plan.sampled for flight in self._flights):
            return False
        return len(self._flights) < self.runner.depth

    def _read(self, progress: Progress) -> None:
        while self._flights and self._flights[0].launched.done():
            flight = self._flights.popleft()
            self.scheduler.finish(flight.step, *flight.read(), progress)
            if self.speculation:
                self.speculation.prepare(flight.step, flight.launched.drafts())
            progress.stepped = True
        # NCCL's own deadline does not cover a collective inside a graph.
        if self._flights and (mesh := self.runner.ranks.mesh):
            timeout_s = mesh.place.timeout_s
            if time.monotonic() - self._flights[0].launched_at > timeout_s:
                raise RankError(f"the ranks did not finish a step within {timeout_s:g} s")
