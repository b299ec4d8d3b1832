"""What the runner needs of a drafter that is part of a model's checkpoint."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from engine.batch import Batch
from protocol.config import SpeculativeMethod

# It samples tokens, given logits, request indices and positions. A drafter that draws with it
# gets the model's own noise, which keeps its drafts right at any temperature.
Sampler = Callable[[Tensor, Tensor, Tensor], Tensor]


class Anchors(NamedTuple):
    """Where sequences go on after a step. Each field is int32, with one value for each sequence."""

    token_ids: Tensor  # The model sampled these at `positions`.
    req_indices: Tensor
    positions: Tensor  # This is the last position that was accepted, or PADDING.
    capacities: Tensor  # A sequence's pages hold this many tokens.


class Drafts(NamedTuple):
    """Both are [sequence, draft]."""

    token_ids: Tensor
    # If the drafter estimates it, this is the chance that a draft is right when those before are.
    confidences: Tensor | None = None


class Drafter(Protocol):
    """Keeps KV rows of its own for every token, and drafts from them. A graph must replay both."""

    method: SpeculativeMethod
    rows_ahead: int  # To draft, it writes this many KV rows after a sequence's anchor.
    tokens_per_anchor: int  # It runs this many at once. With 0, it only stores.

    def store(
        self, batch: Batch, following: Tensor, anchors: Tensor, pages: Sequence[Tensor]
    ) -> None:
        """Write its rows for a batch that the model has just run.

        `following` has the token after each one, and `anchors` the anchors' indices in the batch.
        Under TP, an all-reduce must follow a step's last write, since the leader then frees pages.
        """

    def draft(
        self,
        anchors: Anchors,
        tables: Sequence[Tensor],
        pages: Sequence[Tensor],
        sample: Sampler,
        peer_anchors: Sequence[int],
    ) -> Drafts:
        """Draft from the last `store`'s anchors. `peer_anchors` counts those of each DP rank."""

    def dummy_store(self, peer_tokens: Sequence[int]) -> None:
        """Join the all-to-alls of the peers' `store`, on a DP rank that has no tokens."""

    def dummy_draft(self, peer_anchors: Sequence[int]) -> None:
        """Join those of their `draft`, on a DP rank that has no anchors."""
