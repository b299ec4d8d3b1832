"""What the router remembers of a prompt, so that it can go on elsewhere."""

import time
from dataclasses import dataclass, field
from typing import Protocol

from protocol.requests import Delta, Prefilled
from router.errors import ApiError
from router.fleet import Worker
from router.jobs import Prompt
from router.policy import Leg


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
    arrived_at: float
    prefilled: bool = False
    prefilled_at: float = 0.0  # until its first token
    advanced_at: float = 0.0
    # For each worker that was asked to compute the prompt, the tokens it had cached before that.
    cached_before: dict[str, int] = field(default_factory=dict)
    attempts: set["Attempt"] = field(default_factory=set)

    def note_visit(self, decode: Leg, prefill: Leg | None) -> int | None:
        """The most that may count as cached, if an earlier attempt may have warmed these caches."""
        legs = filter(None, (decode, prefill))
        hits = {leg.worker: len(self.prompt.token_ids) - leg.uncached_tokens for leg in legs}
        limit = None
        if not hits.keys().isdisjoint(self.cached_before):
            limit = max(self.cached_before.get(worker, hit) for worker, hit in hits.items())
        computer = (prefill or decode).worker
        self.cached_before.setdefault(computer, hits[computer])
        return limit


@dataclass(eq=False, slots=True)
class Attempt:
    """One Generate message. Several choices share one only before their first tokens."""

    generation: Generation
    choices: set[int]  # that have not ended
    retries: int = 0  # since it last made progress
    total_retries: int = 0
    moved: bool = False  # another attempt came before it
    emitted_before: int = 0
    avoid: str | None = None
    since: float = field(default_factory=time.monotonic)  # of its last progress
    request_id: int = 0
    decode: Worker | None = None
    prefill: Worker | None = None  # until the prompt has crossed
    source: Worker | None = None  # the same for good, as a preempted sequence goes back to it
    cached_limit: int | None = None
    decode_tokens: int = 0
    prefill_tokens: int = 0

    @property
    def emitted(self) -> list[int]:
        return self.generation.emitted[min(self.choices)]
