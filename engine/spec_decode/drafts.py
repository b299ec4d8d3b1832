"""The host's part in speculation: how many drafts each sequence verifies, and whether to draft.

A step is planned while the one before it is still running. So the host knows neither where a
sequence will stand nor what the drafter will write, and leaves both to the device.
"""

from collections.abc import Iterable

import numpy as np

from engine.core.scheduler_output import ModelRunnerOutput
from engine.core.sequence import Sequence
from engine.core.step_builder import PlannedDrafts, ScheduledStep
from engine.spec_decode.acceptance import Acceptance
from engine.spec_decode.draft_budget import LEAST_CHANCE, DraftBudget
from engine.spec_decode.ngram import guess_by_ngrams


class DraftManager:
    """Plans the drafts of each step, and learns from its results."""

    def __init__(self, count: int, max_num_seqs: int, has_drafter: bool) -> None:
        self._count, self._has_drafter = count, has_drafter
        self.guess = None if has_drafter else guess_by_ngrams
        self.acceptance, self.budget = Acceptance(max_num_seqs, count), DraftBudget()
        self.run_drafter = has_drafter  # The step that was planned last should end with drafting.
        # The device knows the length of these request indices, and has the drafter's drafts.
        self._ready = np.zeros(max_num_seqs, bool)

    def plan(self, running: Iterable[Sequence]) -> dict[Sequence, PlannedDrafts]:
        """Choose the drafts of the next step."""
        indices = {s: s.req_index for s in running if s.req_index is not None and s.answering}
        if not indices:
            return {}
        req_indices = list(indices.values())
        chances = self.acceptance.chances(req_indices)
        self.run_drafter = self._has_drafter and self.budget.worth_drafting(chances)
        ready = self._ready[req_indices] & (chances[:, 0] >= LEAST_CHANCE)
        guesses: dict[Sequence, list[int]] = {}
        if self.guess:
            for row, sequence in enumerate(indices):
                if ready[row]:
                    count = sequence.num_output_placeholders + self._count
                    guesses[sequence] = self.guess(sequence, count)
                    ready[row] = bool(guesses[sequence])
        lengths = self.budget.lengths(chances * ready[:, None], self.run_drafter)
        return {
            sequence: PlannedDrafts(length, guesses.get(sequence))
            for sequence, length in zip(indices, lengths, strict=True)
            if length
        }

    def launched(self, step: ScheduledStep) -> None:
        plan = step.plan
        admitted = [request.req_index for request in plan.new_requests]
        self.acceptance.reset(admitted)
        self._ready[admitted] = False
        sampled = [plan.req_indices[entry] for entry in plan.sampled]
        self._ready[sampled] = plan.run_drafter or not self._has_drafter

    def observe(self, step: ScheduledStep, result: ModelRunnerOutput) -> None:
        plan = step.plan
        if not plan.sampled:
            return
        loads = plan.loads or [plan.load]
        if all(load.only_decodes for load in loads):  # Data-parallel ranks wait for the fullest.
            tokens = max(load.tokens for load in loads)
            drafted = max(load.drafting_sequences for load in loads) if self._has_drafter else 0
            self.budget.observe(tokens, result.model_s, drafted, result.drafter_s)
        first, length = np.array(plan.runs()).T
        entries = [plan.sampled[index] for index in first.tolist()]
        # A request index may have passed to another sequence since the step was planned.
        kept = np.flatnonzero([step.sequences[e].req_index == plan.req_indices[e] for e in entries])
        req_indices = np.array([plan.req_indices[entry] for entry in entries])[kept]
        self.acceptance.observe(req_indices, length[kept] - 1, np.array(result.accepted)[kept])
        if result.confidences:
            self.acceptance.note_confidences(req_indices, np.array(result.confidences)[kept])
