"""What a request changes before sampling: biases, penalties, and which tokens are allowed."""

import functools
from array import array
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from engine.batch import upload
from engine.core.sequence import Sequence
from engine.runner.model_runner import ModelRunner
from engine.sample.grammar import Grammars
from engine.sample.grammar_matcher import bitmask, mask_words
from protocol.requests import SamplingParams

# This bias bans stop tokens before `min_tokens`. It is finite, so that a stop token still wins
# where a grammar allows nothing else.
TOO_EARLY = -1e9


class SampledRun(NamedTuple):
    """A sequence's rows of a step's logits: one after its last token, and one after each draft."""

    first_row: int
    req_index: int
    sequence: Sequence
    sampling: SamplingParams
    drafts: list[int]

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + 1 + len(self.drafts))


class _Position(NamedTuple):
    """One of those rows."""

    logits_row: int
    req_index: int
    sampling: SamplingParams
    drafts: list[int]  # Its token counts only if these drafts are accepted.


def _penalised(runs: list[SampledRun]) -> list[_Position]:
    return [
        _Position(row, run.req_index, run.sampling, run.drafts[:nth])
        for run in runs
        if is_penalised(run.sampling)
        for nth, row in enumerate(run.rows)
    ]


def is_penalised(sampling: SamplingParams) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


def needs_processing(sampling: SamplingParams) -> bool:
    restricted = sampling.min_tokens or sampling.grammar or sampling.allowed_token_ids
    return bool(restricted or sampling.logit_bias or is_penalised(sampling))


class LogitsProcessor:
    """Changes a step's logits on the device, as each request asks."""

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

    def apply(self, logits: Tensor, runs: list[SampledRun]) -> list[tuple[Sequence, str]]:
        """Edit the logits in place. Return the sequences whose grammars failed, and why."""
        self._bias(logits, runs)
        self._penalise(logits, _penalised(runs))
        self._keep_allowed(logits, runs)
        return self._constrain(logits, [run for run in runs if run.sampling.grammar])

    def count_tokens(self, tokens: Tensor, runs: list[SampledRun]) -> None:
        """Add the sampled tokens to the penalties' counts, without reading them on the host."""
        penalised = _penalised(runs)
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

    def _bias(self, logits: Tensor, runs: list[SampledRun]) -> None:
        rows, token_ids, amounts = array("i"), array("i"), array("f")
        for run in runs:
            sampling, answered = run.sampling, len(run.sequence.tokens) - run.sequence.prompt_length
            if not (sampling.logit_bias or answered < sampling.min_tokens):
                continue
            for before, row in enumerate(run.rows, answered):
                biases = sampling.logit_bias
                if before < sampling.min_tokens:
                    biases = biases | dict.fromkeys(sampling.stop_token_ids, TOO_EARLY)
                rows += array("i", [row]) * len(biases)
                token_ids.fromlist([*biases])
                amounts.fromlist([*biases.values()])
        if rows:
            indexes, tokens = upload(np.stack([rows, token_ids]), self._device)
            logits[indexes, tokens] += self._floats(amounts)

    def _penalise(self, logits: Tensor, positions: list[_Position]) -> None:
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

    def _keep_allowed(self, logits: Tensor, runs: list[SampledRun]) -> None:
        rows: list[int] = []
        masks: list[np.ndarray] = []
        for run in runs:
            if not run.sampling.allowed_token_ids:
                continue
            owner = next(iter(run.sequence.siblings), run.sequence)  # Choices share one mask.
            if owner not in self._allowed:
                self._allowed[owner] = bitmask(run.sampling.allowed_token_ids, self._shape[1])
            masks += [self._allowed[owner]] * len(run.rows)
            rows += run.rows
        if rows:
            self._mask(logits, rows, upload(np.stack(masks), self._device))

    def _constrain(self, logits: Tensor, runs: list[SampledRun]) -> list[tuple[Sequence, str]]:
        if not runs:
            return []
        rows = [row for run in runs for row in run.rows]
        shape = len(rows), mask_words(self._shape[1])
        masks = torch.empty(shape, dtype=torch.int32, pin_memory=logits.is_cuda)
        failures = self._grammars.fill(masks.numpy(), [(run.sequence, run.drafts) for run in runs])
        self._mask(logits, rows, masks.to(self._device, non_blocking=True))
        return failures

    def _mask(self, logits: Tensor, rows: list[int], masks: Tensor) -> None:
        """In each of these rows, forbid the tokens that its bitmask leaves out."""
        if len(rows) < len(logits):  # Masks are far smaller than logits, so those stay in place.
            every = masks.new_full((len(logits), masks.shape[1]), -1)
            masks = every.index_copy_(0, upload(rows, self._device).long(), masks)
        forbidden = self._zero_bits.index_select(0, masks.view(torch.uint8).flatten().int())
        forbidden = forbidden.view(torch.bool).view(len(logits), -1)
        logits.masked_fill_(forbidden[:, : logits.shape[1]], -torch.inf)

    @functools.cached_property
    def _zero_bits(self) -> Tensor:
        """For each byte, eight booleans in one word, which say which of its bits are 0."""
        flags = np.unpackbits(~np.arange(256, dtype=np.uint8), bitorder="little")
        return upload(flags.view(np.int32), self._device).view(torch.int64)

    def _floats(self, values: ArrayLike) -> Tensor:
        return upload(np.array(values, np.float32).view(np.int32), self._device).view(torch.float32)
