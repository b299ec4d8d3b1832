"""Weights come from one of two sources: safetensors files, or a seeded generator."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine.kernels.operands import FP4_GROUP
from engine.model_files import check_file, is_present, read_json
from engine.model_loader.config import ModelConfig
from engine.model_loader.digest import WeightsDigest
from engine.model_loader.formats import FORMATS, MXFP4, Format, format_by_rules
from engine.model_loader.sharding import Shard, narrow
from protocol.errors import ConfigError

# Each kind of tensor is known by the safetensors dtypes in which it may be stored.
FLOATS = ("BF16", "F16", "F32")
INTEGERS = ("I64", "I32")
FP8, FP8_SCALES = ("F8_E4M3",), ("F32", "F8_E8M0", "BF16", "F16")
FP4, FP4_SCALES = ("I8", "U8"), ("F8_E8M0", "U8")
INT4 = ("I32",)
# These are the dtypes of each format's codes, and those of its scales.
DTYPES = {"FP8": (FP8, FP8_SCALES), "MXFP4": (FP4, FP4_SCALES), "INT4": (INT4, FLOATS)}
_FLOAT_DTYPES = {"F16": torch.float16, "F32": torch.float32}

_OTHER_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "*.gguf", "*.pth", "*.pt", "*.onnx")

ShardsByName = dict[str, tuple[Shard, ...]]
NamedTensors = Iterator[tuple[str, Tensor]]


class Quantized(NamedTuple):
    """How one quantized matrix is stored."""

    format: Format
    scales_shape: tuple[int, ...]  # Some tools leave out the dimensions of size 1.
    int4_scales: torch.dtype | None  # INT4's scales keep this dtype in memory.


class WeightSource(ABC):
    """Gives the loader tensors by name, and keeps a digest of all that it gave."""

    names: Collection[str] = ()  # These are the checkpoint's tensors. Dummy weights have none.
    digest: WeightsDigest

    @abstractmethod
    def quantized(
        self, layer: str, scales: str, shape: tuple[int, int], usual_bits: int | None
    ) -> Quantized | None:
        """Describe a linear layer's matrix of `shape`, or return None if it holds floats.

        `scales` is the name that its scales would have. `Linear` explains `usual_bits`.
        """

    @abstractmethod
    def expect(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> None:
        """Raise ConfigError unless the source has such a tensor."""

    @abstractmethod
    def check_complete(self) -> None:
        """Raise ConfigError if the source has a tensor that nobody expected."""

    @abstractmethod
    def read(self, shards: ShardsByName, progress: Callable[[str], None]) -> NamedTensors:
        """Yield the given shard of each named tensor, in any order and on any device."""


def _file_names(folder: Path) -> list[str]:
    """As in transformers, a single file wins, since saving one leaves an earlier index behind."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if is_present(single):
        return [single.name]
    if not is_present(index):
        found = (min(folder.glob(pattern), default=None) for pattern in _OTHER_WEIGHTS)
        other = next((f", only {path.name}" for path in found if path), "")
        raise ConfigError(
            f"cannot read weights from {folder}: it has neither {single.name} nor {index.name}"
            f"{other}. No other format is read: transformers' save_pretrained writes this one"
        )
    try:
        files = msgspec.convert(read_json(index).get("weight_map"), dict[str, str])
    except msgspec.ValidationError as error:
        raise ConfigError(f"{index} does not map tensors to files: {error}") from error
    return sorted(set(files.values()))


def _open(path: Path, framework: str) -> Any:
    check_file(path)
    try:
        return safe_open(path, framework=framework)
    except SafetensorError as error:
        cause = f"it is cut short or damaged, at {path.stat().st_size:,} bytes ({error})"
        raise ConfigError(f"cannot read weights from {path}: {cause}") from error
    except OSError as error:
        raise ConfigError(f"cannot read weights from {path}: {error}") from error


class _TensorHeader(NamedTuple):
    """What a safetensors header says of one tensor."""

    stored_name: str
    dtype: str
    shape: tuple[int, ...]


