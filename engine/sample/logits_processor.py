"""What a request changes before sampling: biases, penalties, and which tokens are allowed."""

import functools
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from engine.batch import upload
from engine.core.sequence import Sequence
from engine.runner.model_runner import ModelRunner
from engine.sample.grammar import GrammarError, Grammars
from protocol.requests import SamplingParams

# This bias bans stop tokens before `min_tokens`. It is finite, so that a stop token still wins
# where a grammar allows nothing else.
TOO_EARLY = -1e9


class SamplePosition(NamedTuple):
    """One row of a step's logits that needs processing."""

    logits_row: int
    req_index: int
    sequence: Sequence
    sampling: SamplingParams
    answered: int  # This many tokens of the answer come before it, counting drafts.
    drafts: list[int]  # Its token counts only if these drafts are accepted.


def is_penalised(sampling: SamplingParams) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


def needs_processing(sampling: SamplingParams) -> bool:
    restricted = sampling.min_tokens or sampling.grammar or sampling.allowed_token_ids
    return bool(restricted or sampling.logit_bias or is_penalised(sampling))


class LogitsProcessor:
    """Changes a step's logits on the device, as each request asks.

    Only a grammar needs the previous token on the host. The rest lets steps overlap.
    """

    def __init__(self, runner: ModelRunner, grammars: Grammars) -> None:
        self._device = runner.device
        self._shape = (runner.max_num_seqs, runner.info.vocab_size)
        self._grammars = grammars
        self._allowed: WeakKeyDictionary[Sequence, np.ndarray] = WeakKeyDictionary()

    def add_request(self, sequence: Sequence) -> None:
        """Count a sequence's tokens for its penalties, when it takes a request index."""
        if sequence.sampling and is_penalised(sequence.sampling):
            prompt, answer = np.split(np.array(sequence.tokens), [sequence.prompt_length])
            seen = 2 * np.bincount(answer, minlength=self._shape[1])
            seen[prompt] += 1
            self._seen[sequence.req_index] = upload(seen, self._device)

    def apply(self, logits: Tensor, positions: list[SamplePosition]) -> list[tuple[Sequence, str]]:
        """Edit the logits in place. Return the sequences whose grammars failed, and why."""
        self._bias(logits, positions)
        self._penalise(
            logits, [position for position in positions if is_penalised(position.sampling)]
        )
        self._keep_allowed(logits, positions)
        return self._constrain(logits, positions)

    def count_tokens(self, tokens: Tensor, positions: list[SamplePosition]) -> None:
        """Add the sampled tokens to the penalties' counts, without reading them on the host."""
        penalised = [position for position in positions if is_penalised(position.sampling)]
        if not penalised:
            return
        places = [(position.logits_row, position.req_index) for position in penalised]
        indexes, req_indices = upload(places, self._device).T
        counts = torch.full_like(indexes, 2)
        # A token counts only if each draft before it was the token sampled there.
        checks = [
            (number, position.logits_row - len(position.drafts) + earlier, draft)
            for number, position in enumerate(penalised)
            for earlier, draft in enumerate(position.drafts)
        ]
        if checks:
            numbers, rows, drafts = upload(checks, self._device).T
            counts.index_add_(0, numbers, -2 * (tokens[rows] != drafts).int()).clamp_(min=0)
        self._seen.index_put_((req_indices, tokens[indexes]), counts, accumulate=True)

    @functools.cached_property
    def _seen(self) -> Tensor:
        """For each request and token, twice its count in the answer, plus 1 if in the prompt."""
        return torch.zeros(self._shape, dtype=torch.int32, device=self._device)

    def _bias(self, logits: Tensor, positions: list[SamplePosition]) -> None:
        cells: list[tuple[int, int]] = []
        amounts: list[float] = []
        for index, _, _, sampling, answered, _ in positions:
            biases = sampling.logit_bias
            if answered < sampling.min_tokens:
                biases = biases | dict.fromkeys(sampling.stop_token_ids, TOO_EARLY)
            cells += [(index, token) for token in biases]
            amounts += biases.values()
        if cells:
            indexes, tokens = upload(cells, self._device).T
            logits[indexes, tokens] += self._floats(amounts)

    def _penalise(self, logits: Tensor, positions: list[SamplePosition]) -> None:
        if not positions:
            return
        indexes, req_indices = upload(
            [(position.logits_row, position.req_index) for position in positions], self._device
        ).T
        penalties = [
            (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
            for s in (position.sampling for position in positions)
        ]
        repetition, frequency, presence = self._floats(penalties).T[:, :, None]
        edited, seen = logits[indexes], self._seen[req_indices]
        drafted = [(row, draft) for row, each in enumerate(positions) for draft in each.drafts]
        if drafted:
            rows, drafts = upload(drafted, self._device).T
            seen.index_put_((rows, drafts), torch.full_like(rows, 2), accumulate=True)
        factor = torch.where(edited > 0, 1 / repetition, repetition)
        edited.mul_(factor.masked_fill_(seen == 0, 1.0))
        answered = seen.bitwise_right_shift_(1)
        edited.addcmul_(answered, frequency, value=-1)
        edited.addcmul_(answered.clamp_(max=1), presence, value=-1)
        logits[indexes] = edited

    def _keep_allowed(self, logits: Tensor, positions: list[SamplePosition]) -> None:
        indexes, masks = [], []
        for index, _, sequence, sampling, _, _ in positions:
            if not sampling.allowed_token_ids:
                continue
            if sequence not in self._allowed:
                flags = np.zeros(-(-logits.shape[1] // 32) * 32, bool)
                flags[list(sampling.allowed_token_ids)] = True
                self._allowed[sequence] = np.packbits(flags, bitorder="little").view(np.int32)
            masks.append(self._allowed[sequence])
            indexes.append(index)
        self._mask(logits, indexes, masks)

    def _constrain(
        self, logits: Tensor, positions: list[SamplePosition]
    ) -> list[tuple[Sequence, str]]:
        indexes, masks, failures = [], [], []
        for index, _, sequence, sampling, _, drafts in positions:
            if not sampling.grammar:
                continue
            try:
                masks.append(self._grammars.allowed(sequence, sampling.grammar, drafts))
                indexes.append(index)
            except GrammarError as error:
                failures.append((sequence, str(error)))
        self._mask(logits, indexes, masks)
        return failures

    def _mask(self, logits: Tensor, indexes: list[int], masks: list[np.ndarray]) -> None:
        """In each of these rows, forbid the tokens that its bitmask of 32-bit words leaves out."""
        if masks:
            words = upload(np.stack(masks), self._device)[:, :, None]
            bits = torch.arange(32, dtype=torch.int32, device=self._device)
            forbidden = (words >> bits & 1 == 0).flatten(1)[:, : logits.shape[1]]
            rows = upload(indexes, self._device)
            logits[rows] = logits[rows].masked_fill_(forbidden, -torch.inf)

    def _floats(self, values: list[float] | list[tuple[float, float, float]]) -> Tensor:
        return upload(np.array(values, np.float32).view(np.int32), self._device).view(torch.float32)
