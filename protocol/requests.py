"""Messages between the router and the workers."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
FinishReason = Literal["stop", "length"]
FailureCause = Literal["invalid", "overloaded", "handoff"]
MAX_LOGPROBS = 20
LOWEST_LOGPROB = -9999.0  # JSON has neither infinity nor NaN
MAX_CHOICES = 128


class Message(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    pass


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Resolved by the router: a worker applies no default of the model's."""

    max_tokens: Count
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Count = 0  # 0 keeps every token
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: int = 0
    stop_token_ids: tuple[Count, ...] = ()  # with the EOS ids, unless they are ignored
    min_tokens: Count = 0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] = {}
    # How many alternatives to report beside each token's own logprob; None for no logprobs.
    logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    prompt_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    grammar: str | None = None  # in llguidance's format


class Logprobs(Struct, frozen=True, omit_defaults=True):
    """Of one position, from the model's own distribution: before penalties and temperature."""

    logprob: float
    top_ids: list[Count] = []
    top_logprobs: list[float] = []


class Generate(Message, frozen=True, kw_only=True):
    """Hands a request to a decode worker, its only owner."""

    request_id: int  # unique among this sender's requests, and new at each retry
    prompt: Sequence[Count]
    sampling: SamplingParams
    choices: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=MAX_CHOICES)] = (0,)
    # What a single choice has already answered elsewhere. It counts towards max_tokens.
    emitted: list[Count] = []
    prefill: str | None = None  # a worker's id; None has the decode worker compute the prompt
    # With fewer tokens uncached than this, the decode worker computes them, unless it has a
    # setting of its own.
    min_remote_tokens: Count = 0
    cache_salt: str = ""
    trace_id: str = ""  # for logs
    waited_s: Seconds = 0.0  # since it arrived at the router


class Cancel(Message, frozen=True, kw_only=True):
    """Never answered. An unknown request is ignored."""

    request_id: int
    choice: int | None = None  # None for all


class Prefilled(Message, frozen=True, kw_only=True):
    """The prompt is in the decode worker's pool. Comes once, before the first Delta."""

    request_id: int
    cached_tokens: Count  # prompt tokens that nobody computed for this request
    prompt_logprobs: list[Logprobs] | None = None  # for every prompt token but the first
    # After a handoff: from the grant to the prefill worker's last step, and from then until now.
    prefill_s: float | None = None
    transfer_s: float | None = None


class Delta(Message, frozen=True, kw_only=True):
    request_id: int
    choice: int = 0
    token_ids: list[Count]  # a stop token is included
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None


class Failed(Message, frozen=True, kw_only=True):
    """Ends every choice. Only `invalid` is sure to fail on another pair too."""

    request_id: int
    cause: FailureCause
    message: str


class Outputs(Message, frozen=True, kw_only=True):
    """What a decode worker has for one router after a step or a handoff, in order."""

    events: list[Prefilled | Delta | Failed]


class WatchCache(Message, frozen=True, kw_only=True):
    """Asks a worker of either role for its cached prefixes, and then for every change."""


class CacheEvents(Message, frozen=True, kw_only=True):
    """Short hashes of blocks whose full-attention state or sliding windows came or went.

    Apply `reset` first. No hash is in both lists of one kind.
    """

    reset: bool = False
    evicted: list[int] = []
    stored: list[int] = []
    evicted_windows: list[int] = []
    stored_windows: list[int] = []
