"""Decode steps as captured CUDA graphs.

A graph reads only device buffers that outlive it. A replay repeats every copy that was captured,
so one from a temporary host buffer would read whatever has taken that memory since.
"""

import bisect
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from engine.batch import PADDING, Batch, pack_tokens, staged, upload
from engine.core.scheduler_output import SchedulerOutput
from engine.models.drafter import Drafts
from engine.runner.request_state import RequestState
from engine.spec_decode.proposer import Proposer, pack_runs
from hardware.distributed.collectives import ProcessGroup


def bucket_sizes(largest: int) -> list[int]:
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 64)]
    return [size for size in sizes if size < largest] + [largest]


def round_up(count: int, sizes: list[int]) -> int:
    return sizes[bisect.bisect_left(sizes, count)]


class VerifyGraph(NamedTuple):
    """The graph of `Proposer.verify`, with its input."""

    runs: Tensor
    graph: torch.cuda.CUDAGraph


class DraftGraph(NamedTuple):
    """The graph of `Proposer.draft` for one number of sequences, with its output."""

    graph: torch.cuda.CUDAGraph
    drafts: Drafts | None


class Bucket(NamedTuple):
    """The graphs and buffers for one batch size.

    Sampling has its own graph, which a step that must process its logits can leave out.
    """

    inputs: Tensor
    batch: Batch
    model_graph: torch.cuda.CUDAGraph
    hidden: Tensor
    sampler_graph: torch.cuda.CUDAGraph
    tokens: Tensor
    verify: VerifyGraph | None


class DecodeGraphs:
    """Captures a bucket for each size at start-up. A step is padded up to the next size."""

    def __init__(
        self,
        state: RequestState,
        most_tokens: int,
        forward: Callable[[Batch], Tensor],
        sample: Callable[[Tensor, Batch], Tensor],
        proposer: Proposer | None,
        groups: list[ProcessGroup],
        progress: Callable[[str], None],
        aux_stream: torch.cuda.Stream | None,
    ) -> None:
        self._state = state
        self._sizes = bucket_sizes(most_tokens)
        self._buckets: dict[int, Bucket] = {}
        memory = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()

        def capture(graph: torch.cuda.CUDAGraph) -> torch.cuda.graph:
            return torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local")

        # The largest goes first, and the others fit in the memory that it leaves.
        for done, size in enumerate(reversed(self._sizes)):
            progress(f"capturing graphs {done + 1}/{len(self._sizes)}")
            inputs = self._padded(SchedulerOutput(), size).to(state.settings.device)
            runs = upload(
                pack_runs(SchedulerOutput(), min(size, state.padding_index)), inputs.device
            )
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # Compiling and library set-up cannot be captured.
                batch = replace(state.batch(inputs, size, size, ()), aux_stream=aux_stream)
                tokens = sample(forward(batch), batch)
                if proposer:
                    proposer.verify(batch, tokens, tokens, runs)
            for group in groups:
                group.wait_for_pending()
            model_graph, sampler_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
            with capture(model_graph):
                batch = replace(state.batch(inputs, size, size, ()), aux_stream=aux_stream)
                hidden = forward(batch)
            with capture(sampler_graph):
                tokens = sample(hidden, batch)
            verify = None
            if proposer:
                verify = VerifyGraph(runs, torch.cuda.CUDAGraph())
                with capture(verify.graph):
                    proposer.verify(batch, tokens, tokens, runs)
            self._buckets[size] = Bucket(
                inputs, batch, model_graph, hidden, sampler_graph, tokens, verify
            )

        # These are captured last, so that their temporaries cannot overlap a bucket's results.
        # Every anchor is padding by now.
        self._run_counts = bucket_sizes(state.padding_index)
        self._draft_graphs: dict[int, DraftGraph] = {}
        if not (proposer and proposer.can_draft):
            return
        for done, count in enumerate(reversed(self._run_counts)):
            progress(f"capturing the drafter's graphs {done + 1}/{len(self._run_counts)}")
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                proposer.draft(count)
            for group in groups:
                group.wait_for_pending()
            with capture(graph := torch.cuda.CUDAGraph()):
                self._draft_graphs[count] = DraftGraph(graph, proposer.draft(count))

    def load(self, plan: SchedulerOutput) -> Bucket:
        """Fill a bucket's inputs. Its results last only until another bucket is replayed."""
        # Data-parallel ranks exchange buffers of one shape, so all take the fullest one's bucket.
        tokens = max((load.tokens for load in plan.loads), default=plan.decodes)
        size = round_up(tokens, self._sizes)
        bucket = self._buckets[size]
        bucket.inputs.copy_(self._padded(plan, size), non_blocking=True)
        return bucket

    def run_verify(self, bucket: Bucket, plan: SchedulerOutput) -> None:
        """Check the drafts against the tokens that the bucket has sampled."""
        assert bucket.verify is not None
        runs, graph = bucket.verify
        runs.copy_(staged(pack_runs(plan, runs.shape[1]), runs.device), non_blocking=True)
        graph.replay()

    def run_drafter(self, plan: SchedulerOutput) -> Drafts | None:
        """Draft again, if any data-parallel rank wants to."""
        most = max(load.drafting_sequences for load in plan.loads or [plan.load])
        if not (most and self._draft_graphs):
            return None
        # A step has no more sequences than tokens, so it reads only anchors that were just written.
        graph, drafts = self._draft_graphs[round_up(most, self._run_counts)]
        graph.replay()
        return drafts if plan.run_drafter else None

    def _padded(self, plan: SchedulerOutput, size: int) -> Tensor:
        spare = size - plan.decodes
        packed = pack_tokens(
            plan.token_ids + [0] * spare,
            plan.req_indices + [self._state.padding_index] * spare,
            plan.starts + [PADDING] * spare,
        )
        return staged(packed, self._state.settings.device)
