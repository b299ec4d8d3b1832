"""Hashes the weights and settings that a prefill and a decode worker must agree on."""

import itertools
import json

import msgspec
import torch
import xxhash
from torch import Tensor

from engine.model_loader.sharding import Shard
from hardware.distributed.parallel_state import ParallelState
from protocol.errors import ConfigError


def digest(content: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


class WeightsDigest:
    """A digest of a model's weights that is the same however they are divided among ranks."""

    def __init__(self) -> None:
        self._sums: list[tuple[str, int]] = []
        self.left_out: set[str] = set()  # These tensors do not count.

    def add(self, name: str, held: Tensor, shards: tuple[Shard, ...] = ()) -> None:
        if name in self.left_out:
            return
        divided = any(shard.piece < shard.total for shard in shards)
        for corner in itertools.product(*(range(0, shard.size, shard.piece) for shard in shards)):
            places = list(zip(corner, shards, strict=True))
            piece = held[tuple(slice(at, at + shard.piece) for at, shard in places)]
            label = f"{name} at {[shard.start + at for at, shard in places]}" if divided else name
            content = piece.contiguous().view(-1).view(torch.uint8).numpy().data
            self._sums.append((label, xxhash.xxh3_64_intdigest(content)))

    def combine(self, ranks: ParallelState) -> str:
        """Merge the pieces of all ranks. A piece that several ranks hold counts once."""
        sums: dict[str, int] = {}
        for frame in ranks.exchange(msgspec.msgpack.encode(self._sums)):
            for label, value in msgspec.msgpack.decode(frame):
                if sums.setdefault(label, value) != value:
                    raise ConfigError(f"the ranks read different checkpoints: {label} differs")
        return digest(sums)
