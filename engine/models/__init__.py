"""What the runner needs of a model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from engine.runner.batch import Batch
from protocol.layout import KVCacheGroup


class Drafter(Protocol):
    """A head that predicts two tokens ahead. Its rows are in a KV group that looks ahead."""

    def follow(self, batch: Batch, following: Tensor, pages: Sequence[Tensor]) -> Tensor:
        """Write its rows for a batch that the model has run, and return each token's state."""

    def extend(self, state: Tensor, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        """The same from its own last states, where the batch's tokens are its last drafts."""

    def logits(self, state: Tensor) -> Tensor: ...

    def assist(self, peer_tokens: Sequence[int]) -> None:
        """As the model's, for one `follow` or `extend`."""


class Model(Protocol):
    kv_groups: tuple[KVCacheGroup, ...]
    vocab_size: int
    max_positions: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float]
    fingerprint: dict[str, str]
    weight_bytes: int
    activation_bytes_per_token: int
    drafter: Drafter | None  # only if speculation was asked for

    def forward(self, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        """Write the batch's rows, and return the final hidden states of its wanted tokens.

        `pages` holds each KV group's part of the pool, as uint8 [page, page_bytes].
        """

    def logits(self, hidden: Tensor) -> Tensor: ...

    def assist(self, peer_tokens: Sequence[int]) -> None:
        """On a data-parallel rank with no tokens: lend its experts to the others' `forward`."""
