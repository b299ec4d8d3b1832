"""Messages between the router and the workers."""

import struct
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
FinishReason = Literal["stop", "length"]
FailureCause = Literal["invalid", "overloaded", "handoff"]
MAX_LOGPROBS = 20
LOWEST_LOGPROB = -9999.0  # JSON has neither infinity nor NaN.
MAX_CHOICES = 128
# Prompts travel as the bytes of an `array("I")`, since a list of a million takes 50 ms to read.
TOKEN_BYTES = 4
# A router adds this to the priorities of a tenant that must yield to the others.
YIELDING_PRIORITY = 1 << 31


class Message(Struct, frozen=True, kw_only=True, tag=True, omit_defaults=True):
    """The base of every message on the request plane. Its class's name is its tag on the wire."""


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How to sample an answer. The router fills in the model's defaults, and a worker adds none."""

    max_tokens: Count
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Count = 0  # 0 keeps every token.
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: int = 0
    stop_token_ids: tuple[Count, ...] = ()  # These include the EOS ids, unless those are ignored.
    min_tokens: Count = 0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] = {}
    allowed_token_ids: tuple[Count, ...] = ()  # If there are any, no other token is sampled.
    # This many alternatives are reported beside each token's own logprob. None reports no logprobs.
    logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    prompt_logprobs: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    grammar: str | None = None  # It is in llguidance's format.


class Logprobs(Struct, frozen=True, omit_defaults=True):
    """One position's logprobs, from the model's distribution before penalties and temperature."""

    logprob: float
    top_ids: list[Count] = []
    top_logprobs: list[float] = []
    rank: Count = 0  # A prompt's tokens have one: 1 for the likeliest in the vocabulary.


class PromptLogprobs(Struct):
    """The Logprobs of every token of a prompt but the first, packed as 32-bit numbers.

    As objects, those of a long prompt would take a second to decode, while every stream waits.
    """

    alternatives: Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)] = 0  # Each token has this many.
    packed: bytearray = field(default_factory=bytearray)

    def __post_init__(self) -> None:
        if len(self.packed) % self._layout().size:
            raise ValueError("the logprobs end in the middle of a token's entry")

    def __len__(self) -> int:
        return len(self.packed) // self._layout().size

    def __iter__(self) -> Iterator[Logprobs]:
        for logprob, rank, *top in self._layout().iter_unpack(self.packed):
            yield Logprobs(logprob, top[: self.alternatives], top[self.alternatives :], rank)

    def extend(self, following: "PromptLogprobs") -> None:
        self.alternatives = following.alternatives
        self.packed += following.packed

    def _layout(self) -> struct.Struct:
        return struct.Struct(f"<fI{self.alternatives}I{self.alternatives}f")


class HeldPrefix(Struct, frozen=True):
    """A scheduler that is thought to have a prompt's first `tokens` cached, as a resume point."""

    holder: str
    tokens: Count


class BroughtTokens(Struct, frozen=True, omit_defaults=True):
    """How many of a prompt's cached tokens were not in the pool of the worker that computed it."""

    host: Count = 0  # These were reloaded from its tier in host memory.
    peer: Count = 0  # These were fetched from another worker.


class Generate(Message, frozen=True, kw_only=True):
    """Hands a request to a decode worker, its only owner."""

    request_id: int  # It is unique among this sender's requests, and new at each retry.
    prompt: bytes  # Each id takes TOKEN_BYTES.
    sampling: SamplingParams
    choices: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=MAX_CHOICES)] = (0,)
    # A single choice has already emitted these tokens on another worker. They count towards
    # max_tokens.
    emitted: list[Count] = []
    # Several choices go on together from these tokens, if the worker's status says that it
    # `continues_choices`. `emitted` is set too, so that an older worker would refuse them.
    emitted_by_choice: dict[int, list[Count]] = {}
    # This is a prefill worker's id. With None, the decode worker computes the prompt.
    prefill: str | None = None
    # With fewer tokens uncached than this, the decode worker computes them, unless it has a
    # setting of its own.
    min_remote_tokens: Count = 0
    cache_salt: str = ""
    trace_id: str = ""  # It appears in logs.
    batch_id: str = ""  # The prompts of one HTTP request share this, if there are several.
    waited_s: Seconds = 0.0  # This long has passed since the request arrived at the router.
    held_prefix: HeldPrefix | None = None  # Whichever worker computes the prompt may fetch this.
    priority: int = 0  # As in vLLM, a lower value is served first, and preempted last.

    @property
    def prompt_length(self) -> int:
        return len(self.prompt) // TOKEN_BYTES

    def emitted_by(self, choice: int | None) -> list[int]:
        """Return a choice's tokens so far. None stands for the prompt alone."""
        if choice is None:
            return []
        return self.emitted_by_choice.get(choice, []) if self.emitted_by_choice else self.emitted


class Cancel(Message, frozen=True, kw_only=True):
    """Ends a request or one of its choices. It has no answer, and an unknown request is ignored."""

    request_id: int
    choice: int | None = None  # None cancels every choice.


class Prefilled(Message, frozen=True, kw_only=True):
    """Says that the prompt's KV is in the decode worker's pool. It comes before the first Delta."""

    request_id: int
    cached_tokens: Count  # A prefix cache supplied this many of the prompt's tokens.
    prompt_logprobs: PromptLogprobs | None = None
    # After a handoff, these are the times from the grant to the prefill worker's last step, and
    # from then until now.
    prefill_s: float | None = None
    transfer_s: float | None = None
    brought: BroughtTokens = BroughtTokens()


class Delta(Message, frozen=True, kw_only=True):
    """The new tokens of one choice."""

    request_id: int
    choice: int = 0
    token_ids: list[Count]  # A stop token is included.
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None


class Failed(Message, frozen=True, kw_only=True):
    """Ends every choice of a request. Only an `invalid` one is sure to fail elsewhere too."""

    request_id: int
    cause: FailureCause
    message: str
    # Its handoff was cut off by a fence against another writer, so it is not held against it.
    interrupted: bool = False


class Outputs(Message, frozen=True, kw_only=True):
    """What a decode worker has for one router after a step or a handoff, in order."""

    events: list[Prefilled | Delta | Failed]


class WatchCache(Message, frozen=True, kw_only=True):
    """Asks a worker of either role for its cached prefixes, and then for every change."""


class CacheEvents(Message, frozen=True, kw_only=True):
    """Lists the short hashes of blocks whose full-attention KV or sliding windows came or went.

    Apply `reset` first. No hash is in both lists of one kind.
    """

    reset: bool = False
    evicted: list[int] = []
    stored: list[int] = []
    evicted_windows: list[int] = []
    stored_windows: list[int] = []
    host: "CacheEvents | None" = None  # These are the changes of the tier in host memory.


class ResetCache(Message, frozen=True, kw_only=True):
    """Asks a worker of either role to forget its cached prefixes, in its pool and on its host."""

    command_id: int


class StartProfile(Message, frozen=True, kw_only=True):
    """Asks a worker of either role for a torch profile, which ends at the first of two limits."""

    command_id: int
    steps: Count
    seconds: Seconds


class CommandDone(Message, frozen=True, kw_only=True):
    """Answers ResetCache or StartProfile."""

    command_id: int
    error: str = ""
    trace: bytes = b""  # This is a profile, as gzipped JSON in Chrome's trace format.
