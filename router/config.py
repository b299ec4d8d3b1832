"""What a router is told at start-up."""

from typing import Any

from msgspec import field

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
    """A router's settings. docs/reference.md lists the limits and time-outs."""

    folder: str  # This local folder holds the model's files, apart from its weights.
    tokenizer: str | None = None  # This local folder's tokenizer and template replace the model's.
    served_model_name: str
    api_key: str | None = None
    tenants_file: str | None = None  # It lists further keys, and is read again when it changes.
    admin_key: str | None = None
    otlp_traces_endpoint: str | None = None
    # If this is set, admin routes take commands from any address, with the cluster's secret.
    control_address: str | None = None
    allowed_origins: tuple[str, ...] = ()  # Web pages from these may call the API. "*" is any.
    allow_credentials: bool = False  # Those pages may send cookies too.
    policy: PolicyName = "cache-aware"
    chat_template: str | None = None  # This Jinja file replaces the model's template.
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    tool_call_parser: ToolCallFormat = "auto"
    reasoning_parser: ReasoningFormat = "auto"
    max_body_bytes: Positive = 16 << 20
    # All requests' bodies, prompts and unsent replies may take about this much memory together.
    max_buffered_bytes: Positive = 2 << 30
    # This many prompts may wait for a worker with room. Further ones get 429.
    max_queued_requests: Positive = 4096
    queue_timeout_s: Seconds = 300.0
    # A request waits this long while no worker can take it at all.
    unavailable_timeout_s: Seconds = 120.0
    # A cluster may lack prefill workers for this long before decode workers compute prompts.
    fallback_grace_s: Seconds = 2.0
    # A request is placed again if its worker says nothing about it for this long.
    stall_timeout_s: Seconds = 600.0
    # A request is placed again this many times after workers fail it.
    max_retries: Count = 3
    # A request whose worker crashed soon after getting it stays off a pool's last worker this long.
    suspect_wait_s: SecondsOrZero = 60.0
    # A client may take this long to send its first headers or a body, or to read a reply.
    client_timeout_s: Seconds = 60.0
    # Requests may go on for this long in a draining worker, or in this router once it is stopping.
    drain_grace_s: SecondsOrZero = 30.0
