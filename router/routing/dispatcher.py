"""Follows each request from the router's queue to its last token.

The Dispatcher talks to the workers, and leaves each decision to a part with one job:

    RequestQueue        which request is tried next, and when one has waited too long
    FairShare           which tenant's turn it is, and which must leave room for the others
    Placer              which workers get it, by the cost functions in policy.py
    LoadTracker         what it adds to those workers' loads
    RetryPolicy         whether and when it is placed again after a failure
    PoisonRequestGuard  which workers it must stay off, if it may be what broke others
    RequestMetrics      how long its stages took, and why its tokens missed the caches
    WorkerRegistry      which workers exist and can be reached

Everything here runs on the event loop's thread.
"""

import asyncio
import logging

from msgspec.structs import replace

from protocol.requests import Cancel, Delta, Failed, Generate, Outputs, Prefilled
from router.config import RouterConfig
from router.errors import ApiError, internal_error, invalid, shutting_down
from router.metrics import Metrics
from router.routing.fair_share import ANSWER_TOKEN_COST, FairShare
from router.routing.generation import Attempt, Dispatch, Generation
from router.routing.link import Connect
from router.routing.placer import Placer
from router.routing.poison_guard import PoisonRequestGuard
from router.routing.policy import Closed
from router.routing.registry import Clock, WorkerHandle, WorkerRegistry
from router.routing.request_metrics import RequestMetrics
from router.routing.request_queue import Reason, RequestQueue
from router.routing.retries import RetryPolicy

logger = logging.getLogger(__name__)

TICK_S = 0.1
MOVES_PER_TICK = 8  # Until its grace is over, this many answers leave a draining worker at a time.


