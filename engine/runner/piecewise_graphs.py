"""Short steps with prompt tokens as piecewise CUDA graphs.

The host takes longer to launch such a step than the card takes to compute it. Most of a model
treats each token alike, and is captured in pieces. What depends on the step's spans, such as
attention, runs eagerly between the pieces. The rule of `cuda_graphs` holds for every piece.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine.batch import PADDING, Batch, Span, pack_tokens, upload
from engine.runner.cuda_graphs import round_up
from engine.runner.request_state import RequestState
from hardware.distributed.collectives import ProcessGroup

# A longer step keeps the card busy while the host launches it, and padding would only slow it.
MOST_TOKENS = 1024


def piecewise_sizes(largest: int) -> list[int]:
    sizes = [16, 32, 64, 96, *range(128, largest, 64)]
    return [size for size in sizes if size < largest] + [largest]


def weak_ref(tensor: Tensor) -> Tensor:
    """Return the same memory without owning it, so that later pieces can reuse it.

    It stays mapped, since it lies in the pool of the graphs that use it.
    """
    storage = tensor.untyped_storage()
    memory = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False)}
    whole = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=memory | {"version": 2}))
    return whole.view(tensor.dtype).as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset()
    )


class Piece(NamedTuple):
    """A graph, and the eager call that follows it."""

    graph: torch.cuda.CUDAGraph
    function: Callable[..., Tensor]
    inputs: list[Tensor]
    output: Tensor | None  # It is None if the function fills its last input.


class PiecewiseBucket:
    """The pieces for one number of tokens. It must be built on the stream that captures."""

    def __init__(
        self,
        state: RequestState,
        size: int,
        forward: Callable[[Batch], Tensor],
        memory: Any,
        groups: list[ProcessGroup],
    ) -> None:
        device = state.settings.device
        self._blank = upload(pack_tokens([0] * size, state.padding_index, PADDING), device)
        self._inputs = self._blank.clone()
        self._pieces: list[Piece] = []
        outputs: list[Tensor | None] = []

        def rehearse(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
            output = function(prompt, *inputs)
            outputs.append(None if output is inputs[-1] else output.to("meta"))
            return output

        # Compiling and library set-up cannot be captured. All page tables still point at page 0.
        packed = upload(pack_tokens([0] * size, 0, range(size)), device)
        prompt = state.batch(packed, size, 0, [Span(0, 0, size, 0)])
        forward(replace(prompt, split_graph=rehearse))
        for group in groups:
            group.wait_for_pending()

        def begin() -> None:
            self._last = torch.cuda.CUDAGraph()
            self._last.capture_begin(memory, capture_error_mode="thread_local")
            capturing.callback(self._last.capture_end)

        def split(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
            like = outputs[len(self._pieces)]
            output = inputs[-1] if like is None else torch.empty_like(like, device=device)
            capturing.close()
            copy_to = None if like is None else weak_ref(output)
            self._pieces.append(Piece(self._last, function, [*map(weak_ref, inputs)], copy_to))
            begin()
            return output

        # The tokens count as decodes, so attention that a model leaves in a piece is still right.
        token_ids, req_indices, positions = self._inputs[:, :size]
        batch = Batch(token_ids, req_indices, positions, state.tables, size, (), split_graph=split)
        with ExitStack() as capturing:
            begin()
            hidden = forward(batch)
        self._hidden, *self._aux_hidden_states = map(weak_ref, (hidden, *batch.aux_hidden_states))

    def forward(self, batch: Batch) -> Tensor:
        """Do as the model's `forward`. The results last only until any bucket's next replay."""
        count = len(batch.token_ids)
        self._inputs.copy_(self._blank)
        self._inputs[:, :count] = torch.stack([batch.token_ids, batch.req_indices, batch.positions])
        for graph, function, inputs, output in self._pieces:
            graph.replay()
            result = function(batch, *[each[:count] for each in inputs])
            if output is not None:
                output[:count] = result
        self._last.replay()
        batch.aux_hidden_states += (states[:count] for states in self._aux_hidden_states)
        return batch.select(self._hidden[:count])


class PiecewiseGraphs:
    """Captures a bucket for each size at start-up. A step is padded up to the next size."""

    def __init__(
        self,
        state: RequestState,
        most_tokens: int,
        forward: Callable[[Batch], Tensor],
        groups: list[ProcessGroup],
        progress: Callable[[str], None],
    ) -> None:
        self.most_tokens, self._sizes = most_tokens, piecewise_sizes(most_tokens)
        self._buckets: dict[int, PiecewiseBucket] = {}
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # The largest goes first, and the others fit in the memory that it leaves.
        with torch.cuda.stream(stream):
            for done, size in enumerate(reversed(self._sizes)):
                progress(f"capturing piecewise graphs {done + 1}/{len(self._sizes)}")
                self._buckets[size] = PiecewiseBucket(state, size, forward, memory, groups)
        torch.cuda.current_stream().wait_stream(stream)
        torch.cuda.empty_cache()  # No other stream could reuse what the rehearsals left.

    def forward(self, batch: Batch) -> Tensor:
        size = round_up(len(batch.token_ids), self._sizes)
        return self._buckets[size].forward(batch)
