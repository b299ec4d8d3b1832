"""The decode role: the only owner of a request, from its prompt to its last token."""

import logging
from array import array
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field

from decode_worker.validation import validate_request
from engine.core.scheduler import EngineOutput
from engine.core.sequence import Sequence, SequenceStatus
from engine.sample.grammar_matcher import GrammarMatcher
from kv_connector.connector import KVConnector
from protocol.kv_transfer.handoff import TransferRequest, TransferResult
from protocol.requests import (
    YIELDING_PRIORITY,
    Cancel,
    Delta,
    Failed,
    FailureCause,
    Generate,
    Outputs,
    Prefilled,
)
from transport.channel import Address

log = logging.getLogger(__name__)

MAX_REQUESTS = 8192
# A turn forks choices with this many tokens in all, so that the other streams go on meanwhile.
FORKED_TOKENS_PER_TURN = 1 << 18
RETIRING = "the decode worker is changing its role"


@dataclass(slots=True, eq=False)
class DecodeRequest:
    """A router's request, and the sequences that are computing its choices."""

    caller: Address
    message: Generate
    choices: set[int]  # These choices have not ended yet.
    arrived_at: float
    sequences: list[Sequence] = field(default_factory=list)
    announced: bool = False  # The router has been sent Prefilled.
    answered: bool = False  # The first token has been sampled.


