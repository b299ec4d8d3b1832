"""Declares DeepSeek-V4's KV groups.

Every layer keeps a sliding window. Each compressor also keeps its entries for good, and the raw
rows of the tokens that it has not finished compressing.
"""

from functools import partial

import torch

from engine.kernels.operands import RowFormat
from engine.layers.kv_layout import KVLayout
from engine.models.deepseek_v4.config import CSA, HCA, V4Config
from engine.models.deepseek_v4.drafters import DrafterShape
from protocol.layout import Retention

# One page of entries covers this many tokens, so prefix hits end on multiples of it.
PAGE_TOKENS = 256
DRAFTER_WINDOW = "drafting_window"
# Conversations are long, and few turns rewind them, so a wide interval costs little.
RETENTION = Retention(interval=32768, tokens_per_window=8192)


def kv_format(config: V4Config, dtype: torch.dtype) -> RowFormat:
    return RowFormat(config.head_dim, dtype, config.qk_rope_head_dim, scaled=True)


def v4_kv_layout(
    config: V4Config, dtype: torch.dtype, drafter: DrafterShape | None = None
) -> KVLayout:
    """A drafter's layers count as further layers, after the last."""
    count, window = config.num_hidden_layers, config.sliding_window
    drafting = range(count, count + (drafter.layers if drafter else 0))
    layout = KVLayout(drafting.stop)
    add = partial(layout.add_group, heads=1, parts=1)
    add_sliding = partial(add, rows_per_page=32, retention=RETENTION)
    kv = kv_format(config, dtype)
    keys = RowFormat(config.index_head_dim, dtype, scaled=True)
    compressors = [
        (name, ratio, form, [i for i, own in enumerate(config.compress_ratios) if own == ratio])
        for name, ratio, form in (("csa", CSA, kv), ("indexer", CSA, keys), ("hca", HCA, kv))
    ]
    for name, ratio, form, layers in compressors:
        add(layers, form, name=name, rows_per_page=PAGE_TOKENS // ratio, tokens_per_row=ratio)
    add_sliding(range(count), kv, window, name="window")
    for name, ratio, form, layers in compressors:
        # The raw rows of the unfinished entry are live. CSA's entries overlap, so there the rows
        # of the entry before are live too.
        overlap = ratio == CSA
        add_sliding(
            layers,
            RowFormat(2 * form.width * (1 + overlap), torch.float32),
            name=f"{name}_raw",
            rows_per_page=8 if overlap else 32,
            keep_tokens=ratio * overlap,
            slide_tokens=ratio,
        )
    if drafter:
        add_sliding(drafting, kv, window, name=DRAFTER_WINDOW, looks_ahead=drafter.method == "mtp")
    return layout
