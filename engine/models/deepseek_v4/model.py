"""The forward pass: hyper-connections around compressed attention and experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.deepseek_v4 import V4Kernels
from engine.kernels.deepseek_v4.operands import Compressor, HyperConnection, Memory, Plane
from engine.kernels.experts import ExpertKernels
from engine.kernels.experts.operands import Experts, Matrices
from engine.kernels.operands import Linear, Norm, Rotation
from engine.models import Drafter
from engine.models.deepseek_v4.spec import V4Spec
from engine.models.deepseek_v4.state import State
from engine.models.sharding import embed, whole_logits
from engine.runner.batch import Batch
from hardware.distributed.collectives import ProcessGroup
from protocol.layout import KVCacheGroup


@dataclass(frozen=True, kw_only=True)
class Attention:
    query_and_kv: Matrices  # the low-rank query, then the window's row
    query_norm: Norm
    kv_norm: Norm
    queries: Matrices
    sinks: Tensor
    group_outputs: Matrices
    output: Matrices
    compressors: dict[str, Compressor]  # by the names of the KV groups that they fill
    # The raw rows of each compressor, then the weights of the indexer's heads.
    raw_rows: Matrices | None
    index_queries: Matrices | None


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_connection: HyperConnection
    attention_norm: Norm
    attention: Attention
    experts_connection: HyperConnection
    experts_norm: Norm
    experts: Experts
    shared_gate_up: Matrices
    shared_down: Matrices


@dataclass(frozen=True, kw_only=True)
class DraftingHead:
    token_norm: Norm
    token_projection: Matrices
    stream_norm: Norm
    stream_projection: Matrices
    layer: Layer
    final_connection: HyperConnection
    final_norm: Norm


@dataclass(frozen=True, kw_only=True)
class Parameters:
    embedding: Tensor
    layers: list[Layer]
    final_connection: HyperConnection
    final_norm: Norm
    head: Linear
    drafting_head: DraftingHead | None


@dataclass(kw_only=True)
class DeepseekV4:
    spec: V4Spec
    parameters: Parameters
    state: State
    common_ops: Kernels
    expert_ops: ExpertKernels
    ops: V4Kernels
    group: ProcessGroup | None  # the ranks that hold the other heads, channels and token rows
    window_frequencies: Tensor
    compress_frequencies: Tensor  # for everything in a layer that compresses, its window too
    kv_groups: tuple[KVCacheGroup, ...]
    vocab_size: int
    max_positions: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float]
    fingerprint: dict[str, str]
    weight_bytes: int
    activation_bytes_per_token: int
    drafter: Drafter | None = None

    def forward(self, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        residual = self.residual(batch, pages)
        if self.drafter:
            batch.left_for_head.append(residual)
        residual = batch.select(residual)
        if len(residual) == 0:
            return residual[:, 0]
        parameters = self.parameters
        return self.ops.collapse(residual, parameters.final_connection, parameters.final_norm)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        own = self.common_ops.project(hidden, self.parameters.head)
        return whole_logits(own, self.vocab_size, self.group)

    def assist(self, peer_tokens: Sequence[int]) -> None:
        for layer in self.parameters.layers:
            self.expert_ops.assist(layer.experts, peer_tokens)

    def embed(self, batch: Batch) -> Tensor:
        return embed(self.parameters.embedding, batch.token_ids, self.group)

    def residual(self, batch: Batch, pages: Sequence[Tensor]) -> Tensor:
        """Write the batch's rows, and return [tokens, hc_mult, hidden] after the last layer."""
        residual = self.embed(batch)[:, None].repeat(1, self.spec.hc_mult, 1)
        for layer, planes in zip(self.parameters.layers, self.state.planes(pages), strict=False):
            self.run_layer(residual, layer, planes, batch)
        return residual

    def run_layer(
        self, residual: Tensor, layer: Layer, planes: dict[str, Plane], batch: Batch
    ) -> None:
        ops, product = self.ops, self.expert_ops.product
        x, mixing = ops.collapse(residual, layer.attention_connection, layer.attention_norm)
        ops.expand(
            residual, self._summed(self._attention(x, layer.attention, planes, batch)), mixing
        )

        x, mixing = ops.collapse(residual, layer.experts_connection, layer.experts_norm)
        activated = product(x, layer.shared_gate_up, limit=layer.experts.limit)
        out = product(activated, layer.shared_down)
        self.expert_ops.add_experts(x, layer.experts, batch, add_to=out)
        ops.expand(residual, self._summed(out), mixing)

    def _summed(self, own: Tensor) -> Tensor:
        return self.group.all_reduce(own) if self.group else own

    def _attention(
        self, x: Tensor, attention: Attention, planes: dict[str, Plane], batch: Batch
    ) -> Tensor:
        spec, ops, product = self.spec, self.ops, self.expert_ops.product
        rotation = self._rotation(batch, compressed=bool(attention.compressors))
        low_rank, kv = product(x, attention.query_and_kv).tensor_split([spec.q_lora_rank], dim=1)
        low_rank = self.common_ops.norm(low_rank.contiguous(), attention.query_norm)
        ops.store_window(kv, attention.kv_norm, rotation, planes["window"], batch)
        memory = self._memory(x, low_rank, attention, planes, batch)

        queries = product(low_rank, attention.queries).unflatten(1, (-1, spec.head_dim))
        ops.rotate(queries, rotation, spec.rms_norm_eps)
        attended = ops.attend(queries, attention.sinks, memory, batch)
        # The values were rotated too, since they are the keys.
        ops.rotate(attended, Rotation(rotation.cos, -rotation.sin))
        return product(product(attended.flatten(1), attention.group_outputs), attention.output)

    def _memory(
        self,
        x: Tensor,
        low_rank: Tensor,
        attention: Attention,
        planes: dict[str, Plane],
        batch: Batch,
    ) -> Memory:
        """Run the layer's compressors, and let its indexer choose among the entries."""
        spec, ops, product = self.spec, self.ops, self.expert_ops.product
        memory = Memory(planes["window"], spec.sliding_window)
        if attention.raw_rows is None:
            return memory
        rest = product(x, attention.raw_rows, dtype=torch.float32)
        for name, compressor in attention.compressors.items():
            raw, ratio = planes[f"{name}_raw"], compressor.ratio
            projected, rest = rest.tensor_split([raw.format.width], dim=1)
            rotation = self._rotation(batch, compressed=True, earlier=ratio - 1)
            ops.compress(projected, compressor, rotation, raw, planes[name], batch)
        if attention.index_queries is None:
            return memory._replace(entries=planes["hca"], ratio=ratio)
        queries = product(low_rank, attention.index_queries).unflatten(1, (spec.index_n_heads, -1))
        ops.rotate(queries, self._rotation(batch, compressed=True))
        chosen = ops.choose(queries, rest, planes["indexer"], ratio, spec.index_topk, batch)
        return memory._replace(entries=planes["csa"], ratio=ratio, chosen=chosen)

    def _rotation(self, batch: Batch, compressed: bool, earlier: int = 0) -> Rotation:
        def compute() -> Rotation:
            frequencies = self.compress_frequencies if compressed else self.window_frequencies
            angles = (batch.positions[:, None] - earlier) * frequencies
            return Rotation(angles.cos(), angles.sin())

        return batch.derive(("rotation", compressed, earlier), compute)
