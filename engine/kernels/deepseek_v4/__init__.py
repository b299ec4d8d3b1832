"""The operations that only DeepSeek-V4 has."""

import functools

from engine.kernels import bind_kernel
from engine.kernels.deepseek_v4 import reference
from hardware.platform import ResolvedConfig


class V4Kernels:
    """Binds each of DeepSeek-V4's operations to the kernel that was chosen for it."""

    def __init__(self, setup: ResolvedConfig) -> None:
        bind = functools.partial(bind_kernel, setup, reference)
        self.hc_pre = bind("hyper_connections", "deepseek_v4.hyper_connections", "hc_pre")
        self.hc_post = bind("hyper_connections", "deepseek_v4.hyper_connections", "hc_post")
        self.rotate = bind("rope", "deepseek_v4.stores", "rotate")
        self.rotate_and_store = bind("rope", "deepseek_v4.stores", "rotate_and_store")
        self.compress = bind("compressor", "deepseek_v4.stores", "compress")
        unpack = setup.kernels["unpack_kv"] == "on"
        self.indexer_topk = functools.partial(
            bind("indexer", "deepseek_v4.indexer", "indexer_topk"), unpack=unpack
        )
        self.sparse_attention = functools.partial(
            bind("sparse_attention", "deepseek_v4.attention", "sparse_attention"),
            wide=setup.kernels["sparse_prefill"] == "on",
            unpack=unpack,
            split=setup.kernels["split_kv"] == "on",
        )
