"""Accepts a step's drafts and makes the next, wholly on the device, so that graphs can replay it.

In a step, a sequence samples at a *run* of consecutive positions: its last token, then each draft.
A draft is accepted if it equals the token that was sampled before it. Rejected drafts need no
rollback, since their KV rows are overwritten before anything reads them.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.batch import PADDING, Batch
from engine.core.scheduler_output import SchedulerOutput
from engine.models.drafter import Anchors, Drafter, Drafts, Sampler
from engine.runner.request_state import RequestState
from hardware.platform import ResolvedConfig


def pack_runs(plan: SchedulerOutput, size: int = 0) -> np.ndarray:
    """List where each run starts, its length and its sequence's capacity. Pad to `size` runs."""
    runs = [
        (first, length, plan.capacities.get(plan.req_indices[plan.sampled[first]], 0))
        for first, length in plan.runs()
    ]
    runs += [(0, 0, 0)] * (size - len(runs))
    return np.array(runs, np.int32).reshape(-1, 3).T


def following_tokens(plan: SchedulerOutput) -> np.ndarray:
    """Return the token after each token of a step. Those yet to be sampled are filled in later."""
    following = np.roll(plan.token_ids, -1)
    for entry, end in enumerate(itertools.accumulate(plan.counts)):
        following[end - 1] = plan.following.get(entry, 0)
    return following


class Proposer:
    """Finds how many drafts each sequence had right, and has any drafter go on from there.

    The first half's shapes follow the step's tokens, and the second's its sequences. So each has
    graphs of its own, and the anchors pass between them in buffers that never move.
    """

    def __init__(
        self,
        drafter: Drafter | None,
        setup: ResolvedConfig,
        state: RequestState,
        pages: Sequence[Tensor],
        sample: Sampler,
    ) -> None:
        self._drafter, self._count = drafter, setup.speculative_tokens
        self._state, self._pages, self._sample = state, pages, sample
        self.accepted = state.last_tokens.new_zeros(setup.max_num_seqs)  # It has one for each run.
        buffers = (torch.zeros_like(self.accepted) for _ in Anchors._fields)
        self._anchors = Anchors(*buffers)
        self.can_draft = drafter is not None and drafter.tokens_per_anchor > 0

    def verify(self, batch: Batch, following: Tensor, sampled: Tensor, runs: Tensor) -> None:
        """Note each run's anchor, and store the drafter's KV for a batch that the model has run."""
        first, length, capacity = runs
        steps = torch.arange(1, self._count + 1, device=first.device)
        later = (first[:, None] + steps).clamp(max=len(sampled) - 1)
        agrees = (steps < length[:, None]) & (
            batch.select(batch.token_ids)[later] == sampled[later - 1]
        )
        accepted = agrees.cumprod(dim=1).sum(dim=1)
        self.accepted[: len(accepted)].copy_(accepted)
        last = first + accepted
        token_ids = sampled[last]
        if batch.logits_indices is None:
            following = sampled
        else:
            following = following.index_copy(0, batch.logits_indices.long(), sampled)
            last = batch.logits_indices[last]
        padding = length == 0
        req_indices = batch.req_indices[last].masked_fill_(padding, self._state.padding_index)
        positions = batch.positions[last].masked_fill_(padding, PADDING)
        anchors = Anchors(token_ids, req_indices, positions, capacity)
        self._state.advance(anchors)
        if self._drafter:
            for buffer, values in zip(self._anchors, anchors, strict=True):
                buffer[: len(values)].copy_(values)
            self._drafter.store(batch, following, last, self._pages)

    def draft(self, runs: int, peer_runs: Sequence[int] = ()) -> Drafts | None:
        """Draft for the first `runs` of those just verified. `peer_runs` counts each DP rank's."""
        if not (self._drafter and self.can_draft and (runs or any(peer_runs))):
            return None
        if not runs:
            self._drafter.dummy_draft(peer_runs)
            return None
        anchors = Anchors(*(buffer[:runs] for buffer in self._anchors))
        tables = self._state.tables
        drafts = self._drafter.draft(anchors, tables, self._pages, self._sample, peer_runs)
        self._state.keep_drafts(anchors, drafts.token_ids)
        return drafts

    def dummy_run(self, peer_tokens: Sequence[int], peer_runs: Sequence[int]) -> None:
        """Run without tokens, since other data-parallel ranks need this rank's experts."""
        if self._drafter:
            self._drafter.dummy_store(peer_tokens)
        self.draft(0, peer_runs)
