"""Where tensors come from, under their official names: a checkpoint's shards, or a generator."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from engine.kernels.experts.operands import BLOCK, FP4_GROUP
from engine.models.checkpoint import Pieces, open_shard, seed_of, shard_names
from engine.models.sharding import Cut, cut_of
from protocol.errors import ConfigError

# Kinds of tensor, as the dtypes that safetensors may name for them.
FLOATS = ("BF16", "F16", "F32")
INTEGERS = ("I64", "I32")
FP8, FP8_SCALES = ("F8_E4M3",), ("F32", "F8_E8M0", "BF16")
FP4, FP4_SCALES = ("I8", "U8"), ("F8_E8M0", "U8")

DRAFTER = "mtp.0"
# The drafting head shares the model's embedding and output head, so copies of them are not read.
SHARED_WITH_DRAFTER = (f"{DRAFTER}.emb", f"{DRAFTER}.head.")

# Where transformers saves under another name than DeepSeek.
SAVED_NAMES = {
    "embed_tokens.": "embed.",
    "lm_head.": "head.",
    "hc_head.hc_": "hc_head_",
    ".attn.norm.": ".attn.kv_norm.",
    ".weight_scale_inv": ".scale",
}


class Source(Protocol):
    pieces: Pieces  # of all that `tensors` gave
    drafts: bool  # whether those include a drafting head

    def bits(self, name: str, usual: int | None) -> int | None:
        """Of each value in a quantized matrix, or None for floats."""

    def expect(self, name: str, kind: tuple[str, ...], shape: tuple[int, ...]) -> None: ...

    def check_complete(self) -> None:
        """Every tensor must have been expected."""

    def tensors(
        self, cuts: dict[str, Cut], progress: Callable[[str], None]
    ) -> Iterator[tuple[str, Tensor]]:
        """Only the named ones, and only that cut of each."""


class _Header(NamedTuple):
    name: str  # in the file
    dtype: str
    shape: tuple[int, ...]


class Shards:
    """Reads only headers until `tensors` is called."""

    def __init__(self, folder: Path, speculates: bool = False) -> None:
        self.pieces = Pieces()
        self._folder = folder
        self._headers: dict[str, _Header] = {}
        self._contents: dict[Path, list[str]] = {}
        for path in (folder / name for name in shard_names(folder)):
            self._contents[path] = []
            with open_shard(path, "numpy") as shard:
                for name in shard.offset_keys():
                    official = _official(name)
                    if official.startswith(SHARED_WITH_DRAFTER if speculates else "mtp."):
                        continue
                    if official in self._headers:
                        raise ConfigError(f"the checkpoint in {folder} has {official} twice")
                    tensor = shard.get_slice(name)
                    shape = tuple(tensor.get_shape())
                    self._headers[official] = _Header(name, tensor.get_dtype(), shape)
                    self._contents[path].append(official)
        self._unexpected = set(self._headers)
        drafter = [name for name in self._headers if name.startswith("mtp.")]
        self.drafts = bool(drafter)
        if drafter and f"{DRAFTER}.e_proj.weight" not in drafter:
            stages = sorted({".".join(name.split(".")[:2]) for name in drafter})
            raise ConfigError(
                f"--speculative-tokens cannot use the checkpoint in {folder}: its drafter "
                f"({', '.join(stages)}) lacks {DRAFTER}.e_proj, so it is not the multi-token "
                "prediction head. Flash-0731 and later ship DSpark there, which is not supported"
            )

    def bits(self, name: str, usual: int | None) -> int | None:
        dtype = self._header(name).dtype
        return 8 if dtype in FP8 else 4 if dtype in FP4 else None

    def expect(self, name: str, kind: tuple[str, ...], shape: tuple[int, ...]) -> None:
        header = self._header(name)
        if header.dtype not in kind or header.shape != shape:
            raise ConfigError(
                f"the tensor {header.name} in {self._folder} is {header.dtype} "
                f"{list(header.shape)}, but must be {' or '.join(kind)} {list(shape)}"
            )
        self._unexpected.discard(name)

    def check_complete(self) -> None:
        if self._unexpected:
            raise ConfigError(
                f"the checkpoint in {self._folder} has tensors that config.json does not call "
                f"for, such as {self._headers[min(self._unexpected)].name}"
            )

    def tensors(
        self, cuts: dict[str, Cut], progress: Callable[[str], None]
    ) -> Iterator[tuple[str, Tensor]]:
        done = 0
        for number, (path, names) in enumerate(self._contents.items(), 1):
            with open_shard(path) as shard:
                for name in filter(cuts.__contains__, names):
                    done += 1
                    progress(
                        f"loading weights (shard {number}/{len(self._contents)}, "
                        f"tensor {done}/{len(cuts)})"
                    )
                    # The file is mapped, so what lies outside the cut is never read.
                    tensor = cut_of(shard.get_tensor(self._headers[name].name), cuts[name])
                    self.pieces.add(name, tensor, cuts[name])
                    yield name, tensor

    def _header(self, name: str) -> _Header:
        if name not in self._headers:
            raise ConfigError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        return self._headers[name]


def _official(name: str) -> str:
    name = name.removeprefix("model.")
    for saved, official in SAVED_NAMES.items():
        name = name.replace(saved, official)
    return name


class RandomTensors:
    """The same in every worker on one kind of device. Each matrix keeps its input's size."""

    def __init__(self, device: torch.device, experts: int, drafts: bool = False) -> None:
        self.pieces = Pieces()
        self.drafts = drafts
        self._device = device
        self._experts = experts
        self._generator = torch.Generator(device)
        self._expected: dict[str, tuple[tuple[str, ...], tuple[int, ...]]] = {}

    def bits(self, name: str, usual: int | None) -> int | None:
        return usual

    def expect(self, name: str, kind: tuple[str, ...], shape: tuple[int, ...]) -> None:
        self._expected[name] = kind, shape

    def check_complete(self) -> None:
        pass

    def tensors(
        self, cuts: dict[str, Cut], progress: Callable[[str], None]
    ) -> Iterator[tuple[str, Tensor]]:
        for number, (name, cut) in enumerate(cuts.items(), 1):
            progress(f"loading weights (tensor {number}/{len(cuts)})")
            self._generator.manual_seed(seed_of(name))
            yield name, cut_of(self._draw(name, *self._expected[name]), cut)
        sample = self._empty((4,)).normal_(generator=self._generator.manual_seed(0))
        self.pieces.add("generator", sample.cpu())

    def _draw(self, name: str, kind: tuple[str, ...], shape: tuple[int, ...]) -> Tensor:
        generator, width = self._generator, shape[-1]
        if kind == FP4:
            return self._empty(shape, torch.uint8).random_(generator=generator)
        if kind == FP4_SCALES:  # random FP4 values are about 3 in size
            exponent = 127 - round(math.log2(3 * math.sqrt(width * FP4_GROUP)))
            return self._empty(shape, torch.uint8).fill_(exponent)
        if kind == FP8_SCALES:
            return self._empty(shape).fill_((width * BLOCK) ** -0.5)
        if kind == INTEGERS:
            merits = self._empty((shape[0], self._experts)).uniform_(generator=generator)
            return merits.topk(width).indices
        if len(shape) == 1:
            return self._empty(shape).fill_(name.endswith(("norm.weight", "_scale")))
        spread = 1.0 if kind == FP8 or name == "embed.weight" else width**-0.5
        values = self._empty(shape, torch.bfloat16).normal_(0, spread, generator=generator)
        return values.to(torch.float8_e4m3fn) if kind == FP8 else values

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)
