"""Carries tokens to the experts of the data-parallel peers, and their results back.

With `routed`, the default, a token goes only to the ranks that hold its experts, in FP8 wherever
they round to that. The host then waits in each layer for the number of rows, which a third
all-to-all carries. With `broadcast`, and always in a graph, a token goes to every DP rank in the
model's dtype, and the host never waits.

For DeepSeek-V4-Flash's top 6 of 256 experts, chosen evenly, `routed` with FP8 sends 2.37 times
fewer bytes on 8 ranks and 4.05 times fewer on 16, there and back (`pytest -s
tests/engine/distributed/test_dispatch.py`). A waiting host polls its handoffs only between steps,
so a busy prefill worker commits them later. Compare both settings with `kvferry bench`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.operands import FP8_GROUP
from engine.kernels.reference import split_into_fp8
from hardware.distributed.collectives import ProcessGroup

NO_EXPERT = -1


class RoutedTokens(NamedTuple):
    """Hidden states, with the int32 ids and the float32 weights of each one's experts."""

    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor


class Dispatcher(ABC):
    """One layer's exchange in one step. `counts` is the number of tokens on each rank.

    Every kind gives the experts one row for each token of the step, so their kernels choose the
    same tiles and the same rounding whichever is used. No token is ever dropped for want of room.
    """

    def __init__(self, peers: ProcessGroup, counts: Sequence[int]) -> None:
        self._peers, self._counts = peers, counts
        self._own = counts[peers.rank]

    @abstractmethod
    def dispatch(self, tokens: RoutedTokens) -> RoutedTokens:
        """Send this rank's tokens, and return those that its experts are to look at."""

    @abstractmethod
    def combine(self, results: Tensor) -> Tensor:
        """Send the experts' results back, and return their sum for each of this rank's tokens."""


class BroadcastDispatcher(Dispatcher):
    """Sends every token to every rank. No shape depends on the routing, as a graph requires."""

    def dispatch(self, tokens: RoutedTokens) -> RoutedTokens:
        size = self._peers.size
        sent = _pack(tokens).repeat(size, 1)
        arrived = self._peers.all_to_all(sent, [self._own] * size, self._counts)
        pieces = _unpack(arrived, like=tokens)
        return RoutedTokens(*(p.clone(memory_format=torch.contiguous_format) for p in pieces))

    def combine(self, results: Tensor) -> Tensor:
        size = self._peers.size
        returned = self._peers.all_to_all(results, self._counts, [self._own] * size)
        return returned.view(size, self._own, results.shape[1]).sum(dim=0)


class RoutedDispatcher(Dispatcher):
    """Sends each token once to each rank that holds any of its experts.

    The host waits for the routing, since the sizes of an all-to-all must be known there. `held` is
    each peer's range of experts, as [peer, start and stop]. Set `in_fp8` only if the experts round
    their inputs anyway: then it changes no value but those far below their token's largest.
    """

    def __init__(
        self, peers: ProcessGroup, counts: Sequence[int], held: Tensor, in_fp8: bool
    ) -> None:
        super().__init__(peers, counts)
        self._held, self._in_fp8 = held, in_fp8

    def dispatch(self, tokens: RoutedTokens) -> RoutedTokens:
        x, topk_ids, topk_weights = tokens
        states = [x]
        if self._in_fp8:
            codes, scales = split_into_fp8(x)
            states = [codes.flatten(1), scales.flatten(1)]
        parts = [topk_ids, topk_weights, *states]
        packed = _pack(parts)
        self._plan(topk_ids)
        arrived = self._peers.all_to_all(packed[self._tokens], self._sent, self._received)
        topk_ids, topk_weights, *states = _unpack(arrived, like=parts)
        rows = sum(self._counts)
        states_here = _padded(states[0], rows, 0, x.dtype)
        if self._in_fp8:
            groups = states_here[: len(arrived)].unflatten(1, (-1, FP8_GROUP))
            groups.mul_(states[1][..., None])
        return RoutedTokens(
            states_here[:, : x.shape[1]].contiguous(),
            _padded(topk_ids, rows, NO_EXPERT, torch.int32),
            _padded(topk_weights, rows, 0, torch.float32),
        )

    def combine(self, results: Tensor) -> Tensor:
        results = results[: sum(self._received)]
        returned = self._peers.all_to_all(results, self._received, self._sent)
        # Adding in place would use atomics on a GPU, whose order changes from run to run.
        by_peer = results.new_zeros(self._peers.size, self._own, results.shape[1])
        by_peer[self._targets, self._tokens] = returned
        return by_peer.sum(dim=0)

    def _plan(self, topk_ids: Tensor) -> None:
        """List the peer and the token of each row to send, and agree on the numbers of rows."""
        start, stop = self._held.T[..., None, None]
        wanted = ((topk_ids >= start) & (topk_ids < stop)).any(dim=2)
        sent, one_each = wanted.sum(dim=1), [1] * self._peers.size
        received = self._peers.all_to_all(sent, one_each, one_each)
        self._sent, self._received = torch.stack([sent, received]).tolist()
        self._targets, self._tokens = wanted.nonzero(as_tuple=True)


def _pack(parts: Sequence[Tensor]) -> Tensor:
    """Join tensors side by side to save collectives, as words, which copy faster than bytes."""
    return torch.cat([part.view(torch.int32) for part in parts], dim=1)


def _unpack(words: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    pieces = words.split([part.shape[1] * part.itemsize // 4 for part in like], dim=1)
    return [piece.view(part.dtype) for piece, part in zip(pieces, like, strict=True)]


def _padded(part: Tensor, rows: int, filler: int, dtype: torch.dtype) -> Tensor:
    padded = part.new_empty(rows, part.shape[1], dtype=dtype)
    padded[: len(part)], padded[len(part) :] = part, filler
    return padded
