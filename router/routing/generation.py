"""What the router remembers of a prompt, so that it can go on elsewhere."""

import time
from dataclasses import dataclass, field
from typing import Protocol

from protocol.config import Role
from protocol.requests import Delta, Prefilled
from router.api.preprocessor import Prompt
from router.errors import ApiError
from router.routing.load import Demand
from router.routing.misses import Reach
from router.routing.registry import WorkerHandle

# A request that has gone on for this many tokens is not what broke its last worker. Even so, it
# has only a few rounds of retries.
PROGRESS_TOKENS = 16
RETRY_ROUNDS = 3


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
    # For each worker that has had the prompt, the tokens of it that were cached there before.
    cached_before: dict[str, int] = field(default_factory=dict)
    blamed: dict[str, Role] = field(default_factory=dict)  # the workers that have failed under it
    new_on: str = ""  # the last of those, if it failed before this had made progress there
    attempts: set["Attempt"] = field(default_factory=set)

    def clear_of_prefill_failures(self) -> None:
        """Once a prefill worker has computed it, it is not what broke the earlier ones."""
        self.blamed = {group: role for group, role in self.blamed.items() if role != "prefill"}
        self.new_on = self.new_on if self.new_on in self.blamed else ""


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
    cold: bool = False  # it last had to wait for other cold prompts
    request_id: int = 0
    decode: WorkerHandle | None = None
    prefill: WorkerHandle | None = None  # until the prompt has crossed
    source: WorkerHandle | None = None  # the same for good, as a preempted sequence goes back to it
    cached_limit: int | None = None  # the rest of a hit may be the work of an earlier attempt
    decode_tokens: int = 0
    prefill_tokens: int = 0
    cold_tokens: int = 0
    local_tokens: int = 0
    reach: dict[Role, Reach] = field(default_factory=dict)  # by the role that may compute it

    @property
    def emitted(self) -> list[int]:
        return self.generation.emitted[min(self.choices)]

    @property
    def progressed(self) -> bool:
        return len(self.emitted) - self.emitted_before >= PROGRESS_TOKENS

    @property
    def retries_spent(self) -> int:
        return 0 if self.progressed else self.retries

    def is_last_chance(self, max_retries: int) -> bool:
        """Whether a failure now would end the request."""
        return self.retries_spent >= max_retries or self.total_retries >= RETRY_ROUNDS * max_retries

    def note_caches(self, demand: Demand) -> None:
        """Called once it is placed. A short prompt is computed by the decode worker itself."""
        generation = self.generation
        if generation.prefilled:
            return
        before = generation.cached_before
        loads = [worker.load for worker in (self.decode, self.source) if worker]
        returned = any(load.id in before for load in loads)
        hits = [before.setdefault(load.id, demand.cached(load)) for load in loads]
        self.cached_limit = max(hits) if returned else None
