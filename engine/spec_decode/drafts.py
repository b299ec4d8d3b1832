"""Chooses each sequence's drafts: those of the model's drafter, or n-grams from its own text."""

from array import array
from weakref import WeakKeyDictionary

from engine.core.scheduler_output import ModelRunnerOutput
from engine.core.sequence import Sequence, SequenceStatus
from engine.core.step_builder import ScheduledStep
from engine.spec_decode.draft_budget import DraftBudget

NGRAM_SIZES = (4, 3, 2)
SEARCHED_TOKENS = 1 << 15  # This keeps the host's time for a step independent of the context.
_TOKEN_BYTES = array("I").itemsize


class DraftManager:
    """Decides, between two steps, which drafts the next one verifies."""

    def __init__(self, count: int, eos_token_ids: tuple[int, ...]) -> None:
        self._count = count
        self._eos_token_ids = eos_token_ids
        self.budget = DraftBudget()
        self._texts: WeakKeyDictionary[Sequence, bytearray] = WeakKeyDictionary()

    def prepare(
        self, step: ScheduledStep, result: ModelRunnerOutput, seconds: float
    ) -> dict[Sequence, list[int]]:
        """Return drafts for the sequences that sampled in a step, which took `seconds`."""
        plan, prepared = step.plan, {}
        sampled = dict.fromkeys(step.sequences[entry] for entry in plan.sampled)
        going_on = [(i, s) for i, s in enumerate(sampled) if s.status is SequenceStatus.RUNNING]
        lengths = [self._count] * len(going_on)
        if result.confidences and going_on:
            if plan.load.only_decodes and all(load.only_decodes for load in plan.loads):
                self.budget.observe(plan.decodes, seconds)
            lengths = self.budget.lengths([result.confidences[index] for index, _ in going_on])
        for (index, sequence), length in zip(going_on, lengths, strict=True):
            from_drafter = result.drafts[index] if result.drafts else None
            drafts = self.propose(sequence, from_drafter)[:length]
            # A grammar's matcher cannot be rolled back over an EOS token.
            if sequence.sampling and sequence.sampling.grammar:
                ends = (i for i, token in enumerate(drafts) if token in self._eos_token_ids)
                drafts = drafts[: next(ends, len(drafts))]
            prepared[sequence] = drafts
        return prepared

    def propose(self, sequence: Sequence, from_drafter: list[int] | None) -> list[int]:
        """Without a drafter, guess what followed the last few tokens when they last came."""
        if from_drafter is not None:
            return from_drafter
        text = self._texts.setdefault(sequence, bytearray())
        text += array("I", sequence.tokens[len(text) // _TOKEN_BYTES :]).tobytes()
        oldest = max(0, len(text) - SEARCHED_TOKENS * _TOKEN_BYTES)
        for size in NGRAM_SIZES:
            place = text.rfind(text[-size * _TOKEN_BYTES :], oldest, len(text) - _TOKEN_BYTES)
            if place >= 0 and place % _TOKEN_BYTES == 0:
                start = place // _TOKEN_BYTES + size
                followed = sequence.tokens[start : start + self._count]
                return (followed * self._count)[: self._count]  # A short loop is repeated.
        return []
