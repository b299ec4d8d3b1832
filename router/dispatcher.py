"""Queues prompts, places them, and places them again when a worker fails."""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Protocol

import msgspec
from prometheus_client import Histogram

from protocol.requests import Cancel, Delta, Failed, Generate, Outputs, Prefilled
from router.config import RouterConfig
from router.errors import ApiError, internal_error, invalid, shutting_down
from router.fleet import Fleet, Worker
from router.jobs import Prompt
from router.metrics import Metrics
from router.policy import POLICIES, Demand, Leg, place

logger = logging.getLogger(__name__)

TICK_S = 0.1
# Long enough for the membership to show a broken pair. It doubles with each retry.
BACKOFF_S = 0.25
# Past work counts half after each prefill worker has had about this many more prompts.
RECENT_PROMPTS = 16


class Listener(Protocol):
    def prefilled(self, generation: "Generation", event: Prefilled) -> None:
        """Called once for a generation, however often it is placed."""

    def advanced(self, generation: "Generation", delta: Delta) -> bool:
        """Returns whether the choice has ended."""

    def failed(self, error: ApiError) -> None: ...


@dataclass(eq=False, slots=True)
class Generation:
    """One prompt and its choices, across every worker that they visit."""

    listener: Listener
    index: int
    prompt: Prompt
    emitted: list[list[int]]  # by choice
    cache_salt: str
    trace_id: str
    prefilled: bool = False
    cached_at_first: int = 0  # prompt tokens, as far as the router knew when it first placed it
    attempts: set["Attempt"] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class Attempt:
    """One Generate message. Several choices share one only before their first tokens."""

    generation: Generation
    choices: set[int]  # that have not ended
    retries: int = 0
    avoid: str | None = None
    since: float = field(default_factory=time.monotonic)  # of its last progress
    request_id: int = 0
    decode: Worker | None = None
    prefill: Worker | None = None
    decode_tokens: int = 0
    prefill_tokens: int = 0

    @property
    def emitted(self) -> list[int]:
        return self.generation.emitted[min(self.choices)]


