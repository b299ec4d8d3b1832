"""Biases, penalties, minimum lengths and grammars: what a request changes before the draw."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.core.sequence import Sequence
from engine.runner.batch import upload
from engine.runner.model_runner import ModelRunner
from engine.sample.grammar import GrammarError, Grammars
from protocol.requests import SamplingParams

# Below any logit, yet finite: where a grammar allows nothing but a stop token, it still wins.
TOO_EARLY = -1e9


class SamplePosition(NamedTuple):
    place: int  # among the step's logits
    req_index: int
    sequence: Sequence
    sampling: SamplingParams
    answered: int  # tokens of the answer before this one, counting its drafts
    drafts: list[int]  # that must be accepted for this draw to count


def is_penalised(sampling: SamplingParams) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


def needs_processing(sampling: SamplingParams) -> bool:
    return bool(
        sampling.logit_bias or sampling.min_tokens or sampling.grammar or is_penalised(sampling)
    )


class LogitsProcessor:
    """Only grammars need the last token on the host. The rest keeps steps overlapped."""

    def __init__(self, runner: ModelRunner, grammars: Grammars) -> None:
        self._device = runner.device
        self._shape = (runner.max_num_seqs, runner.info.vocab_size)
        self._grammars = grammars

    def admit(self, sequence: Sequence) -> None:
        """Call when a sequence takes a row."""
        if sequence.sampling and is_penalised(sequence.sampling):
            prompt, answer = np.split(np.array(sequence.tokens), [sequence.prompt_length])
            seen = 2 * np.bincount(answer, minlength=self._shape[1])
            seen[prompt] += 1
            self._seen[sequence.req_index] = upload(seen, self._device)

    def apply(self, logits: Tensor, draws: list[SamplePosition]) -> list[tuple[Sequence, str]]:
        """Edits the logits in place. Returns the sequences whose grammars failed, and why."""
        self._bias(logits, draws)
        self._penalise(logits, [draw for draw in draws if is_penalised(draw.sampling)])
        return self._constrain(logits, draws)

    def count(self, tokens: Tensor, draws: list[SamplePosition]) -> None:
        """Note the tokens that were drawn, where they are."""
        penalised = [(draw.place, draw.req_index) for draw in draws if is_penalised(draw.sampling)]
        if penalised:
            indexes, req_indices = upload(penalised, self._device).T
            self._seen[req_indices, tokens[indexes]] += 2

    @functools.cached_property
    def _seen(self) -> Tensor:
        """By row and token: twice its count in the answer, plus one if it is in the prompt."""
        return torch.zeros(self._shape, dtype=torch.int32, device=self._device)

    def _bias(self, logits: Tensor, draws: list[SamplePosition]) -> None:
        places: list[tuple[int, int]] = []
        amounts: list[float] = []
        for index, _, _, sampling, answered, _ in draws:
            biases = sampling.logit_bias
            if answered < sampling.min_tokens:
                biases = biases | dict.fromkeys(sampling.stop_token_ids, TOO_EARLY)
            places += [(index, token) for token in biases]
            amounts += biases.values()
        if places:
            indexes, tokens = upload(places, self._device).T
            logits[indexes, tokens] += self._floats(amounts)

    def _penalise(self, logits: Tensor, draws: list[SamplePosition]) -> None:
        if not draws:
            return
        indexes, req_indices = upload(
            [(draw.place, draw.req_index) for draw in draws], self._device
        ).T
        penalties = [
            (s.repetition_penalty, s.frequency_penalty, s.presence_penalty)
            for s in (draw.sampling for draw in draws)
        ]
        repetition, frequency, presence = self._floats(penalties).T[:, :, None]
        edited, seen = logits[indexes], self._seen[req_indices]
        factor = torch.where(edited > 0, 1 / repetition, repetition)
        edited.mul_(factor.masked_fill_(seen == 0, 1.0))
        answered = seen.bitwise_right_shift_(1)
        edited.addcmul_(answered, frequency, value=-1)
        edited.addcmul_(answered.clamp_(max=1), presence, value=-1)
        logits[indexes] = edited

    def _constrain(self, logits: Tensor, draws: list[SamplePosition]) -> list[tuple[Sequence, str]]:
        indexes, masks, failures = [], [], []
        for index, _, sequence, sampling, _, drafts in draws:
            if not sampling.grammar:
                continue
            try:
                masks.append(self._grammars.allowed(sequence, sampling.grammar, drafts))
                indexes.append(index)
            except GrammarError as error:
                failures.append((sequence, str(error)))
        if masks:
            words = upload(np.stack(masks), self._device)[:, :, None]
            bits = torch.arange(32, dtype=torch.int32, device=self._device)
            forbidden = (words >> bits & 1 == 0).flatten(1)[:, : logits.shape[1]]
            req_indices = upload(indexes, self._device)
            logits[req_indices] = logits[req_indices].masked_fill_(forbidden, -torch.inf)
        return failures

    def _floats(self, values: list[float] | list[tuple[float, float, float]]) -> Tensor:
        return upload(np.array(values, np.float32).view(np.int32), self._device).view(torch.float32)