class DecodeRole:
    """Runs routers' requests. It is a `WorkerRole`, and the `TransferListener` of its handoffs."""

    ACCEPTS = Generate | Cancel

    def __init__(self, connector: KVConnector) -> None:
        self._context = context = connector.context
        self._engine, self._counters = context.engine, context.counters
        self._receiver, self._fetcher = connector.receiver, connector.fetcher
        self._sessions = connector.receiver.sessions
        self._launched_at = 0.0
        self._retiring = False
        self._requests: dict[tuple[Address, int], DecodeRequest] = {}
        self._request_of: dict[Sequence, DecodeRequest] = {}
        self._granted_at: dict[Sequence, float] = {}  # These wait for their handoffs.
        self._forking: dict[Sequence, list[int]] = {}  # These prompts have choices left to fork.
        self._events: dict[Address, list[Prefilled | Delta | Failed]] = defaultdict(list)
        self._engine.grammars.compiler.load_tokenizer()

    def retire(self) -> None:
        self._retiring = True
        for request in list(self._requests.values()):
            self._fail(request, "overloaded", RETIRING)
        self._flush()

    def handle(self, sender: Address, message: Generate | Cancel) -> None:
        if isinstance(message, Generate):
            self._start(sender, message)
        elif request := self._requests.get((sender, message.request_id)):
            self._end(request, message.choice)
        if self._retiring:
            self._flush()  # The loop may have gone on to another role.

    def before_step(self) -> None:
        self._flush()  # A router should hear of a handoff now, and not after the step.

    def may_launch(self, now: float) -> bool:
        """Two processes on one GPU take turns, so each step here delays a peer's prefill there."""
        if now - self._launched_at >= self._context.config.shared_gpu_step_interval_s:
            return True
        sessions = self._sessions.values()
        return not any(each.shares_card and each.kv_receiver.awaits_prompt for each in sessions)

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
        for sequence in list(self._forking):
            self._fork_next(sequence)
        for sequence in output.prefilled:
            self._fork(sequence)
        self._flush()

    def transfer_accepted(self, sequence: Sequence, result: TransferResult, nbytes: int) -> None:
        # This is the part of the transfer that the prefill did not hide.
        waited = self._context.clock() - self._granted_at.pop(sequence)
        seconds = max(0.0, waited - result.prefill_s)
        self._counters.handoffs += 1
        self._counters.transfer_s += seconds
        scheduler = self._engine.scheduler
        scheduler.received(sequence, result.cached_tokens, result.prompt_logprobs)
        self._announce(self._request_of[sequence], sequence, result, seconds)
        if sequence.status is SequenceStatus.PREFILLED:
            self._fork(sequence)

    def transfer_failed(self, sequence: Sequence, reason: str) -> None:
        self._counters.handoff_failures += 1
        if request := self._request_of.get(sequence):
            peer = request.message.prefill
            interrupted = peer in self._receiver.interrupted
            self._fail(request, "handoff", f"handoff from {peer}: {reason}", interrupted)

    def _start(self, caller: Address, message: Generate) -> None:
        key = (caller, message.request_id)
        if key in self._requests:
            return
        request = DecodeRequest(caller, message, set(message.choices), self._context.clock())
        self._requests[key] = request
        if fault := validate_request(message, self._engine.runner.info):
            self._fail(request, "invalid", fault)
        elif self._retiring:
            self._fail(request, "overloaded", RETIRING)
        elif len(self._requests) > MAX_REQUESTS:
            self._fail(request, "overloaded", f"{self._context.id} holds {MAX_REQUESTS} requests")
        else:
            log.info("request %s has %d prompt tokens", message.trace_id, message.prompt_length)
            sampling = message.sampling
            top = None if message.emitted else sampling.prompt_logprobs
            # In these cases the prompt is a sequence of its own, from which the choices fork.
            forks = len(message.choices) > 1 or top is not None or sampling.max_tokens == 0
            sequence = self._new_sequence(request, None if forks else message.choices[0], top)
            self._fetcher.allow(sequence, message.held_prefix)
            self._engine.scheduler.add(sequence)

    def _new_sequence(
        self, request: DecodeRequest, choice: int | None, top_prompt_logprobs: int | None = None
    ) -> Sequence:
        message, configured = request.message, self._context.config.min_remote_tokens
        threshold = message.min_remote_tokens if configured is None else configured
        sequence = Sequence(
            token_ids=message.prompt + array("I", message.emitted_by(choice)).tobytes(),
            prompt_length=message.prompt_length,
            sampling=None if choice is None else message.sampling,
            choice=choice or 0,
            cache_salt=message.cache_salt,
            priority=message.priority,
            min_remote_tokens=threshold if message.prefill else None,
            top_prompt_logprobs=top_prompt_logprobs,
            grammar=self._grammar_of(request, choice),
        )
        request.sequences.append(sequence)
        self._request_of[sequence] = request
        return sequence

    def _grammar_of(
        self, request: DecodeRequest, choice: int | None
    ) -> Future[GrammarMatcher] | None:
        message = request.message
        if not (grammar := message.sampling.grammar):
            return None
        owner = request.caller, message.batch_id or message.request_id
        yields = message.priority >= YIELDING_PRIORITY
        compiler = self._engine.grammars.compiler
        return compiler.compile(grammar, owner, tuple(message.emitted_by(choice)), yields)

    def _grant(self, sequence: Sequence, now: float) -> None:
        message = self._request_of[sequence].message
        session = self._sessions.get(message.prefill or "")
        if not (session and session.pairing.status.healthy):
            reason = session.pairing.status.detail if session else "no such worker is known"
            self.transfer_failed(sequence, reason)
            return
        request = TransferRequest(
            tokens=message.prompt + sequence.tokens[sequence.prompt_length :].tobytes(),
            targets=[],
            cache_salt=sequence.cache_salt,
            top_prompt_logprobs=sequence.top_prompt_logprobs,
            trace_id=message.trace_id,
            held_prefix=message.held_prefix,
            priority=message.priority,
        )
        self._counters.grants += 1
        self._granted_at[sequence] = self._context.clock()
        session.kv_receiver.grant(sequence, request, self, now)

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
        self._forking[parent] = sorted(request.choices)
        # Caching a long prompt's blocks has already taken this turn's time.
        if 2 * len(parent.tokens) <= FORKED_TOKENS_PER_TURN:
            self._fork_next(parent)

    def _fork_next(self, parent: Sequence) -> None:
        request, left = self._request_of[parent], self._forking[parent]
        count = max(1, FORKED_TOKENS_PER_TURN // len(parent.tokens))
        for choice in filter(request.choices.__contains__, left[:count]):
            self._engine.scheduler.fork(parent, self._new_sequence(request, choice))
        if len(left) < count:  # Ending the parent takes as long as a fork.
            self._drop(request, parent)
        del left[:count]

    def _begin_answer(self, request: DecodeRequest, sequence: Sequence) -> None:
        request.answered = True
        self._announce(request, sequence)
        if not request.message.emitted:
            waited_here = self._context.clock() - request.arrived_at
            self._counters.first_tokens += 1
            self._counters.first_token_s += request.message.waited_s + waited_here

    def _announce(
        self,
        request: DecodeRequest,
        sequence: Sequence,
        handoff: TransferResult | None = None,
        transfer_s: float | None = None,
    ) -> None:
        if request.announced:
            return
        request.announced = True
        prefilled = Prefilled(
            request_id=request.message.request_id,
            cached_tokens=min(sequence.cached_tokens, sequence.prompt_length - 1),
            prompt_logprobs=sequence.prompt_logprobs,
            prefill_s=handoff.prefill_s if handoff else None,
            transfer_s=transfer_s,
            brought=(handoff or sequence).brought,
        )
        self._counters.prompt_tokens += sequence.prompt_length
        self._counters.cached_tokens += prefilled.cached_tokens
        self._events[request.caller].append(prefilled)

    def _fail(
        self, request: DecodeRequest, cause: FailureCause, reason: str, interrupted: bool = False
    ) -> None:
        # The reason why a request is invalid may quote it, so that stays out of the log.
        logged = "it is invalid" if cause == "invalid" else reason
        log.warning("request %s failed: %s", request.message.trace_id, logged)
        request_id = request.message.request_id
        failed = Failed(request_id=request_id, cause=cause, message=reason, interrupted=interrupted)
        self._events[request.caller].append(failed)
        self._end(request)

    def _end(self, request: DecodeRequest, choice: int | None = None) -> None:
        """End one choice, or all of them if `choice` is None."""
        request.choices = set() if choice is None else request.choices - {choice}
        # Extra choices end first, since the end of the first choice would promote one of them.
        for sequence in request.sequences[::-1]:
            if not request.choices or (sequence.sampling and sequence.choice == choice):
                # Nobody continues the extra choices of a request that was cancelled or has failed.
                abandoned = choice is None and sequence.extra
                self._drop(request, sequence, announce=not abandoned)
        if not request.choices:
            del self._requests[request.caller, request.message.request_id]

    def _drop(self, request: DecodeRequest, sequence: Sequence, announce: bool = True) -> None:
        request.sequences.remove(sequence)
        del self._request_of[sequence]
        self._forking.pop(sequence, None)
        session = self._sessions.get(request.message.prefill or "")
        if self._granted_at.pop(sequence, None) is not None and session:
            session.kv_receiver.abort(sequence)
        self._fetcher.cancel(sequence)
        self._engine.scheduler.end(sequence, announce)

    def _flush(self) -> None:
        while self._events:
            caller, events = self._events.popitem()
            if not all(self._context.channel.send(caller, batch) for batch in frames(events)):
                self._end_requests_of(caller)

    def _end_requests_of(self, caller: Address) -> None:
        """A frame to this router was lost, and an answer with a gap would be worse than none."""
        orphans = [request for request in self._requests.values() if request.caller == caller]
        log.warning("a router has gone or stopped reading: ending its %d requests", len(orphans))
        for request in orphans:
            self._end(request)


def frames(events: list[Prefilled | Delta | Failed]) -> Iterator[Outputs]:
    """Pack events into frames. Prompt logprobs end a frame, as two sets might not fit in one."""
    start = 0
    for end, event in enumerate(events, 1):
        if end == len(events) or (isinstance(event, Prefilled) and event.prompt_logprobs):
            yield Outputs(events=events[start:end])
            start = end
