"""Runs the MTP module after a step, wholly on the device, so that a CUDA graph can replay it.

In a step, a sequence samples at a *run* of consecutive positions: its last token, then each draft.
A draft is accepted if it equals the token that was sampled before it. Rejected drafts need no
rollback, since their KV rows are overwritten before anything reads them.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.batch import PADDING, Batch
from engine.core.scheduler_output import SchedulerOutput
from engine.models import Drafter

# It samples tokens, given logits, request indices and positions.
Sampler = Callable[[Tensor, Tensor, Tensor], Tensor]


def pack_runs(plan: SchedulerOutput, size: int = 0) -> np.ndarray:
    """List where each run starts, its length and its sequence's capacity. Pad to `size` runs."""
    runs, first = [], 0
    for _, group in itertools.groupby(plan.sampled, key=plan.req_indices.__getitem__):
        entries = list(group)
        runs.append((first, len(entries), plan.capacities.get(plan.req_indices[entries[0]], 0)))
        first += len(entries)
    runs += [(0, 0, 0)] * (size - len(runs))
    return np.array(runs, np.int32).reshape(-1, 3).T


def following_tokens(plan: SchedulerOutput) -> np.ndarray:
    """Return the token after each token of a step. Those yet to be sampled are filled in later."""
    following = np.roll(plan.token_ids, -1)
    for entry, end in enumerate(itertools.accumulate(plan.counts)):
        following[end - 1] = plan.following.get(entry, 0)
    return following


class MTPProposer:
    """Finds how many drafts each sequence had right, and drafts `count` tokens from there."""

    def __init__(self, mtp: Drafter, count: int, pages: Sequence[Tensor], sample: Sampler) -> None:
        self._mtp = mtp
        self._count = count
        self._pages = pages
        self._sample = sample

    def __call__(
        self,
        batch: Batch,
        following: Tensor,
        sampled: Tensor,
        runs: Tensor,
        peer_runs: Sequence[int] = (),
    ) -> Tensor:
        """Write the MTP module's KV for a batch that the model has just run, and draft.

        `sampled` has the tokens that the model sampled for the batch. `peer_runs` has the number
        of runs on each data-parallel rank. The result is int32 [run, draft].
        """
        if batch.logits_indices is None:
            following = sampled
        else:
            following = following.index_copy(0, batch.logits_indices.long(), sampled)
        state = self._mtp.follow(batch, following, self._pages)
        if not len(sampled):
            self._dummy_draft_steps(peer_runs)
            return sampled.new_empty(0, self._count)

        first, length, capacity = runs
        steps = torch.arange(1, self._count + 1, device=first.device)
        later = (first[:, None] + steps).clamp(max=len(sampled) - 1)
        agrees = (steps < length[:, None]) & (
            batch.select(batch.token_ids)[later] == sampled[later - 1]
        )
        last = first + agrees.cumprod(dim=1).sum(dim=1)
        if batch.logits_indices is not None:
            last = batch.logits_indices[last]
        state, req_indices, positions = state[last], batch.req_indices[last], batch.positions[last]

        drafts = []
        for step in range(1, self._count + 1):
            # Using the model's own noise for that position keeps drafts right at any temperature.
            drafts.append(self._sample(self._mtp.logits(state), req_indices, positions + step))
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
                state = self._mtp.extend(state, chain, self._pages)
        return torch.stack(drafts, dim=1)

    def dummy_run(self, peer_tokens: Sequence[int], peer_runs: Sequence[int]) -> None:
        """Run without tokens, since other data-parallel ranks need this rank's experts."""
        self._mtp.dummy_forward(peer_tokens)
        self._dummy_draft_steps(peer_runs)

    def _dummy_draft_steps(self, peer_runs: Sequence[int]) -> None:
        if any(peer_runs):
            for _ in range(self._count - 1):
                self._mtp.dummy_forward(peer_runs)
