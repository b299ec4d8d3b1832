"""Shortens the steps of a flood of prompts, while other tenants' prompts keep arriving.

A step cannot be interrupted, so going first is not enough: a prompt would still wait for the
flood's step under way, and then share a full one with it.
"""

from collections.abc import Mapping

from engine.core.sequence import Sequence
from engine.core.step_builder import PlannedDrafts
from protocol.requests import YIELDING_PRIORITY

LEAST_TOKENS = 512  # A shorter step would be mostly overhead.
REMEMBERED_STEPS = 1024  # After this many steps with nobody to yield to, they are full again.

Drafts = Mapping[Sequence, PlannedDrafts]


class StepLimit:
    """Decides how many tokens a step may have."""

    def __init__(self) -> None:
        self.in_use = False  # Some request has had to yield.
        self._tokens = self._steps_left = 0
        self._hurried = False  # The last step left out those that yield.

    def tokens(self, sequences: list[Sequence], drafts: Drafts, most: int) -> int:
        """`sequences` are those that run, and the first and last that wait."""
        urgent = [each for each in sequences if each.priority < YIELDING_PRIORITY]
        prompt_tokens = self._note_prompts(urgent)
        # A first token gets a step without the flood's answers, but they never miss two in a row.
        self._hurried = not self._hurried and any(map(_awaits_first_token, urgent))
        if len(urgent) == len(sequences) or not (self._steps_left or self._hurried):
            return most
        self._steps_left = max(0, self._steps_left - 1)
        if self._hurried:
            return min(most, _answer_tokens(urgent, drafts) + prompt_tokens)
        return min(most, _answer_tokens(sequences, drafts) + (prompt_tokens or self._tokens))

    def _note_prompts(self, urgent: list[Sequence]) -> int:
        """Return the tokens that these prompts have left, and remember how long they are."""
        left = 0
        for sequence in urgent:
            if sequence.work and not sequence.answering:
                left += min(sequence.work.uncached, sequence.target_length - sequence.computed)
                # Two steps can be in flight, and together they may take as long as this prompt.
                self._tokens = max(LEAST_TOKENS, sequence.work.uncached // 2)
                self._steps_left = REMEMBERED_STEPS
        return left


def _awaits_first_token(sequence: Sequence) -> bool:
    return sequence.answering and sequence.computed < sequence.prompt_length


def _answer_tokens(sequences: list[Sequence], drafts: Drafts) -> int:
    answers = (sequence for sequence in sequences if sequence.answering)
    return sum(1 + (drafts[each].length if each in drafts else 0) for each in answers)