class Checkpoint(WeightSource):
    """A folder of safetensors files, of which only the headers are read until `read` is called.

    `rename` maps a stored name to the model's name for that tensor, or to None to ignore it.
    """

    def __init__(self, folder: Path, rename: Callable[[str], str | None]) -> None:
        self.digest = WeightsDigest()
        self._folder = folder
        self._headers: dict[str, _TensorHeader] = {}
        self._files: dict[Path, list[str]] = {folder / name: [] for name in _file_names(folder)}
        for path, names in self._files.items():
            with _open(path, "numpy") as file:
                for stored_name in file.offset_keys():
                    if (name := rename(stored_name)) is None:
                        continue
                    if name in self._headers:
                        raise ConfigError(f"the checkpoint in {folder} has {name} twice")
                    tensor = file.get_slice(stored_name)
                    shape = tuple(tensor.get_shape())
                    self._headers[name] = _TensorHeader(stored_name, tensor.get_dtype(), shape)
                    names.append(name)
        self.names = self._headers.keys()
        self._unexpected = set(self.names)

    def quantized(
        self, layer: str, scales: str, shape: tuple[int, int], usual_bits: int | None
    ) -> Quantized | None:
        dtype = self._header(f"{layer}.weight").dtype
        forms = [form for form in FORMATS if dtype in DTYPES[form.codes][0]]
        if not forms:
            return None
        _, scales_dtype, found = self._header(scales)
        int4_scales = _FLOAT_DTYPES.get(scales_dtype, torch.bfloat16) if dtype in INT4 else None
        for form in forms:
            if form.scales_shape(*shape) == (*found, 1, 1)[:2] and len(found) <= 2:
                return Quantized(form, found, int4_scales)
        # `expect` will refuse these scales, and name the shape of the most common format's.
        return Quantized(forms[0], forms[0].scales_shape(*shape), int4_scales)

    def expect(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> None:
        self._unexpected.discard(name)
        name, dtype, stored_shape = self._header(name)
        if dtype in FP8 and dtypes == FLOATS:
            raise ConfigError(
                f"the tensor {name} is torch.float8_e4m3fn, but no scales are read for it: the "
                "embedding, the LM head and what config.json leaves unquantized must be floats"
            )
        if dtype not in dtypes or stored_shape != shape:
            raise ConfigError(
                f"the tensor {name} in {self._folder} is {dtype} {list(stored_shape)}, "
                f"but must be {' or '.join(dtypes)} {list(shape)}"
            )

    def check_complete(self) -> None:
        if self._unexpected:
            raise ConfigError(
                f"the checkpoint in {self._folder} has tensors that config.json does not call "
                f"for, such as {self._headers[min(self._unexpected)].stored_name}"
            )

    def read(self, shards: ShardsByName, progress: Callable[[str], None]) -> NamedTensors:
        done = 0
        for number, (path, names) in enumerate(self._files.items(), 1):
            with _open(path, "pt") as file:
                for name in filter(shards.__contains__, names):
                    done += 1
                    progress(
                        f"loading weights (shard {number}/{len(self._files)}, "
                        f"tensor {done}/{len(shards)})"
                    )
                    # The file is memory-mapped, so the other ranks' parts are never read.
                    tensor = narrow(file.get_tensor(self._headers[name].stored_name), shards[name])
                    self.digest.add(name, tensor, shards[name])
                    yield name, tensor

    def _header(self, name: str) -> _TensorHeader:
        if name not in self._headers:
            raise ConfigError(f"the checkpoint in {self._folder} lacks the tensor {name}")
        return self._headers[name]


class DummyWeights(WeightSource):
    """Random weights for benchmarks, which are the same in every worker on one kind of device.

    Matrices have the formats that the config names, and are scaled to keep about the size of their
    input. Only the floats of a model that is not on the grouped GEMM get transformers' spread.
    """

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.digest = WeightsDigest()
        self._config, self._dtype, self._device = config, dtype, device
        self._expected: dict[str, tuple[tuple[str, ...], tuple[int, ...]]] = {}
        self._scales: dict[str, float] = {}

    def quantized(
        self, layer: str, scales: str, shape: tuple[int, int], usual_bits: int | None
    ) -> Quantized | None:
        form = format_by_rules(self._config.quantization_rules, layer) if usual_bits else None
        if form is None:
            return None
        form = MXFP4 if usual_bits == 4 and self._config.fp8_block else form
        if form != MXFP4:  # These are powers of two, as DeepSeek-V4's are.
            code_size = 4 if form.codes == "INT4" else 1
            self._scales[scales] = 2.0 ** -round(math.log2(shape[1]) / 2) / code_size
        int4_scales = torch.bfloat16 if form.codes == "INT4" else None
        return Quantized(form, form.scales_shape(*shape), int4_scales)

    def expect(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> None:
        self._expected[name] = dtypes, shape

    def check_complete(self) -> None:
        pass

    def read(self, shards: ShardsByName, progress: Callable[[str], None]) -> NamedTensors:
        self._generator = torch.Generator(self._device)
        for number, name in enumerate(shards, 1):
            progress(f"loading weights (tensor {number}/{len(shards)})")
            self._generator.manual_seed(xxhash.xxh3_64_intdigest(name.encode()))
            yield name, narrow(self._random(name, *self._expected[name]), shards[name])
        # Another kind of device gives other numbers for the same seed, and this sample shows it.
        sample = self._empty((4,)).normal_(generator=self._generator.manual_seed(0))
        self.digest.add("generator", sample.cpu())

    def _random(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> Tensor:
        generator, width = self._generator, shape[-1]
        if name in self._scales:
            return self._empty(shape).fill_(self._scales[name])
        if dtypes == FP8:
            values = self._empty(shape, torch.bfloat16).normal_(generator=generator)
            return values.to(torch.float8_e4m3fn)
        if dtypes == FP4:
            return self._empty(shape, torch.uint8).random_(generator=generator)
        if dtypes == FP4_SCALES:  # Random FP4 values have a magnitude of about 3.
            exponent = 127 - round(math.log2(3 * math.sqrt(width * FP4_GROUP)))
            return self._empty(shape, torch.uint8).fill_(exponent)
        if dtypes == INT4:  # No code is 0, so the values run from -7 to 7 and have no bias.
            halves = self._empty((2, shape[0], 4 * width), torch.uint8)
            low, high = halves.random_(1, 16, generator=generator)
            return (low | high << 4).view(torch.int32)
        if not self._config.grouped_gemm:
            values = self._empty(shape, self._dtype).fill_(1)
            return values if "norm" in name else values.normal_(0, 0.02, generator=generator)
        if dtypes == INTEGERS:  # The only integer tensors list distinct experts for each token.
            scores = self._empty((shape[0], self._config.expert_count))
            return scores.uniform_(generator=generator).topk(width).indices
        if len(shape) == 1:
            return self._empty(shape).fill_(name.endswith(("norm.weight", "_scale")))
        spread = 1.0 if "embed" in name else width**-0.5
        return self._empty(shape, torch.bfloat16).normal_(0, spread, generator=generator)

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)


class ConfigOnly(DummyWeights):
    """Stands in for a checkpoint before its download. Each matrix has the format of its rule."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, torch.float32, torch.device("meta"))

    def quantized(
        self, layer: str, scales: str, shape: tuple[int, int], usual_bits: int | None
    ) -> Quantized | None:
        return super().quantized(layer, scales, shape, usual_bits or 8)
