"""Mixtures of experts, and products with matrices that stay packed.

Only weights are quantized: activations keep the model's dtype.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kernels import bind_kernel
from engine.kernels.experts import twins
from engine.kernels.experts.operands import Experts
from engine.runner.batch import PADDING, Batch
from hardware.distributed.collectives import ProcessGroup
from hardware.platform import ResolvedConfig

NO_EXPERT = -1


class ExpertKernels:
    def __init__(self, setup: ResolvedConfig) -> None:
        bind = functools.partial(bind_kernel, setup, twins=twins)
        self.product = bind("experts", "experts.product", "product")
        self.route = bind("experts", "experts.routing", "route")
        self.add_chosen = bind("experts", "experts.routing", "add_chosen")
        self._peers = setup.ranks.data
        self._dtype = getattr(torch, setup.dtype)

    def add_experts(self, x: Tensor, experts: Experts, batch: Batch, add_to: Tensor) -> None:
        """Adds what this rank's experts give, and those of its data-parallel peers."""
        logits = self.product(x, experts.gate.matrix, dtype=torch.float32)
        chosen, weights = self.route(logits, experts.gate, batch.token_ids)
        if (peers := self._peers) is None:
            self.add_chosen(x, experts, chosen, weights, add_to)
            return
        padding = batch.derive("padding", lambda: (batch.positions == PADDING)[:, None])
        parcels = _pack(x, chosen.masked_fill_(padding, NO_EXPERT), weights)
        counts = batch.peer_tokens or [len(x)] * peers.size
        add_to += self._exchange(peers, parcels, experts, counts).sum(dim=0)

    def assist(self, experts: Experts, peer_tokens: Sequence[int]) -> None:
        """The same on a rank that has no tokens of its own."""
        assert self._peers is not None
        shape = 0, sum(self._parcel_words(experts))
        parcels = experts.down.values.new_empty(shape, dtype=torch.int32)
        self._exchange(self._peers, parcels, experts, peer_tokens)

    def _exchange(
        self, peers: ProcessGroup, parcels: Tensor, experts: Experts, counts: Sequence[int]
    ) -> Tensor:
        """What each rank's experts add to this one's tokens, as [rank, token, hidden].

        Every token visits every rank once. So no shape depends on the routing, which the host
        would have to wait for, and no token is ever dropped for want of room.
        """
        own = [len(parcels)] * peers.size
        arrived = peers.all_to_all(parcels.repeat(peers.size, 1), own, counts)
        parts = arrived.split(self._parcel_words(experts), dim=1)
        x, chosen, weights = (
            part.clone(memory_format=torch.contiguous_format).view(dtype)
            for part, dtype in zip(parts, (self._dtype, torch.int32, torch.float32), strict=True)
        )
        sums = torch.zeros_like(x)
        self.add_chosen(x, experts, chosen, weights, sums)
        return peers.all_to_all(sums, counts, own).view(peers.size, len(parcels), x.shape[1])

    def _parcel_words(self, experts: Experts) -> list[int]:
        choices = experts.gate.per_token
        return [experts.gate_up.inputs * self._dtype.itemsize // 4, choices, choices]


def _pack(*parts: Tensor) -> Tensor:
    """A token travels with its routing, to save a collective. Words copy faster than bytes."""
    return torch.cat([part.view(torch.int32) for part in parts], dim=1)
