"""The operations that models are made of, each bound to the implementation that was chosen.

Activations are contiguous, with tokens along their first dimension.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from engine.kernels import onednn, twins
from engine.kernels.operands import KVCache, Linear, Norm
from engine.runner.batch import Batch
from hardware.platform import ResolvedConfig


def _module(name: str) -> ModuleType:
    """Imported late, so that a CPU worker never loads Triton."""
    return importlib.import_module(f"engine.kernels.{name}")


def bind_kernel(
    setup: ResolvedConfig, operation: str, module: str, name: str, twins: ModuleType
) -> Callable[..., Any]:
    """The function `name` of a kernel module, or of its `twins` if those were chosen."""
    if setup.kernels[operation] == "torch":
        return getattr(twins, name)
    target = _module("launch").Target(setup.platform, setup.kernels["dependent_launch"] == "on")
    return functools.partial(getattr(_module(module), name), target)


def _load_library_kernels(linear: Linear) -> None:
    """The library picks a kernel by the number of tokens, and loading one stalls a step."""
    outputs, inputs = linear.weight.shape
    counts = [n for n in (*range(33, 256), *range(256, 2048, 16)) if n * outputs < 1 << 26]
    x = linear.weight.new_zeros(max(counts, default=0), inputs)
    for tokens in reversed(counts):
        twins.linear(x[:tokens], linear, add_to=twins.linear(x[:tokens], linear))


class Kernels:
    def __init__(self, setup: ResolvedConfig) -> None:
        choices = setup.kernels

        def bind(operation: str, module: str, name: str) -> Callable[..., Any]:
            return bind_kernel(setup, operation, module, name, twins)

        cudnn = choices["prefill_attention"] == "cudnn"
        self.norm = bind("norm", "rowwise", "norm")
        self.rotate_and_store = bind("rope", "rope", "rotate_and_store")
        self.sample = bind("sample", "sampling", "sample")
        self.activation = bind("activation", "rowwise", "activation")
        self._decode_attention = bind("decode_attention", "attention", "decode_attention")
        self._prefill_attention = bind(
            "prefill_attention", "cudnn" if cudnn else "attention", "prefill_attention"
        )
        self.packs = choices["linear"] == "onednn"
        self._fuses = choices["linear"] in ("tma", "triton")
        if self._fuses:
            self._few_tokens = _module("linear").FEW_TOKENS
            self._vector_product = bind("linear", "linear", "vector_product")
            self._matrix_product = bind("linear", "linear", "matrix_product")
        self._tma = _module("tma") if choices["linear"] == "tma" else None
        if self._tma:
            self._gated_product = bind("linear", "tma", "gated_product")
        self._shapes_met: set[tuple[int, ...]] = set()
        # Prompts of these lengths must be met at start-up.
        self.planned_lengths: tuple[int, ...] = _module("cudnn").PLANNED_LENGTHS if cudnn else ()

    def prepare(self, linear: Linear) -> Linear:
        """The same weights, in the layout that `project` is fastest with."""
        if linear.scales is not None:
            return linear
        if linear.weight.is_cuda and linear.weight.shape not in self._shapes_met:
            self._shapes_met.add(linear.weight.shape)
            _load_library_kernels(linear)
        return onednn.pack(linear) if self.packs else linear

    def project(
        self,
        x: Tensor,
        linear: Linear,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """`linear(norm(x))`, then SiLU of its first half times its second, or added in place."""
        fp8 = linear.scales is not None
        if self._fuses and len(x) == 1 and not fp8:
            return self._vector_product(x, linear, norm, gated, add_to)
        if norm is not None:
            x = self.norm(x, norm)
        if self._fuses and (fp8 or len(x) <= self._few_tokens):
            return self._matrix_product(x, linear, gated, add_to)
        if gated and self._tma and self._tma.suits(x, linear):
            return self._gated_product(x, linear)
        y = (onednn if linear.weight.is_mkldnn else twins).linear(x, linear, add_to)
        return self.activation(y) if gated else y

    def attend(self, qkv: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        """Causal attention of the query heads of `qkv`, whose keys and values are in `cache`."""
        tokens, heads, dim = qkv.shape
        out = qkv.new_empty(tokens, heads - 2 * cache.kv_heads, dim)
        if batch.decodes:
            self._decode_attention(qkv, cache, batch, out)
        if batch.decodes < tokens:
            self._prefill_attention(qkv, cache, batch, out)
        return out
