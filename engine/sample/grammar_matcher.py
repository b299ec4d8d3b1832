"""Follows one answer through its grammar, and writes the masks of the tokens that may come next."""

import functools
from collections.abc import Collection, Iterable

import numpy as np
from llguidance import LLExecutor

from engine.sample.grammar_compiler import CompiledGrammar, GrammarError


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def bitmask(token_ids: Iterable[int], vocab_size: int) -> np.ndarray:
    """Return a mask that allows just these tokens, as one bit for each in 32-bit words."""
    flags = np.zeros(32 * mask_words(vocab_size), bool)
    flags[list(token_ids)] = True
    return np.packbits(flags, bitorder="little").view(np.int32)


@functools.cache
def _executor() -> LLExecutor:
    return LLExecutor(1)


class GrammarMatcher:
    """Any thread may use it, but only one at a time."""

    def __init__(self, compiled: CompiledGrammar, eos_token_ids: Collection[int]) -> None:
        self.consumed = 0  # This counts the tokens of the answer.
        self._compiled, self._eos_token_ids = compiled, eos_token_ids
        self._matcher = compiled.matcher.deep_copy()

    def consume(self, tokens: Iterable[int], release_gil: bool = False) -> None:
        for token in tokens:
            self.consumed += 1
            if self._matcher.is_stopped():
                continue  # With ignore_eos, EOS tokens follow the grammar's end.
            if release_gil:
                # llguidance does that only for several matchers, so an idle one goes along.
                pair = self._matcher, self._compiled.idle
                _executor().consume_token_par([(matcher, token) for matcher in pair])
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
        if drafts and self._compiled.rolls_back:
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
