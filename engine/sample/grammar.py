"""Builds the masks that say which tokens each request's grammar allows next.

A mask usually takes microseconds, and is built while its step's model runs. Every answer in the
step waits for it. But some grammars need milliseconds, and an ambiguous one needs more with every
token. So each request's masks are timed, and a slow request has its masks built in the background
from then on. Its answers join a step only once they have one.
"""

import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch

from engine.core.sequence import Sequence, SequenceStatus
from engine.core.step_builder import PlannedDrafts
from engine.sample import mask_limits
from engine.sample.grammar_compiler import CompiledGrammar, GrammarCompiler, GrammarError
from engine.sample.grammar_matcher import GrammarMatcher, mask_words
from protocol.status import ModelInfo

BUDGET_S = 0.025  # Once a step's masks take longer, its costliest request counts as slow.
MASK_THREADS = 8
# Threads compete for the GIL, so a step uses one more only for this much work.
WORK_PER_THREAD_S = 0.003

Failures = list[tuple[Sequence, str]]
# The choices of all a request's prompts, and no others, share this. So it stands for the request.
Request = Future[CompiledGrammar]


class _Run(NamedTuple):
    """A sequence's part of a step's masks: one row, and one more for each draft."""

    sequence: Sequence
    masks: np.ndarray
    drafts: list[int]


class _Background(NamedTuple):
    """A mask for a slow request, which follows the first `tokens` tokens of a sequence."""

    tokens: int
    mask: Future[np.ndarray]


class Grammars:
    """Keeps a matcher for each sequence with structured output, in step with its tokens."""

    def __init__(self, tokenizer_file: Path | None, model: ModelInfo) -> None:
        self.compiler = GrammarCompiler(tokenizer_file, model)
        self._model = model
        self._matchers = WeakKeyDictionary[Sequence, GrammarMatcher]()
        self._cores = min(torch.get_num_threads(), MASK_THREADS)
        self._threads = ThreadPoolExecutor(MASK_THREADS, "masks")
        self._last_fill_s = 0.0  # This is the CPU time of all threads together.
        self._slow = WeakSet[Request]()
        self._background: dict[Sequence, _Background] = {}
        self._background_thread = ThreadPoolExecutor(1, "slow-masks")

    def skipped(self, running: list[Sequence], waiting: list[Sequence]) -> set[Sequence]:
        """Name the sequences that must stay out of the next step, and start their slow masks."""
        unready: set[Sequence] = set()
        if self._slow:
            slow = [s for s in (*running, *waiting) if s.sampling and self._is_slow(s)]
            # A mask cannot be started while the token before it is in flight.
            known = (sequence for sequence in slow if not sequence.num_output_placeholders)
            self._background = {sequence: self._next_mask(sequence) for sequence in known}
            unready = {*slow} - {s for s, each in self._background.items() if each.mask.done()}
        return unready | mask_limits.surplus_choices(s for s in running if s not in unready)

    def shorten_drafts(
        self, drafts: dict[Sequence, PlannedDrafts], in_step: Iterable[Sequence]
    ) -> None:
        """Each draft needs a mask. A slow request gets no drafts, and the others what they can."""
        for sequence, most in mask_limits.most_drafts(in_step):
            if self._is_slow(sequence) or not most:
                drafts.pop(sequence, None)
            elif sequence in drafts and drafts[sequence].length > most:
                drafts[sequence] = drafts[sequence]._replace(length=most)

    def fill(self, masks: np.ndarray, drafted: list[tuple[Sequence, list[int]]]) -> Failures:
        """Write each sequence's bitmasks in turn: after its tokens, and after each of its drafts.

        Return the sequences whose grammars failed, and why.
        """
        requests: dict[Request, list[_Run]] = defaultdict(list)
        row = 0
        for sequence, drafts in drafted:
            first, row = row, row + 1 + len(drafts)
            requests[self._request_of(sequence)].append(_Run(sequence, masks[first:row], drafts))
        # A request's matchers share a lock, so each request stays on one thread.
        threads = min(self._cores, len(requests), 1 + int(self._last_fill_s / WORK_PER_THREAD_S))
        listed = list(requests.items())
        seconds: dict[Request, float] = {}
        others = [
            self._threads.submit(self._fill_requests, listed[thread::threads], seconds)
            for thread in range(1, threads)
        ]
        failures = self._fill_requests(listed[::threads], seconds)
        for other in others:
            failures += other.result()
        self._last_fill_s, costliest = sum(seconds.values()), max(seconds, key=seconds.__getitem__)
        if max(seconds[costliest], self._last_fill_s / self._cores) > BUDGET_S:
            self._slow.add(costliest)
        return failures

    def _fill_requests(
        self, requests: list[tuple[Request, list[_Run]]], seconds: dict[Request, float]
    ) -> Failures:
        """Note each request's CPU time in `seconds`, since a busy machine is no grammar's fault."""
        failures = []
        for request, runs in requests:
            is_slow, began = request in self._slow, time.thread_time()
            for sequence, masks, drafts in runs:
                try:
                    if is_slow:
                        masks[0] = self._background[sequence].mask.result()
                    else:
                        self._caught_up(sequence).fill(masks, drafts)
                except GrammarError as error:
                    failures.append((sequence, str(error)))
            seconds[request] = time.thread_time() - began
        return failures

    def _request_of(self, sequence: Sequence) -> Request:
        """A sequence that came through no role, as in `Engine.generate`, is a request by itself."""
        if sequence.grammar is None:
            assert sequence.sampling and sequence.sampling.grammar
            sequence.grammar = self.compiler.compile(sequence.sampling.grammar, object())
        return sequence.grammar

    def _is_slow(self, sequence: Sequence) -> bool:
        return sequence.grammar is not None and sequence.grammar in self._slow

    def _next_mask(self, sequence: Sequence) -> _Background:
        started = self._background.get(sequence)
        if started and started.tokens == len(sequence.tokens):
            return started
        mask = self._background_thread.submit(self._build_in_background, sequence)
        return _Background(len(sequence.tokens), mask)

    def _build_in_background(self, sequence: Sequence) -> np.ndarray:
        masks = np.empty((1, mask_words(self._model.vocab_size)), np.int32)
        if sequence.status is not SequenceStatus.FINISHED:
            self._caught_up(sequence, release_gil=True).fill(masks, [])
        return masks

    def _caught_up(self, sequence: Sequence, release_gil: bool = False) -> GrammarMatcher:
        """Return a sequence's matcher, once it has consumed all of the answer so far."""
        if (matcher := self._matchers.get(sequence)) is None:
            compiled = self._request_of(sequence).result()
            matcher = self._matchers[sequence] = GrammarMatcher(compiled, self._model.eos_token_ids)
        matcher.consume(sequence.tokens[sequence.prompt_length + matcher.consumed :], release_gil)
        return matcher
