"""Compiles each request's grammar on another thread, so that the other requests' steps go on.

Copies of an llguidance matcher share one lexer, even those from `deep_copy`. They build their masks
one at a time, and once one of them exhausts the lexer's limits, all of them fail for good. So a
compiled grammar is never kept for another request.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from engine.tokenizer_files import read_tokenizer_text
from protocol.errors import ConfigError
from protocol.status import ModelInfo

COMPILER_THREADS = 4
# The compiler recurses, and needs more stack than the router's trial had. Under `ulimit -s
# unlimited`, a thread would get no more by default.
COMPILER_STACK_BYTES = 8 << 20


class GrammarError(Exception):
    """A request's grammar could not be compiled or followed. Only that request ends."""


class CompiledGrammar(NamedTuple):
    """A matcher at the start of an answer, which each choice copies."""

    matcher: LLMatcher
    rolls_back: bool  # It cannot if a rule of its grammar has `stop` or `max_tokens`.
    idle: LLMatcher  # This one has no grammar, and refuses every token at once.


class GrammarCompiler:
    """Runs the compilations, and drops those that no sequence waits for any more."""

    def __init__(self, tokenizer_file: Path | None, model: ModelInfo) -> None:
        self._tokenizer_file = tokenizer_file
        self._model = model
        threading.stack_size(COMPILER_STACK_BYTES)
        self._threads = ThreadPoolExecutor(COMPILER_THREADS, "grammar")
        # Compiling can take seconds, so a tenant that yields must not fill the others' threads.
        self._yielding_thread = ThreadPoolExecutor(1, "grammar")
        self._in_use = weakref.WeakValueDictionary[Hashable, Future[CompiledGrammar]]()

    def load_tokenizer(self) -> None:
        """Do this before serving, since it holds the GIL for a second with a large vocabulary."""
        with contextlib.suppress(GrammarError):  # Each request with a grammar gets that error.
            self._tokenizer  # noqa: B018

    def compile(
        self, grammar: str, request: Hashable, yields: bool = False
    ) -> Future[CompiledGrammar]:
        """Calls that name the same request share the result, for as long as one holds it."""
        if (compiled := self._in_use.get((request, grammar))) is None:
            compiled = self._in_use[request, grammar] = Future()
            threads = self._yielding_thread if yields else self._threads
            threads.submit(self._compile_if_wanted, grammar, weakref.ref(compiled))
        return compiled

    def _compile_if_wanted(
        self, grammar: str, wanted: weakref.ref[Future[CompiledGrammar]]
    ) -> None:
        if compiled := wanted():
            try:
                compiled.set_result(self._compile(grammar))
            except BaseException as error:  # A panic in the library is no Exception.
                compiled.set_exception(error)

    def _compile(self, grammar: str) -> CompiledGrammar:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        # llguidance tells whether a grammar can be rolled back only by failing to.
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        trial = matcher.deep_copy()
        rolls_back = trial.consume_token(int(allowed.argmax())) and trial.rollback(1)
        return CompiledGrammar(matcher, rolls_back, LLMatcher(self._tokenizer, "", log_level=0))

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
