"""Executes the scheduler's plans in tensors, without ever waiting for the device."""

import gc
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.batch import Batch, Span, pack_tokens, upload
from engine.core.scheduler_output import SchedulerOutput
from engine.kernels import Kernels
from engine.models import Model
from engine.runner.cuda_graphs import Bucket, DecodeGraphs
from engine.runner.launched_step import LaunchedStep
from engine.runner.memory import plan_pool
from engine.runner.piecewise_graphs import MOST_TOKENS, PiecewiseGraphs
from engine.runner.request_state import RequestState
from engine.spec_decode.proposer import Proposer, following_tokens, pack_runs
from hardware.memory import MetaPool, Pool, allocate_pool
from hardware.platform import ResolvedConfig
from protocol.layout import prefix_block, prefix_rule
from protocol.status import STORES_ONLY, ModelInfo

log = logging.getLogger(__name__)

ReportStage = Callable[[str], None]
TensorHook = Callable[[Tensor], None]


def silent(stage: str) -> None:
    pass


def _drafts_label(model: Model) -> str:
    """Say in a worker's status how it drafts."""
    if model.drafter is None:
        return "ngram"
    if not model.drafter.tokens_per_anchor:
        return STORES_ONLY
    return "head" if model.drafter.method == "mtp" else model.drafter.method


