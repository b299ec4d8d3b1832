"""Queues prompts, places them, and places them again when a worker fails."""

import asyncio
import itertools
import logging
import time
from collections import OrderedDict
from dataclasses import replace

import msgspec

from protocol.config import Role
from protocol.requests import Cancel, Delta, Failed, Generate, Outputs, Prefilled
from router.config import RouterConfig
from router.errors import ApiError, internal_error, invalid, shutting_down
from router.metrics import Metrics
from router.routing.generation import Attempt, Generation
from router.routing.link import Connect
from router.routing.load import Demand
from router.routing.misses import SeenPrefixes
from router.routing.poison_guard import PoisonRequestGuard
from router.routing.policy import POLICIES, Placement, Wait, place
from router.routing.registry import WorkerHandle, WorkerRegistry
from router.routing.working_set import WorkingSets

logger = logging.getLogger(__name__)

TICK_S = 0.1
# Long enough for the membership to show a broken pair. It doubles with each retry.
BACKOFF_S = 0.25
# Past work counts half after each prefill worker has had about this many more prompts.
RECENT_PROMPTS = 16


class Dispatcher:
    def __init__(self, config: RouterConfig, connect: Connect, metrics: Metrics) -> None:
        self.registry = WorkerRegistry(connect, self, metrics)
        self.waiting: OrderedDict[Attempt, None] = OrderedDict()
        self.aside: dict[Attempt, float] = {}  # each until it goes to the front of the queue
        self.running: dict[int, Attempt] = {}
        self._poison_guard = PoisonRequestGuard(self.registry, config)
        self._config = config
        self._metrics = metrics
        self._policy = POLICIES[config.policy]
        self._request_ids = itertools.count(1)
        self._prompts_since_decay = 0
        self._room_was_made = False
        self._only_cold_wait = False  # Then a newcomer may overtake the whole queue.
        self._seen = SeenPrefixes()
        self._working_sets = WorkingSets()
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
        elif self._only_cold_wait:
            self._only_cold_wait = self._place(attempt, overtaking=True) is not Wait.FULL

    def cancel(self, generation: Generation) -> None:
        """Does nothing to a generation that has ended."""
        if generation.attempts:
            for attempt in list(generation.attempts):
                self._withdraw(attempt)
            # Later, since the caller may be about to cancel what would be placed.
            asyncio.get_running_loop().call_soon(self.place_waiting)

    def shut_down(self) -> None:
        for attempt in [*self.waiting, *self.aside, *self.running.values()]:
            self._give_up(attempt.generation, shutting_down())

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            now = time.monotonic()
            if self.registry.was_ready and (self.registry.decodes or self.registry.replacing):
                self._could_serve_at = now
            if self.registry.ready or not self.registry.decodes:
                self._no_fallback_at = now
            self._move_off_drained(now)
            self._recall(now)
            self.place_waiting()
            self._expire(now)

    def place_waiting(self) -> None:
        """First come, first served, except that short turns pass cold prompts that must wait."""
        self._room_was_made = self._only_cold_wait = False
        wait = None
        while self.waiting and wait is None:
            wait = self._place(next(iter(self.waiting)), overtaking=False)
        if wait is not Wait.COLD:
            return
        # Looking again at those that were cold would take a lookup on every worker for each.
        for attempt in [attempt for attempt in self.waiting if not attempt.cold]:
            if self._place(attempt, overtaking=True) is Wait.FULL:
                return
        self._only_cold_wait = True

    def handle(self, worker: WorkerHandle, outputs: Outputs) -> None:
        now = time.monotonic()
        for event in outputs.events:
            attempt = self.running.get(event.request_id)
            if attempt is None or attempt.decode is not worker:
                continue  # sent before our Cancel arrived
            try:
                if isinstance(event, Delta):
                    self._advance(attempt, worker, event, now)
                elif isinstance(event, Prefilled):
                    self._prefilled(attempt, event, now)
                else:
                    self._failed(attempt, worker, event)
            except Exception:  # the other requests in this message must get their tokens
                logger.exception("request %s failed", attempt.generation.trace_id)
                self._give_up(attempt.generation, internal_error())
        if self._room_was_made:
            self.place_waiting()

    def worker_lost(self, worker: WorkerHandle) -> None:
        # Newest first, since each goes to the front of the queue.
        for attempt in reversed(list(self.running.values())):
            if worker in (attempt.decode, attempt.prefill):
                self._retry(attempt, "worker_lost", f"{worker.id} went away", worker)

    def _may_fall_back(self, attempt: Attempt) -> bool:
        waited = time.monotonic() - self._no_fallback_at
        return self.registry.was_ready and (
            attempt.moved or waited >= self._config.fallback_grace_s
        )

    def _move_off_drained(self, now: float) -> None:
        """With nowhere to go, a request is better off where it is."""
        grace_s = self._config.drain_grace_s
        for worker in self.registry.draining if self.registry.decodes else ():
            if worker.load.sequences and now - worker.draining_since >= grace_s:
                self.worker_lost(worker)

    def _recall(self, now: float) -> None:
        for attempt in [a for a, until in reversed(self.aside.items()) if until <= now]:
            self._jump_queue(attempt)

    def _expire(self, now: float) -> None:
        config = self._config
        unavailable = self.unavailable
        limit = config.unavailable_timeout_s if unavailable else config.queue_timeout_s
        for attempt in [a for a in (*self.waiting, *self.aside) if now - a.since > limit]:
            if not unavailable and now - attempt.since <= limit + self._poison_guard.wait_s(
                attempt
            ):
                continue
            if unavailable:
                error = no_worker_ready(limit)
            elif attempt in self.aside:
                message = f"workers failed under this request, and none was spare for {limit:g} s"
                error = ApiError(503, message, code="worker_lost")
            else:
                error = ApiError(429, f"no worker had room for {limit:g} s", code="overloaded")
            self._give_up(attempt.generation, error)
        limit = config.stall_timeout_s
        for attempt in [a for a in self.running.values() if now - a.since > limit]:
            if worker := attempt.decode:
                self._retry(attempt, "stalled", f"{worker.id} was silent for {limit:g} s", worker)

    def _place(self, attempt: Attempt, overtaking: bool) -> Wait | None:
        """Take an attempt out of the queue, to start it or to set it aside, or say why it stays."""
        registry, prompt = self.registry, attempt.generation.prompt
        falls_back = not registry.ready
        if not registry.model or (falls_back and not self._may_fall_back(attempt)):
            return Wait.FULL
        with_prefill = not (falls_back or registry.membership.unified)
        candidates = self._poison_guard.candidates(attempt, with_prefill)
        if candidates is None:
            del self.waiting[attempt]
            self.aside[attempt] = 0.0
            return None
        demand = Demand(
            len(prompt.token_ids) + len(attempt.emitted),
            # The logprobs of a prompt need every token of it computed.
            prompt.hashes if prompt.sampling.prompt_logprobs is None else (),
            registry.model.prefix_block,
            registry.model.prefix_rule,
            attempt.avoid,
            needs_prefill=attempt.moved,  # It may be what broke its last worker.
        )
        weighed = demand if self._config.policy == "cache-aware" else replace(demand, hashes=())
        placement = place(self._policy, weighed, *candidates, overtaking)
        if isinstance(placement, Wait):
            attempt.cold = placement is Wait.COLD
            return placement
        del self.waiting[attempt]
        if falls_back:
            self._metrics.fallbacks.inc()
            logger.warning(
                "request %s: no prefill worker is healthy, so %s computes the prompt",
                attempt.generation.trace_id,
                placement.decode.worker,
            )
        attempt.request_id = next(self._request_ids)
        self._charge(attempt, placement, weighed)
        self._note_caches(attempt, demand)
        self._start(attempt)
        self._poison_guard.placed(attempt)
        return None

    def _charge(self, attempt: Attempt, placement: Placement, demand: Demand) -> None:
        decode, prefill, attempt.local_tokens = placement
        attempt.decode = self.registry.workers[decode.worker]
        attempt.decode_tokens = decode.uncached_tokens
        attempt.decode.charge(decode.uncached_tokens, len(attempt.choices), requests=1)
        attempt.decode.load.local_tokens += attempt.local_tokens
        attempt.decode.load.last_chosen = attempt.request_id
        attempt.source = self.registry.workers[prefill.worker] if prefill else None
        if prefill and attempt.source and not attempt.local_tokens:
            attempt.prefill, load = attempt.source, attempt.source.load
            attempt.prefill_tokens = prefill.uncached_tokens
            attempt.cold_tokens = prefill.uncached_tokens if demand.is_cold(load) else 0
            attempt.prefill.charge(prefill.uncached_tokens, 1)
            load.cold_tokens += attempt.cold_tokens
            load.last_chosen = attempt.request_id
            load.recent_tokens += prefill.uncached_tokens
            self._decay_recent_work()
        computing = (attempt.prefill or attempt.decode).load
        if (point := demand.resume_point(computing)) is not None:
            computing.resumed[point] += 1
        if attempt.prefill or not prefill:
            pool = self.registry.prefills if prefill else self.registry.decodes
            self._working_sets.add(demand, computing, sum(load.pool_tokens for load in pool))

    def _note_caches(self, attempt: Attempt, demand: Demand) -> None:
        attempt.note_caches(demand)
        everyone = (*self.registry.prefills, *self.registry.decodes)
        for worker in filter(None, (attempt.decode, attempt.source)):
            attempt.reach[worker.status.role] = self._seen.reach(demand, worker.load, everyone)

    def _start(self, attempt: Attempt) -> None:
        assert attempt.decode is not None
        generation, now = attempt.generation, time.monotonic()
        self.running[attempt.request_id] = attempt
        self._metrics.queue_time.observe(now - attempt.since)
        attempt.since = now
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
                prefill=attempt.source.id if attempt.source else None,
                # If the decode worker finds far more uncached than we expect, it hands it off.
                min_remote_tokens=2 * attempt.local_tokens,
                cache_salt=generation.cache_salt,
                trace_id=generation.trace_id,
                waited_s=now - generation.arrived_at,
            )
        )

    def _decay_recent_work(self) -> None:
        self._prompts_since_decay += 1
        if self._prompts_since_decay >= RECENT_PROMPTS * len(self.registry.prefills):
            self._prompts_since_decay = 0
            for load in self.registry.prefills:
                load.recent_tokens /= 2

    def _prefilled(self, attempt: Attempt, event: Prefilled, now: float) -> None:
        self._release_prefill(attempt)
        placed_s, attempt.since = now - attempt.since, now
        self._metrics.prefill_time.observe(placed_s)
        generation = attempt.generation
        if attempt.source and generation.blamed:
            generation.clear_of_prefill_failures()
        if not generation.prefilled:
            generation.prefilled, generation.prefilled_at = True, now
            self._metrics.prompt_arrived(event, placed_s, now - generation.arrived_at)
            if attempt.cached_limit is not None:
                cached = min(event.cached_tokens, attempt.cached_limit)
                event = msgspec.structs.replace(event, cached_tokens=cached)
            self._explain_misses(attempt, event)
            generation.listener.prefilled(generation, event)

    def _explain_misses(self, attempt: Attempt, event: Prefilled) -> None:
        role: Role = "prefill" if attempt.source and event.prefill_s is not None else "decode"
        prompt, cached = attempt.generation.prompt, event.cached_tokens
        self._metrics.computed_prompts.labels(role).inc()
        for reason, tokens in attempt.reach[role].explain(cached, len(prompt.token_ids)).items():
            self._metrics.computed_tokens.labels(reason).inc(tokens)
        if self.registry.model and attempt.decode and attempt.decode.status.prefix_caching:
            self._seen.add(prompt.hashes, cached // self.registry.model.prefix_block)

    def _advance(self, attempt: Attempt, worker: WorkerHandle, delta: Delta, now: float) -> None:
        if delta.choice not in attempt.choices:
            return
        generation = attempt.generation
        if generation.prefilled_at:
            self._metrics.stages["first_step"].observe(now - generation.prefilled_at)
            generation.prefilled_at = 0.0
        elif now != generation.advanced_at:  # tokens that come together count once
            self._metrics.inter_token.observe(now - generation.advanced_at)
        attempt.since = generation.advanced_at = now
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

    def _failed(self, attempt: Attempt, worker: WorkerHandle, event: Failed) -> None:
        if event.cause == "invalid":
            self._release(attempt)
            # All else was checked at the door, but a grammar can fail as it is followed.
            name = attempt.generation.prompt.grammar_field
            error = invalid(name, event.message) if name else ApiError(400, event.message)
            self._give_up(attempt.generation, error)
        else:
            culprit = attempt.source if event.cause == "handoff" and attempt.source else worker
            self._retry(attempt, event.cause, f"{worker.id} said: {event.message}", culprit)

    def _retry(self, attempt: Attempt, cause: str, reason: str, culprit: WorkerHandle) -> None:
        generation = attempt.generation
        drained = any(worker and worker.draining_since for worker in (culprit, attempt.decode))
        self._withdraw(attempt)
        retries, total = attempt.retries_spent, attempt.total_retries
        delay = 0.0
        if attempt.progressed:
            generation.new_on = ""
        if drained:
            cause = "drained"
            logger.info("request %s moves off a draining worker", generation.trace_id)
        elif attempt.is_last_chance(self._config.max_retries):
            status = 429 if cause == "overloaded" else 503
            message = f"gave up after {total + 1} attempts; in the last, {reason}"
            self._give_up(generation, ApiError(status, message, code=cause))
            return
        else:
            self._metrics.retries.labels(cause).inc()
            logger.warning("request %s is placed again: %s", generation.trace_id, reason)
            delay = 0.0 if cause == "worker_lost" else BACKOFF_S * 2**retries
            retries, total = retries + 1, total + 1
            if cause != "overloaded":
                generation.blamed[culprit.group] = culprit.status.role
                if not attempt.progressed:
                    generation.new_on = culprit.group
        begun = {choice for choice in attempt.choices if generation.emitted[choice]}
        if begun:
            self._metrics.migrations.labels(cause).inc()
        for choices in filter(None, [attempt.choices - begun, *({choice} for choice in begun)]):
            retry = Attempt(generation, choices, retries, total, moved=True, avoid=culprit.id)
            retry.emitted_before = len(retry.emitted)
            generation.attempts.add(retry)
            if delay:
                self.aside[retry] = retry.since + delay
            else:
                self._jump_queue(retry)
                asyncio.get_running_loop().call_soon(self.place_waiting)

    def _jump_queue(self, attempt: Attempt) -> None:
        self.aside.pop(attempt, None)
        self.waiting[attempt] = None
        self.waiting.move_to_end(attempt, last=False)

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
        self.aside.pop(attempt, None)
        self._release_prefill(attempt)
        if attempt.decode:
            del self.running[attempt.request_id]
            self._poison_guard.released(attempt)
            self._refund(attempt.decode, attempt.decode_tokens, len(attempt.choices), requests=1)
            attempt.decode = None

    def _release_prefill(self, attempt: Attempt) -> None:
        if attempt.decode:
            attempt.decode.load.local_tokens -= attempt.local_tokens
            attempt.local_tokens = 0
        if attempt.prefill:
            self._refund(attempt.prefill, attempt.prefill_tokens, 1)
            attempt.prefill.load.cold_tokens -= attempt.cold_tokens
            attempt.prefill = None

    def _refund(self, worker: WorkerHandle, tokens: int, sequences: int, requests: int = 0) -> None:
        worker.charge(-tokens, -sequences, -requests)
        self._room_was_made = True


def no_worker_ready(waited_s: float) -> ApiError:
    message = f"no worker was ready for {waited_s:g} s; /v1/cluster shows their states"
    return ApiError(503, message, code="unavailable")
