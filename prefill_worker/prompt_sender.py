"""Computes one granted prompt, and writes each step's rows as soon as that step is launched."""

from array import array
from bisect import bisect_right
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from engine.core.sequence import Sequence, SequenceStatus
from kv_connector.connector import KVConnector
from kv_connector.kv_sender import GrantRefused, KVSender
from protocol.kv_transfer.handoff import TransferRequest, TransferResult
from protocol.kv_transfer.holder_pairing import HolderPairing

_end_row = attrgetter("end_row")


class PromptSender(KVSender):
    """One handoff: the sequence that computes its prompt, and its writes in flight."""

    def __init__(
        self, connector: KVConnector, pairing: HolderPairing, request: TransferRequest
    ) -> None:
        self._engine, self._fetcher = connector.context.engine, connector.fetcher
        length, model = request.prompt_length, self._engine.runner.info
        if not 2 <= length <= model.max_model_len:
            raise GrantRefused(
                f"{length} tokens are outside this worker's range of 2 to {model.max_model_len}"
            )
        prompt = array("I", request.tokens)
        if (highest := np.asarray(prompt).max()) >= model.vocab_size:
            raise GrantRefused(f"token id {highest} is outside the vocabulary")
        super().__init__(connector.context, pairing, request, length - 1)
        self._granted_at = self._context.clock()
        self._prefill_s: float | None = None
        self._sequence = Sequence(
            token_ids=prompt,
            prompt_length=length,
            sampling=None,
            cache_salt=request.cache_salt,
            priority=request.priority,
            top_prompt_logprobs=request.top_prompt_logprobs,
        )
        self._fetcher.allow(self._sequence, request.held_prefix)
        self._engine.scheduler.add(self._sequence)

    @property
    def computed(self) -> bool:
        return self._sequence.status is SequenceStatus.PREFILLED

    @property
    def stopped(self) -> bool:
        return self._sequence.status is SequenceStatus.FINISHED

    def stop(self) -> None:
        self._fetcher.cancel(self._sequence)
        self._engine.scheduler.end(self._sequence)

    def poll(self) -> TransferResult | None:
        sequence, request, counters = self._sequence, self._request, self._context.counters
        if self.computed and self._prefill_s is None:
            self._prefill_s = self._context.clock() - self._granted_at
        # While it is RECEIVING, its fetched rows are not verified, and must not be passed on.
        if sequence.status in (SequenceStatus.RUNNING, SequenceStatus.PREFILLED) and not self.error:
            self._write_ready_rows()
        self._finish_writes()
        if not self.computed or self._writes or self.error:
            return None
        counters.prompt_tokens += request.prompt_length
        counters.cached_tokens += sequence.cached_tokens
        return replace(
            self._result(),
            cached_tokens=sequence.cached_tokens,
            brought=sequence.brought,
            prefill_s=self._prefill_s or 0.0,
            prompt_logprobs=sequence.prompt_logprobs,
        )

    def _write_ready_rows(self) -> None:
        sequence, cache, rows = self._sequence, self._engine.cache, []
        for index, (group, unsent) in enumerate(zip(cache.kv_groups, self._unsent, strict=True)):
            # A page waits until all its granted rows are computed, because it has one checksum.
            ready = bisect_right(unsent, sequence.computed // group.tokens_per_row, key=_end_row)
            rows.append(cache.locate_rows(sequence, index, unsent[:ready]))
        if any(rows):
            step = self._engine.newest_step
            self._write(rows, step.event if step else None)
