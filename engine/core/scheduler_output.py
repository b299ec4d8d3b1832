"""What the scheduler hands the runner: one step, in integers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from protocol.requests import SamplingParams

# Stands for the token that this row sampled last, which the host has not read yet.
PENDING_TOKEN = -1


class NewRequest(NamedTuple):
    """A sequence takes over a row, and keeps it until it ends or is preempted."""

    req_index: int
    sampling: SamplingParams
    sampling_key: int  # below 2**63; a random draw depends only on this and the position


class TableWrite(NamedTuple):
    """Sets `pages` in a row's page table, from entry `first` on.

    Entries that were never set, or lie before a window, are stale and must not be followed.
    """

    kv_group: int
    req_index: int
    first: int
    pages: list[int]


class PageCopy(NamedTuple):
    kv_group: int
    source: int
    target: int


class StepLoad(NamedTuple):
    """What data-parallel schedulers must know of each other's share of a step."""

    tokens: int
    runs: int  # sequences that sample
    only_decodes: bool


@dataclass(slots=True)
class SchedulerOutput:
    """Entry i computes `counts[i]` tokens of request `req_indices[i]`, from `starts[i]` on.

    Admissions, table writes and copies take effect first.
    """

    req_indices: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # of all entries, end to end
    # The first `decodes` entries are one token long and sample. Only they can be PENDING_TOKEN.
    # A sequence's drafts are such entries too, each in its row and one position further on.
    decodes: int = 0
    sampled: list[int] = field(default_factory=list)  # ascending entries that yield a token
    # For a drafting head. By entry, the token after a chunk that does not sample.
    following: dict[int, int] = field(default_factory=dict)
    # By row, how many tokens its pages can hold. The head drafts no rows beyond that.
    capacities: dict[int, int] = field(default_factory=dict)
    new_requests: list[NewRequest] = field(default_factory=list)
    table_writes: list[TableWrite] = field(default_factory=list)
    copies: list[PageCopy] = field(default_factory=list)
    loads: list[StepLoad] = field(
        default_factory=list
    )  # by `dp_rank`; empty if all are like this one
    # For followers: whether the leader edits logits, and the runs of tokens whose logits it reads.
    adjusted: bool = False
    inspected: list[tuple[int, int]] = field(default_factory=list)

    @property
    def load(self) -> StepLoad:
        runs = len({self.req_indices[entry] for entry in self.sampled})
        return StepLoad(len(self.token_ids), runs, self.decodes == len(self.req_indices))
