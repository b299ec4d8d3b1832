"""What speculation costs on DeepSeek-V4-Flash's first 8 layers with DSpark, at their real widths.

    python -m benchmarks.speculation [--tiny]

The weights are random, so drafts are almost never right. That shows costs, and no speed-up.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.deepseek_v4 import release_memory
from benchmarks.shapes import FLASH_8_LAYERS
from benchmarks.stack import save_model
from engine.core.scheduler_output import ModelRunnerOutput
from engine.core.sequence import Sequence
from engine.core.step_builder import PlannedDrafts, ScheduledStep
from engine.engine import Engine
from engine.models.loader import load_model
from engine.runner.model_runner import ModelRunner, ReportStage
from engine.spec_decode.drafts import DraftManager
from hardware.platform import resolve
from protocol.config import EngineConfig
from protocol.requests import SamplingParams
from tests.engine.deepseek_v4.published import add_dspark

MOST_DRAFTS, DRAFTS_WITH_GRAMMARS = 5, 3
LONGEST_ANSWER = 2048
# A random model stays within this string, where nearly every token is allowed.
SCHEMA = {
    "type": "object",
    "properties": {"text": {"type": "string"}},
    "required": ["text"],
    "x-guidance": {"whitespace_flexible": False},
}
GRAMMAR = json.dumps({"grammars": [{"json_schema": SCHEMA}]})


class Load(NamedTuple):
    """The requests share a prefix, so that little time goes to prompts."""

    batches: tuple[int, ...] = (256, 32, 1)
    prefix: int = 4096
    own_tokens: int = 32
    settling_steps: int = 12
    timed_steps: int = 32  # The largest batch takes this many, and the others four times as many.
    # Left to itself, the engine tries drafts again now and then. These many steps include that.
    adapting_steps: int = 400


class Figures(NamedTuple):
    """The means over some steps."""

    step_ms: float
    tokens_per_second: float
    drafter_ms: float
    idle: float  # This share of the time lay between two steps on the device.
    early: float  # This share of the steps was queued before the one before it had ended.


class ColdRunner(ModelRunner):
    """Compiles only the kernels that are used, in the steps that are not timed."""

    def _warm_up(self, progress: ReportStage) -> None:
        pass


class TimedDrafts(DraftManager):
    """Adds up the device's times. With `fixed`, every request verifies that many drafts."""

    def __init__(self, max_num_seqs: int) -> None:
        super().__init__(MOST_DRAFTS, max_num_seqs, has_drafter=True)
        self.fixed: int | None = None
        self.model_s = self.drafter_s = 0.0

    def plan(self, running: Iterable[Sequence]) -> dict[Sequence, PlannedDrafts]:
        planned = super().plan(running)  # Its time counts either way.
        if self.fixed is None:
            return planned
        self.run_drafter = True
        ready = (s for s in running if s.req_index is not None and self._ready[s.req_index])
        return dict.fromkeys(ready, PlannedDrafts(self.fixed))

    def observe(self, step: ScheduledStep, result: ModelRunnerOutput) -> None:
        super().observe(step, result)
        self.model_s += result.model_s
        self.drafter_s += result.drafter_s


class Subject:
    """One engine, with a batch that stays full while it is timed."""

    def __init__(self, folder: Path, load: Load, drafts: int) -> None:
        started, largest = time.perf_counter(), max(load.batches)
        config = EngineConfig(
            folder=str(folder),
            load_format="dummy",
            speculative_tokens=drafts,
            max_num_seqs=largest,
            max_num_batched_tokens=2048,
            max_model_len=load.prefix + load.own_tokens + LONGEST_ANSWER,
            kv_cache_tokens=2 * largest * LONGEST_ANSWER,
        )
        setup = resolve(config)
        runner = ColdRunner(load_model(setup, lambda stage: None), setup)
        self.engine = Engine(runner, tokenizer_file=folder / "tokenizer.json")
        self.drafts = TimedDrafts(largest)
        if drafts:
            self.engine.drafts = self.drafts
        self._load, self._vocabulary = load, range(runner.info.vocab_size)
        self._prefix = random.Random(0).choices(self._vocabulary, k=load.prefix)
        self.engine.generate([[*self._prefix, 0]], SamplingParams(max_tokens=1))
        gc.freeze()  # A serving worker does the same.
        print(f"Ready with {drafts} drafts after {time.perf_counter() - started:.0f} s", flush=True)

    def start(self, batch: int, grammar: str | None = None) -> None:
        scheduler, draws = self.engine.scheduler, random.Random(batch)
        self._batch = batch
        for sequence in scheduler.running[:]:
            scheduler.end(sequence)
        sampling = SamplingParams(max_tokens=LONGEST_ANSWER, grammar=grammar)
        for _ in range(batch):
            prompt = self._prefix + draws.choices(self._vocabulary, k=self._load.own_tokens)
            scheduler.add(Sequence(prompt, len(prompt), sampling))
        while scheduler.waiting or not all(sequence.answer for sequence in scheduler.running):
            self._step()

    def measure(self, steps: int = 0) -> Figures:
        load, drafts, counters = self._load, self.drafts, self.engine.scheduler.counters
        steps = steps or load.timed_steps * (1 if self._batch == max(load.batches) else 4)
        self._run(load.settling_steps)
        drafts.model_s = drafts.drafter_s = 0.0
        started, tokens = time.perf_counter(), counters.tokens_generated
        early = self._run(steps)
        seconds, tokens = time.perf_counter() - started, counters.tokens_generated - tokens
        idle = 1 - (drafts.model_s + drafts.drafter_s) / seconds
        each_ms = 1000 / steps
        return Figures(
            seconds * each_ms, tokens / seconds, drafts.drafter_s * each_ms, idle, early / steps
        )

    def _run(self, steps: int) -> int:
        """Launch that many steps, and count those that did not keep the device waiting."""
        early = 0
        while steps:
            before = self.engine.newest_step
            if self._step():
                steps -= 1
                early += before is not None and not before.done()
        return early

    def _step(self) -> bool:
        scheduler, output = self.engine.scheduler, self.engine.step()
        if len(scheduler.running) + len(scheduler.waiting) < self._batch:
            raise RuntimeError(f"a request ended early: {[why for _, why in output.failed]}")
        if scheduler.counters.preemptions:
            raise RuntimeError("a request was preempted")
        return output.launched


