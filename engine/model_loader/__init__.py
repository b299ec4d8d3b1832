"""The weight loader, through which every model's layers get their tensors.

A layer's constructor allocates its tensors and tells the loader which checkpoint tensors fill
them. Nothing is read until `load`. So a model that is built on the meta device has checked every
name, dtype and shape against the checkpoint's headers, and counted its memory, at no cost.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.operands import Norm
from engine.model_loader.config import ModelConfig
from engine.model_loader.sharding import Shard, as_shards
from engine.model_loader.sources import FLOATS, INTEGERS, WeightSource
from hardware.platform import ResolvedConfig

T = TypeVar("T")
Writer = Callable[[Tensor], object]


class WeightLoader:
    """Collects what one rank's layers need, counts their memory, and then reads their weights."""

    def __init__(
        self, setup: ResolvedConfig, config: ModelConfig, source: WeightSource, device: torch.device
    ) -> None:
        self.setup, self.config, self.source, self.device = setup, config, source, device
        self.kernels = Kernels(setup)
        self.parallel = setup.ranks.parallel
        self.dtype = self.kernels.dtype
        self.kv_dtype = self.kernels.fp8 if setup.config.kv_cache_dtype == "fp8" else self.dtype
        # When this is set, matrices that are stored as floats become FP8 as they load.
        self.quantize = setup.config.quantization == "fp8"
        # When this is set, at least those do that share a GEMM with an FP8 matrix.
        self.fp8_matrices = self.quantize or bool(config.fp8_block and not config.grouped_gemm)
        self.weight_bytes = 0
        # These run in order once every tensor is written, for example to repack a weight.
        self.after_load: list[Callable[[], None]] = []
        self._writers: dict[str, list[Writer]] = {}
        self._shards: dict[str, tuple[Shard, ...]] = {}
        self._activation_bytes: dict[str, int] = {}

    def expect(
        self, name: str, dtypes: tuple[str, ...], *dims: int | Shard, write: Writer | None
    ) -> None:
        """Require a tensor in the checkpoint, and have `write` take this rank's shard of it.

        With no `write`, the tensor belongs to another rank, and only its header is checked.
        """
        shards = as_shards(*dims)
        self.source.expect(name, dtypes, tuple(shard.total for shard in shards))
        if write is not None:
            self._writers.setdefault(name, []).append(write)
            self._shards[name] = shards

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocate a tensor that counts as weights."""
        tensor = torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)
        self.weight_bytes += tensor.nbytes
        return tensor

    def tensor(self, name: str, *dims: int | Shard, dtype: torch.dtype | None = None) -> Tensor:
        """Allocate this rank's shard of an unquantized tensor, which `load` will fill."""
        tensor = self.zeros(*(shard.size for shard in as_shards(*dims)), dtype=dtype)
        dtypes = FLOATS if tensor.is_floating_point() else INTEGERS
        self.expect(name, dtypes, *dims, write=tensor.copy_)
        return tensor

    def norm(self, name: str, size: int) -> Norm:
        """Allocate an RMSNorm's weight. Most norms run inside the kernel that follows them."""
        return Norm(self.tensor(f"{name}.weight", size), self.config.rms_norm_eps)

    def decode_only(self, build: Callable[["WeightLoader"], T]) -> T | None:
        """Build a part that writes no KV rows. A prefill worker only checks its tensors' headers.

        They stay out of the fingerprint, so that the two roles still pair.
        """
        if self.setup.config.prefill_only is True:
            build(WeightLoader(self.setup, self.config, self.source, torch.device("meta")))
            return None
        before = set(self._shards)
        part = build(self)
        self.source.digest.left_out |= self._shards.keys() - before
        return part

    def reserve_activations(self, block: str, values: int, extra_bytes: int = 0) -> None:
        """Note how many values of the model's dtype one kind of block needs for each token."""
        needed = values * self.dtype.itemsize + extra_bytes
        self._activation_bytes[block] = max(needed, self._activation_bytes.get(block, 0))

    @property
    def activation_bytes_per_token(self) -> int:
        """Count one block of each kind, as if a layer freed nothing before its end."""
        return sum(self._activation_bytes.values())

    def load(self, progress: Callable[[str], None]) -> None:
        if self.device.type == "meta":
            return
        # Each writer is dropped after use, or it would keep alive a weight that is then repacked.
        for name, tensor in self.source.read(self._shards, progress):
            for write in self._writers.pop(name):
                write(tensor)
            del tensor, write  # Only one temporary is alive at a time.
        while self.after_load:
            self.after_load.pop(0)()
        torch.cuda.empty_cache()  # The KV pool needs the room that the temporaries took.
