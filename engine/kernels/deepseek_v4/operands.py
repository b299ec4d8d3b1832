"""The tensors and settings that DeepSeek-V4 hands to its own kernels."""

from typing import NamedTuple

from torch import Tensor

from engine.batch import Batch
from engine.kernels.operands import KVCache, Norm

# The indexer's scores never take more than this. At long contexts, queries are scored in slices.
SCORES_BYTES = 256 << 20


class Compressor(NamedTuple):
    """Pools the raw rows of each `ratio` tokens into one entry. A raw row is values, then gates.

    When values and gates are twice as wide as the entry, entries overlap: each pools the first
    halves of the `ratio` tokens before its own with the second halves of its own.
    """

    position_bias: Tensor  # This float32 [ratio, gates] is added to the gates.
    norm: Norm

    @property
    def ratio(self) -> int:
        return len(self.position_bias)

    @property
    def overlaps(self) -> bool:
        return self.position_bias.shape[1] > len(self.norm.weight)


class AttentionKV(NamedTuple):
    """What a layer's queries attend to: a sliding window, and any entries of `ratio` tokens."""

    window: KVCache
    entries: KVCache | None = None
    ratio: int = 1  # With 0, which only decodes may have, a token sees all of `chosen`.
    # If given, this int32 [tokens, top_k] lists the only entries that each token attends to. A
    # token that sees fewer than top_k has them at the front.
    chosen: Tensor | None = None


class HyperConnection(NamedTuple):
    """The float32 weights that mix the residual streams around one block.

    `matrix` is [rows, streams * hidden] and `base` is its bias. The rows are of three kinds, each
    with its own `scale`. They give each stream's share of the block's input, of its output, and of
    every other stream. The model's final connection has only the first kind.
    """

    matrix: Tensor
    base: Tensor
    scale: Tensor
    sinkhorn_iters: int
    eps: float


class BlockOutput(NamedTuple):
    """What a block of attention or experts has yet to mix into the residual streams."""

    out: Tensor
    # This float32 [tokens, 1 + streams, streams] says how much of `out`, and then of each old
    # stream, goes into each new stream.
    mixing: Tensor


def most_entries(batch: Batch, entries: KVCache, ratio: int) -> int:
    """Bound the entries that a token sees. A CUDA graph knows no lengths, so it allows for any."""
    if not batch.spans:
        return batch.tables[entries.kv_group].shape[1] * entries.page_rows
    return max(span.start + span.length for span in batch.spans) // ratio
