"""What DeepSeek's multi-token prediction (MTP) modules have in common.

From a token's hidden state and the next token, a module predicts the one after that. It then goes
on from its own state, one draft at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from engine.batch import PADDING, Batch
from engine.layers.moe import MoE
from engine.model_loader import WeightLoader
from engine.models.drafter import Anchors, Drafts, Sampler
from protocol.config import SpeculativeMethod


class MTPModule(ABC):
    """A `Drafter` of one layer. Its KV groups look ahead, as each row depends on the next token."""

    method: SpeculativeMethod = "mtp"
    tokens_per_anchor = 1

    def __init__(self, loader: WeightLoader, moe: MoE, *state_shape: int) -> None:
        self._moe, self._count = moe, loader.setup.speculative_tokens
        self.rows_ahead = self._count - 1
        self._anchor_states = loader.zeros(loader.setup.max_num_seqs, *state_shape)

    @abstractmethod
    def forward(self, previous: Tensor, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        """Write the batch's rows, given the state before each token, and return the new states."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor: ...

    def store(
        self, batch: Batch, following: Tensor, anchors: Tensor, pages: Sequence[Tensor]
    ) -> None:
        [states] = batch.aux_hidden_states
        states = self.forward(states, replace(batch, token_ids=following), pages)
        self._anchor_states[: len(anchors)].copy_(states[anchors])

    def draft(
        self,
        anchors: Anchors,
        tables: Sequence[Tensor],
        pages: Sequence[Tensor],
        sample: Sampler,
        peer_anchors: Sequence[int],
    ) -> Drafts:
        req_indices, count = anchors.req_indices, len(anchors.req_indices)
        states, drafts = self._anchor_states[:count], []
        for step in range(1, self._count + 1):
            positions = anchors.positions + step
            drafts.append(sample(self.logits(states), req_indices, positions))
            if step < self._count:
                slots = torch.where(positions < anchors.capacities, positions, PADDING)
                batch = Batch(
                    drafts[-1], req_indices, slots, tables, count, (), peer_tokens=peer_anchors
                )
                states = self.forward(states, batch, pages)
        return Drafts(torch.stack(drafts, dim=1))

    def dummy_store(self, peer_tokens: Sequence[int]) -> None:
        self._moe.dummy_forward(peer_tokens)

    def dummy_draft(self, peer_anchors: Sequence[int]) -> None:
        for _ in range(self._count - 1):
            self._moe.dummy_forward(peer_anchors)
