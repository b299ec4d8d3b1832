"""What the router remembers of a request, so that it can continue on other workers.

A Generation is one prompt with its choices. It is served by Attempts, at first one and more after
a failure, and each Attempt gets a Dispatch when it is placed. Only the Dispatcher changes these
records, except for the fields that name another writer.
"""

import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Protocol

from protocol.config import Role
from protocol.requests import Delta, HeldPrefix, Prefilled
from router.api.preprocessor import Prompt
from router.errors import ApiError
from router.routing.fair_share import DEFAULT_TENANT, Account
from router.routing.load_tracker import Charge
from router.routing.misses import CacheSurvey
from router.routing.registry import WorkerHandle
from router.routing.timeline import Timeline

# A request that has generated this many tokens on a worker is not what broke that worker, so it
# gets its retries back. Even so, it has only RETRY_ROUNDS times --max-retries in all.
PROGRESS_TOKENS = 16
RETRY_ROUNDS = 3
# The prompts of a batch can begin, end or turn slow in one step, while a worker's other streams
# wait. So a decode worker gets only this much of one at a time. A larger prompt goes alone.
BATCH_TOKENS_PER_WORKER = 1 << 18
BATCH_CHOICES_PER_WORKER = 256
BATCH_CHOICES_WITH_GRAMMAR = 16


class Listener(Protocol):
    """Receives a generation's output. In a real router, it writes the HTTP response."""

    def prefilled(self, generation: "Generation", event: Prefilled) -> None:
        """This is called once for a generation, however often it is placed."""

    def advanced(self, generation: "Generation", delta: Delta) -> bool:
        """Take a choice's new tokens, and return whether that choice has ended."""

    def failed(self, error: ApiError) -> None: ...


@dataclass(slots=True)
class Blame:
    """The evidence that a request breaks its workers. A worker is named by its group."""

    workers: dict[str, Role] = field(default_factory=dict)  # These have failed under it.
    failed_early: str = ""  # This names the last of those, if the request made no progress there.


@dataclass(eq=False, slots=True)
class Generation:
    """One prompt and its choices, across every worker that they visit."""

    listener: Listener
    index: int  # This is the prompt's position in its HTTP request.
    prompt: Prompt
    emitted: list[list[int]]  # These are each choice's tokens so far.
    cache_salt: str
    trace_id: str
    arrived_at: float
    tenant: str = DEFAULT_TENANT
    priority: int = 0
    batch: "PromptBatch | None" = None  # It is set if the HTTP request has other prompts too.
    prefilled: bool = False
    prefilled_at: float = 0.0  # This goes back to 0 when the first token arrives.
    advanced_at: float = 0.0
    attempts: list["Attempt"] = field(default_factory=list)
    blame: Blame = field(default_factory=Blame)  # Only PoisonRequestGuard writes to this.
    timeline: Timeline = field(default_factory=Timeline)  # RequestMetrics writes to this.
    # RequestMetrics notes here how many tokens each worker had cached when it first got the prompt.
    cached_before: dict[str, int] = field(default_factory=dict)


@dataclass(eq=False, frozen=True, slots=True)
class PromptBatch:
    """The prompts of one HTTP request. In the queue, it is the reason why some of them wait."""

    generations: list[Generation]
    # The trace id cannot name the batch, since a client may give many requests the same one.
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    def full_workers(self, newcomer: "Attempt") -> set[str]:
        """Name the decode workers that have too much of this batch to take another prompt."""
        shares: defaultdict[str, float] = defaultdict(float)
        for generation in self.generations:
            for attempt in generation.attempts:
                if attempt.dispatch:
                    shares[attempt.dispatch.decode.id] += _share_of_worker(attempt)
        room = 1 - _share_of_worker(newcomer)
        return {worker for worker, share in shares.items() if share > room}


def _share_of_worker(attempt: "Attempt") -> float:
    prompt = attempt.generation.prompt
    choices = BATCH_CHOICES_WITH_GRAMMAR if prompt.sampling.grammar else BATCH_CHOICES_PER_WORKER
    return max(len(prompt.token_ids) / BATCH_TOKENS_PER_WORKER, len(attempt.choices) / choices)


@dataclass(eq=False, slots=True)
class Attempt:
    """One Generate message. It serves some of a generation's choices, and usually all."""

    generation: Generation
    choices: set[int]  # These choices have not ended.
    since: float  # This is when it was queued or placed, or when its worker last reported on it.
    retries: int = 0  # This counts the retries since the request last made progress.
    total_retries: int = 0
    avoid: str | None = None  # This worker failed the attempt before this one.
    dispatch: "Dispatch | None" = None
    # For an answer that leaves a draining worker, the Placer keeps its blocks' hashes here.
    hashes: list[int] = field(default_factory=list)
    _emitted_before: dict[int, int] = field(init=False)  # These are the choices' lengths.

    def __post_init__(self) -> None:
        self._emitted_before = {c: len(self.generation.emitted[c]) for c in self.choices}

    @property
    def is_retry(self) -> bool:
        return self.avoid is not None

    @property
    def emitted(self) -> list[int]:
        """Return the tokens of its longest choice."""
        return max((self.generation.emitted[choice] for choice in self.choices), key=len)

    @property
    def progressed(self) -> bool:
        emitted, before = self.generation.emitted, self._emitted_before
        return any(len(emitted[c]) - before[c] >= PROGRESS_TOKENS for c in self.choices)

    @property
    def retries_spent(self) -> int:
        return 0 if self.progressed else self.retries

    def is_last_chance(self, max_retries: int) -> bool:
        """Whether a failure now would end the request."""
        return self.retries_spent >= max_retries or self.total_retries >= RETRY_ROUNDS * max_retries


@dataclass(eq=False, frozen=True, slots=True)
class Dispatch:
    """The record of sending an attempt out: its workers, and what it is charged on them."""

    attempt: Attempt
    request_id: int
    decode: WorkerHandle
    # This is kept after the handoff, because a preempted sequence is prefilled there again.
    prefill: WorkerHandle | None
    charge: Charge
    account: Account
    caches: CacheSurvey
    held_prefix: HeldPrefix | None  # The worker that computes the prompt may fetch this.
