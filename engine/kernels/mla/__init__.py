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
        self.attention = functools.partial(
            bind("mla", "mla.attention", "attention"), unpack=setup.kernels["unpack_kv"] == "on"
        )
        self.expanded_attention = bind("mla", "mla.expanded", "expanded_attention")
        if setup.kernels["mla"] == "gluon":
            # Other cards never import these, which use the part of Gluon that is for NVIDIA.
            from engine.kernels.mla.hopper import absorbed, expanded

            rounds = setup.kernels["fp8_activations"] == "on"
            self.attention = functools.partial(
                self.attention, hopper=absorbed, round_queries=rounds
            )
            self.expanded_attention = functools.partial(self.expanded_attention, hopper=expanded)