class Dispatcher:
    """Sends requests to decode workers, and passes their events on to each request's listener.

    All its times come from `clock`, so that a simulator can run it on modelled time.
    """

    def __init__(
        self, config: RouterConfig, connect: Connect, metrics: Metrics, clock: Clock
    ) -> None:
        self.registry = registry = WorkerRegistry(connect, self, metrics, clock)
        self._guard = PoisonRequestGuard(config, registry)
        self._metrics = RequestMetrics(metrics, registry)
        self.fair_share = FairShare(clock())
        self._placer = Placer(config, registry, self._guard, self._metrics, self.fair_share)
        self._retries = RetryPolicy(config.max_retries, registry, self._guard, metrics)
        self.queue = RequestQueue(config, registry, self._guard, self.fair_share, self._try_start)
        self.running: dict[int, Dispatch] = {}  # The keys are request ids.
        self._config = config
        self._clock = clock
        self._observe_token_gap = metrics.inter_token.observe
        self._room_was_made = False
        self._placing_soon = False

    def submit(self, generation: Generation) -> None:
        attempt = Attempt(generation, set(range(len(generation.emitted))), since=self._clock())
        generation.attempts.append(attempt)
        self.queue.add(attempt)

    def cancel(self, generation: Generation) -> None:
        """Withdraw all of a generation's attempts. This does nothing once it has ended."""
        if generation.attempts:
            for attempt in list(generation.attempts):
                self._withdraw(attempt)
            # The room is filled later, since the caller may be about to cancel what would fill it.
            self._place_soon()

    def shut_down(self) -> None:
        for attempt in [*self.queue, *(running.attempt for running in self.running.values())]:
            self._give_up(attempt.generation, shutting_down())

    async def run_timers(self) -> None:
        """Enforce the drain, back-off, queue and stall deadlines, until cancelled."""
        while True:
            await asyncio.sleep(TICK_S)
            now = self._clock()
            self._move_off_draining(now)
            self._placer.tick(now)
            self.queue.tick(now)
            self.fair_share.tick(now, sum(load.max_sequences for load in self.registry.decodes))
            self.place_waiting()
            for attempt, error in self.queue.expired(now):
                self._give_up(attempt.generation, error)
            self._retry_stalled(now)

    def place_waiting(self) -> None:
        self._room_was_made = False
        if not self._placing_soon and self.queue.start_waiting():
            self._place_soon()

    def handle(self, worker: WorkerHandle, outputs: Outputs) -> None:
        """Process the events of one step of a decode worker."""
        now = self._clock()
        for event in outputs.events:
            dispatch = self.running.get(event.request_id)
            if dispatch is None or dispatch.decode is not worker:
                continue  # The worker sent this before our Cancel reached it.
            try:
                if isinstance(event, Delta):
                    self._advance(dispatch, event, now)
                elif isinstance(event, Prefilled):
                    self._prefilled(dispatch, event, now)
                else:
                    self._failed(dispatch, event)
            except Exception:  # The other requests in this message must still get their tokens.
                logger.exception("request %s failed", dispatch.attempt.generation.trace_id)
                self._give_up(dispatch.attempt.generation, internal_error())
        if self._room_was_made:
            self.place_waiting()

    def worker_lost(self, worker: WorkerHandle) -> None:
        # The newest request is retried first, since each goes to the front of the queue.
        for dispatch in reversed(list(self.running.values())):
            if worker.load in (dispatch.charge.decode, dispatch.charge.prefill):
                self._retry(dispatch, "worker_lost", f"{worker.id} went away", worker)

    def _place_soon(self) -> None:
        def place() -> None:
            self._placing_soon = False
            self.place_waiting()

        if not self._placing_soon:
            self._placing_soon = True
            asyncio.get_running_loop().call_soon(place)

    def _move_off_draining(self, now: float) -> None:
        # While no decode worker is ready, a request is better off where it is.
        for worker in self.registry.draining if self.registry.decodes else ():
            waited, grace_s = now - worker.draining_since, self._config.drain_grace_s
            if worker.load.sequences and waited >= grace_s:
                self.worker_lost(worker)
            elif worker.load.requests and worker.load.min_fetch_tokens and waited >= grace_s / 2:
                self._move_answers(worker)  # The rest of the grace is for moving KV.

    def _move_answers(self, worker: WorkerHandle) -> None:
        """Move a few of a worker's requests, if others can fetch their KV and go on at once."""
        able = [w for w in self.registry.decodes if w.min_fetch_tokens and not w.pool_is_tight]
        room = sum(load.max_sequences - load.requests for load in able) - len(self.queue.waiting)
        there = [dispatch for dispatch in self.running.values() if dispatch.decode is worker]
        for dispatch in there[: max(0, min(room, MOVES_PER_TICK))]:
            self._retry(dispatch, "worker_lost", f"{worker.id} is draining", worker)

    def _retry_stalled(self, now: float) -> None:
        limit = self._config.stall_timeout_s
        for stalled in [a for a in self.running.values() if now - a.attempt.since > limit]:
            worker = stalled.decode
            self._retry(stalled, "stalled", f"{worker.id} was silent for {limit:g} s", worker)

    def _try_start(self, attempt: Attempt, closed: Closed, yields: bool) -> Reason | None:
        """Place an attempt and send it to its decode worker, or return why it must wait."""
        generation, now = attempt.generation, self._clock()
        dispatch = self._placer.place(attempt, closed, yields, now)
        if not isinstance(dispatch, Dispatch):
            return dispatch
        attempt.dispatch = self.running[dispatch.request_id] = dispatch
        attempt.since = now
        self._guard.started(dispatch)
        sampling, emitted = generation.prompt.sampling, attempt.emitted
        several = attempt.choices if emitted and len(attempt.choices) > 1 else ()
        request = Generate(
            request_id=dispatch.request_id,
            prompt=generation.prompt.token_ids.tobytes(),
            sampling=replace(sampling, prompt_logprobs=None) if generation.prefilled else sampling,
            choices=tuple(sorted(attempt.choices)),
            emitted=emitted,
            emitted_by_choice={choice: generation.emitted[choice] for choice in several},
            prefill=dispatch.prefill.id if dispatch.prefill else None,
            # This is 0 for a planned handoff. A prompt that was meant to stay is handed off too,
            # if the decode worker finds twice the uncached tokens that we expect.
            min_remote_tokens=2 * dispatch.charge.local_tokens,
            cache_salt=generation.cache_salt,
            trace_id=generation.trace_id,
            batch_id=generation.batch.id if generation.batch else "",
            waited_s=now - generation.arrived_at,
            held_prefix=dispatch.held_prefix,
            priority=self.fair_share.worker_priority(generation.priority, yields),
        )
        dispatch.decode.link.send(request)
        return None

    def _prefilled(self, dispatch: Dispatch, event: Prefilled, now: float) -> None:
        attempt, generation = dispatch.attempt, dispatch.attempt.generation
        self._room_was_made |= dispatch.charge.prefill is not None
        dispatch.charge.release_prompt()
        self._guard.prefilled(dispatch)
        event = self._metrics.prefilled(dispatch, event, now)
        attempt.since = now
        if not generation.prefilled:
            generation.prefilled, generation.prefilled_at = True, now
            generation.listener.prefilled(generation, event)

    def _advance(self, dispatch: Dispatch, delta: Delta, now: float) -> None:
        """Pass on one choice's new tokens. This runs for every token, so it makes few calls."""
        attempt, choice, token_ids = dispatch.attempt, delta.choice, delta.token_ids
        if choice not in attempt.choices:
            return
        generation = attempt.generation
        if generation.prefilled_at:
            self._metrics.first_token(now - generation.prefilled_at)
            generation.prefilled_at = 0.0
        elif now != generation.advanced_at:  # Tokens that arrive together count as one arrival.
            self._observe_token_gap(now - generation.advanced_at)
        attempt.since = generation.advanced_at = now
        generation.emitted[choice] += token_ids
        dispatch.charge.add_tokens(len(token_ids))
        dispatch.account.tokens += ANSWER_TOKEN_COST * len(token_ids)
        if generation.listener.advanced(generation, delta):
            attempt.choices.remove(choice)
            dispatch.charge.release_choice()
            self._room_was_made = True
            if delta.finish_reason is None:  # The router matched a stop string.
                dispatch.decode.link.send(Cancel(request_id=delta.request_id, choice=choice))
            if not attempt.choices:
                self._release(attempt)

    def _failed(self, dispatch: Dispatch, event: Failed) -> None:
        attempt, worker = dispatch.attempt, dispatch.decode
        if event.cause == "invalid":
            self._release(attempt)
            # Everything else was validated on arrival, but a grammar can fail as it is followed.
            name = attempt.generation.prompt.grammar_field
            error = invalid(name, event.message) if name else ApiError(400, event.message)
            self._give_up(attempt.generation, error)
        else:
            culprit = (dispatch.prefill or worker) if event.cause == "handoff" else worker
            cause = "interrupted" if event.interrupted else event.cause
            self._retry(dispatch, cause, f"{worker.id} said: {event.message}", culprit)

    def _retry(self, failed: Dispatch, cause: str, reason: str, culprit: WorkerHandle) -> None:
        if failed.request_id not in self.running:
            return  # The request has just been given up, when another of its attempts failed.
        self._withdraw(failed.attempt)
        plan = self._retries.plan(failed, cause, reason, culprit, self._clock())
        if isinstance(plan, ApiError):
            self._give_up(failed.attempt.generation, plan)
            return
        attempts, delay_s = plan
        for attempt in attempts:
            attempt.generation.attempts.append(attempt)
            self.queue.add_retry(attempt, delay_s)
        if not delay_s:
            self._place_soon()

    def _give_up(self, generation: Generation, error: ApiError) -> None:
        self.cancel(generation)
        generation.listener.failed(error)

    def _withdraw(self, attempt: Attempt) -> None:
        """Release an attempt that its decode worker may still be running."""
        if dispatch := attempt.dispatch:
            dispatch.decode.link.send(Cancel(request_id=dispatch.request_id))
        self._release(attempt)

    def _release(self, attempt: Attempt) -> None:
        if attempt in attempt.generation.attempts:
            attempt.generation.attempts.remove(attempt)
        self.queue.discard(attempt)
        if dispatch := attempt.dispatch:
            del self.running[dispatch.request_id]
            self._guard.released(dispatch)
            dispatch.charge.release()
            dispatch.account.running -= 1
            attempt.dispatch, self._room_was_made = None, True
