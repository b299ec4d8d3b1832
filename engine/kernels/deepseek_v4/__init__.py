"""DeepSeek-V4's own operations, each bound to the implementation that was chosen."""

import functools

from engine.kernels import bind_kernel
from engine.kernels.deepseek_v4 import twins
from hardware.platform import ResolvedConfig


class V4Kernels:
    def __init__(self, setup: ResolvedConfig) -> None:
        bind = functools.partial(bind_kernel, setup, twins=twins)
        self.collapse = bind("hyper_connections", "deepseek_v4.hyper_connections", "collapse")
        self.expand = bind("hyper_connections", "deepseek_v4.hyper_connections", "expand")
        self.rotate = bind("rope", "deepseek_v4.stores", "rotate")
        self.store_window = bind("rope", "deepseek_v4.stores", "store_window")
        self.compress = bind("compressor", "deepseek_v4.stores", "compress")
        self.choose = bind("indexer", "deepseek_v4.indexer", "choose")
        self.attend = functools.partial(
            bind("sparse_attention", "deepseek_v4.attention", "attend"),
            wide=setup.kernels["sparse_prefill"] == "on",
        )
