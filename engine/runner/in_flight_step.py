"""One step from its launch until it is read, with its logits processing and logprobs."""

import time
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from engine.batch import upload
from engine.core.scheduler_output import ModelRunnerOutput
from engine.core.sequence import Sequence, SequenceStatus
from engine.core.step_builder import ScheduledStep
from engine.runner.model_runner import ModelRunner
from engine.runner.tp_follower import encode_step
from engine.sample.logits_processor import LogitsProcessor, SampledRun, needs_processing
from engine.sample.logprobs import LogprobsTensors, pack_prompt_logprobs, read_prompt_logprobs


class _PromptSlice(NamedTuple):
    """Consecutive tokens of a prompt whose logprobs were asked for."""

    entry: int
    alternatives: int
    first: int  # This is its index among the step's tokens.
    following: list[int]  # Each position reports the logprob of the token after it.


def _prompt_slices(step: ScheduledStep, longest: int) -> list[_PromptSlice]:
    """Cut such prompts up, since the memory budget allows for `longest` rows of logits."""
    plan, slices = step.plan, []
    offset = plan.decodes
    for entry in range(plan.decodes, len(plan.req_indices)):
        sequence, start, count = step.sequences[entry], plan.starts[entry], plan.counts[entry]
        if (top := sequence.top_prompt_logprobs) is not None:
            following = sequence.tokens[start + 1 : start + count + 1].tolist()
            for at in range(0, count, longest):
                slices.append(_PromptSlice(entry, top, offset + at, following[at : at + longest]))
        offset += count
    return slices


class InFlightStep:
    """Hooks what a step's requests ask for into the runner, and gathers the results afterwards.

    A step that needs neither logits processing nor logprobs runs wholly inside its CUDA graphs.
    Logits processing depends on the tokens before. So such a step's model is launched early like
    any other, and it samples once the step before it has been read.
    """

    def __init__(self, step: ScheduledStep, runner: ModelRunner, processor: LogitsProcessor):
        self.step = step
        self.failures: list[tuple[Sequence, str]] = []  # These sequences' grammars have failed.
        self._runner = runner
        self._processor = processor
        self._processed: list[SampledRun] = []
        self._defers = False
        self._alternatives: dict[int, int] = {}  # These rows of the logits report logprobs.
        self._logprobs: LogprobsTensors | None = None
        self._prompt_slices = _prompt_slices(step, runner.max_num_seqs)
        self._prompt_logprobs: list[Tensor] = []
        for index, entry in enumerate(step.plan.sampled):
            sampling = step.sequences[entry].sampling
            assert sampling is not None
            self._defers = self._defers or needs_processing(sampling)
            if sampling.logprobs is not None:
                self._alternatives[index] = sampling.logprobs

    def launch(self, relay: Callable[[bytes], None] | None) -> None:
        """Queue the step on this rank, and through `relay` on its tensor-parallel followers."""
        self.launched_at = time.monotonic()
        for sequence in self.step.admitted:
            self._processor.add_request(sequence)
        needs_logits = self._defers or bool(self._alternatives)
        if relay:
            slices = [(part.first, len(part.following)) for part in self._prompt_slices]
            relay(encode_step(self.step.plan, needs_logits, slices))
        self.launched = self._runner.launch(
            self.step.plan,
            process_logits=self._process_logits if needs_logits else None,
            inspect_hidden=self._score_prompts if self._prompt_slices else None,
            defer_sampling=self._defers,
        )
        if not self._defers:
            self._use_tokens()

    def sample(self) -> bool:
        """Queue the deferred sampling, unless the drafts have yet to reach the host.

        Every earlier step must have been read. Followers have queued their part, which waits.
        """
        if (inputs := self.launched.inputs()) is None:
            return False
        plan = self.step.plan
        for first, length in plan.runs():
            sequence = self.step.sequences[entry := plan.sampled[first]]
            sampling, ended = sequence.sampling, sequence.status is SequenceStatus.FINISHED
            if sampling and needs_processing(sampling) and not ended:
                req_index, drafts = plan.req_indices[entry], inputs[entry + 1 : entry + length]
                self._processed.append(SampledRun(first, req_index, sequence, sampling, drafts))
        self.launched.sample()
        self._use_tokens()
        return True

    def read(self) -> ModelRunnerOutput:
        """Call this once the step is done."""
        output = self.launched.result()
        for part, words in zip(self._prompt_slices, self._prompt_logprobs, strict=True):
            output.prompt_logprobs.append((part.entry, read_prompt_logprobs(words)))
        if self._logprobs:
            entries = (self.step.plan.sampled[index] for index in self._alternatives)
            output.logprobs.update(zip(entries, self._logprobs.to_lists(), strict=True))
        return output

    def _use_tokens(self) -> None:
        launched = self.launched
        self._processor.count_tokens(launched.token_tensor, self._processed)
        if self._alternatives:
            tokens = launched.token_tensor[self._reported_rows]
            alternatives = list(self._alternatives.values())
            self._logprobs = LogprobsTensors(self._raw_logprobs, tokens, alternatives)
            del self._raw_logprobs
            launched.mark_end()

    def _process_logits(self, logits: Tensor) -> None:
        if self._alternatives:  # Logprobs are the model's own, so they are taken first.
            self._reported_rows = upload(list(self._alternatives), logits.device)
            self._raw_logprobs = logits[self._reported_rows].log_softmax(dim=1)
        self.failures = self._processor.apply(logits, self._processed)

    def _score_prompts(self, hidden: Tensor) -> None:
        for _, top, first, following in self._prompt_slices:
            logprobs = self._runner.logits(hidden[first : first + len(following)]).log_softmax(1)
            tokens = upload(following, hidden.device)
            self._prompt_logprobs.append(pack_prompt_logprobs(logprobs, tokens, top))
