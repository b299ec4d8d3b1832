"""The operations that models are made of, each bound to the implementation that was chosen."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from engine.batch import Batch
from engine.kernels import twins
from engine.kernels.operands import KVCache, Linear, Norm


class Kernels:
    def __init__(self, choices: dict[str, str]) -> None:
        dependent = choices["dependent_launch"] == "on"

        def bind(operation: str, module: str, name: str) -> Callable[..., Any]:
            if choices[operation] == "torch":
                return getattr(twins, name)
            # Imported late, so that a CPU worker never loads Triton.
            kernel = getattr(importlib.import_module(f"engine.kernels.{module}"), name)
            return functools.partial(kernel, dependent=dependent)

        self.norm = bind("norm", "rowwise", "norm")
        self.rotate_and_store = bind("rope", "rope", "rotate_and_store")
        self.sample = bind("sample", "sampling", "sample")
        self._activation = bind("activation", "rowwise", "activation")
        self._decode_attention = bind("decode_attention", "decode_attention", "decode_attention")
        self._prefill_attention = bind(
            "prefill_attention", "prefill_attention", "prefill_attention"
        )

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
        if norm is not None:
            x = self.norm(x, norm)
        y = twins.linear(x, linear, add_to)
        return self._activation(y) if gated else y

    def attend(self, qkv: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        """Causal attention of the query heads of `qkv`, whose keys and values are in `cache`."""
        tokens, heads, dim = qkv.shape
        out = qkv.new_empty(tokens, heads - 2 * cache.kv_heads, dim)
        if batch.decodes:
            self._decode_attention(qkv, cache, batch, out)
        if batch.decodes < tokens:
            self._prefill_attention(qkv, cache, batch, out)
        return out
