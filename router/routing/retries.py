"""Decides whether a request that a worker failed is placed again, and in what parts.

When a worker goes away, stalls, or reports a failed handoff or an overload, the router places the
request again, up to 3 times (`--max-retries`). Each choice continues from its last token, and a
prompt's choices move together, as one request. A drain costs no retry, nor does a fence against
another worker.

An answer that has gained 16 tokens since its last retry gets its retries back, up to three times
`--max-retries` in all. When none is left, the request ends with 503, or with 429 if the last
failure was an overload. The 503 has `X-Should-Retry: false`, so that the official clients do not
send it again.

If a cluster that was ready has no healthy prefill worker left, decode workers compute prompts
themselves. They do so at once for retries that are not suspects, and after 2 s
(`--fallback-grace-s`) for new requests. Each such prompt is logged and counted, and `/ready`
answers 503 meanwhile. A decode worker that has only just started first gets 30 s to pair with the
prefill workers that are ready.
"""

import logging
from dataclasses import dataclass

from router.errors import ApiError
from router.metrics import Metrics
from router.routing.generation import Attempt, Dispatch
from router.routing.poison_guard import PoisonRequestGuard
from router.routing.registry import WorkerHandle, WorkerRegistry

logger = logging.getLogger(__name__)

# This is long enough for the membership to show a broken pair. It doubles with each retry.
BACKOFF_S = 0.25


@dataclass
class RetryPolicy:
    """Spends a request's retries. A drain costs none, nor does a fence against another worker."""

    max_retries: int
    registry: WorkerRegistry
    guard: PoisonRequestGuard
    metrics: Metrics

    def plan(
        self, failed: Dispatch, cause: str, reason: str, culprit: WorkerHandle, now: float
    ) -> tuple[list[Attempt], float] | ApiError:
        """Return the attempts that replace a failed one and their back-off, or a final error."""
        attempt, generation = failed.attempt, failed.attempt.generation
        retries, total, delay_s = attempt.retries_spent, attempt.total_retries, 0.0
        if culprit.draining_since or failed.decode.draining_since:
            cause = "drained"
            logger.info("request %s moves off a draining worker", generation.trace_id)
        elif cause == "interrupted":
            logger.info("request %s is placed again: %s", generation.trace_id, reason)
            delay_s = BACKOFF_S
        elif attempt.is_last_chance(self.max_retries):
            message = f"gave up after {total + 1} attempts; in the last, {reason}"
            return ApiError(429 if cause == "overloaded" else 503, message, code=cause)
        else:
            self.metrics.retries.labels(cause).inc()
            logger.warning("request %s is placed again: %s", generation.trace_id, reason)
            delay_s = 0.0 if cause == "worker_lost" else BACKOFF_S * 2**retries
            retries, total = retries + 1, total + 1
        blameless = cause in ("drained", "interrupted", "overloaded")
        self.guard.failed(attempt, None if blameless else culprit)
        begun = {choice for choice in attempt.choices if generation.emitted[choice]}
        if begun:
            self.metrics.migrations.labels(cause).inc()
        parts = [set(attempt.choices)]
        decodes = [w.status for w in self.registry.workers.values() if w.status.role == "decode"]
        if not all(status.continues_choices for status in (failed.decode.status, *decodes)):
            # A worker of an earlier version takes a choice that has begun only by itself.
            parts = list(filter(None, [attempt.choices - begun, *({choice} for choice in begun)]))
        return [Attempt(generation, p, now, retries, total, culprit.id) for p in parts], delay_s
