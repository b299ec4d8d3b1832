"""What the scheduler and the model runner tell each other about one step, in integers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from protocol.requests import Logprobs, SamplingParams

# This stands for the token that a request sampled last, which the host has not read yet.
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


class PageCopy(NamedTuple):
    """Gives a choice its own copy of a partly filled page that it shared (copy-on-write)."""

    kv_group: int
    source: int
    target: int


class StepLoad(NamedTuple):
    """What data-parallel schedulers must know of each other's share of a step."""

    tokens: int
    sampling_sequences: int
    only_decodes: bool


@dataclass(slots=True)
class SchedulerOutput:
    """The plan of one step, as parallel lists of entries.

    Entry i computes `counts[i]` tokens of request `req_indices[i]`, from position `starts[i]` on.
    New requests, table writes and copies take effect before any entry.
    """

    req_indices: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # The entries' tokens follow one another.
    # The first `decodes` entries are one token long and sample. Only they can be PENDING_TOKEN.
    # Each draft is such an entry too, right after the token before it.
    decodes: int = 0
    sampled: list[int] = field(default_factory=list)  # These entries yield a token. They ascend.
    # A drafter may need the token after each chunk that does not sample. It is keyed by entry.
    following: dict[int, int] = field(default_factory=dict)
    # A drafter must not write beyond a request's pages, which hold this many tokens.
    capacities: dict[int, int] = field(default_factory=dict)
    new_requests: list[NewRequest] = field(default_factory=list)
    table_writes: list[TableWrite] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)
    # Under data parallelism, this has every scheduler's load in the order of `dp_rank`.
    loads: list[StepLoad] = field(default_factory=list)

    @property
    def load(self) -> StepLoad:
        sequences = len({self.req_indices[entry] for entry in self.sampled})
        return StepLoad(len(self.token_ids), sequences, self.decodes == len(self.req_indices))


@dataclass(slots=True)
class ModelRunnerOutput:
    """The results of one step, once they are on the host."""

    tokens: list[int]  # There is one for each sampled entry.
    # The model's drafter, if it has one, gives these for each sequence that sampled.
    drafts: list[list[int]] | None = None
    confidences: list[list[float]] | None = None
    # These two are keyed by entry, and hold only what requests have asked for.
    logprobs: dict[int, Logprobs] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)
