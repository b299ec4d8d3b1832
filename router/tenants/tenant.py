"""One tenant at one router, and its limits."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from router.errors import ApiError
from router.tenants.file import TenantSettings

# Among several tenants, each may use this many of a pool's threads at once.
THREADS_EACH = 2


@dataclass
class Meter:
    """A leaky bucket that holds one minute's allowance. The last use may overfill it."""

    used: float = 0.0
    drained_at: float = 0.0

    def wait_s(self, per_minute: int, now: float) -> float:
        """Return how long it takes until there is room again."""
        self.used = max(0.0, self.used - (now - self.drained_at) * per_minute / 60)
        self.drained_at = now
        return max(0.0, self.used + 1 - per_minute) * 60 / per_minute


@dataclass(eq=False)
class Tenant:
    """A tenant's settings and what it is using. It outlasts reloads of the file."""

    name: str
    settings: TenantSettings = field(default_factory=TenantSettings)
    salt: str = ""  # This goes before each request's own cache salt.

    def __post_init__(self) -> None:
        self.threads = asyncio.Semaphore(THREADS_EACH)
        self.grammar_threads = asyncio.Semaphore(THREADS_EACH)
        self._under_way = 0
        self._requests, self._tokens = Meter(), Meter()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Count one request, or refuse it. A refused request costs nothing."""
        most = self.settings.max_concurrent_requests
        if most and self._under_way >= most:
            raise self._refusal(f"{most} concurrent requests", wait_s=1)
        self.check_tokens()
        if per_minute := self.settings.requests_per_minute:
            if wait_s := self._requests.wait_s(per_minute, time.monotonic()):
                raise self._refusal(f"{per_minute} requests per minute", wait_s)
            self._requests.used += 1
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1

    def check_tokens(self) -> None:
        per_minute = self.settings.tokens_per_minute
        if per_minute and (wait_s := self._tokens.wait_s(per_minute, time.monotonic())):
            raise self._refusal(f"{per_minute} tokens per minute", wait_s)

    def spend_tokens(self, count: int) -> None:
        if per_minute := self.settings.tokens_per_minute:
            self._tokens.wait_s(per_minute, time.monotonic())
            self._tokens.used += count

    def _refusal(self, limit: str, wait_s: float) -> ApiError:
        message = f"the tenant {self.name} is at its limit of {limit}"
        return ApiError(429, message, code="rate_limit_exceeded", retry_after_s=math.ceil(wait_s))
