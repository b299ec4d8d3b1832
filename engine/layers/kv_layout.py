"""A model declares its KV groups here, and gets each layer's view of the pool in return."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from engine.kernels.operands import KVCache, RowFormat
from protocol.layout import KVCacheGroup

# This maps the name of each KV group that one layer uses to that layer's part of it.
LayerCaches = dict[str, KVCache]


class KVLayout:
    """The KV groups of one model, and which of its layers keep rows in each."""

    def __init__(self, layer_count: int) -> None:
        self.groups: tuple[KVCacheGroup, ...] = ()
        self._layer_count = layer_count
        self._uses: list[tuple[Sequence[int], RowFormat, int | None]] = []

    def add_group(
        self, layers: Sequence[int], form: RowFormat, window: int | None = None, **fields: Any
    ) -> None:
        """Declare a group for these layers, if there are any. `fields` go to `KVCacheGroup`."""
        if window is not None:
            fields["keep_tokens"] = window - 1
        if layers:
            self.groups += (KVCacheGroup(layers=len(layers), row_bytes=form.row_bytes, **fields),)
            self._uses.append((layers, form, window))

    def views(self, pages: Sequence[Tensor]) -> list[LayerCaches]:
        """Return each layer's caches, given each group's pages as uint8 [page, page_bytes]."""
        views: list[LayerCaches] = [{} for _ in range(self._layer_count)]
        for index, (layers, form, window) in enumerate(self._uses):
            group = self.groups[index]
            shape = group.heads, group.layers, group.parts, group.rows_per_page, -1
            typed = pages[index].view(form.dtype).unflatten(1, shape)
            for within, layer in enumerate(layers):
                views[layer][group.name] = KVCache(typed, index, within, form, window)
        return views
