"""Where weights come from: safetensors files, or a seeded generator."""

import itertools
import json
from pathlib import Path
from typing import Any, Protocol

import msgspec
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.models.sharding import Cut, cut_of
from engine.models.spec import read_json
from hardware.distributed.parallel_state import ParallelState
from protocol.errors import ConfigError


def shard_names(folder: Path) -> list[str]:
    """As in transformers, a single file wins: saving one leaves an earlier index behind."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single.name]
    try:
        files = msgspec.convert(read_json(index).get("weight_map"), dict[str, str])
    except msgspec.ValidationError as error:
        raise ConfigError(f"{index} does not map tensors to files: {error}") from error
    return sorted(set(files.values()))


def open_shard(path: Path, framework: str = "pt") -> Any:
    try:
        return safe_open(path, framework=framework)
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"cannot read weights from {path}: {error}") from error


def digest(content: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def tokenizer_digest(folder: Path) -> str:
    path = folder / "tokenizer.json"
    return digest(read_json(path)) if path.exists() else "none"


class Pieces:
    """A digest of a model's weights that is the same however they are divided among ranks."""

    def __init__(self) -> None:
        self._sums: list[tuple[str, int]] = []

    def add(self, name: str, held: Tensor, cut: Cut = ()) -> None:
        for corner in itertools.product(*(range(0, share.size, share.piece) for share in cut)):
            places = list(zip(corner, cut, strict=True))
            piece = held[tuple(slice(at, at + share.piece) for at, share in places)]
            label = f"{name} at {[share.start + at for at, share in places]}" if cut else name
            content = piece.contiguous().view(-1).view(torch.uint8).numpy().data
            self._sums.append((label, xxhash.xxh3_64_intdigest(content)))

    def digest(self, ranks: ParallelState) -> str:
        """A piece that several ranks hold counts once."""
        sums: dict[str, int] = {}
        for frame in ranks.exchange(msgspec.msgpack.encode(self._sums)):
            for label, value in msgspec.msgpack.decode(frame):
                if sums.setdefault(label, value) != value:
                    raise ConfigError(f"the ranks read different checkpoints: {label} differs")
        return digest(sums)


def seed_of(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode())


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int, cut: Cut = ()) -> Tensor:
        """This rank's cut of a tensor of `shape`: on the device, in its stored dtype."""

    def skip(self, name: str) -> None:
        """Leave a tensor, if there is one, to another rank."""

    def finish(self, ranks: ParallelState) -> str:
        """A digest of everything that the ranks read."""


class Checkpoint:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder = folder
        self._device = device
        self._pieces = Pieces()
        self._unread: dict[str, Any] = {}
        for name in shard_names(folder):
            shard = open_shard(folder / name)
            self._unread |= dict.fromkeys(shard.keys(), shard)

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def read(self, name: str, *shape: int, cut: Cut = ()) -> Tensor:
        if name not in self._unread:
            raise ConfigError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        tensor = self._unread.pop(name).get_tensor(name)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise ConfigError(
                f"the tensor {name} in {self._folder} is {tensor.dtype} {list(tensor.shape)}, "
                f"but config.json calls for floats of shape {list(shape)}"
            )
        tensor = cut_of(tensor, cut)  # of a mapped file, so the rest is never read
        self._pieces.add(name, tensor, cut)
        # A copy, even on the host, so that the file can be unmapped.
        return tensor.to(self._device, copy=True)

    def skip(self, name: str) -> None:
        self._unread.pop(name, None)

    def finish(self, ranks: ParallelState) -> str:
        # Some exporters save the rotary frequencies, which follow from the config.
        extra = [name for name in self._unread if not name.endswith("inv_freq")]
        if extra:
            raise ConfigError(
                f"the checkpoint in {self._folder} has tensors that config.json does not call "
                f"for, such as {min(extra)}"
            )
        return self._pieces.digest(ranks)


class DummyWeights:
    """The same in every worker on one kind of device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator(device)
        self._pieces = Pieces()

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, name: str, *shape: int, cut: Cut = ()) -> Tensor:
        tensor = torch.ones(shape, dtype=self._dtype, device=self._device)
        if "norm" not in name:
            tensor.normal_(0, 0.02, generator=self._generator.manual_seed(seed_of(name)))
        self._pieces.add(f"{name} {shape}", tensor.flatten()[-8:].cpu())
        return cut_of(tensor, cut).clone()

    def skip(self, name: str) -> None:
        pass

    def finish(self, ranks: ParallelState) -> str:
        return self._pieces.digest(ranks)
