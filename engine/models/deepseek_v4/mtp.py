"""The MTP module of DeepSeek-V4's first checkpoints. A token's state is its residual streams."""

from collections.abc import Sequence

from torch import Tensor

from engine.batch import Batch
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
from engine.models.mtp import MTPModule

PREFIX = "mtp.0"


class V4MTP(MTPModule):
    """One window-only layer, between its own projections and its own final hyper-connection."""

    def __init__(
        self,
        loader: WeightLoader,
        config: V4Config,
        vocabulary: Vocabulary,
        kv_layout: KVLayout,
        rotary: RotaryEmbedding,
    ) -> None:
        self._vocabulary, self._kv_layout = vocabulary, kv_layout
        self._kernels, hidden = V4Kernels(loader.setup), config.hidden_size
        self.enorm = loader.norm(f"{PREFIX}.enorm", hidden)
        self.e_proj = Linear(loader, {f"{PREFIX}.e_proj": hidden}, hidden)
        self.hnorm = loader.norm(f"{PREFIX}.hnorm", hidden)
        self.h_proj = Linear(loader, {f"{PREFIX}.h_proj": hidden}, hidden)
        attention = V4Attention(loader, config, f"{PREFIX}.attn", 0, rotary)
        self.layer = V4Layer(loader, config, PREFIX, attention)
        self.hc_head = hyper_connection(loader, config, f"{PREFIX}.hc_head", final=True)
        self.final_norm = loader.norm(f"{PREFIX}.norm", hidden)
        super().__init__(loader, self.layer.moe, config.hc_mult, hidden)

    def logits(self, states: Tensor) -> Tensor:
        hidden, _ = self._kernels.hc_pre(states, self.hc_head, self.final_norm)
        return self._vocabulary.logits(hidden)

    def forward(self, previous: Tensor, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        streams = self.h_proj(previous.flatten(0, 1), self.hnorm).view(previous.shape)
        streams += self.e_proj(self._vocabulary.embed(batch.token_ids), self.enorm)[:, None]
        residual = Residual(self._kernels, streams)
        self.layer(residual, {"window": self._kv_layout.views(pages)[-1][DRAFTER_WINDOW]}, batch)
        return residual.streams()
