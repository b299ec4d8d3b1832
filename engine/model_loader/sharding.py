"""Says which part of each tensor a rank holds."""

import math
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from engine.kernels.operands import FP4_GROUP
from engine.model_loader.formats import Format
from protocol.config import ParallelConfig
from protocol.layout import held_heads


class Shard(NamedTuple):
    """The range that a rank holds of one dimension of a tensor, whose full length is `total`.

    At every parallel size a shard consists of whole pieces, such as heads. The weights' digest
    hashes piece by piece, and so does not depend on the number of ranks.
    """

    total: int
    start: int
    stop: int
    piece: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def fits(self, form: Format) -> bool:
        """Tell whether a rank can hold these inputs of a quantized matrix, with their scales."""
        if form.bits == 4:
            return self.start % FP4_GROUP == 0 and (
                self.stop % FP4_GROUP == 0 or self.stop == self.total
            )
        block = form.columns or self.total
        return self.start // block == (self.stop - 1) // block or self.start % block == 0


def as_shards(*dims: int | Shard) -> tuple[Shard, ...]:
    """A plain integer stands for a dimension that every rank holds whole."""
    return tuple(Shard(dim, 0, dim, dim) if isinstance(dim, int) else dim for dim in dims)


def narrow(tensor: Tensor, shards: tuple[Shard, ...]) -> Tensor:
    return tensor[tuple(slice(shard.start, shard.stop) for shard in shards)]


def head_shard(parallel: ParallelConfig, heads: int, width: int) -> Shard:
    """Divide by head. With more ranks than heads, neighbouring ranks hold the same head."""
    held = held_heads(heads, parallel.tp, parallel.tp_rank)
    return Shard(heads * width, held.start * width, held.stop * width, width)


def mlp_shard(parallel: ParallelConfig, channels: int, heads: int) -> Shard:
    pieces = math.gcd(channels, heads)  # Every valid TP size divides both.
    return head_shard(parallel, pieces, channels // pieces)


def vocab_shard(parallel: ParallelConfig, vocab_size: int, heads: int) -> tuple[Shard, int]:
    """Return a rank's rows of a token table, and the number of rows that every rank pads to."""
    _, start, stop, piece = head_shard(parallel, heads, 8 * -(-vocab_size // (8 * heads)))
    shard = Shard(vocab_size, min(start, vocab_size), min(stop, vocab_size), piece)
    return shard, vocab_size if parallel.tp == 1 else stop - start


def local_experts(parallel: ParallelConfig, count: int) -> range:
    """Expert parallelism keeps each expert whole, and spreads them over all TP x DP ranks."""
    each = count // parallel.size
    return range(parallel.rank * each, (parallel.rank + 1) * each)


def experts_of_peers(parallel: ParallelConfig, count: int) -> list[range]:
    """Return the experts of each rank in this one's data-parallel group."""
    peers = range(parallel.tp_rank, parallel.size, parallel.tp)
    return [local_experts(replace(parallel, rank=rank), count) for rank in peers]
