"""The one loop behind both roles: plan a step, launch it, and read it a step later."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from engine.core.kv_cache_manager import KVCacheManager
from engine.core.scheduler import EngineOutput, Scheduler
from engine.core.sequence import Sequence
from engine.core.step_builder import ScheduledStep
from engine.runner.dp_coordinator import DPCoordinator
from engine.runner.in_flight_step import InFlightStep
from engine.runner.launched_step import LaunchedStep
from engine.runner.model_runner import ModelRunner
from engine.sample.grammar import Grammars
from engine.sample.logits_processor import LogitsProcessor
from engine.spec_decode.drafts import DraftManager
from hardware.distributed.collectives import card_id
from protocol.errors import RankError
from protocol.kv_transfer.pairing import full_fingerprint
from protocol.requests import SamplingParams


class Engine:
    """Joins a scheduler to a model runner. A worker's loop calls `step` again and again."""

    def __init__(
        self,
        runner: ModelRunner,
        prefix_caching: bool = True,
        tokenizer_file: Path | None = None,
        relay: Callable[[bytes], None] | None = None,
    ) -> None:
        """`relay` carries each step to the `TPFollower` of every other tensor-parallel rank."""
        self.runner = runner
        self.fingerprint = full_fingerprint(runner.fingerprint, runner.layout)
        self.card = card_id(runner.device)
        self.cache = KVCacheManager(runner.layout, prefix_caching)
        self.scheduler = Scheduler(
            self.cache, runner.max_num_seqs, runner.max_num_batched_tokens, runner.draft_rows_ahead
        )
        self.drafts: DraftManager | None = None
        if runner.speculative_tokens:
            self.drafts = DraftManager(
                runner.speculative_tokens, runner.max_num_seqs, runner.has_drafter
            )
        self.grammars = Grammars(tokenizer_file, runner.info)
        self._logits_processor = LogitsProcessor(runner, self.grammars)
        self._in_flight: deque[InFlightStep] = deque()
        self._relay = relay
        mesh = runner.ranks.mesh
        self._dp_coordinator = DPCoordinator(mesh) if mesh and mesh.parallel.dp > 1 else None
        # When one of these descriptors is readable, another scheduler waits for this one to step.
        self.wakers = self._dp_coordinator.wakers if self._dp_coordinator else []

    @property
    def newest_step(self) -> LaunchedStep | None:
        """The step launched last. Once it is done, all tokens that count as computed really are."""
        return self._in_flight[-1].launched if self._in_flight else None

    def step(self, may_launch: Callable[[], bool] = lambda: True) -> EngineOutput:
        """Read what has finished, and launch a step if there is room. It never waits for a GPU."""
        output = EngineOutput()
        self._read(output)
        if output.has_first_token and self._in_flight:
            return output  # The device has work, so that token need not wait for a launch.
        if self._has_room() and (step := self._plan(output, may_launch)):
            in_flight = InFlightStep(step, self.runner, self._logits_processor)
            in_flight.launch(self._relay)
            self._in_flight.append(in_flight)
            if self.drafts:
                self.drafts.launched(step)
            output.stepped, output.launched = True, bool(step.sequences)
            self._read(output)
        return output

    def generate(self, prompts: Iterable[list[int]], sampling: SamplingParams) -> list[list[int]]:
        """Answer a batch on this engine alone, for tests and benchmarks."""
        sequences = [Sequence(prompt, len(prompt), sampling) for prompt in prompts]
        for sequence in sequences:
            self.scheduler.add(sequence)
        while self.scheduler.waiting or self.scheduler.running or self._in_flight:
            if not self.step().stepped and self._in_flight:
                self._in_flight[0].launched.wait()
        return [sequence.answer for sequence in sequences]

    def _plan(self, output: EngineOutput, may_launch: Callable[[], bool]) -> ScheduledStep | None:
        """Schedule a step. If another data-parallel rank wants one, this rank must take part."""
        forced = self._dp_coordinator is not None and self._dp_coordinator.peer_is_waiting()
        if not (forced or may_launch()):
            return None
        running = self.scheduler.running
        skipped = self.grammars.plan(running, self.scheduler.waiting)
        drafts = self.drafts.plan(running) if self.drafts else None
        if drafts:
            self.grammars.shorten_drafts(drafts, (s for s in running if s not in skipped))
        step = self.scheduler.schedule(output, forced, drafts, skipped)
        if step and self.drafts:
            step.plan.run_drafter = self.drafts.run_drafter
        if step and self._dp_coordinator:
            loads = self._dp_coordinator.agree(step.plan)
            return replace(step, plan=replace(step.plan, loads=loads))
        return step

    def _has_room(self) -> bool:
        if self._in_flight and not self._in_flight[-1].launched.sampled:
            return False
        return len(self._in_flight) < self.runner.max_steps_in_flight

    def _read(self, output: EngineOutput) -> None:
        while self._in_flight:
            oldest = self._in_flight[0]
            if not (oldest.launched.sampled or self._sample(oldest, output)):
                break
            if not oldest.launched.done():
                break
            step, result = self._in_flight.popleft().step, oldest.read()
            self.scheduler.update_from_output(step, result, output)
            if self.drafts:
                self.drafts.observe(step, result)
            output.stepped = True
        # NCCL's own deadline does not cover a collective inside a graph.
        if self._in_flight and (mesh := self.runner.ranks.mesh):
            timeout_s = mesh.parallel.timeout_s
            if time.monotonic() - self._in_flight[0].launched_at > timeout_s:
                raise RankError(f"the ranks did not finish a step within {timeout_s:g} s")

    def _sample(self, in_flight: InFlightStep, output: EngineOutput) -> bool:
        if not in_flight.sample():
            return False
        for sequence, reason in in_flight.failures:
            self.scheduler.end(sequence)
            output.failed.append((sequence, reason))
        output.stepped = True
        return True
