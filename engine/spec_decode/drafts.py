"""Chooses each sequence's drafts: those of the MTP module, or n-grams from its own text."""

from array import array
from weakref import WeakKeyDictionary

from engine.core.sequence import Sequence, SequenceStatus
from engine.core.step_builder import ScheduledStep
from engine.sample.logits_processor import is_penalised

NGRAM_SIZES = (4, 3, 2)
SEARCHED_TOKENS = 1 << 15  # This keeps the host's time for a step independent of the context.
_TOKEN_BYTES = array("I").itemsize


class DraftManager:
    """Decides, between two steps, which drafts the next one verifies."""

    def __init__(self, count: int, eos_token_ids: tuple[int, ...]) -> None:
        self._count = count
        self._eos_token_ids = eos_token_ids
        self._texts: WeakKeyDictionary[Sequence, bytearray] = WeakKeyDictionary()

    def prepare(
        self, step: ScheduledStep, mtp_drafts: list[list[int]] | None
    ) -> dict[Sequence, list[int]]:
        """Return drafts for the sequences that sampled in a step, which has just been read."""
        prepared = {}
        sampled = dict.fromkeys(step.sequences[entry] for entry in step.plan.sampled)
        for index, sequence in enumerate(sampled):
            sampling = sequence.sampling
            # Penalties count tokens on the device, where a rejected one could not be taken back.
            if (
                sequence.status is not SequenceStatus.RUNNING
                or sampling is None
                or is_penalised(sampling)
            ):
                continue
            drafts = self.propose(sequence, None if mtp_drafts is None else mtp_drafts[index])
            if sampling.grammar:  # A grammar's matcher cannot be rolled back over an EOS token.
                ends = (i for i, token in enumerate(drafts) if token in self._eos_token_ids)
                drafts = drafts[: next(ends, len(drafts))]
            prepared[sequence] = drafts
        return prepared

    def propose(self, sequence: Sequence, from_mtp: list[int] | None) -> list[int]:
        """Without an MTP module, guess what followed the last few tokens when they last came."""
        if from_mtp is not None:
            return from_mtp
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