def compare_grammars(subject: Subject, batch: int, label: str, without: Figures) -> None:
    subject.start(batch, GRAMMAR)
    figures = subject.measure()
    share = figures.tokens_per_second / without.tokens_per_second
    print(
        f"Batch {batch}, {label}, with grammars: {figures.step_ms:.2f} ms a step, "
        f"{share:.1%} of the rate without; at least 95%",
        flush=True,
    )


def measure_plain(subject: Subject, load: Load) -> dict[int, Figures]:
    plain = {}
    for batch in load.batches:
        subject.start(batch)
        # The largest batch runs as long as the one that adapts, so that their contexts are alike.
        plain[batch] = subject.measure(load.adapting_steps if batch == max(load.batches) else 0)
        print(f"Batch {batch}, no speculation: {plain[batch].step_ms:.2f} ms a step", flush=True)
        subject.start(batch)
        compare_grammars(subject, batch, "no speculation", subject.measure())
    return plain


def measure_adapting(subject: Subject, load: Load, plain: dict[int, Figures]) -> None:
    batch, counters = max(load.batches), subject.engine.scheduler.counters
    subject.start(batch)
    figures = subject.measure(load.adapting_steps)
    share = figures.tokens_per_second / plain[batch].tokens_per_second
    print(
        f"Batch {batch}, adapting: {figures.step_ms:.2f} ms a step, {share:.1%} of the rate "
        f"without speculation; at least 90%. {counters.accepted_drafts} drafts were accepted in "
        f"{counters.drafted_steps} tries",
        flush=True,
    )


def measure_fixed(subject: Subject, load: Load, plain: dict[int, Figures]) -> None:
    for batch in load.batches:
        for drafts in range(1, MOST_DRAFTS + 1):
            subject.drafts.fixed = drafts
            subject.start(batch)
            figures = subject.measure()
            print(
                f"Batch {batch}, {drafts} drafts: {figures.step_ms:.2f} ms a step, "
                f"{figures.step_ms / plain[batch].step_ms:.2f} x a plain one, of which the drafter "
                f"{figures.drafter_ms:.2f} ms; idle {figures.idle:.1%}, under 3%; "
                f"{figures.early:.0%} launched early",
                flush=True,
            )
            if drafts == DRAFTS_WITH_GRAMMARS:
                compare_grammars(subject, batch, f"{drafts} drafts", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tiny", action="store_true", help="a small shape and load, for a CPU")
    config, load = add_dspark(FLASH_8_LAYERS), Load()
    if parser.parse_args().tiny:
        from tests.engine.deepseek_v4.tiny import FLASH_LIKE

        small = FLASH_LIKE | {"num_hidden_layers": 1, "compress_ratios": [4], "vocab_size": 300}
        config = add_dspark(FLASH_8_LAYERS | small, targets=1, rank=16)
        load = Load((2,), 256, 4, settling_steps=2, timed_steps=2, adapting_steps=12)
    elif not torch.cuda.is_available():
        parser.error("the real widths need a GPU; try --tiny")
    else:
        print(torch.cuda.get_device_name(), f"torch {torch.__version__}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        save_model(folder := Path(name), config | {"eos_token_id": config["vocab_size"] - 1})
        plain = measure_plain(Subject(folder, load, drafts=0), load)
        gc.unfreeze()
        release_memory()
        subject = Subject(folder, load, MOST_DRAFTS)
        measure_adapting(subject, load, plain)
        measure_fixed(subject, load, plain)


if __name__ == "__main__":
    main()
