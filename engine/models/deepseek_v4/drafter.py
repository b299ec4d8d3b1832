"""The multi-token prediction head: from a token's streams and the next token, the one after."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from engine.models.deepseek_v4.model import DeepseekV4, DraftingHead
from engine.models.deepseek_v4.state import DRAFTING_STREAM
from engine.runner.batch import Batch


@dataclass(frozen=True)
class V4Drafter:
    model: DeepseekV4
    head: DraftingHead

    def follow(self, batch: Batch, following: Tensor, pages: Sequence[Tensor]) -> Tensor:
        return self.extend(batch.left_for_head[0], replace(batch, token_ids=following), pages)

    def extend(self, state: Tensor, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        model, head = self.model, self.head
        norm, product = model.common_ops.norm, model.expert_ops.product
        embedded = model.embed(batch)
        streams = product(norm(state.flatten(0, 1), head.stream_norm), head.stream_projection)
        streams = streams.view(state.shape)
        streams += product(norm(embedded, head.token_norm), head.token_projection)[:, None]
        window = model.state.planes(pages)[-1][DRAFTING_STREAM]
        model.run_layer(streams, head.layer, {"window": window}, batch)
        return streams

    def logits(self, state: Tensor) -> Tensor:
        hidden, _ = self.model.ops.collapse(state, self.head.final_connection, self.head.final_norm)
        return self.model.logits(hidden)

    def assist(self, peer_tokens: Sequence[int]) -> None:
        self.model.expert_ops.assist(self.head.layer.experts, peer_tokens)
