"""Builds the masks that say which tokens each request's grammar allows next.

A mask usually takes microseconds, and is built while its step's model runs. Every answer in the
step waits for it. But some grammars need milliseconds, and an ambiguous one needs more with every
token. So each request's masks are timed, and a slow request has its masks built in the background
from then on. Its answers join a step only once they have one.
"""

import gc
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch

from engine.core.sequence import Sequence
from engine.core.step_builder import PlannedDrafts
from engine.sample import mask_limits
from engine.sample.grammar_compiler import GrammarCompiler
from engine.sample.grammar_matcher import GrammarError, GrammarMatcher, mask_words
from protocol.status import ModelInfo

# A request counts as slow once its masks take longer than this in one step. A forced tool call
# needs under 4 ms. Each pause of a growing lexer is twice the last, so an early one must count.
REQUEST_BUDGET_S = 0.012
BUDGET_S = 0.025  # Once a whole step's masks take longer, its costliest requests count as slow too.
MASK_THREADS = 8
# Threads compete for the GIL, so a step uses one more only for this much work.
WORK_PER_THREAD_S = 0.003
# Only requests whose masks take longer than this count as such work. Quicker ones spend their time
# in Python, where more threads would only wait for the GIL.
LEAST_SHARED_S = 0.0002

Failures = list[tuple[Sequence, str]]
# A request is known by its `Sequence.grammar`, which all its choices share and no others. A choice
# that began on another worker has its own.
Request = Future[GrammarMatcher]


class _Run(NamedTuple):
    """A sequence's part of a step's masks: one row, and one more for each draft."""

    sequence: Sequence
    masks: np.ndarray
    drafts: list[int]


class _Background(NamedTuple):
    """A mask for a slow request, which follows the first `tokens` tokens of a sequence."""

    tokens: int
    mask: Future[np.ndarray]


def _full_collections() -> int:
    return gc.get_stats()[-1]["collections"]


class Grammars:
    """Keeps a matcher for each sequence with structured output, in step with its tokens."""

    def __init__(self, tokenizer_file: Path | None, model: ModelInfo) -> None:
        self.compiler = GrammarCompiler(tokenizer_file, model)
        self._model = model
        self._matchers = WeakKeyDictionary[Sequence, GrammarMatcher]()
        self._cores = min(torch.get_num_threads(), MASK_THREADS)
        self._threads = ThreadPoolExecutor(MASK_THREADS, "masks")
        self._shared_s = 0.0  # The last step had this much CPU time that threads can share.
        self._steps = 0
        self._last_steps = WeakKeyDictionary[Sequence, int]()  # Each had its last mask then.
        self._slow = WeakSet[Request]()
        self._background: dict[Sequence, _Background] = {}
        self._background_thread = ThreadPoolExecutor(1, "slow-masks")

    def plan(self, running: list[Sequence], waiting: list[Sequence]) -> set[Sequence]:
        """Start the slow requests' masks, and name the sequences that must skip the next step.

        The step before must have been filled, since it uses the masks that were ready for it.
        """
        unready = self._start_slow_masks([*running, *waiting]) if self._slow else set()
        ready = (sequence for sequence in running if sequence not in unready)
        return unready | mask_limits.surplus_choices(ready, self._last_steps)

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
        row, self._steps = 0, self._steps + 1
        for sequence, drafts in drafted:
            self._last_steps[sequence] = self._steps
            first, row = row, row + 1 + len(drafts)
            requests[self._request_of(sequence)].append(_Run(sequence, masks[first:row], drafts))
        # A request's matchers share a lock, so each request stays on one thread.
        threads = min(self._cores, len(requests), 1 + int(self._shared_s / WORK_PER_THREAD_S))
        listed = list(requests.items())
        seconds: dict[Request, float] = {}
        collections = _full_collections()
        others = [
            self._threads.submit(self._fill_requests, listed[thread::threads], seconds)
            for thread in range(1, threads)
        ]
        failures = self._fill_requests(listed[::threads], seconds)
        for other in others:
            failures += other.result()
        if collections == _full_collections():  # One would be charged to whoever triggered it.
            self._note_times(seconds)
        return failures

    def _note_times(self, seconds: dict[Request, float]) -> None:
        """Mark the costliest requests as slow, until the others would have kept to the budget."""
        self._shared_s = sum(each for each in seconds.values() if each > LEAST_SHARED_S)
        left_s = sum(seconds.values())
        for request in sorted(seconds, key=seconds.__getitem__, reverse=True):
            if seconds[request] <= REQUEST_BUDGET_S and left_s / self._cores <= BUDGET_S:
                break
            self._slow.add(request)
            left_s -= seconds[request]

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

    def _start_slow_masks(self, sequences: list[Sequence]) -> set[Sequence]:
        """Return those of slow requests that do not have their next mask yet."""
        slow = [sequence for sequence in sequences if sequence.sampling and self._is_slow(sequence)]
        # A mask cannot be started while the token before it is in flight.
        wanted = {s: self._next_mask(s) for s in slow if not s.num_output_placeholders}
        for sequence in self._background.keys() - wanted.keys():
            self._background[sequence].mask.cancel()
        self._background = wanted
        return {s for s in slow if not (s in wanted and wanted[s].mask.done())}

    def _next_mask(self, sequence: Sequence) -> _Background:
        started = self._background.get(sequence)
        if started and started.tokens == len(sequence.tokens):
            return started
        mask = self._background_thread.submit(self._build_in_background, sequence)
        return _Background(len(sequence.tokens), mask)

    def _build_in_background(self, sequence: Sequence) -> np.ndarray:
        masks = np.empty((1, mask_words(self._model.vocab_size)), np.int32)
        self._caught_up(sequence, release_gil=True).fill(masks, [])
        return masks

    def _caught_up(self, sequence: Sequence, release_gil: bool = False) -> GrammarMatcher:
        """Return a sequence's matcher, once it has consumed all of the answer so far."""
        if (matcher := self._matchers.get(sequence)) is None:
            request = self._request_of(sequence)
            matcher = self._matchers[sequence] = request.result().fork()
            if matcher.is_slow:
                self._slow.add(request)
        matcher.consume(sequence.tokens[sequence.prompt_length + matcher.consumed :], release_gil)
        return matcher
