"""The multi-token prediction (MTP) module, which drafts for DeepSeek-V4's first checkpoints.

From a token's streams and the next token, it predicts the one after that. It then goes on from its
own streams, one draft at a time.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from engine.batch import PADDING, Batch
from engine.kernels.deepseek_v4 import V4Kernels
from engine.layers.embedding import Vocabulary
from engine.layers.kv_layout import KVLayout
from engine.layers.linear import Linear
from engine.layers.rotary import RotaryEmbedding
from engine.model_loader import WeightLoader
from engine.models.deepseek_v4.attention import V4Attention
from engine.models.deepseek_v4.config import V4Config
from engine.models.deepseek_v4.kv_layout import DRAFTER_WINDOW
from engine.models.deepseek_v4.layer import V4Layer, hyper_connection
from engine.models.deepseek_v4.residual import Residual
from engine.models.drafter import Anchors, Drafts, Sampler
from protocol.config import SpeculativeMethod

PREFIX = "mtp.0"


class MTPModule:
    """A `Drafter` of one layer. Each of its rows depends on the following token too."""

    method: SpeculativeMethod = "mtp"
    tokens_per_anchor = 1

    def __init__(
        self,
        loader: WeightLoader,
        config: V4Config,
        vocabulary: Vocabulary,
        kv_layout: KVLayout,
        rotary: RotaryEmbedding,
    ) -> None:
        self._vocabulary, self._kv_layout = vocabulary, kv_layout
        self._kernels, self._count = V4Kernels(loader.setup), loader.setup.speculative_tokens
        self.rows_ahead, hidden = self._count - 1, config.hidden_size
        self.enorm = loader.norm(f"{PREFIX}.enorm", hidden)
        self.e_proj = Linear(loader, {f"{PREFIX}.e_proj": hidden}, hidden)
        self.hnorm = loader.norm(f"{PREFIX}.hnorm", hidden)
        self.h_proj = Linear(loader, {f"{PREFIX}.h_proj": hidden}, hidden)
        attention = V4Attention(loader, config, f"{PREFIX}.attn", 0, rotary)
        self.layer = V4Layer(loader, config, PREFIX, attention)
        self.hc_head = hyper_connection(loader, config, f"{PREFIX}.hc_head", final=True)
        self.final_norm = loader.norm(f"{PREFIX}.norm", hidden)
        self._anchor_streams = loader.zeros(loader.setup.max_num_seqs, config.hc_mult, hidden)

    def store(
        self, batch: Batch, following: Tensor, anchors: Tensor, pages: Sequence[Tensor]
    ) -> None:
        [streams] = batch.aux_hidden_states
        streams = self._forward(streams, replace(batch, token_ids=following), pages)
        self._anchor_streams[: len(anchors)].copy_(streams[anchors])

    def draft(
        self,
        anchors: Anchors,
        tables: Sequence[Tensor],
        pages: Sequence[Tensor],
        sample: Sampler,
        peer_anchors: Sequence[int],
    ) -> Drafts:
        req_indices, count = anchors.req_indices, len(anchors.req_indices)
        streams, drafts = self._anchor_streams[:count], []
        for step in range(1, self._count + 1):
            hidden, _ = self._kernels.hc_pre(streams, self.hc_head, self.final_norm)
            positions = anchors.positions + step
            drafts.append(sample(self._vocabulary.logits(hidden), req_indices, positions))
            if step < self._count:
                slots = torch.where(positions < anchors.capacities, positions, PADDING)
                batch = Batch(
                    drafts[-1], req_indices, slots, tables, count, (), peer_tokens=peer_anchors
                )
                streams = self._forward(streams, batch, pages)
        return Drafts(torch.stack(drafts, dim=1))

    def dummy_store(self, peer_tokens: Sequence[int]) -> None:
        self.layer.moe.dummy_forward(peer_tokens)

    def dummy_draft(self, peer_anchors: Sequence[int]) -> None:
        for _ in range(self._count - 1):
            self.layer.moe.dummy_forward(peer_anchors)

    def _forward(self, previous: Tensor, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        streams = self.h_proj(previous.flatten(0, 1), self.hnorm).view(previous.shape)
        streams += self.e_proj(self._vocabulary.embed(batch.token_ids), self.enorm)[:, None]
        residual = Residual(self._kernels, streams)
        self.layer(residual, {"window": self._kv_layout.views(pages)[-1][DRAFTER_WINDOW]}, batch)
        return residual.streams()
