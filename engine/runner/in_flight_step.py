"""One step from its launch until it is read, with what its requests ask beyond a plain draw."""

import time
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from engine.core.sequence import Sequence
from engine.core.step_builder import ScheduledStep
from engine.runner.batch import upload
from engine.runner.model_runner import ModelRunner
from engine.runner.tp_follower import encode_step
from engine.sample.logits_processor import LogitsProcessor, SamplePosition, needs_processing
from engine.sample.logprobs import PendingLogprobs
from protocol.requests import Logprobs, SamplingParams


def _draw(step: ScheduledStep, index: int, sampling: SamplingParams) -> SamplePosition:
    plan = step.plan
    first = entry = plan.sampled[index]
    sequence = step.sequences[entry]
    while first and step.sequences[first - 1] is sequence:
        first -= 1
    answered = plan.starts[entry] + plan.counts[entry] - sequence.prompt_length
    drafts = plan.token_ids[first + 1 : entry + 1]
    return SamplePosition(index, plan.req_indices[entry], sequence, sampling, answered, drafts)


class _Inspected(NamedTuple):
    """Consecutive tokens of a prompt whose logprobs were asked for."""

    sequence: Sequence
    alternatives: int
    first: int  # among the step's tokens
    following: list[int]


def _inspected(step: ScheduledStep, most: int) -> list[_Inspected]:
    """The memory budget allows for the logits of `most` tokens at a time."""
    plan, parts = step.plan, []
    offset = plan.decodes
    for entry in range(plan.decodes, len(plan.req_indices)):
        sequence, start, count = step.sequences[entry], plan.starts[entry], plan.counts[entry]
        if (top := sequence.top_prompt_logprobs) is not None:
            following = sequence.tokens[start + 1 : start + count + 1]
            for done in range(0, count, most):
                parts.append(
                    _Inspected(sequence, top, offset + done, following[done : done + most])
                )
        offset += count
    return parts


class InFlightStep:
    def __init__(
        self,
        step: ScheduledStep,
        runner: ModelRunner,
        edits: LogitsProcessor,
        relay: Callable[[bytes], None] | None,
    ) -> None:
        """Launches the step. One that asks for nothing more stays wholly inside its graphs."""
        self.step = step
        self.launched_at = time.monotonic()
        self.failures: list[tuple[Sequence, str]] = []
        self._runner = runner
        self._edits = edits
        self._edited: list[SamplePosition] = []
        self._reported: dict[int, int] = {}  # how many alternatives, by row of the logits
        self._answer_logprobs: PendingLogprobs | None = None
        self._prompt_logprobs: list[tuple[Sequence, PendingLogprobs]] = []
        plan = step.plan
        for sequence in step.admitted:
            edits.admit(sequence)
        for index, entry in enumerate(plan.sampled):
            sequence = step.sequences[entry]
            assert sequence.sampling is not None
            if needs_processing(sequence.sampling):
                self._edited.append(_draw(step, index, sequence.sampling))
            if sequence.sampling.logprobs is not None:
                self._reported[index] = sequence.sampling.logprobs
        self._inspected = _inspected(step, runner.max_num_seqs)
        plan.inspected = [
            (part.first, part.first + len(part.following)) for part in self._inspected
        ]
        plan.adjusted = bool(self._edited or self._reported)
        if relay:
            relay(encode_step(plan))
        self.launched = runner.launch(
            plan,
            process_logits=self._adjust if plan.adjusted else None,
            inspect_hidden=self._inspect if plan.inspected else None,
        )
        edits.count(self.launched.token_tensor, self._edited)
        if self._reported:
            tokens = self.launched.token_tensor[self._reported_rows]
            alternatives = list(self._reported.values())
            self._answer_logprobs = PendingLogprobs(self._unedited, tokens, alternatives)
            del self._unedited
            self.launched.mark_end()

    def read(self) -> tuple[list[int], dict[int, Logprobs]]:
        """Once done: the sampled tokens, and their logprobs by entry of the plan."""
        for sequence, pending in self._prompt_logprobs:
            sequence.prompt_logprobs += pending.read()
        logprobs = self._answer_logprobs.read() if self._answer_logprobs else []
        entries = (self.step.plan.sampled[index] for index in self._reported)
        return self.launched.tokens(), dict(zip(entries, logprobs, strict=True))

    def _adjust(self, logits: Tensor) -> None:
        if self._reported:
            self._reported_rows = upload(list(self._reported), logits.device)
            self._unedited = logits[self._reported_rows].log_softmax(dim=1)
        self.failures = self._edits.apply(logits, self._edited)

    def _inspect(self, hidden: Tensor) -> None:
        for sequence, top, first, following in self._inspected:
            logits = self._runner.logits(hidden[first : first + len(following)])
            tokens = upload(following, hidden.device)
            pending = PendingLogprobs(logits.log_softmax(dim=1), tokens, [top] * len(following))
            self._prompt_logprobs.append((sequence, pending))
