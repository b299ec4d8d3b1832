"""What a router is told at start-up."""

from protocol.cluster import (
    Count,
    PolicyName,
    Positive,
    ReasoningFormat,
    Seconds,
    SecondsOrZero,
    ToolCallFormat,
)
from protocol.config import Settings


class RouterConfig(Settings, frozen=True, kw_only=True):
    folder: str  # local, with the tokenizer's files
    served_model_name: str
    api_key: str | None = None
    # With one, admin routes ask for the cluster's secret, from any address.
    control_address: str | None = None
    policy: PolicyName = "cache-aware"
    chat_template: str | None = None  # a Jinja file to use in place of the model's
    tool_call_parser: ToolCallFormat = "auto"
    reasoning_parser: ReasoningFormat = "auto"
    max_body_bytes: Positive = 16 << 20
    # Prompts that may wait for a worker with room. Further ones get 429.
    max_queued_requests: Positive = 4096
    queue_timeout_s: Seconds = 300.0
    # How long a request waits while no worker can take it at all.
    unavailable_timeout_s: Seconds = 120.0
    # How long a cluster may lack prefill workers before decode workers compute prompts.
    fallback_grace_s: Seconds = 2.0
    # A placed request of which its worker says nothing for this long is placed again.
    stall_timeout_s: Seconds = 600.0
    # How often a request is placed again after a worker failed it.
    max_retries: Count = 3
    # How long a request that was new on a worker that crashed is kept off a pool's last one.
    suspect_wait_s: SecondsOrZero = 60.0
    # How long a client may take to send its body, and to read a reply that is complete.
    client_timeout_s: Seconds = 60.0
    # How long requests may go on in a draining worker, or in this router once it is stopping.
    drain_grace_s: SecondsOrZero = 30.0
