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

from llguidance import LLTokenizer

from engine.sample.grammar_matcher import GrammarError, GrammarMatcher
from engine.tokenizer_files import read_tokenizer_text
from protocol.errors import ConfigError
from protocol.status import ModelInfo

COMPILER_THREADS = 4
# The compiler recurses, and needs more stack than the router's trial had. Under `ulimit -s
# unlimited`, a thread would get no more by default.
COMPILER_STACK_BYTES = 8 << 20


class GrammarCompiler:
    """Runs the compilations, and drops those that no sequence waits for any more."""

    def __init__(self, tokenizer_file: Path | None, model: ModelInfo) -> None:
        self._tokenizer_file = tokenizer_file
        self._model = model
        threading.stack_size(COMPILER_STACK_BYTES)
        self._threads = ThreadPoolExecutor(COMPILER_THREADS, "grammar")
        # Compiling can take seconds, so a tenant that yields must not fill the others' threads.
        self._yielding_thread = ThreadPoolExecutor(1, "grammar")
        self._in_use = weakref.WeakValueDictionary[Hashable, Future[GrammarMatcher]]()

    def load_tokenizer(self) -> None:
        """Do this before serving, since it holds the GIL for a second with a large vocabulary."""
        with contextlib.suppress(GrammarError):  # Each request with a grammar gets that error.
            self._tokenizer  # noqa: B018

    def compile(
        self, grammar: str, request: Hashable, answer: tuple[int, ...] = (), yields: bool = False
    ) -> Future[GrammarMatcher]:
        """Return a matcher that stands after `answer`, for sequences to fork.

        Calls with the same request and answer share the result, for as long as one holds it.
        """
        if (compiled := self._in_use.get(key := (request, grammar, answer))) is None:
            compiled = self._in_use[key] = Future()
            threads = self._yielding_thread if yields else self._threads
            threads.submit(self._compile_if_wanted, grammar, answer, weakref.ref(compiled))
        return compiled

    def _compile_if_wanted(
        self, grammar: str, answer: tuple[int, ...], wanted: weakref.ref[Future[GrammarMatcher]]
    ) -> None:
        if compiled := wanted():
            try:
                compiled.set_result(self._compile(grammar, answer))
            except BaseException as error:  # A panic in the library is no Exception.
                compiled.set_exception(error)

    def _compile(self, grammar: str, answer: tuple[int, ...]) -> GrammarMatcher:
        matcher = GrammarMatcher(self._tokenizer, grammar, self._model.eos_token_ids)
        if answer:
            matcher.replay(answer)
        return matcher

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
