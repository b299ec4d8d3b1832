"""Writes down the scheduler's decisions for one step, as a plan for the runner."""

from dataclasses import dataclass
from typing import NamedTuple

from engine.core.scheduler_output import PENDING_TOKEN, Guess, NewRequest, SchedulerOutput
from engine.core.sequence import Sequence, sampling_key
from protocol.requests import SamplingParams

_NO_SAMPLING = SamplingParams(max_tokens=0)


class PlannedDrafts(NamedTuple):
    """The drafts that a sequence should verify. It must have sampled at its request index."""

    length: int
    # These may follow its known tokens. Without them, the drafter has left drafts on the device.
    guess: list[int] | None = None


@dataclass(slots=True)
class ScheduledStep:
    """A step's plan, with the sequences that its integers stand for."""

    plan: SchedulerOutput
    sequences: list[Sequence]  # There is one for each entry of the plan.
    admitted: list[Sequence]  # There is one for each of its new requests.


class StepBuilder:
    """The scheduler's helper, which gathers a step's work and writes it with the decodes first."""

    def __init__(self, budget: int) -> None:
        self.budget = budget  # The step still has room for this many tokens.
        self.plan = SchedulerOutput()
        self.decodes: list[Sequence] = []  # A sequence is repeated for each of its drafts.
        self.chunks: list[tuple[Sequence, int]] = []
        self.prompt_tokens = 0
        self.table_entries = 0  # The sequences that join the batch bring this many.
        self._admitted: list[Sequence] = []

    def assign_index(self, sequence: Sequence, req_index: int) -> None:
        sequence.req_index = req_index
        self.table_entries += sum(len(table.pages) - table.first for table in sequence.kv.tables)
        sampling = sequence.sampling or _NO_SAMPLING
        key = sampling_key(sampling.seed, sequence.choice)
        self.plan.new_requests.append(NewRequest(req_index, sampling, key))
        self._admitted.append(sequence)

    def add_decode(self, sequence: Sequence, count: int, guess: list[int] | None) -> None:
        """Add a sequence's last token, and `count - 1` drafts."""
        assert sequence.req_index is not None
        self.decodes += [sequence] * count
        if guess and count > 1:
            self.plan.guesses.append(Guess(sequence.req_index, len(sequence.tokens), guess))

    def build(self) -> ScheduledStep:
        """Write the plan, and count its tokens as computed in their sequences."""
        self._write_decodes()
        for sequence, count in self.chunks:
            self._write_chunk(sequence, count)
        sequences = self.decodes + [sequence for sequence, _ in self.chunks]
        return ScheduledStep(self.plan, sequences, self._admitted)

    def _write_decodes(self) -> None:
        plan, previous, nth_draft = self.plan, None, 0
        for sequence in self.decodes:
            nth_draft, previous = nth_draft + 1 if sequence is previous else 0, sequence
            assert sequence.req_index is not None
            plan.req_indices.append(sequence.req_index)
            plan.starts.append(sequence.computed)
            if not sequence.num_output_placeholders:
                plan.token_ids.append(sequence.tokens[-1])
            else:
                plan.token_ids.append(PENDING_TOKEN - nth_draft)
            self.prompt_tokens += sequence.computed < sequence.admitted_length
            sequence.computed += 1
            sequence.steps_in_flight += 1
            sequence.num_output_placeholders += 1
        plan.decodes = len(self.decodes)
        plan.counts += [1] * plan.decodes
        plan.sampled += range(plan.decodes)

    def _write_chunk(self, sequence: Sequence, count: int) -> None:
        assert sequence.req_index is not None
        plan, start, end = self.plan, sequence.computed, sequence.computed + count
        if end == len(sequence.tokens):
            plan.sampled.append(len(plan.req_indices))
            sequence.num_output_placeholders += 1
        else:
            plan.following[len(plan.req_indices)] = sequence.tokens[end]
        plan.req_indices.append(sequence.req_index)
        plan.starts.append(start)
        plan.counts.append(count)
        plan.token_ids += sequence.tokens[start:end]
        self.prompt_tokens += count
        sequence.computed = end
        sequence.steps_in_flight += 1
