"""What the middleware and a route both know about the request that is being served."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from router.api.capacity import MemoryHold
from router.errors import ApiError
from router.routing.timeline import Stage
from router.tenants.tenant import Tenant


@dataclass
class Outcome:
    """What generating took. Of several prompts, `stages` are those of the slowest."""

    stages: list[Stage]
    tokens: dict[str, int]  # The keys are the names that the log line and the trace use.
    first_token_s: float | None  # This runs from the request's arrival. With None, no token came.


@dataclass
class RequestContext:
    """One request, from its headers to its log line."""

    trace_id: str
    arrived_at: float
    memory: MemoryHold
    tenant: Tenant = field(init=False)  # A route that needs a key can count on this.
    tenant_name: str = ""  # This stays empty until a key has been accepted.
    error: ApiError | None = None  # A stream can still fail after its status has been sent.
    outcome: Outcome | None = None


REQUEST_CONTEXT: ContextVar[RequestContext] = ContextVar("context")
