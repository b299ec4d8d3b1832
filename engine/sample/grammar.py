"""Which tokens a request's grammar allows next."""

import functools
from collections.abc import Iterable
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import (
    fill_next_token_bitmask_par,
    fill_next_token_bitmask_par_with_draft_tokens,
)

from engine.core.sequence import Sequence
from engine.tokenizer_files import read_tokenizer_text
from protocol.errors import ConfigError
from protocol.status import ModelInfo

# Compiling stalls every stream, so the choices of a request and its repeats share the result.
COMPILED_GRAMMARS = 16
# A step's masks must be ready before its model ends, so several threads build them.
MASK_THREADS = 8


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def bitmask(token_ids: Iterable[int], vocab_size: int) -> np.ndarray:
    """Return a mask that allows just these tokens, as one bit for each in 32-bit words."""
    flags = np.zeros(32 * mask_words(vocab_size), bool)
    flags[list(token_ids)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


class GrammarError(Exception):
    """A request's grammar could not be compiled or followed. Only that request ends."""


class Grammars:
    """Keeps a matcher for each sequence with structured output, in step with its tokens."""

    def __init__(self, tokenizer_file: Path | None, model: ModelInfo) -> None:
        self._tokenizer_file = tokenizer_file
        self._model = model
        self._only_eos = bitmask(model.eos_token_ids, model.vocab_size)
        self._matchers: WeakKeyDictionary[Sequence, tuple[LLMatcher, int]] = WeakKeyDictionary()
        self._compiled = functools.lru_cache(COMPILED_GRAMMARS)(self._compile)

    def fill(
        self, masks: np.ndarray, drafted: list[tuple[Sequence, list[int]]]
    ) -> list[tuple[Sequence, str]]:
        """Write each sequence's bitmasks in turn: after its tokens, and after each of its drafts.

        Return the sequences whose grammars failed, and why. A draft that a grammar refuses is never
        accepted, so the masks after it are left as they were.
        """
        matchers, failures, end = {}, [], 0
        plain, with_drafts = [], []
        for sequence, drafts in drafted:
            row, end = end, end + 1 + len(drafts)
            try:
                matchers[sequence] = matcher = self._caught_up(sequence)
            except GrammarError as error:
                failures.append((sequence, str(error)))
                continue
            # A matcher cannot be rolled back over an EOS token. Only more of them can follow one.
            ends = [i for i, token in enumerate(drafts) if token in self._model.eos_token_ids]
            if ends:
                masks[row + ends[0] + 1 : end], drafts = self._only_eos, drafts[: ends[0]]
            if drafts:
                with_drafts.append((matcher, row, drafts))
            else:
                plain.append((matcher, row))
        if plain:
            fill_next_token_bitmask_par(self._executor, plain, masks)
        if with_drafts:
            fill_next_token_bitmask_par_with_draft_tokens(self._executor, with_drafts, masks)
        return failures + [
            (sequence, f"the grammar failed: {matcher.get_error().splitlines()[0]}")
            for sequence, matcher in matchers.items()
            if matcher.is_error()
        ]

    def _caught_up(self, sequence: Sequence) -> LLMatcher:
        """Return a sequence's matcher, once it has consumed all of the answer so far."""
        if sequence not in self._matchers:
            assert sequence.sampling and sequence.sampling.grammar
            matcher = self._compiled(sequence.sampling.grammar).deep_copy()
            self._matchers[sequence] = matcher, sequence.prompt_length
        matcher, consumed = self._matchers[sequence]
        for token in sequence.tokens[consumed:]:
            # With ignore_eos, EOS tokens follow the grammar's end.
            if not matcher.is_stopped():
                matcher.consume_token(token)
        self._matchers[sequence] = matcher, len(sequence.tokens)
        return matcher

    @functools.cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(MASK_THREADS)

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0)

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        if self._tokenizer_file is None or not self._model.eos_token_ids:
            raise GrammarError("structured output needs a tokenizer and an EOS token")
        try:
            return LLTokenizer(
                read_tokenizer_text(self._tokenizer_file),
                n_vocab=self._model.vocab_size,
                eos_token=list(self._model.eos_token_ids),
            )
        except (ConfigError, ValueError) as error:
            raise GrammarError(f"structured output cannot use this tokenizer: {error}") from error
