"""Predicts which drafts will be accepted, before the host has seen them or their confidences.

A chance is the product of three things: the drafter's recent confidence for that request, how far
confidences have come true at that position on this worker, and how far for that request. All
evidence fades, so drafts that have been given up are tried again in time.
"""

import numpy as np

PRIOR = 0.8  # This is the confidence until a drafter states one.
CONFIDENCE_SMOOTHING = 0.3
FADING = 0.02  # Evidence loses this share of its weight in each step.
TRUST = 2.0  # A confidence weighs as much as this many accepted drafts.


class _Tally:
    """The drafts that were accepted, against those that were expected to be."""

    def __init__(self, size: int) -> None:
        self.accepted, self.expected = self.counts = np.zeros((2, size))

    @property
    def ratio(self) -> np.ndarray:
        return (self.accepted + TRUST) / (self.expected + TRUST)


class Acceptance:
    """Keeps that evidence by request index."""

    def __init__(self, max_num_seqs: int, drafts: int) -> None:
        self._confidences = np.full((max_num_seqs, drafts), PRIOR)
        self._by_position, self._by_request = _Tally(drafts), _Tally(max_num_seqs)

    def reset(self, req_indices: list[int]) -> None:
        self._confidences[req_indices] = PRIOR
        self._by_request.counts[:, req_indices] = 0

    def chances(self, req_indices: list[int]) -> np.ndarray:
        """Return, as [request, draft], the chance that a draft is right when those before are."""
        chances = self._confidences[req_indices] * self._by_position.ratio
        return np.minimum(1.0, chances * self._by_request.ratio[req_indices, None])

    def observe(self, req_indices: np.ndarray, verified: np.ndarray, accepted: np.ndarray) -> None:
        """Take in how many drafts a step verified for each request, and how many were right."""
        by_position, by_request = self._by_position, self._by_request
        by_position.counts *= 1 - FADING
        by_request.counts *= 1 - FADING
        self._confidences += FADING * (PRIOR - self._confidences)
        positions = np.arange(self._confidences.shape[1])
        # The drafts after the first wrong one tell nothing.
        tried = positions < np.minimum(verified, accepted + 1)[:, None]
        expected = self._confidences[req_indices] * tried
        by_position.accepted += (positions < accepted[:, None]).sum(axis=0)
        by_position.expected += expected.sum(axis=0)
        by_request.accepted[req_indices] += accepted
        by_request.expected[req_indices] += expected @ by_position.ratio

    def note_confidences(self, req_indices: np.ndarray, confidences: np.ndarray) -> None:
        change = np.nan_to_num(confidences) - self._confidences[req_indices]
        self._confidences[req_indices] += CONFIDENCE_SMOOTHING * change
