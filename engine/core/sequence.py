"""One run of tokens, tracked as tokens known against tokens computed."""

import enum
import itertools
from dataclasses import dataclass, field
from hashlib import blake2b

from protocol.prefix import PrefixHashes
from protocol.requests import FinishReason, Logprobs, SamplingParams

_arrivals = itertools.count()


class SequenceStatus(enum.Enum):
    WAITING = enum.auto()  # holds no pages
    RECEIVING = enum.auto()  # holds pages that a peer is filling, and that nobody may read yet
    RUNNING = enum.auto()
    PREFILLED = enum.auto()  # needs no more steps, and holds its pages until it is ended
    FINISHED = enum.auto()


@dataclass(slots=True)
class PageTable:
    """A sequence's pages in one KV group. Entry i covers the tokens from i * page_tokens on."""

    pages: list[int]
    first: int  # earlier entries are behind the window, and are not held
    found: int = 0  # earlier entries came from the prefix cache
    uploaded: int = 0  # the runner's copy of the table is right up to here
    forked: bool = False  # the last page is partly filled, and siblings may hold it too
    pinned: range = range(0)  # these entries are held although the window has passed them

    @property
    def held(self) -> list[int]:
        pinned = self.pages[self.pinned.start : min(self.pinned.stop, self.first)]
        return pinned + self.pages[self.first :]

    def holds(self, entry: int) -> bool:
        return entry >= self.first or entry in self.pinned


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    prompt_length: int
    # None computes all but the last token and samples nothing: for a peer, or to fork from.
    sampling: SamplingParams | None
    choice: int = 0
    cache_salt: str = ""
    # With at least this many tokens uncached, a peer computes them. None computes them here.
    min_remote_tokens: int | None = None
    # How many alternatives to report for each prompt token. Needs `sampling` to be None.
    top_prompt_logprobs: int | None = None

    arrival: int = field(default_factory=lambda: next(_arrivals))
    status: SequenceStatus = SequenceStatus.WAITING
    finish_reason: FinishReason | None = None
    computed: int = 0  # counts the steps in flight
    steps_in_flight: int = 0
    num_output_placeholders: int = 0  # tokens that those steps sample
    drafts: list[int] = field(default_factory=list)  # guesses at the tokens after the known ones
    admitted: int = 0  # tokens that were known when it was last admitted
    cached_tokens: int = 0  # its least prefix hit, since a later one may be its own work
    req_index: int | None = None
    tables: list[PageTable] = field(default_factory=list)
    capacity: int = 0  # it can compute this many tokens with no change to its tables
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    hashes: PrefixHashes | None = None
    matched_blocks: int = 0  # leading blocks that other sequences cached before it
    published_blocks: int = 0  # leading blocks that it has no more to put in the prefix cache
    uncached: int | None = None  # tokens that it had to compute at its last lookup
    pages_needed: list[int] | None = None  # by KV group, if it was last refused for lack of them
    refusals: int = 0  # how often it has been refused for lack of pages

    overtaken: int = 0  # tokens of younger prompts that have gone before it
    overtakes: bool = False  # it was admitted ahead of an older prompt
    # One choice of a request counts as the request. The others are extra: they come after every
    # request, so that a large `n` holds nobody up.
    extra: bool = False
    siblings: "list[Sequence]" = field(default_factory=list)  # its request's unfinished choices

    @property
    def target_length(self) -> int:
        """How many tokens can be computed with what is known, or soon will be."""
        if self.sampling is None:
            return len(self.tokens) - 1
        return min(len(self.tokens) + self.num_output_placeholders, self.final_length)

    @property
    def final_length(self) -> int:
        """The most tokens that it will ever compute: its last is never an input."""
        return self.prompt_length + (self.sampling.max_tokens if self.sampling else 0) - 1

    @property
    def answering(self) -> bool:
        return self.sampling is not None and self.computed + 1 >= self.prompt_length

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    def accept(self, token: int) -> None:
        """Every sampled token passes through here once, the first like any other."""
        assert self.sampling is not None
        self.tokens.append(token)
        if token in self.sampling.stop_token_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) - self.prompt_length >= self.sampling.max_tokens:
            self.finish_reason = "length"


def sampling_key(seed: int, choice: int) -> int:
    digest = blake2b(f"{seed}/{choice}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
