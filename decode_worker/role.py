"""The decode role: the only owner of a request, from its prompt to its last token."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from decode_worker.peer_session import Home, Pair
from decode_worker.validation import find_fault
from engine.core.scheduler import EngineOutput
from engine.core.sequence import Sequence, SequenceStatus
from engine.engine import Engine
from protocol.config import HandoffConfig
from protocol.kv_transfer.handoff import Commit, Drained, TransferResult, Working
from protocol.kv_transfer.pairing import PROOF_SLOTS, Linked, PairMessage, Parted, Proof, Welcome
from protocol.requests import Cancel, Delta, Failed, FailureCause, Generate, Outputs, Prefilled
from protocol.status import PairStatus, WorkerCounters, WorkerStatus
from transport.channel import Address, ZmqChannel
from transport.ranks.rank_group import RankGroup

log = logging.getLogger(__name__)

MAX_REQUESTS = 8192
RETIRING = "the decode worker is changing its role"


@dataclass(slots=True, eq=False)
class Request:
    caller: Address
    message: Generate
    choices: set[int]  # that have not ended
    sequences: list[Sequence] = field(default_factory=list)
    arrived_at: float = field(default_factory=time.monotonic)
    announced: bool = False
    answered: bool = False


class DecodeRole:
    ACCEPTS = Generate | Cancel | Welcome | Linked | Proof | Parted | Working | Commit | Drained

    def __init__(
        self,
        id: str,
        config: HandoffConfig,
        engine: Engine,
        rank_group: RankGroup,
        channel: ZmqChannel,
        counters: WorkerCounters,
    ) -> None:
        self._counters = counters
        self._home = Home(id, config, engine, rank_group, channel, counters, owner=self)
        self._engine = engine
        self._launched_at = 0.0
        self._pairs: dict[str, Pair] = {}
        self._requests: dict[tuple[Address, int], Request] = {}
        self._request_of: dict[Sequence, Request] = {}
        self._events: dict[Address, list[Prefilled | Delta | Failed]] = defaultdict(list)

    @property
    def awaits_device(self) -> bool:
        return any(pair.kv_receiver.verifying for pair in self._pairs.values())

    @property
    def retired(self) -> bool:
        """A pair ends only once nothing can write the pages that it was granted."""
        return self._home.retiring and not self._pairs

    def pairs(self) -> list[PairStatus]:
        return [pair.status for pair in self._pairs.values()]

    def set_peers(self, peers: list[WorkerStatus], now: float) -> None:
        present = {peer.id for peer in peers}
        for pair in self._pairs.values():
            pair.departed = pair.peer not in present
            if pair.departed:
                pair.part("it left the cluster", now)
        if self._home.retiring:
            return
        taken = {pair.slot for pair in self._pairs.values()}
        slots = (slot for slot in range(1, PROOF_SLOTS) if slot not in taken)
        for peer in [peer for peer in peers if peer.id not in self._pairs]:
            if slot := next(slots, None):
                self._pairs[peer.id] = Pair(self._home, peer, slot, now)
            else:
                log.error("cannot pair with %s: %d pairs are the limit", peer.id, PROOF_SLOTS - 1)

    def retire(self, now: float) -> None:
        self._home.retiring = True
        for request in list(self._requests.values()):
            self._fail(request, "overloaded", RETIRING)
        for pair in self._pairs.values():
            pair.part(RETIRING, now)

    def handle(self, sender: Address, message: Generate | Cancel | PairMessage, now: float) -> None:
        if isinstance(message, Generate):
            self._start(sender, message)
        elif isinstance(message, Cancel):
            if request := self._requests.get((sender, message.request_id)):
                self._end(request, message.choice)
        else:
            for pair in self._pairs.values():
                if pair.pairing == message.pairing:
                    pair.receive(message, now)

    def poll(self, now: float) -> None:
        """Before the engine's turn, so that pages verified now are decoded in it."""
        revoked = self._home.rank_group.revoked()
        for pair in list(self._pairs.values()):
            if pair.pairing in revoked:
                pair.revoke(now)
            pair.poll(now)
            if pair.over:
                self._pairs.pop(pair.peer).close()
        while self._events:  # a router should hear of a handoff now, and not after the step
            self._flush(next(iter(self._events)))

    def may_launch(self, now: float) -> bool:
        """Two processes on one GPU take turns, so each step here delays the prompts there."""
        if now - self._launched_at >= self._home.config.shared_gpu_step_interval_s:
            return True
        return not any(
            pair.shares_card and pair.kv_receiver.awaiting for pair in self._pairs.values()
        )

    def advance(self, output: EngineOutput, now: float) -> None:
        if output.launched:
            self._launched_at = now
        for sequence, token, logprobs, finish_reason in output.sampled:
            request = self._request_of[sequence]
            if not request.answered:
                self._begin_answer(request, sequence)
            delta = Delta(
                request_id=request.message.request_id,
                choice=sequence.choice,
                token_ids=[token],
                logprobs=None if logprobs is None else [logprobs],
                finish_reason=finish_reason,
            )
            self._events[request.caller].append(delta)
            if finish_reason:
                self._end(request, sequence.choice)
        # A failure ends a request's other sequences too, so each must be looked up anew.
        for sequence, reason in output.failed:
            if sequence in self._request_of:
                self._fail(self._request_of[sequence], "invalid", reason)
        for sequence in output.reserved:
            if sequence in self._request_of:
                self._grant(sequence, now)
        for sequence in output.prefilled:
            self._fork(sequence)
        while self._events:
            self._flush(next(iter(self._events)))

    def handoff_accepted(
        self, sequence: Sequence, receipt: TransferResult, transfer_s: float
    ) -> None:
        scheduler = self._engine.scheduler
        scheduler.received(sequence, receipt.cached_tokens, receipt.prompt_logprobs or ())
        self._announce(self._request_of[sequence], sequence, receipt.prefill_s, transfer_s)
        if sequence.status is SequenceStatus.PREFILLED:
            self._fork(sequence)

    def handoff_failed(self, sequence: Sequence, reason: str) -> None:
        if request := self._request_of.get(sequence):
            self._fail(request, "handoff", f"handoff from {request.message.prefill}: {reason}")

    def _start(self, caller: Address, message: Generate) -> None:
        key = (caller, message.request_id)
        if key in self._requests:
            return
        request = self._requests[key] = Request(caller, message, set(message.choices))
        if fault := find_fault(message, self._engine.runner.info):
            self._fail(request, "invalid", fault)
        elif self._home.retiring:
            self._fail(request, "overloaded", RETIRING)
        elif len(self._requests) > MAX_REQUESTS:
            self._fail(request, "overloaded", f"{self._home.id} holds {MAX_REQUESTS} requests")
        else:
            log.info("request %s has %d prompt tokens", message.trace_id, len(message.prompt))
            sampling = message.sampling
            top = None if message.emitted else sampling.prompt_logprobs
            # Then the prompt is a sequence of its own, from which the choices fork.
            forks = len(message.choices) > 1 or top is not None or sampling.max_tokens == 0
            sequence = self._new_sequence(request, None if forks else message.choices[0], top)
            self._engine.scheduler.add(sequence)

    def _new_sequence(
        self, request: Request, choice: int | None, top_prompt_logprobs: int | None = None
    ) -> Sequence:
        message, configured = request.message, self._home.config.min_remote_tokens
        threshold = message.min_remote_tokens if configured is None else configured
        sequence = Sequence(
            tokens=[*message.prompt, *message.emitted],
            prompt_length=len(message.prompt),
            sampling=None if choice is None else message.sampling,
            choice=choice or 0,
            cache_salt=message.cache_salt,
            min_remote_tokens=threshold if message.prefill else None,
            top_prompt_logprobs=top_prompt_logprobs,
        )
        request.sequences.append(sequence)
        self._request_of[sequence] = request
        return sequence

    def _grant(self, sequence: Sequence, now: float) -> None:
        message = self._request_of[sequence].message
        pair = self._pairs.get(message.prefill or "")
        if pair and pair.status.healthy:
            pair.kv_receiver.grant(sequence, message.trace_id, now)
        else:
            self._counters.handoff_failures += 1
            self.handoff_failed(sequence, pair.status.detail if pair else "no such worker is known")

    def _fork(self, parent: Sequence) -> None:
        request = self._request_of[parent]
        message = request.message
        self._announce(request, parent)
        if message.sampling.max_tokens == 0:
            self._events[request.caller] += (
                Delta(request_id=message.request_id, choice=c, token_ids=[], finish_reason="length")
                for c in sorted(request.choices)
            )
            self._end(request)
            return
        for choice in sorted(request.choices):
            self._engine.scheduler.fork(parent, self._new_sequence(request, choice))
        self._drop(request, parent)

    def _begin_answer(self, request: Request, sequence: Sequence) -> None:
        request.answered = True
        self._announce(request, sequence)
        if not request.message.emitted:
            waited_here = time.monotonic() - request.arrived_at
            self._counters.first_tokens += 1
            self._counters.first_token_s += request.message.waited_s + waited_here

    def _announce(
        self,
        request: Request,
        sequence: Sequence,
        prefill_s: float | None = None,
        transfer_s: float | None = None,
    ) -> None:
        if request.announced:
            return
        request.announced = True
        wants_logprobs = sequence.top_prompt_logprobs is not None
        prefilled = Prefilled(
            request_id=request.message.request_id,
            cached_tokens=min(sequence.cached_tokens, sequence.prompt_length - 1),
            prompt_logprobs=sequence.prompt_logprobs if wants_logprobs else None,
            prefill_s=prefill_s,
            transfer_s=transfer_s,
        )
        self._counters.prompt_tokens += sequence.prompt_length
        self._counters.cached_tokens += prefilled.cached_tokens
        self._events[request.caller].append(prefilled)

    def _fail(self, request: Request, cause: FailureCause, reason: str) -> None:
        logged = "it is invalid" if cause == "invalid" else reason  # which may quote the request
        log.warning("request %s failed: %s", request.message.trace_id, logged)
        failed = Failed(request_id=request.message.request_id, cause=cause, message=reason)
        self._events[request.caller].append(failed)
        self._end(request)

    def _end(self, request: Request, choice: int | None = None) -> None:
        """End one choice, or all of them."""
        request.choices = set() if choice is None else request.choices - {choice}
        for sequence in list(request.sequences):
            if not request.choices or (sequence.sampling and sequence.choice == choice):
                self._drop(request, sequence)
        if not request.choices:
            del self._requests[request.caller, request.message.request_id]

    def _drop(self, request: Request, sequence: Sequence) -> None:
        request.sequences.remove(sequence)
        del self._request_of[sequence]
        pair = self._pairs.get(request.message.prefill or "")
        if pair and sequence.status is SequenceStatus.RECEIVING:
            pair.kv_receiver.abort(sequence)
        self._engine.scheduler.end(sequence)

    def _flush(self, caller: Address) -> None:
        if all(
            self._home.channel.send(caller, batch) for batch in frames(self._events.pop(caller))
        ):
            return
        # A stream with a gap would be worse than none.
        orphans = [request for request in self._requests.values() if request.caller == caller]
        log.warning("a router has gone or stopped reading: ending its %d requests", len(orphans))
        for request in orphans:
            self._end(request)


def frames(events: list[Prefilled | Delta | Failed]) -> Iterator[Outputs]:
    """One frame, except that prompt logprobs end theirs: several might be too large together."""
    start = 0
    for end, event in enumerate(events, 1):
        if end == len(events) or (isinstance(event, Prefilled) and event.prompt_logprobs):
            yield Outputs(events=events[start:end])
            start = end
