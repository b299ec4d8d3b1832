"""One step as a model sees it: tensors on the device, and the same facts in integers."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

T = TypeVar("T")

# A token at this position only pads a CUDA graph's batch. Kernels touch no page for it.
PADDING = -1


class Span(NamedTuple):
    """Consecutive tokens of one sequence."""

    req_index: int
    start: int  # This is the first token's position in its sequence. A decode's may be lower.
    length: int
    offset: int  # This is the first token's index in the batch.


@dataclass
class Batch:
    """The inputs of one forward pass. The first three are int32, with one value for each token.

    A request's tokens, drafts included, stand side by side in the order of their positions.
    """

    token_ids: Tensor
    req_indices: Tensor
    positions: Tensor
    tables: Sequence[Tensor]  # Each KV group's page tables are int32 [request index, entry].
    decodes: int  # This many tokens, at the front, are each a span of their own.
    spans: Sequence[Span]  # This is empty in a CUDA graph, which may read only tensors.
    most_drafts: int = 0  # Among the decodes, up to this many follow a request's last token.
    # Logits are needed for these tokens, each the last of its span. None means all tokens.
    logits_indices: Tensor | None = None
    logits_spans: Sequence[Span] = ()
    # Each data-parallel rank has this many tokens. It is empty if all have as many as this one.
    peer_tokens: Sequence[int] = ()
    # The model leaves the hidden states that its drafter reads. Every view of a step shares them.
    aux_hidden_states: list[Tensor] = field(default_factory=list)
    # While piecewise graphs are captured, this stands in for the calls of `outside_graphs`.
    split_graph: Callable[[Callable[..., Tensor], Sequence[Tensor]], Tensor] | None = None
    # Only a decode graph has this second stream, since its few tokens leave much of the card idle.
    aux_stream: torch.cuda.Stream | None = None
    _derived: dict[Hashable, Any] = field(default_factory=dict)
    _derived_on_aux: dict[Hashable, Any] | None = None  # It is None while that stream has no work.

    def outside_graphs(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(self, *inputs)`, for work whose launches depend on a prompt's spans.

        The inputs and the result have a row for each token. A piecewise graph calls the function
        again in later steps, so it must take all else that it knows of a step from its batch.
        If the result is the last input, filled in place, that graph need not copy it.
        """
        return self.split_graph(function, inputs) if self.split_graph else function(self, *inputs)

    @contextmanager
    def on_aux_stream(self) -> Iterator[None]:
        """Let the block's kernels run beside those that follow it, until `join_aux_stream`.

        Until then, the caller must keep the block's inputs alive and unchanged, and must not read
        its results. `derive` keeps to that rule by hiding the block's values until the join.
        """
        if self.aux_stream is None:
            yield
            return
        self.aux_stream.wait_stream(torch.cuda.current_stream())
        on_main = self._derived
        self._derived = self._derived_on_aux = (self._derived_on_aux or {}) | on_main
        with torch.cuda.stream(self.aux_stream):
            yield
        self._derived = on_main

    def join_aux_stream(self) -> None:
        """Make later kernels wait for all that `on_aux_stream` has started."""
        if self.aux_stream is not None and self._derived_on_aux is not None:
            torch.cuda.current_stream().wait_stream(self.aux_stream)
            self._derived |= self._derived_on_aux
            self._derived_on_aux = None

    def with_logits_for(self, spans: Sequence[Span]) -> "Batch":
        """Return a view of this step that needs logits only for these spans' last tokens."""
        if len(spans) == self.decodes == len(self.token_ids):
            return self
        logits_indices = upload(
            [span.offset + span.length - 1 for span in spans], self.req_indices.device
        )
        return replace(self, logits_indices=logits_indices, logits_spans=spans, _derived={})

    def select(self, per_token: Tensor) -> Tensor:
        return (
            per_token
            if self.logits_indices is None
            else per_token.index_select(0, self.logits_indices)
        )

    def narrowed(self) -> "Batch":
        """Keep only the tokens that need logits. Once the last KV is written, no other matters."""
        return self if self.logits_indices is None else self.derive("narrowed", self._narrow)

    def _narrow(self) -> "Batch":
        spans = [
            Span(span.req_index, span.start + span.length - 1, 1, offset)
            for offset, span in enumerate(self.logits_spans)
        ]
        token_ids, req_indices, positions = map(
            self.select, (self.token_ids, self.req_indices, self.positions)
        )
        return Batch(
            token_ids, req_indices, positions, self.tables, len(spans), spans, self.most_drafts
        )

    def derive(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Work something out once for all the layers of this step."""
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]


def staged(values: ArrayLike, device: torch.device) -> Tensor:
    """Put integers in host memory from which `device` can copy without making the host wait.

    torch's pinned allocator reuses a block only after every copy from it has finished.
    """
    host = torch.from_numpy(np.ascontiguousarray(values, dtype=np.int32))
    if device.type != "cuda":
        return host
    return torch.empty(host.shape, dtype=host.dtype, pin_memory=True).copy_(host)


def upload(values: ArrayLike, device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)


def pack_tokens(token_ids: ArrayLike, req_indices: ArrayLike, positions: ArrayLike) -> np.ndarray:
    """Pack three arrays into one, so that a single copy uploads them.

    Each is padded to 16 bytes, because Triton recompiles a kernel for an unaligned pointer.
    """
    count = np.size(token_ids)
    packed = np.zeros((3, -(-count // 4) * 4), np.int32)
    packed[0, :count], packed[1, :count], packed[2, :count] = token_ids, req_indices, positions
    return packed
