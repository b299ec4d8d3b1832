"""The model's state, declared as KV groups, and each layer's place in them."""

from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from engine.kernels.deepseek_v4.operands import Plane, RowFormat
from engine.models.deepseek_v4.spec import CSA, HCA, V4Spec
from protocol.layout import KVCacheGroup, Retention

# Under one page of entries. Prefix hits end on multiples of it.
PAGE_TOKENS = 256
DRAFTING_STREAM = "drafting_window"
# Conversations are long, and few turns rewind them, so a wide interval costs little.
RETENTION = Retention(interval=32768, tokens_per_window=8192)


class State:
    def __init__(self, spec: V4Spec, dtype: torch.dtype, drafts: bool = False) -> None:
        self._declared: list[tuple[KVCacheGroup, RowFormat, list[int]]] = []
        self._ratios = spec.compress_ratios
        kv = RowFormat(spec.head_dim, dtype, fine=spec.qk_rope_head_dim)
        compressors = [
            ("csa", CSA, kv),
            ("indexer", CSA, RowFormat(spec.index_head_dim, dtype)),
            ("hca", HCA, kv),
        ]
        for name, ratio, form in compressors:
            self._declare(name, form, ratio, PAGE_TOKENS // ratio, tokens_per_row=ratio)
        self._declare("window", kv, None, 32, keep_tokens=spec.sliding_window - 1)
        for name, ratio, form in compressors:
            # The open group's rows are live, and where groups overlap, those of the one before.
            overlap = ratio == CSA
            raw = RowFormat(2 * form.width * (1 + overlap), torch.float32)
            keep = {"keep_tokens": ratio * overlap, "slide_tokens": ratio}
            self._declare(f"{name}_raw", raw, ratio, 8 if overlap else 32, **keep)
        if drafts:
            window = next(
                kv_group for kv_group, _, _ in self._declared if kv_group.name == "window"
            )
            kv_group = replace(window, name=DRAFTING_STREAM, layers=1, looks_ahead=True)
            self._declared.append((kv_group, kv, [len(self._ratios)]))
        self.kv_groups = tuple(kv_group for kv_group, _, _ in self._declared)

    def planes(self, pages: Sequence[Tensor]) -> list[dict[str, Plane]]:
        """For each layer and then the drafting head, its planes by the names of their KV groups."""
        planes: list[dict[str, Plane]] = [{} for _ in range(len(self._ratios) + 1)]
        for index, (kv_group, form, layers) in enumerate(self._declared):
            stacked = pages[index].unflatten(1, (kv_group.layers, kv_group.rows_per_page, -1))
            for layer, own in zip(layers, stacked.unbind(1), strict=True):
                planes[layer][kv_group.name] = Plane(own, index, form)
        return planes

    def _declare(
        self, name: str, form: RowFormat, ratio: int | None, page_rows: int, **settings: Any
    ) -> None:
        """A KV group for the layers of one ratio, or for all of them."""
        layers = [layer for layer, own in enumerate(self._ratios) if ratio in (None, own)]
        if layers:
            settings |= {"row_bytes": form.row_bytes, "rows_per_page": page_rows}
            settings |= {"retention": RETENTION} if "keep_tokens" in settings else {}
            kv_group = KVCacheGroup(name=name, heads=1, layers=len(layers), parts=1, **settings)
            self._declared.append((kv_group, form, layers))
