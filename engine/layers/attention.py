"""Causal grouped-query attention (GQA) over the paged KV cache."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from engine.batch import Batch
from engine.kernels import Kernels
from engine.kernels.operands import KVCache, Norm, Rotation, RowFormat
from engine.layers.kv_layout import KVLayout
from engine.model_loader import WeightLoader


def gqa_layout(
    loader: WeightLoader, windows: Sequence[int | None], kv_heads: int, head_dim: int
) -> KVLayout:
    """Declare one KV group for the layers with full attention, and one for the sliding windows."""
    layout = KVLayout(len(windows))
    for window in dict.fromkeys(windows):
        layout.add_group(
            [layer for layer, own in enumerate(windows) if own == window],
            RowFormat(head_dim, loader.kv_dtype),
            window,
            name="kv" if window is None else "window_kv",
            heads=max(1, kv_heads // loader.parallel.tp),
            all_heads=kv_heads,
            parts=2,
            rows_per_page=loader.setup.config.block_size,
        )
    return layout


class PagedAttention:
    """Sends a step's decodes to one attention back end, and its prompt chunks to another.

    The back ends are Triton, cuDNN (for prompts only) and the torch reference. Both methods take
    `qkv` as [tokens, heads, head_dim]: the query heads, then the key heads, then the value heads.
    `sinks` gives each query head a score that joins its softmax and attends to nothing.
    """

    def __init__(
        self,
        kernels: Kernels,
        qk_norms: tuple[Norm, Norm] | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self._kernels, self._qk_norms, self._sinks = kernels, qk_norms, sinks

    def store(self, qkv: Tensor, rotation: Rotation, cache: KVCache, batch: Batch) -> None:
        """Normalize and rotate the queries and keys in place, and cache the keys and values."""
        self._kernels.rotate_and_store(qkv, self._qk_norms, rotation, cache, batch)

    def __call__(self, qkv: Tensor, cache: KVCache, batch: Batch) -> Tensor:
        """Attend with the query heads. The step's keys and values must be in the cache already."""
        tokens, heads, dim = qkv.shape
        out = qkv.new_empty(tokens, heads - 2 * cache.kv_heads, dim)
        return batch.outside_graphs(partial(self._attend, cache), qkv, out)

    def _attend(self, cache: KVCache, batch: Batch, qkv: Tensor, out: Tensor) -> Tensor:
        if batch.decodes:
            self._kernels.decode_attention(qkv, cache, batch, out, self._sinks)
        if batch.decodes < len(qkv):
            self._kernels.prefill_attention(qkv, cache, batch, out, self._sinks)
        return out
