"""What DeepSeek-V4 hands to its kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.operands import Norm
from engine.runner.batch import Batch

# In a packed row, this many FP8 channels share an exponent byte.
SCALE_GROUP = 64
# Bounds the indexer's scores, whatever the context: a step's queries take turns in it.
SCORES_BYTES = 256 << 20


class RowFormat(NamedTuple):
    """Channels of one dtype, or if that is FP8, a packed row.

    A packed row holds the FP8 channels, then the last `fine` channels as bfloat16, then the
    exponent bytes, and is padded to a multiple of 4 bytes.
    """

    width: int
    dtype: torch.dtype
    fine: int = 0

    @property
    def coarse(self) -> int:
        return self.width - self.fine if self.dtype.itemsize == 1 else 0

    @property
    def row_bytes(self) -> int:
        if not self.coarse:
            return self.width * self.dtype.itemsize
        used = self.width + self.fine + -(-self.coarse // SCALE_GROUP)
        return used + -used % 4


class Plane(NamedTuple):
    """One layer's rows in one stream."""

    pages: Tensor  # uint8 [page, row, row_bytes]
    kv_group: int
    format: RowFormat


class Compressor(NamedTuple):
    """Pools each `ratio` tokens' raw rows, which hold values and then gates, into an entry.

    When values and gates are twice as wide as the entry, it also pools the first halves of the
    group before, with the second halves of its own.
    """

    position_bias: Tensor  # float32 [ratio, gates]
    norm: Norm

    @property
    def ratio(self) -> int:
        return len(self.position_bias)

    @property
    def overlaps(self) -> bool:
        return self.position_bias.shape[1] > len(self.norm.weight)


class Memory(NamedTuple):
    """What a layer's queries attend to."""

    window: Plane
    window_tokens: int  # a query's own included
    entries: Plane | None = None
    ratio: int = 1
    # int32 [tokens, top_k]. A token that sees fewer entries has them at the front.
    chosen: Tensor | None = None


class HyperConnection(NamedTuple):
    """Rows give each stream's share of a block's input, then of its output, then of each other.

    The final one has only the first kind. All tensors are float32.
    """

    matrix: Tensor  # [rows, streams * hidden]
    base: Tensor  # [rows]
    scale: Tensor  # one for each kind
    rounds: int  # of Sinkhorn's normalization
    eps: float


def most_entries(batch: Batch, entries: Plane, ratio: int) -> int:
    """No token of the batch sees more. A graph knows no lengths, and must allow for any."""
    if not batch.spans:
        return batch.tables[entries.kv_group].shape[1] * entries.pages.shape[1]
    return max(span.start + span.length for span in batch.spans) // ratio
