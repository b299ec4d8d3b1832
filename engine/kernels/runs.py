"""Finds the runs among a step's decodes. A run is a request's last token and the drafts after it.

One attention program takes the query heads of a whole run, so it reads their KV only once.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.batch import Batch

# A decode program's registers hold this many query heads.
MOST_QUERIES = 64


class Runs(NamedTuple):
    """Runs of up to `longest` tokens. The tensors are int32, with a value for each decode."""

    longest: int
    lengths: Tensor | None  # Only a run's first token has its length, and the others have 0.
    starts: Tensor  # The token's run begins at this position.

    @property
    def label(self) -> str:
        """This ends the key of a tuned tile."""
        return f" in runs of {self.longest}" if self.longest > 1 else ""


def find_runs(batch: Batch, fitting: int, at_once: int | None = None) -> Runs:
    """Cut runs to the `fitting` tokens that a program holds, and where a launch's `at_once` end."""
    longest, at_once = max(1, min(1 + batch.most_drafts, fitting)), at_once or batch.decodes
    if longest == 1:
        return Runs(1, None, batch.positions)

    def find() -> Runs:
        requests, positions = batch.req_indices[: batch.decodes], batch.positions[: batch.decodes]
        index = torch.arange(batch.decodes, dtype=torch.int32, device=positions.device)
        goes_on = (requests == requests.roll(1)) & (positions == positions.roll(1) + 1)
        goes_on[::at_once].fill_(False)
        steps = (index - index.masked_fill(goes_on, 0).cummax(dim=0).values) % longest
        lengths = torch.zeros_like(index).index_add_(0, index - steps, torch.ones_like(index))
        return Runs(longest, lengths, positions - steps)

    return batch.derive(("runs", longest, at_once), find)
