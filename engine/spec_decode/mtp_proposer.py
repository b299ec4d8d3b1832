"""Runs a model's drafting head behind a step, wholly on the device, so that a graph can replay it.

A sequence's share of a step is a *run* of draws: its last token, then its drafts. A draft is
accepted if it equals the draw before it. Rolling back the rest is only a matter of position, since
the rows of rejected tokens are overwritten before anything reads them.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.core.scheduler_output import SchedulerOutput
from engine.models import Drafter
from engine.runner.batch import PADDING, Batch

# From logits, rows and positions.
Sampler = Callable[[Tensor, Tensor, Tensor], Tensor]


def pack_runs(plan: SchedulerOutput, size: int = 0) -> np.ndarray:
    """Each run's first draw, its length and its sequence's capacity, padded with empty runs."""
    runs, first = [], 0
    for _, group in itertools.groupby(plan.sampled, key=plan.req_indices.__getitem__):
        entries = list(group)
        runs.append((first, len(entries), plan.capacities.get(plan.req_indices[entries[0]], 0)))
        first += len(entries)
    runs += [(0, 0, 0)] * (size - len(runs))
    return np.array(runs, np.int32).reshape(-1, 3).T


def following_tokens(plan: SchedulerOutput) -> np.ndarray:
    """For each token of a step, the next one. That of a sampled token is filled in later."""
    following = np.roll(plan.token_ids, -1)
    for entry, end in enumerate(itertools.accumulate(plan.counts)):
        following[end - 1] = plan.following.get(entry, 0)
    return following


class MTPProposer:
    def __init__(self, head: Drafter, count: int, pages: Sequence[Tensor], sample: Sampler) -> None:
        self._head = head
        self._count = count
        self._pages = pages
        self._sample = sample

    def __call__(
        self,
        batch: Batch,
        following: Tensor,
        drawn: Tensor,
        runs: Tensor,
        peer_runs: Sequence[int] = (),
    ) -> Tensor:
        """Fill the head's rows for a batch that the model has just run, and draft for each run.

        `drawn` are the draws of the batch's wanted tokens. Returns int32 [run, draft].
        `peer_runs` is to runs what the batch's `peer_tokens` is to tokens.
        """
        if batch.logits_indices is None:
            following = drawn
        else:
            following = following.index_copy(0, batch.logits_indices.long(), drawn)
        state = self._head.follow(batch, following, self._pages)
        if not len(drawn):
            self._assist_chains(peer_runs)
            return drawn.new_empty(0, self._count)

        first, length, capacity = runs
        steps = torch.arange(1, self._count + 1, device=first.device)
        later = (first[:, None] + steps).clamp(max=len(drawn) - 1)
        agrees = (steps < length[:, None]) & (
            batch.select(batch.token_ids)[later] == drawn[later - 1]
        )
        last = first + agrees.cumprod(dim=1).sum(dim=1)
        if batch.logits_indices is not None:
            last = batch.logits_indices[last]
        state, req_indices, positions = state[last], batch.req_indices[last], batch.positions[last]

        drafts = []
        for step in range(1, self._count + 1):
            # With the noise that the model will use there, a good head is right when sampling too.
            drafts.append(self._sample(self._head.logits(state), req_indices, positions + step))
            if step < self._count:
                slots = torch.where(positions + step < capacity, positions + step, PADDING)
                chain = Batch(
                    drafts[-1],
                    req_indices,
                    slots,
                    batch.tables,
                    len(req_indices),
                    (),
                    peer_tokens=peer_runs,
                )
                state = self._head.extend(state, chain, self._pages)
        return torch.stack(drafts, dim=1)

    def assist(self, peer_tokens: Sequence[int], peer_runs: Sequence[int]) -> None:
        """On a data-parallel rank with no tokens: lend the head's experts to the others."""
        self._head.assist(peer_tokens)
        self._assist_chains(peer_runs)

    def _assist_chains(self, peer_runs: Sequence[int]) -> None:
        if any(peer_runs):
            for _ in range(self._count - 1):
                self._head.assist(peer_runs)
