"""What the runner needs of a model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from engine.batch import Batch
from protocol.layout import Stream


class Model(Protocol):
    streams: tuple[Stream, ...]
    vocab_size: int
    max_positions: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float]
    fingerprint: dict[str, str]
    weight_bytes: int
    activation_bytes_per_token: int

    def forward(self, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        """Write the batch's rows, and return the final hidden states of its wanted tokens.

        `pages` holds each stream's part of the pool, as uint8 [page, page_bytes].
        """

    def logits(self, hidden: Tensor) -> Tensor: ...
