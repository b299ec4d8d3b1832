"""Follows one answer through its grammar, and writes the masks of the tokens that may come next."""

import functools
import time
from collections.abc import Collection, Iterable
from copy import copy

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer

SLOW_TOKEN_S = 0.005  # A resumed answer counts as slow if one token or mask takes longer.
EXECUTOR_THREADS = 8  # With this many, no replay waits for another, or for the background thread.


class GrammarError(Exception):
    """A request's grammar could not be compiled or followed. Only that request ends."""


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def bitmask(token_ids: Iterable[int], vocab_size: int) -> np.ndarray:
    """Return a mask that allows just these tokens, as one bit for each in 32-bit words."""
    flags = np.zeros(32 * mask_words(vocab_size), bool)
    flags[list(token_ids)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


@functools.cache
def _executor() -> LLExecutor:
    return LLExecutor(EXECUTOR_THREADS)


class GrammarMatcher:
    """Any thread may use it, but only one at a time."""

    def __init__(
        self, tokenizer: LLTokenizer, grammar: str, eos_token_ids: Collection[int]
    ) -> None:
        """Compile a grammar, which can take seconds."""
        self.consumed = 0  # This counts the tokens of the answer.
        self.is_slow = False  # `replay` sets this, so that no step has to find it out.
        self._eos_token_ids = eos_token_ids
        self._matcher = matcher = LLMatcher(tokenizer, grammar, log_level=0)
        self._idle = LLMatcher(tokenizer, "", log_level=0)  # It refuses every token at once.
        # A grammar whose rules have `stop` or `max_tokens` cannot be rolled back, and llguidance
        # tells that only by failing to. Forks keep the mask that is built here.
        allowed, trial = np.frombuffer(matcher.compute_logit_bias(), np.uint8), matcher.deep_copy()
        self._rolls_back = trial.consume_token(int(allowed.argmax())) and trial.rollback(1)

    def fork(self) -> "GrammarMatcher":
        forked = copy(self)
        forked._matcher, forked._idle = self._matcher.deep_copy(), self._idle.deep_copy()
        return forked

    def replay(self, answer: Iterable[int]) -> None:
        """Consume what another worker has answered, and build the next mask."""
        for token in answer:
            began = time.thread_time()
            self.consume([token], release_gil=self.is_slow)
            self.is_slow |= time.thread_time() - began > SLOW_TOKEN_S
        began = time.thread_time()
        self._matcher.compute_bitmask()
        self.is_slow |= time.thread_time() - began > SLOW_TOKEN_S

    def consume(self, tokens: Iterable[int], release_gil: bool = False) -> None:
        for token in tokens:
            self.consumed += 1
            if self._matcher.is_stopped():
                continue  # With ignore_eos, EOS tokens follow the grammar's end.
            if release_gil:
                # llguidance releases the GIL only for several matchers, so an idle one goes along.
                _executor().consume_token_par([(self._matcher, token), (self._idle, token)])
            else:
                self._matcher.consume_token(token)

    def fill(self, masks: np.ndarray, drafts: list[int]) -> None:
        """Write the mask after the tokens so far, and one after each draft.

        A draft that the grammar refuses is never accepted, so the masks after it stay as they were.
        """
        assert len(masks) == 1 + len(drafts) and masks.flags.c_contiguous
        # A matcher cannot be rolled back over an EOS token. Only more of them can follow one.
        if ends := [i for i, token in enumerate(drafts) if token in self._eos_token_ids]:
            drafts = drafts[: ends[0]]
            masks[ends[0] + 1 :] = bitmask(self._eos_token_ids, 32 * masks.shape[1])
        matcher, address, size = self._matcher, masks.ctypes.data, masks[0].nbytes
        if drafts and self._rolls_back:
            # With a single matcher, the executor does the work on the calling thread.
            one = [(matcher, 0, drafts)]
            _executor().unsafe_compute_mask_ptr_with_draft_token(one, address, size, len(masks))
        else:
            matcher.unsafe_compute_mask_ptr(address, size)
            matcher = matcher.deep_copy() if drafts else matcher
            for row, token in enumerate(drafts, 1):
                if matcher.is_stopped() or not matcher.try_consume_tokens([token]):
                    break
                matcher.unsafe_compute_mask_ptr(address + row * size, size)
        if matcher.is_error():
            raise GrammarError(f"the grammar failed: {matcher.get_error().splitlines()[0]}")