class Dispatcher:
    def __init__(self, config: RouterConfig, secret: str, metrics: Metrics) -> None:
        self.fleet = Fleet(secret, config.policy == "cache-aware", self)
        self.waiting: OrderedDict[Attempt, None] = OrderedDict()
        self.running: dict[int, Attempt] = {}
        self._config = config
        self._metrics = metrics
        self._policy = POLICIES[config.policy]
        self._request_ids = itertools.count(1)
        self._prompts_since_decay = 0
        self._room_was_made = False
        # When each was last seen to hold.
        self._could_serve_at = self._no_fallback_at = time.monotonic()

    @property
    def unavailable(self) -> bool:
        return time.monotonic() - self._could_serve_at > self._config.unavailable_timeout_s

    def submit(self, generation: Generation) -> None:
        attempt = Attempt(generation, set(range(len(generation.emitted))))
        generation.attempts.add(attempt)
        self.waiting[attempt] = None
        if len(self.waiting) == 1:
            self.place_waiting()

    def cancel(self, generation: Generation) -> None:
        """Does nothing to a generation that has ended."""
        if generation.attempts:
            for attempt in list(generation.attempts):
                self._withdraw(attempt)
            # Later, since the caller may be about to cancel what would be placed.
            asyncio.get_running_loop().call_soon(self.place_waiting)

    def shut_down(self) -> None:
        for attempt in [*self.waiting, *self.running.values()]:
            self._give_up(attempt.generation, shutting_down())

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            now = time.monotonic()
            if self.fleet.decodes and self.fleet.was_ready:
                self._could_serve_at = now
            if self.fleet.ready or not self.fleet.decodes:
                self._no_fallback_at = now
            self.place_waiting()
            self._expire(now)

    def place_waiting(self) -> None:
        """First come, first served, so that no large request starves."""
        fleet = self.fleet
        self._room_was_made = False
        while self.waiting and fleet.model:
            attempt = next(iter(self.waiting))
            falls_back = not fleet.ready
            if falls_back and not self._may_fall_back(attempt):
                return
            prompt = attempt.generation.prompt
            demand = Demand(
                len(prompt.token_ids) + len(attempt.emitted),
                len(attempt.choices),
                prompt.hashes,
                fleet.model.prefix_block,
                attempt.avoid,
            )
            prefills = None if falls_back or fleet.membership.unified else fleet.prefills
            legs = place(self._policy, demand, fleet.decodes, prefills)
            if legs is None:
                return
            del self.waiting[attempt]
            if falls_back:
                self._metrics.fallbacks.inc()
                logger.warning(
                    "request %s: no prefill worker is healthy, so %s computes the prompt",
                    attempt.generation.trace_id,
                    legs[0].worker,
                )
            self._start(attempt, *legs)

    def handle(self, worker: Worker, outputs: Outputs) -> None:
        now = time.monotonic()
        for event in outputs.events:
            attempt = self.running.get(event.request_id)
            if attempt is None or attempt.decode is not worker:
                continue  # sent before our Cancel arrived
            try:
                if isinstance(event, Delta):
                    attempt.since = now
                    self._advance(attempt, worker, event)
                elif isinstance(event, Prefilled):
                    self._prefilled(attempt, event)
                else:
                    self._failed(attempt, worker, event)
            except Exception:  # the other requests in this message must get their tokens
                logger.exception("request %s failed", attempt.generation.trace_id)
                self._give_up(attempt.generation, internal_error())
        if self._room_was_made:
            self.place_waiting()

    def worker_lost(self, worker: Worker) -> None:
        # Newest first, since each goes to the front of the queue.
        for attempt in reversed(list(self.running.values())):
            if worker in (attempt.decode, attempt.prefill):
                self._retry(attempt, "worker_lost", f"{worker.id} went away", worker)

    def _may_fall_back(self, attempt: Attempt) -> bool:
        waited = time.monotonic() - self._no_fallback_at
        return self.fleet.was_ready and (
            attempt.retries > 0 or waited >= self._config.fallback_grace_s
        )

    def _expire(self, now: float) -> None:
        config = self._config
        unavailable = self.unavailable
        limit = config.unavailable_timeout_s if unavailable else config.queue_timeout_s
        for attempt in [attempt for attempt in self.waiting if now - attempt.since > limit]:
            if unavailable:
                error = no_worker_ready(limit)
            else:
                error = ApiError(429, f"no worker had room for {limit:g} s", code="overloaded")
            self._give_up(attempt.generation, error)
        limit = config.stall_timeout_s
        for attempt in [a for a in self.running.values() if now - a.since > limit]:
            if worker := attempt.decode:
                self._retry(attempt, "stalled", f"{worker.id} was silent for {limit:g} s", worker)

    def _start(self, attempt: Attempt, decode: Leg, prefill: Leg | None) -> None:
        generation = attempt.generation
        attempt.request_id = next(self._request_ids)
        self.running[attempt.request_id] = attempt
        self._end_stage(attempt, self._metrics.queue_time)
        attempt.decode = self.fleet.workers[decode.worker]
        attempt.decode_tokens = decode.uncached_tokens
        attempt.decode.charge(decode.uncached_tokens, len(attempt.choices))
        attempt.decode.load.last_chosen = attempt.request_id
        if prefill:
            attempt.prefill = self.fleet.workers[prefill.worker]
            attempt.prefill_tokens = prefill.uncached_tokens
            attempt.prefill.charge(prefill.uncached_tokens, 1)
            attempt.prefill.load.last_chosen = attempt.request_id
            attempt.prefill.load.recent_tokens += prefill.uncached_tokens
            self._decay_recent_work()
        if not attempt.retries:
            uncached = (prefill or decode).uncached_tokens
            generation.cached_at_first = len(generation.prompt.token_ids) - uncached
        sampling = generation.prompt.sampling
        if generation.prefilled:
            sampling = msgspec.structs.replace(sampling, prompt_logprobs=None)
        attempt.decode.link.send(
            Generate(
                request_id=attempt.request_id,
                prompt=generation.prompt.token_ids,
                sampling=sampling,
                choices=tuple(sorted(attempt.choices)),
                emitted=attempt.emitted,
                prefill=prefill.worker if prefill else None,
                cache_salt=generation.cache_salt,
                trace_id=generation.trace_id,
            )
        )

    def _decay_recent_work(self) -> None:
        self._prompts_since_decay += 1
        if self._prompts_since_decay >= RECENT_PROMPTS * len(self.fleet.prefills):
            self._prompts_since_decay = 0
            for load in self.fleet.prefills:
                load.recent_tokens /= 2

    def _end_stage(self, attempt: Attempt, histogram: Histogram) -> None:
        now = time.monotonic()
        histogram.observe(now - attempt.since)
        attempt.since = now

    def _prefilled(self, attempt: Attempt, event: Prefilled) -> None:
        self._release_prefill(attempt)
        self._end_stage(attempt, self._metrics.prefill_time)
        generation = attempt.generation
        if not generation.prefilled:
            generation.prefilled = True
            if attempt.retries:  # the rest of its hit may be the work of an earlier attempt
                cached = min(event.cached_tokens, generation.cached_at_first)
                event = msgspec.structs.replace(event, cached_tokens=cached)
            generation.listener.prefilled(generation, event)

    def _advance(self, attempt: Attempt, worker: Worker, delta: Delta) -> None:
        if delta.choice not in attempt.choices:
            return
        generation = attempt.generation
        generation.emitted[delta.choice] += delta.token_ids
        attempt.decode_tokens += len(delta.token_ids)
        worker.load.tokens += len(delta.token_ids)
        if generation.listener.advanced(generation, delta):
            attempt.choices.remove(delta.choice)
            self._refund(worker, 0, 1)
            if delta.finish_reason is None:
                worker.link.send(Cancel(request_id=attempt.request_id, choice=delta.choice))
            if not attempt.choices:
                self._release(attempt)

    def _failed(self, attempt: Attempt, worker: Worker, event: Failed) -> None:
        if event.cause == "invalid":
            self._release(attempt)
            # All else was checked at the door, but a grammar can fail as it is followed.
            name = attempt.generation.prompt.grammar_field
            error = invalid(name, event.message) if name else ApiError(400, event.message)
            self._give_up(attempt.generation, error)
        else:
            culprit = attempt.prefill if event.cause == "handoff" and attempt.prefill else worker
            self._retry(attempt, event.cause, f"{worker.id} said: {event.message}", culprit)

    def _retry(self, attempt: Attempt, cause: str, reason: str, culprit: Worker) -> None:
        generation = attempt.generation
        self._withdraw(attempt)
        if attempt.retries >= self._config.max_retries:
            status = 429 if cause == "overloaded" else 503
            message = f"gave up after {attempt.retries + 1} attempts; in the last, {reason}"
            self._give_up(generation, ApiError(status, message, code=cause))
            return
        self._metrics.retries.labels(cause).inc()
        logger.warning("request %s is placed again: %s", generation.trace_id, reason)
        begun = {choice for choice in attempt.choices if generation.emitted[choice]}
        for choices in filter(None, [attempt.choices - begun, *({choice} for choice in begun)]):
            retry = Attempt(generation, choices, attempt.retries + 1, culprit.id)
            generation.attempts.add(retry)
            if cause == "worker_lost":
                self._jump_queue(retry)
            else:
                delay = BACKOFF_S * 2**attempt.retries
                asyncio.get_running_loop().call_later(delay, self._jump_queue, retry)

    def _jump_queue(self, attempt: Attempt) -> None:
        if attempt in attempt.generation.attempts:
            self.waiting[attempt] = None
            self.waiting.move_to_end(attempt, last=False)
            asyncio.get_running_loop().call_soon(self.place_waiting)

    def _give_up(self, generation: Generation, error: ApiError) -> None:
        self.cancel(generation)
        generation.listener.failed(error)

    def _withdraw(self, attempt: Attempt) -> None:
        if attempt.decode:
            attempt.decode.link.send(Cancel(request_id=attempt.request_id))
        self._release(attempt)

    def _release(self, attempt: Attempt) -> None:
        attempt.generation.attempts.discard(attempt)
        self.waiting.pop(attempt, None)
        self._release_prefill(attempt)
        if attempt.decode:
            del self.running[attempt.request_id]
            self._refund(attempt.decode, attempt.decode_tokens, len(attempt.choices))
            attempt.decode = None

    def _release_prefill(self, attempt: Attempt) -> None:
        if attempt.prefill:
            self._refund(attempt.prefill, attempt.prefill_tokens, 1)
            attempt.prefill = None

    def _refund(self, worker: Worker, tokens: int, sequences: int) -> None:
        worker.charge(-tokens, -sequences)
        self._room_was_made = True


def no_worker_ready(waited_s: float) -> ApiError:
    message = f"no worker was ready for {waited_s:g} s; /v1/cluster shows their states"
    return ApiError(503, message, code="unavailable")
