"""What the scheduler and the model runner tell each other about one step, in integers."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from protocol.requests import Logprobs, PromptLogprobs, SamplingParams

# This stands for the token that a request sampled last, which the host has not read yet. The
# n-th draft after that token is `PENDING_TOKEN - n`.
PENDING_TOKEN = -1


class NewRequest(NamedTuple):
    """A sequence takes a request index, and keeps it until it ends, pauses or is preempted."""

    req_index: int
    sampling: SamplingParams
    sampling_key: int  # Its sampling noise depends only on this and the position.


class TableWrite(NamedTuple):
    """Sets `pages` in a request's page table, from entry `first` on.

    Entries that were never set, or lie before a sliding window, are stale and must not be read.
    """

    kv_group: int
    req_index: int
    first: int
    pages: list[int]


class Guess(NamedTuple):
    """The host's drafts for a request, from position `first` on. A step takes those it needs."""

    req_index: int
    first: int
    token_ids: list[int]


class PageCopy(NamedTuple):
    """Gives a choice its own copy of a partly filled page that it shared (copy-on-write)."""

    kv_group: int
    source: int
    target: int


class StepLoad(NamedTuple):
    """What data-parallel schedulers must know of each other's share of a step."""

    tokens: int
    drafting_sequences: int
    only_decodes: bool


@dataclass(slots=True)
class SchedulerOutput:
    """The plan of one step, as parallel lists of entries.

    Entry i computes `counts[i]` tokens of request `req_indices[i]`, from position `starts[i]` on.
    New requests, table writes, guesses and copies take effect before any entry.
    """

    req_indices: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # The entries' tokens follow one another.
    # The first `decodes` entries are one token long and sample. Each draft is such an entry too,
    # right after the token before it. Only they can be pending. Then their starts assume that all
    # drafts in flight are accepted, and the device puts in the true ones.
    decodes: int = 0
    sampled: list[int] = field(default_factory=list)  # These entries yield a token. They ascend.
    # A drafter may need the token after each chunk that does not sample. It is keyed by entry.
    following: dict[int, int] = field(default_factory=dict)
    # A drafter must not write beyond a request's pages, which hold this many tokens.
    capacities: dict[int, int] = field(default_factory=dict)
    run_drafter: bool = True  # If the model has a drafter, it drafts for the next step.
    guesses: list[Guess] = field(default_factory=list)
    new_requests: list[NewRequest] = field(default_factory=list)
    table_writes: list[TableWrite] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)
    # Under data parallelism, this has every scheduler's load in the order of `dp_rank`.
    loads: list[StepLoad] = field(default_factory=list)

    @property
    def load(self) -> StepLoad:
        drafting = {self.req_indices[entry] for entry in self.sampled} if self.run_drafter else ()
        return StepLoad(len(self.token_ids), len(drafting), self.decodes == len(self.req_indices))

    def runs(self) -> list[tuple[int, int]]:
        """Return where each sequence's entries start in `sampled`, and how many it has."""
        req_indices = [self.req_indices[entry] for entry in self.sampled]
        lengths = [len(list(run)) for _, run in itertools.groupby(req_indices)]
        return list(zip(itertools.accumulate(lengths, initial=0), lengths, strict=False))


@dataclass(slots=True)
class ModelRunnerOutput:
    """The results of one step, once they are on the host."""

    tokens: list[int]  # There is one for each sampled entry.
    # With speculation, each sequence that sampled had this many drafts right. Padding may follow.
    accepted: list[int] = field(default_factory=list)
    # The model's drafter, if it ran, gives these for each such sequence.
    drafts: list[list[int]] | None = None
    confidences: list[list[float]] | None = None
    # With speculation, the device took this long up to the drafting, and for that.
    model_s: float = 0.0
    drafter_s: float = 0.0
    # These two go by entry, and hold only what requests have asked for. One entry may have several
    # consecutive parts of its prompt's logprobs.
    logprobs: dict[int, Logprobs] = field(default_factory=dict)
    prompt_logprobs: list[tuple[int, PromptLogprobs]] = field(default_factory=list)
