"""Which tokens a request's grammar allows next."""

import functools
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from engine.core.sequence import Sequence
from engine.tokenizer_files import read_tokenizer_text
from protocol.errors import ConfigError
from protocol.status import ModelInfo

# Compiling stalls every stream, so the choices of a request and its repeats share the result.
COMPILED_GRAMMARS = 16


class GrammarError(Exception):
    """A request's grammar could not be compiled or followed. Only that request ends."""


class Grammars:
    """Keeps a matcher for each sequence with structured output, in step with its tokens."""

    def __init__(self, tokenizer_file: Path | None, model: ModelInfo) -> None:
        self._tokenizer_file = tokenizer_file
        self._model = model
        self._matchers: WeakKeyDictionary[Sequence, tuple[LLMatcher, int]] = WeakKeyDictionary()
        self._compiled = functools.lru_cache(COMPILED_GRAMMARS)(self._compile)

    def allowed(self, sequence: Sequence, grammar: str, drafts: list[int]) -> np.ndarray:
        """Return the tokens that may follow the drafts, as a bitmask in 32-bit words."""
        if sequence not in self._matchers:
            self._matchers[sequence] = self._compiled(grammar).deep_copy(), sequence.prompt_length
        matcher, consumed = self._matchers[sequence]
        for token in sequence.tokens[consumed:]:
            # With ignore_eos, EOS tokens follow the grammar's end.
            if not matcher.is_stopped():
                matcher.consume_token(token)
        self._matchers[sequence] = matcher, len(sequence.tokens)
        # A draft that the grammar refuses is never sampled, so the masks after it do not matter.
        tried = 0 if matcher.is_stopped() or not drafts else matcher.try_consume_tokens(drafts)
        mask = matcher.compute_bitmask()
        if tried:
            matcher.rollback(tried)
        if matcher.is_error():
            raise GrammarError(f"the grammar failed: {matcher.get_error().splitlines()[0]}")
        return np.frombuffer(mask, np.int32)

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