class ModelRunner:
    """Owns a rank's model, KV pool and CUDA graphs, and runs each step on them.

    Build it on the thread that will launch steps, since torch keeps the current device and cuDNN's
    plans for each thread.
    """

    def __init__(self, model: Model, setup: ResolvedConfig, progress: ReportStage = silent) -> None:
        gpu = setup.platform.gpu
        self.device = torch.device(setup.platform.device)
        self.device_name = setup.platform.name
        # A GPU computes one step while the host prepares the next.
        self.max_steps_in_flight = 1 if gpu is None else 2
        self.max_num_seqs = setup.max_num_seqs
        self.max_num_batched_tokens = setup.max_num_batched_tokens
        self.kernels = setup.kernels | {"graphs": "on" if setup.graphs else "off"}
        self.speculative_tokens = setup.speculative_tokens
        self.has_drafter = model.drafter is not None
        self.draft_rows_ahead = model.drafter.rows_ahead if model.drafter else 0
        if self.speculative_tokens:
            self.kernels["drafts"] = _drafts_label(model)
        self.ranks = setup.ranks
        for group in self.ranks.groups:
            self.kernels["collectives"] = group.backend
        self.fingerprint = model.fingerprint
        self.layout, max_model_len = plan_pool(model, setup)
        self.info = ModelInfo(
            max_model_len=max_model_len,
            vocab_size=model.vocab_size,
            eos_token_ids=model.eos_token_ids,
            sampling_defaults=model.sampling_defaults,
            prefix_block=prefix_block(model.kv_groups),
            prefix_rule=prefix_rule(model.kv_groups),
        )
        progress("allocating the KV cache")
        in_torch = [operation for operation, choice in setup.kernels.items() if choice == "torch"]
        self.pool: Pool
        if setup.platform.on_meta:
            self.pool = MetaPool(self.layout.nbytes)
        else:
            self.pool = allocate_pool(self.layout.nbytes, gpu, in_torch)
        self._pages = [self._group_pages(index) for index in range(len(model.kv_groups))]
        self._model = model
        self._ops = Kernels(setup)
        self._state = RequestState(
            model.kv_groups, self.max_num_seqs, max_model_len, self.device, self.speculative_tokens
        )
        self._no_tokens = torch.empty(0, dtype=torch.int32, device=self.device)
        self._proposer: Proposer | None = None
        if self.speculative_tokens:
            self._proposer = Proposer(
                model.drafter, setup, self._state, self._pages, self._sample_tokens
            )
        self._graphs: DecodeGraphs | None = None
        self._piecewise: PiecewiseGraphs | None = None
        if setup.graphs:
            gc.collect()  # Freeing an earlier runner's pool during a capture would break it.
            # The priority asks the card to start its small kernels before the routed experts'.
            aux_stream = (
                torch.cuda.Stream(priority=-1) if setup.kernels["aux_stream"] == "on" else None
            )
            with torch.no_grad():
                self._graphs = DecodeGraphs(
                    self._state,
                    setup.max_samples,
                    self._forward,
                    self._sample,
                    self._proposer,
                    self.ranks.groups,
                    progress,
                    aux_stream,
                )
                most = min(MOST_TOKENS, self.max_num_batched_tokens, max_model_len)
                self._piecewise = PiecewiseGraphs(
                    self._state, most, self._forward, self.ranks.groups, progress
                )
        if gpu is not None:
            self._warm_up(progress)
        if setup.tiles.tuned and not setup.platform.on_meta:
            self.kernels["tiles"] = "tuned"
            message = "%s has tuned tiles for %d of this worker's %d kinds of launch"
            log.info(message, setup.config.tuned_tiles, *setup.tiles.coverage())
        self.ranks.exchange(b"")  # No rank may be ready before all of them are.

    def close(self) -> None:
        """Leave the other ranks. NCCL would wait for the graphs that use it, so they go first."""
        self._graphs = self._piecewise = None
        self.ranks.close()

    @torch.no_grad()
    def launch(
        self,
        plan: SchedulerOutput,
        process_logits: TensorHook | None = None,
        inspect_hidden: TensorHook | None = None,
        defer_sampling: bool = False,
    ) -> LaunchedStep:
        """Queue one step. With `defer_sampling`, only its model is queued until `step.sample()`.

        `inspect_hidden` is given the final hidden states of all its tokens. `process_logits` may
        change the float32 logits of its sampled entries in place.
        """
        step = LaunchedStep(self.device, timed=self._proposer is not None)
        self._state.update(plan)
        for kv_group, source, target in plan.copies:
            self._pages[kv_group][target].copy_(self._pages[kv_group][source])

        def resolve_drafts(packed: Tensor) -> None:
            if self._proposer and plan.decodes:
                self._state.resolve(packed[:, : plan.decodes])
                if defer_sampling:
                    step.report_inputs(packed[0, : plan.decodes])

        only_decodes = all(load.only_decodes for load in plan.loads)
        only_decodes &= plan.decodes == len(plan.req_indices)
        if self._graphs and only_decodes and (plan.decodes or plan.loads):
            bucket = self._graphs.load(plan)
            resolve_drafts(bucket.inputs)
            bucket.model_graph.replay()
            if inspect_hidden is not None:
                inspect_hidden(bucket.hidden[: plan.decodes])
            sample = partial(self._sample_replayed, step, plan, bucket, process_logits)
        elif plan.req_indices:
            batch, hidden = self._run_eagerly(plan, resolve_drafts, inspect_hidden)
            sample = partial(self._sample_eagerly, step, plan, batch, hidden, process_logits)
        else:
            sample = partial(self._run_without_tokens, step, plan)
        if defer_sampling:
            step.defer(sample)
        else:
            sample()
        return step

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """Run the LM head on hidden states that `inspect_hidden` was given, in float32."""
        return self._model.logits(hidden.contiguous()).float()

    @torch.no_grad()
    def _sample_replayed(
        self,
        step: LaunchedStep,
        plan: SchedulerOutput,
        bucket: Bucket,
        process_logits: TensorHook | None,
    ) -> None:
        assert self._graphs
        tokens = bucket.tokens[: plan.decodes]
        if process_logits is None:
            bucket.sampler_graph.replay()
        else:
            bucket.tokens.zero_()  # A drafter may embed the padding's tokens too.
            tokens.copy_(self._sample(bucket.hidden[: plan.decodes], bucket.batch, process_logits))
        if self._proposer is None:
            step.report(tokens)
            return
        self._graphs.run_verify(bucket, plan)
        step.mark_time()
        step.report(tokens, self._proposer.accepted, self._graphs.run_drafter(plan))

    def _run_eagerly(
        self, plan: SchedulerOutput, resolve_drafts: TensorHook, inspect_hidden: TensorHook | None
    ) -> tuple[Batch, Tensor]:
        """Return the batch, and the hidden states of its sampled entries."""
        count = len(plan.token_ids)
        offsets = list(itertools.accumulate(plan.counts[:-1], initial=0))
        spans = list(map(Span, plan.req_indices, plan.starts, plan.counts, offsets))
        positions = np.arange(count) + np.repeat(np.subtract(plan.starts, offsets), plan.counts)
        req_indices = np.repeat(plan.req_indices, plan.counts)
        packed = upload(pack_tokens(plan.token_ids, req_indices, positions), self.device)
        resolve_drafts(packed)
        whole = self._state.batch(packed, count, plan.decodes, spans)
        whole.peer_tokens = [load.tokens for load in plan.loads]
        batch = whole.with_logits_for([spans[entry] for entry in plan.sampled])
        graphs = self._piecewise
        forward = graphs.forward if graphs and count <= graphs.most_tokens else self._forward
        if inspect_hidden is None:
            return batch, forward(batch)
        inspect_hidden(hidden := forward(whole))
        return batch, batch.select(hidden)

    @torch.no_grad()
    def _sample_eagerly(
        self,
        step: LaunchedStep,
        plan: SchedulerOutput,
        batch: Batch,
        hidden: Tensor,
        process_logits: TensorHook | None,
    ) -> None:
        tokens = self._no_tokens
        if plan.sampled:
            tokens = self._sample(hidden, batch.narrowed(), process_logits)
        if self._proposer is None:
            step.report(tokens)
            return
        runs = upload(pack_runs(plan), self.device)
        self._proposer.verify(batch, upload(following_tokens(plan), self.device), tokens, runs)
        step.mark_time()
        peer_runs = [load.drafting_sequences for load in plan.loads]
        drafts = self._proposer.draft(plan.load.drafting_sequences, peer_runs)
        step.report(tokens, self._proposer.accepted, drafts)

    def _run_without_tokens(self, step: LaunchedStep, plan: SchedulerOutput) -> None:
        """Lend this rank's experts to the other data-parallel ranks, if there are any."""
        if peer_tokens := [load.tokens for load in plan.loads]:
            self._model.dummy_forward(peer_tokens)
            if self._proposer:
                peer_runs = [load.drafting_sequences for load in plan.loads]
                self._proposer.dummy_run(peer_tokens, peer_runs)
        step.report(self._no_tokens)

    def _forward(self, batch: Batch) -> Tensor:
        return self._model.forward(batch, self._pages)

    def _sample(
        self, hidden: Tensor, batch: Batch, process_logits: TensorHook | None = None
    ) -> Tensor:
        logits = self._model.logits(hidden)
        if process_logits is not None:
            logits = logits.float()
            process_logits(logits)
        req_indices, positions = batch.req_indices[: len(hidden)], batch.positions[: len(hidden)]
        tokens = self._sample_tokens(logits, req_indices, positions)
        self._state.last_tokens.index_copy_(0, req_indices.long(), tokens)
        return tokens

    def _sample_tokens(self, logits: Tensor, req_indices: Tensor, positions: Tensor) -> Tensor:
        """Sample on the first tensor-parallel rank alone, so that all get the same tokens."""
        group = self.ranks.tensor
        if group and group.rank:
            return group.broadcast(req_indices.new_empty(len(logits)))
        tokens = self._ops.sample(logits, self._state.settings, req_indices, positions)
        return group.broadcast(tokens) if group else tokens

    def _group_pages(self, index: int) -> Tensor:
        pages, page_bytes = self.layout.pages[index], self.layout.kv_groups[index].page_bytes
        start = self.layout.offset(index)
        return self.pool.tensor[start : start + pages * page_bytes].view(pages, page_bytes)

    def _warm_up(self, progress: ReportStage) -> None:
        """Compile every variant of every kernel. All page tables still point at page 0."""
        budget, seqs = self.max_num_batched_tokens, self.max_num_seqs
        longest = min(budget, self.info.max_model_len)

        def prompts(tokens: int) -> list[int]:
            return [min(longest, left) for left in range(tokens, 0, -longest)][:seqs]

        def score(hidden: Tensor) -> None:  # A step with drafts has this many logits too.
            self.logits(hidden[: seqs * (1 + self.speculative_tokens)])

        powers = [1 << bit for bit in range(10)]
        # On AMD, a kernel has a variant for each set of its tensors that are over 2 GiB.
        halves = [budget >> bit for bit in range(max(1, budget.bit_length() - 9))]
        shapes = [prompts(size) for size in (*halves, *powers)]
        # Drafts make a step decode more tokens than it has sequences.
        most = min(seqs * (1 + self.speculative_tokens), budget)
        decodes = {min(1 << bit, most) for bit in range(most.bit_length() + 1)}
        shapes += [[1] * count for count in sorted({*decodes, min(seqs, budget)})]
        for number, counts in enumerate(shapes, 1):
            progress(f"warming up {number}/{len(shapes)}")  # Each may compile for a long time.
            if sum(counts) > budget:
                continue
            entries = list(range(len(counts)))
            req_indices = [entry // math.ceil(len(entries) / seqs) for entry in entries]
            plan = SchedulerOutput(
                req_indices, [0] * len(counts), counts, [0] * sum(counts), sampled=entries
            )
            if len(counts) <= seqs:
                self.launch(plan)
            if len(counts) < sum(counts):  # Prompt logprobs need every token's last hidden state.
                self.launch(plan, inspect_hidden=score)
            if counts[0] == 1:
                plan.decodes = len(entries)
                self.launch(plan, process_logits=lambda logits: None)
        if peers := self.ranks.data:  # The experts have a tile for fewer tokens than ranks.
            plans = [SchedulerOutput([0], [0], [1], [0], sampled=[0])]
            plans += [SchedulerOutput()] * (peers.size - 1)
            self.launch(replace(plans[peers.rank], loads=[plan.load for plan in plans]))
        chunks = {
            (start, min(length, budget, self.info.max_model_len - start))
            for start, length in self._ops.planned_chunks
        }
        for number, (start, length) in enumerate(sorted(chunks), 1):
            if length > 0:
                progress(f"warming up long contexts {number}/{len(chunks)}")
                self.launch(SchedulerOutput([0], [start], [length], [0] * length, sampled=[0]))
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
