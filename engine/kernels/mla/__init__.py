"""The operations of multi-head latent attention (MLA). They share V4's rows and its indexer."""

import functools

from engine.kernels import bind_kernel
from engine.kernels.deepseek_v4 import V4Kernels
from engine.kernels.mla import reference
from hardware.platform import ResolvedConfig


class MLAKernels:
    """Binds each of MLA's operations to the kernel that was chosen for it."""

    def __init__(self, setup: ResolvedConfig) -> None:
        bind, v4 = functools.partial(bind_kernel, setup, reference), V4Kernels(setup)
        self.rotate, self.indexer_topk = v4.rotate, v4.indexer_topk
        self.store_rows = bind("rope", "mla.store", "store_rows")
        gluon = {"gluon": True} if setup.kernels["mla"] == "gluon" else {}
        unpack = setup.kernels["unpack_kv"] == "on"
        self.attention = functools.partial(
            bind("mla", "mla.attention", "attention"), unpack=unpack, **gluon
        )
        self.expanded_attention = functools.partial(
            bind("mla", "mla.expanded", "expanded_attention"), **gluon
        )
