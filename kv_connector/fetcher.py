"""Brings a prefix from a worker that has it cached. If that fails, a prompt computes it.

- A fetch fails if the holder has evicted any of the prefix, has died, or sends damaged pages.
- A holder refuses while it serves 32 fetches, or if its pool alone has the prefix and would lack a
  page for each running sequence.
- A holder is not asked for 30 s after a fetch that outlasts `--fetch-timeout-s`, or after one of 64
  MiB or more that takes over a second and longer than computing would.
- While a scheduler has 8 fetches from one holder under way, or 8 reloads, the next prompt that
  needs the same waits, and others pass it.

On `mori`, a holder that dies in mid-fetch is fenced, since its NIC might still write. That cuts off
the receiver's handoffs too. Their requests pause and are placed again, and spend none of their
retries.

A fetch crosses in pieces of 64 MiB, two at a time, so a handoff on the same link waits for two at
most. The 30 s above are three times `--fetch-timeout-s`. A prompt with `prompt_logprobs` is always
computed.
"""

import logging
import math
from dataclasses import dataclass
from typing import Protocol

from engine.core.scheduler import EngineOutput
from engine.core.sequence import Sequence
from kv_connector.context import WorkerContext
from kv_connector.receiver import Receiver
from kv_connector.receiver_session import ReceiverSession
from protocol.kv_transfer.handoff import TransferRequest, TransferResult
from protocol.requests import HeldPrefix

log = logging.getLogger(__name__)

# After a fetch has timed out, or was slower than computing, its holder is not asked for this many
# time-outs. Otherwise each prompt would wait for it.
PASSED_OVER_TIMEOUTS = 3
# A fetch that is smaller or shorter than this says little about the speed of its link.
TELLING_BYTES, TELLING_S = 64 << 20, 1.0


class FetchOwner(Protocol):
    """Has given a sequence the pages to fetch into. For a prompt, it is the scheduler."""

    def fetched(self, sequence: Sequence) -> int:
        """The pages are verified. Return the tokens that they have brought."""

    def fetch_failed(self, sequence: Sequence) -> None:
        """Let go of the pages, in which a write may still land."""


@dataclass(slots=True)
class _Fetch:
    """One sequence's wait for a holder."""

    holder: str
    owner: FetchOwner
    began_at: float
    session: ReceiverSession | None = None  # It is set once the pages have been granted.


class Fetcher:
    """Follows each fetch from its owner's decision to its end. It is a `TransferListener`."""

    def __init__(self, context: WorkerContext, receiver: Receiver) -> None:
        self._context, self._receiver = context, receiver
        self._scheduler = context.engine.scheduler
        self._fetches: dict[Sequence, _Fetch] = {}
        self._passed_over: dict[str, float] = {}  # Each holder may be asked again from then on.

    def allow(self, sequence: Sequence, held: HeldPrefix | None) -> None:
        """Let the scheduler fetch a prefix for a sequence that it has yet to be given."""
        context, block = self._context, self._context.engine.cache.block
        if not (held and context.reuse.kv_fetch) or sequence.top_prompt_logprobs is not None:
            return
        if held.holder != context.id and held.holder not in self._passed_over:
            tokens = min(held.tokens, len(sequence.tokens) - 1)
            sequence.held_prefix = HeldPrefix(held.holder, tokens - tokens % block)
            sequence.min_fetch_tokens = context.reuse.min_fetch_tokens

    def cancel(self, sequence: Sequence) -> None:
        """End a sequence's fetch, if it has one. Call it before the sequence is ended."""
        if (fetch := self._fetches.pop(sequence, None)) and fetch.session:
            fetch.session.kv_receiver.abort(sequence)

    def poll(self, now: float) -> None:
        timeout_s = self._context.reuse.fetch_timeout_s
        for sequence, fetch in list(self._fetches.items()):
            if now - fetch.began_at > timeout_s:
                self._pass_over(fetch.holder)
                self.transfer_failed(sequence, f"it took over {timeout_s:g} s")
            elif fetch.session is None:
                self._grant(sequence, fetch)
        if self._passed_over:
            self._passed_over = {name: t for name, t in self._passed_over.items() if t > now}

    def advance(self, output: EngineOutput, now: float) -> None:
        for sequence in output.fetching:
            assert sequence.held_prefix
            self.start(sequence, sequence.held_prefix.holder, self._scheduler, now)

    def start(self, sequence: Sequence, holder: str, owner: FetchOwner, now: float) -> None:
        """Fetch what a sequence lacks of its first `computed` tokens."""
        self._fetches[sequence] = fetch = _Fetch(holder, owner, now)
        self._grant(sequence, fetch)

    def transfer_accepted(self, sequence: Sequence, result: TransferResult, nbytes: int) -> None:
        counters, fetch = self._context.counters, self._fetches.pop(sequence)
        tokens, seconds = fetch.owner.fetched(sequence), self._context.clock() - fetch.began_at
        counters.fetches += 1
        counters.fetched_bytes += nbytes
        counters.fetch_s += seconds
        if fetch.owner is not self._scheduler:
            return  # No prompt has waited for it.
        counters.fetched_tokens += tokens
        if nbytes >= TELLING_BYTES and seconds >= max(TELLING_S, self._time_to_compute(tokens)):
            log.warning("%s took %.1f s to send %d tokens", fetch.holder, seconds, tokens)
            self._pass_over(fetch.holder)

    def transfer_failed(self, sequence: Sequence, reason: str) -> None:
        if fetch := self._fetches.get(sequence):
            log.info("a fetch from %s failed: %s", fetch.holder, reason)
            self._context.counters.fetch_failures += 1
            self.cancel(sequence)
            fetch.owner.fetch_failed(sequence)

    def _time_to_compute(self, tokens: int) -> float:
        """On a decode worker this errs high, as it should: a prompt there delays the streams."""
        counters = self._context.counters
        computed = counters.prompt_tokens_computed
        return tokens * counters.busy_s / computed if computed else math.inf

    def _pass_over(self, holder: str) -> None:
        pause_s = PASSED_OVER_TIMEOUTS * self._context.reuse.fetch_timeout_s
        self._passed_over[holder] = self._context.clock() + pause_s

    def _grant(self, sequence: Sequence, fetch: _Fetch) -> None:
        """Grant the pages, unless the holder is still being paired with."""
        session = self._receiver.session_on_demand(fetch.holder, self._context.clock())
        if session is None:
            self.transfer_failed(sequence, "it cannot be paired with")
        elif fetch.holder in self._passed_over:
            self.transfer_failed(sequence, "an earlier fetch from it was too slow")
        elif session.pairing.status.healthy:
            cache = self._context.engine.cache
            hashes = cache.block_hashes(sequence, sequence.computed // cache.block)
            request = TransferRequest(targets=[], block_hashes=hashes)
            fetch.session = session
            session.kv_receiver.grant(sequence, request, self, self._context.clock())
        elif not session.is_new:
            self.transfer_failed(sequence, session.pairing.status.detail)
