"""A scheduler and its cache with no device: each step ends as soon as it is planned."""

import functools
import random

from benchmarks.conversations import flash_kv_groups
from engine.core.kv_cache_manager import KVCacheManager
from engine.core.scheduler import EngineOutput, Scheduler
from engine.core.scheduler_output import ModelRunnerOutput
from engine.core.sequence import Sequence, SequenceStatus
from protocol.layout import layout_for_tokens
from protocol.requests import SamplingParams

kv_groups_of_flash = functools.cache(flash_kv_groups)


def text(length, seed):
    return list(random.Random(seed).randbytes(length))


class Bare:
    def __init__(self, tokens, max_num_seqs=4, step_tokens=8192, mtp=False, kv_groups=None):
        kv_groups = kv_groups or kv_groups_of_flash(mtp)
        self.cache = KVCacheManager(layout_for_tokens(kv_groups, tokens, max_num_seqs, step_tokens))
        self.scheduler = Scheduler(self.cache, max_num_seqs, step_tokens)
        self.steps = 0

    def add(self, prompt, max_tokens=None, **fields):
        """Without `max_tokens`, the prompt is computed as on a prefill worker."""
        sampling = max_tokens and SamplingParams(max_tokens=max_tokens)
        sequence = Sequence(prompt[:], len(prompt), sampling, **fields)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        """Returns the sequences that took part. A peer's pages arrive at once."""
        self.steps += 1
        step = self.scheduler.schedule(output := EngineOutput())
        if step:
            self.scheduler.update_from_output(
                step,
                ModelRunnerOutput([step.sequences[entry].choice for entry in step.plan.sampled]),
                output,
            )
        for sequence in output.reserved:
            self.scheduler.received(sequence)
        return step.sequences if step else []

    def finish(self, *sequences):
        for sequence in sequences:
            while sequence.status not in (SequenceStatus.PREFILLED, SequenceStatus.FINISHED):
                assert self.steps < 100_000, "the scheduler is stuck"
                self.step()
            self.scheduler.end(sequence)

    def run(self, prompt, max_tokens=None, **fields):
        self.finish(sequence := self.add(prompt, max_tokens, **fields))
        return sequence

    def hit(self, prompt):
        """The tokens that this prompt would find cached. Looking changes nothing."""
        return (
            self.cache.find_cached_prefix(Sequence(prompt, len(prompt), None)).hit
            * self.cache.block
        )
