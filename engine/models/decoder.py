"""Llama, Mistral, Qwen2 and Qwen3: one decoder, with optional biases, windows and experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels import Kernels
from engine.kernels.experts import ExpertKernels
from engine.kernels.experts.operands import Experts
from engine.kernels.operands import KVCache, Linear, Norm, Rotation
from engine.models import Drafter
from engine.models.sharding import embed, whole_logits
from engine.models.spec import ModelSpec
from engine.runner.batch import Batch
from hardware.distributed.collectives import ProcessGroup
from protocol.layout import KVCacheGroup


@dataclass(frozen=True, kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    head_norms: tuple[Norm, Norm] | None  # of queries and of keys
    output: Linear
    mlp_norm: Norm
    mlp: tuple[Linear, Linear] | Experts  # the gate and up projections, then down


def kv_streams(
    spec: ModelSpec, block_size: int, dtype: torch.dtype, tp: int
) -> tuple[KVCacheGroup, ...]:
    """One KV group for the layers that see everything, and one for those with a window."""
    return tuple(
        KVCacheGroup(
            name="kv" if window is None else "window_kv",
            heads=max(1, spec.num_key_value_heads // tp),
            all_heads=spec.num_key_value_heads,
            layers=spec.windows.count(window),
            parts=2,
            row_bytes=spec.head_dim * dtype.itemsize,
            rows_per_page=block_size,
            keep_tokens=None if window is None else window - 1,
        )
        for window in dict.fromkeys(spec.windows)
    )


@dataclass(kw_only=True)
class Decoder:
    spec: ModelSpec
    ops: Kernels
    expert_ops: ExpertKernels
    group: ProcessGroup | None  # the ranks that hold the other heads, channels and token rows
    embedding: Tensor
    layers: list[Layer]
    final_norm: Norm
    head: Linear
    frequencies: Tensor
    amplitude: float
    kv_dtype: torch.dtype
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
        ops = self.ops
        hidden = embed(self.embedding, batch.token_ids, self.group)
        rotation = self._rotation(batch.positions)
        for layer, cache in zip(self.layers, self._caches(pages), strict=True):
            qkv = ops.project(hidden, layer.qkv, norm=layer.attention_norm)
            qkv = qkv.view(len(hidden), -1, self.spec.head_dim)
            ops.rotate_and_store(qkv, layer.head_norms, rotation, cache, batch)
            # Data-parallel peers expect all of this rank's tokens at the last experts too.
            if layer is self.layers[-1] and not batch.peer_tokens:
                # No later layer reads the other tokens, so their work ends with their KV.
                hidden, qkv, batch = batch.select(hidden), batch.select(qkv), batch.narrowed()
                if len(hidden) == 0:
                    if self.group:  # the leader's step must not end while a follower writes pages
                        self.group.all_reduce(hidden.new_zeros(1))
                    return hidden
            attended = ops.attend(qkv, cache, batch)
            self._add_projection(attended.flatten(1), layer.output, hidden)
            if isinstance(layer.mlp, Experts):
                self._add_experts(ops.norm(hidden, layer.mlp_norm), layer.mlp, batch, hidden)
            else:
                gate_up, down = layer.mlp
                activated = ops.project(hidden, gate_up, norm=layer.mlp_norm, gated=True)
                self._add_projection(activated, down, hidden)
        return batch.select(ops.norm(hidden, self.final_norm))

    def logits(self, hidden: Tensor) -> Tensor:
        return whole_logits(self.ops.project(hidden, self.head), self.vocab_size, self.group)

    def assist(self, peer_tokens: Sequence[int]) -> None:
        for layer in self.layers:
            if isinstance(layer.mlp, Experts):
                self.expert_ops.assist(layer.mlp, peer_tokens)

    def _add_projection(self, x: Tensor, linear: Linear, hidden: Tensor) -> None:
        if self.group is None:
            self.ops.project(x, linear, add_to=hidden)
        else:
            hidden += self.group.all_reduce(self.ops.project(x, linear))

    def _add_experts(self, x: Tensor, experts: Experts, batch: Batch, hidden: Tensor) -> None:
        if self.group is None:
            self.expert_ops.add_experts(x, experts, batch, add_to=hidden)
        else:
            self.expert_ops.add_experts(x, experts, batch, add_to=(own := torch.zeros_like(x)))
            hidden += self.group.all_reduce(own)

    def _rotation(self, positions: Tensor) -> Rotation:
        angles = positions[:, None] * self.frequencies
        if self.amplitude == 1:
            return Rotation(angles.cos(), angles.sin())
        return Rotation(angles.cos() * self.amplitude, angles.sin() * self.amplitude)

    def _caches(self, pages: Sequence[Tensor]) -> list[KVCache]:
        windows = self.spec.windows
        typed = [
            raw.view(self.kv_dtype).unflatten(1, (s.heads, s.layers, s.parts, s.rows_per_page, -1))
            for raw, s in zip(pages, self.kv_groups, strict=True)
        ]
        stream_of = {window: kv_group for kv_group, window in enumerate(dict.fromkeys(windows))}
        return [
            KVCache(typed[stream_of[window]], stream_of[window], windows[:i].count(window), window)
            for i, window in enumerate(windows)
        ]
