"""Which part of each tensor a rank holds, and how the parts of the vocabulary come together."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.kernels.operands import FP8_GROUP
from hardware.distributed.collectives import ProcessGroup
from protocol.config import ParallelConfig
from protocol.errors import ConfigError
from protocol.layout import held_heads


class Share(NamedTuple):
    """A rank's run of one dimension. With any number of ranks, it is a run of whole pieces."""

    start: int
    stop: int
    piece: int

    @classmethod
    def whole(cls, size: int) -> "Share":
        return cls(0, size, size)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def run(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def fits_fp8_blocks(self) -> bool:
        within_one = self.start // FP8_GROUP == (self.stop - 1) // FP8_GROUP
        return within_one or self.start % FP8_GROUP == 0


class Side(NamedTuple):
    """A matrix's outputs or inputs: how many there are, and which of them this rank holds."""

    size: int
    held: Share

    @classmethod
    def whole(cls, size: int) -> "Side":
        return cls(size, Share.whole(size))


# A share for each of a tensor's first dimensions. The others are held whole.
Cut = tuple[Share, ...]


def cut_of(tensor: Tensor, cut: Cut) -> Tensor:
    return tensor[tuple(share.run for share in cut)]


def head_share(place: ParallelConfig, heads: int, width: int) -> Share:
    """With more ranks than heads, neighbours hold the same one."""
    held = held_heads(heads, place.tp, place.tp_rank)
    return Share(held.start * width, held.stop * width, width)


def mlp_share(place: ParallelConfig, inner: int, heads: int) -> Share:
    pieces = math.gcd(inner, heads)  # every size that works divides both
    return head_share(place, pieces, inner // pieces)


def vocabulary_share(place: ParallelConfig, vocab_size: int, heads: int) -> tuple[Share, int]:
    """A rank's rows of a token table, and how many it holds once all are padded alike."""
    start, stop, piece = head_share(place, heads, 8 * -(-vocab_size // (8 * heads)))
    share = Share(min(start, vocab_size), min(stop, vocab_size), piece)
    return share, vocab_size if place.tp == 1 else stop - start


def held_experts(place: ParallelConfig, count: int) -> range:
    """Experts stay whole, and are spread over all of a worker's ranks."""
    each = count // place.size
    return range(place.rank * each, (place.rank + 1) * each)


def block_scales(scales: Tensor, rows: Share, columns: Share) -> Tensor:
    """From the scales of an FP8 matrix's blocks, one row of them for each row that is held."""
    if not columns.fits_fp8_blocks:
        raise ConfigError(
            f"this tensor-parallel size would cut an FP8 block at input {columns.start}"
        )
    if scales.itemsize == 1:  # an exponent, and not the number itself
        scales = torch.exp2(scales.view(torch.uint8) - 127.0)
    blocks = scales[:, columns.start // FP8_GROUP : -(-columns.stop // FP8_GROUP)]
    return blocks.float().repeat_interleave(FP8_GROUP, dim=0)[rows.run]


def embed(table: Tensor, token_ids: Tensor, group: ProcessGroup | None) -> Tensor:
    if group is None:
        return table.index_select(0, token_ids)
    rows = token_ids - group.rank * len(table)
    held = rows.clamp(0, len(table) - 1)
    return group.all_reduce(table.index_select(0, held).masked_fill_((held != rows)[:, None], 0))


def whole_logits(own: Tensor, vocab_size: int, group: ProcessGroup | None) -> Tensor:
    if group is None:
        return own
    firsts = range(0, vocab_size, own.shape[1])
    parts = zip(group.all_gather(own), firsts, strict=False)
    return torch.cat([part[:, : vocab_size - first] for part, first in parts], dim=1)
