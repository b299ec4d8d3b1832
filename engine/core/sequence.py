"""A sequence of tokens, whose progress is the tokens that are known against those computed."""

import enum
import itertools
from array import array
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import InitVar, dataclass, field
from hashlib import blake2b
from typing import Any

from protocol.overtaking import PromptWork
from protocol.prefix import PrefixHashes
from protocol.requests import (
    BroughtTokens,
    FinishReason,
    HeldPrefix,
    PromptLogprobs,
    SamplingParams,
)

_arrivals = itertools.count()


class SequenceStatus(enum.Enum):
    """Where a sequence is in its life. A preempted one goes back to WAITING."""

    WAITING = enum.auto()  # It holds no pages.
    RECEIVING = enum.auto()  # A peer or the host tier fills its pages, which nobody may read yet.
    RUNNING = enum.auto()
    PREFILLED = enum.auto()  # It needs no more steps, and holds its pages until it is ended.
    FINISHED = enum.auto()


@dataclass(slots=True)
class PageTable:
    """A sequence's pages in one KV group. Entry i covers the tokens from i * page_tokens on."""

    # The garbage collector would walk every entry of a list, for each choice of a long prompt.
    pages: "array[int]"
    first: int  # The entries before this one have left the sliding window, and were released.
    found: int = 0  # This is the first entry that is needed and was not in the prefix cache.
    uploaded: int = 0  # The runner has the entries before this one.
    forked: bool = False  # The last page is partly filled, and other choices may share it.
    pinned: range = range(0)  # These entries stay held for a handoff, even behind the window.

    @property
    def held(self) -> "array[int]":
        pinned = self.pages[self.pinned.start : min(self.pinned.stop, self.first)]
        return pinned + self.pages[self.first :]

    def holds(self, entry: int) -> bool:
        return entry >= self.first or entry in self.pinned


@dataclass(slots=True)
class SequenceKV:
    """A sequence's share of the KV cache. Only the KVCacheManager writes it."""

    tables: list[PageTable] = field(default_factory=list)  # There is one for each KV group.
    capacity: int = 0  # The tables that the runner has can hold this many tokens.
    hashes: PrefixHashes | None = None
    matched_blocks: int = 0  # Other sequences cached this many of its leading blocks first.
    cached_blocks: int = 0  # This many of its leading blocks need not be offered to the cache.
    pages_needed: list[int] | None = None  # Its last admission failed for want of these, by group.


@dataclass(eq=False)
class Sequence:
    """One choice of a request, or a prompt alone. Once added, only `engine.core` writes it."""

    token_ids: InitVar[Iterable[int] | bytes]  # Bytes are those of an array like `tokens`.
    prompt_length: int
    # With None, all tokens but the last are computed and nothing is sampled. That serves a prefill
    # worker, and a prompt from which several choices will fork.
    sampling: SamplingParams | None
    choice: int = 0
    cache_salt: str = ""
    priority: int = 0  # A lower value is served first.
    # With at least this many tokens uncached, a peer computes them. None computes them here.
    min_remote_tokens: int | None = None
    # A peer has its tokens cached up to this resume point. They are fetched at its first admission,
    # if that saves `min_fetch_tokens`.
    held_prefix: HeldPrefix | None = None
    min_fetch_tokens: int = 1
    # This many alternatives are reported for each prompt token. It needs `sampling` to be None.
    top_prompt_logprobs: int | None = None
    # It joins no step until its grammar has been compiled. A handoff or a fetch need not wait.
    grammar: Future[Any] | None = None

    # Unlike a list, an array is quick to copy and hash, and the garbage collector skips its items.
    tokens: "array[int]" = field(init=False)
    kv: SequenceKV = field(default_factory=SequenceKV)
    arrival: int = field(default_factory=lambda: next(_arrivals))
    status: SequenceStatus = SequenceStatus.WAITING
    finish_reason: FinishReason | None = None
    req_index: int | None = None  # The runner keeps its settings and page tables at this index.
    computed: int = 0  # This counts the tokens of steps that are still in flight too.
    steps_in_flight: int = 0
    num_output_placeholders: int = 0  # Those steps yield this many, if all drafts are right.
    admitted_length: int = 0  # It had this many tokens when it was last admitted.
    # This is the smallest of its prefix hits, since after a preemption it may hit its own work.
    cached_tokens: int = 0
    brought: BroughtTokens = field(default_factory=BroughtTokens)
    prompt_logprobs: PromptLogprobs | None = None  # It is set if `top_prompt_logprobs` is.

    work: PromptWork | None = None  # Its last lookup left this to compute.
    source: object = None  # That lookup chose to get a prefix from this holder or tier.
    refusals: int = 0  # It has been kept waiting for pages this many times.
    overtaken: float = 0.0  # Younger prompts have delayed it by this many of its own tokens.
    overtakes: bool = False  # It was admitted ahead of an older prompt.
    # One choice of a request counts as the request. The others are extra: they come after every
    # request, so that a large `n` holds nobody up.
    extra: bool = False
    siblings: "list[Sequence]" = field(default_factory=list)  # These choices have not finished.

    def __post_init__(self, token_ids: Iterable[int] | bytes) -> None:
        self.tokens = array("I", token_ids)

    @property
    def target_length(self) -> int:
        """How many tokens can be computed, counting those that steps in flight will sample."""
        if self.sampling is None:
            return len(self.tokens) - 1
        return min(len(self.tokens) + self.num_output_placeholders, self.final_length)

    @property
    def final_length(self) -> int:
        """The most tokens that it will ever compute. Its very last token is never an input."""
        return self.prompt_length + (self.sampling.max_tokens if self.sampling else 0) - 1

    @property
    def answering(self) -> bool:
        return self.sampling is not None and self.computed + 1 >= self.prompt_length

    @property
    def paused(self) -> bool:
        """Whether it is an extra choice that has no place in the batch."""
        return self.extra and self.req_index is None

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :].tolist()

    def append_output_token(self, token: int) -> None:
        """Every sampled token passes through here once, so the first obeys the same stop rules."""
        assert self.sampling is not None
        self.tokens.append(token)
        if token in self.sampling.stop_token_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) - self.prompt_length >= self.sampling.max_tokens:
            self.finish_reason = "length"


def sampling_key(seed: int, choice: int) -> int:
    """Derive the 63-bit key that, with a position, fixes a choice's sampling noise."""
    digest = blake2b(f"{seed}/{choice}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
