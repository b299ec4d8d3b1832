"""Which tokens a request's grammar allows next."""

import contextlib
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import (
    fill_next_token_bitmask_par,
    fill_next_token_bitmask_par_with_draft_tokens,
)

from engine.core.sequence import Sequence
from engine.sample.mask_budget import MASK_THREADS, MaskBudget, budgeted_grammar
from engine.tokenizer_files import read_tokenizer_text
from protocol.errors import ConfigError
from protocol.status import ModelInfo

# Compiling can take seconds, so the choices of a request and its repeats share the result.
COMPILED_GRAMMARS = 16
COMPILER_THREADS = 4
# The compiler recurses, and needs more stack than the router's trial had. Under `ulimit -s
# unlimited`, a thread would get no more by default.
COMPILER_STACK_BYTES = 8 << 20


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def bitmask(token_ids: Iterable[int], vocab_size: int) -> np.ndarray:
    """Return a mask that allows just these tokens, as one bit for each in 32-bit words."""
    flags = np.zeros(32 * mask_words(vocab_size), bool)
    flags[list(token_ids)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


class GrammarError(Exception):
    """A request's grammar could not be compiled or followed. Only that request ends."""


class _Progress(NamedTuple):
    """A matcher, and how far it has come."""

    matcher: LLMatcher
    rolls_back: bool  # It cannot if a rule of its grammar has `stop` or `max_tokens`.
    consumed: int = 0  # This counts the tokens of the answer.


class _Run(NamedTuple):
    """A sequence's masks in a step. They begin at `row`, and each draft has one more."""

    sequence: Sequence
    row: int
    drafts: list[int]


def _copies_after(matcher: LLMatcher, drafts: list[int]) -> Iterator[LLMatcher]:
    """Yield a copy of the matcher after each draft, until one is refused."""
    for token in drafts:
        matcher = matcher.deep_copy()
        if matcher.is_stopped() or not matcher.try_consume_tokens([token]):
            return
        yield matcher


class Grammars:
    """Keeps a matcher for each sequence with structured output, in step with its tokens."""

    def __init__(self, tokenizer_file: Path | None, model: ModelInfo, drafts: int = 0) -> None:
        """A step verifies up to `drafts` for each sequence, and each needs a mask."""
        self._tokenizer_file = tokenizer_file
        self._model = model
        self.budget = MaskBudget(torch.get_num_threads(), drafts)
        self._only_eos = bitmask(model.eos_token_ids, model.vocab_size)
        self._matchers: WeakKeyDictionary[Sequence, _Progress] = WeakKeyDictionary()
        threading.stack_size(COMPILER_STACK_BYTES)
        self._compilers = ThreadPoolExecutor(COMPILER_THREADS, "grammar")
        self._compiled = functools.lru_cache(COMPILED_GRAMMARS)(self._start_compiling)

    def load_tokenizer(self) -> None:
        """Do this before serving, since it holds the GIL for a second with a large vocabulary."""
        with contextlib.suppress(GrammarError):  # Each request with a grammar gets that error.
            self._tokenizer  # noqa: B018

    def compile(self, grammar: str) -> Future[_Progress]:
        """Compile a grammar on another thread, so that the other requests' steps go on."""
        return self._compiled(grammar)

    def fill(
        self, masks: np.ndarray, drafted: list[tuple[Sequence, list[int]]]
    ) -> list[tuple[Sequence, str]]:
        """Write each sequence's bitmasks in turn: after its tokens, and after each of its drafts.

        Return the sequences whose grammars failed, and why. A draft that a grammar refuses is never
        accepted, so the masks after it are left as they were.
        """
        sharing: dict[str | None, list[_Run]] = defaultdict(list)
        row = 0
        for sequence, drafts in drafted:
            sharing[budgeted_grammar(sequence)].append(_Run(sequence, row, drafts))
            row += 1 + len(drafts)
        # A grammar is timed by itself only if it has enough masks to keep the threads busy.
        failures, rest = [], []
        for grammar, runs in sharing.items():
            if grammar is None or len(runs) < MASK_THREADS:
                rest += runs
                continue
            began = time.perf_counter()
            failures += self._fill(masks, runs)
            self.budget.observe(grammar, len(runs), time.perf_counter() - began)
        return failures + self._fill(masks, rest)

    def _fill(self, masks: np.ndarray, runs: list[_Run]) -> list[tuple[Sequence, str]]:
        matchers, failures = [], {}
        plain, with_drafts = [], []
        for sequence, row, drafts in runs:
            end = row + 1 + len(drafts)
            try:
                matcher, rolls_back, _ = self._caught_up(sequence)
            except GrammarError as error:
                failures[sequence] = str(error)
                continue
            # A matcher cannot be rolled back over an EOS token. Only more of them can follow one.
            ends = [i for i, token in enumerate(drafts) if token in self._model.eos_token_ids]
            if ends:
                masks[row + ends[0] + 1 : end], drafts = self._only_eos, drafts[: ends[0]]
            if drafts and rolls_back:
                matchers.append((sequence, matcher))
                with_drafts.append((matcher, row, drafts))
                continue
            for at, each in enumerate([matcher, *_copies_after(matcher, drafts)], row):
                matchers.append((sequence, each))
                plain.append((each, at))
        if plain:
            fill_next_token_bitmask_par(self._executor, plain, masks)
        if with_drafts:
            fill_next_token_bitmask_par_with_draft_tokens(self._executor, with_drafts, masks)
        for sequence, matcher in matchers:
            if matcher.is_error():
                failures[sequence] = f"the grammar failed: {matcher.get_error().splitlines()[0]}"
        return list(failures.items())

    def _caught_up(self, sequence: Sequence) -> _Progress:
        """Return a sequence's matcher, once it has consumed all of the answer so far."""
        if sequence not in self._matchers:
            assert sequence.sampling and sequence.sampling.grammar
            start = (sequence.grammar or self.compile(sequence.sampling.grammar)).result()
            self._matchers[sequence] = start._replace(matcher=start.matcher.deep_copy())
        matcher, rolls_back, consumed = self._matchers[sequence]
        news = sequence.tokens[sequence.prompt_length + consumed :]
        for token in news:
            # With ignore_eos, EOS tokens follow the grammar's end.
            if not matcher.is_stopped():
                matcher.consume_token(token)
        self._matchers[sequence] = progress = _Progress(matcher, rolls_back, consumed + len(news))
        return progress

    @functools.cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor(MASK_THREADS)

    def _start_compiling(self, grammar: str) -> Future[_Progress]:
        return self._compilers.submit(self._compile, grammar)

    def _compile(self, grammar: str) -> _Progress:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        # llguidance tells whether a grammar can be rolled back only by failing to.
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        trial = matcher.deep_copy()
        return _Progress(matcher, trial.consume_token(int(allowed.argmax())) and trial.rollback(1))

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
