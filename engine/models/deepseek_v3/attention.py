"""Multi-head latent attention (MLA). The cache holds one row for all heads: `latent`, `k_rope`.

    q_nope, q_rope = q_b_proj(norm(q_a_proj(x)));  latent, k_rope = kv_a_proj(x)
    k_nope, value = kv_b_proj(norm(latent))
    out = o_proj(attention([q_nope, rope(q_rope)], [k_nope, rope(k_rope)], value))

A long run of tokens applies kv_b_proj to the cached rows, as above. For other tokens that would
cost more than it saves, so its key half is absorbed into their queries, and its value half is
applied after attention. Tokens whose rows an indexer chooses share few rows, and always absorb it.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.batch import Batch, Span, upload
from engine.kernels.deepseek_v4.operands import SCORES_BYTES
from engine.kernels.experts.operands import GroupedWeight
from engine.kernels.mla import MLAKernels
from engine.kernels.operands import KVCache, Norm, Rotation
from engine.layers.linear import Linear
from engine.model_loader import WeightLoader
from engine.model_loader.limits import context_limit
from engine.model_loader.sharding import head_shard
from engine.models.deepseek_v3.config import V3Config

# The published code gives the norms inside attention this, whatever rms_norm_eps is.
INNER_EPS = 1e-6
# At V3's widths, expanding a row takes as much arithmetic as 171 tokens then save on it.
LEAST_EXPANDED = 192
LARGEST_IN_ANY_FP8 = torch.finfo(torch.float8_e4m3fnuz).max


class LatentAttention:
    """One layer's attention, with its indexer if it has one."""

    def __init__(self, loader: WeightLoader, config: V3Config, prefix: str, indexes: bool) -> None:
        self._config, self._kernels = config, MLAKernels(loader.setup)
        self._rms_norm = loader.kernels.rms_norm
        hidden, rank, latent = config.hidden_size, config.q_lora_rank, config.kv_lora_rank
        nope, rope, values = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        heads, queries, expanded, attended = (
            head_shard(loader.parallel, config.num_attention_heads, width)
            for width in (1, nope + rope, nope + values, values)
        )
        first = {f"{prefix}.q_a_proj": rank} if rank else {f"{prefix}.q_proj": queries}
        self.qkv_a_proj = Linear(
            loader, {**first, f"{prefix}.kv_a_proj_with_mqa": latent + rope}, hidden
        )
        if rank:
            self.q_norm = loader.norm(f"{prefix}.q_a_layernorm", rank)._replace(eps=INNER_EPS)
            self.q_b_proj = Linear(loader, {f"{prefix}.q_b_proj": queries}, rank)
        self.kv_norm = loader.norm(f"{prefix}.kv_a_layernorm", latent)._replace(eps=INNER_EPS)
        self.o_proj = Linear(loader, {f"{prefix}.o_proj": hidden}, attended)
        self.indexer = Indexer(loader, config, f"{prefix}.indexer") if indexes else None

        # The halves cut across FP8's blocks, so they are held unquantized.
        self._kv_b = loader.zeros(heads.size, nope + values, latent)
        before = loader.weight_bytes
        stored = Linear(loader, {f"{prefix}.kv_b_proj": expanded}, latent, usual_bits=None)
        loader.weight_bytes = before  # It is freed before the pool takes its memory.

        def dequantize() -> None:
            weight = stored.method.weight
            assert isinstance(weight, GroupedWeight)
            matrix = weight.read(0)
            if loader.kv_dtype.itemsize == 1:  # The cache's rows have no scales.
                matrix = matrix * _replace_gain(self.kv_norm)
            self._kv_b.copy_(matrix.view_as(self._kv_b))

        loader.after_load.append(dequantize)
        loader.reserve_activations(
            "attention",
            3 * hidden + 2 * (queries.size + heads.size * latent + attended.size),
            extra_bytes=_buffer_bytes(loader, config) // loader.setup.max_num_batched_tokens,
        )

    def __call__(
        self,
        x: Tensor,
        rotation: Rotation,
        cache: KVCache,
        index_keys: KVCache | None,
        chosen: Tensor | None,
        batch: Batch,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the input of `o_proj`, and the rows chosen: here, or else by an earlier layer."""
        config, kernels = self._config, self._kernels
        queries, kv = self.qkv_a_proj(x).tensor_split([-cache.format.width], dim=1)
        kernels.store_rows(kv, self.kv_norm, rotation, cache, batch)
        if config.q_lora_rank:
            low_rank = self._rms_norm(queries, self.q_norm)
            if self.indexer and index_keys:
                chosen = self.indexer(x, low_rank, rotation, index_keys, batch)
            queries = self.q_b_proj(low_rank)
        queries = queries.contiguous().unflatten(1, (len(self._kv_b), -1))
        kernels.rotate(queries, rotation)
        inputs = [queries] if chosen is None else [queries, chosen]
        return batch.outside_graphs(partial(self._attend, cache), *inputs).flatten(1), chosen

    def _attend(
        self, cache: KVCache, batch: Batch, queries: Tensor, chosen: Tensor | None = None
    ) -> Tensor:
        config, kernels = self._config, self._kernels
        forms = None if config.indexer else batch.derive("mla forms", lambda: _forms(batch))
        if forms is None:
            return self._absorbed(queries, cache, chosen, batch)
        out = queries.new_empty(*queries.shape[:2], config.v_head_dim)
        row_bytes = (self._kv_b.shape[:2].numel() + cache.format.width) * out.itemsize
        scale, rows = config.softmax_scale, SCORES_BYTES // row_bytes
        kernels.expanded_attention(
            queries, self._kv_b, scale, cache, batch, forms.expanded, rows, out
        )
        if len(forms.indices):
            out[forms.indices] = self._absorbed(queries[forms.indices], cache, None, forms.absorbed)
        return out

    def _absorbed(
        self, queries: Tensor, cache: KVCache, chosen: Tensor | None, batch: Batch
    ) -> Tensor:
        nope, scale = self._config.qk_nope_head_dim, self._config.softmax_scale
        latent = _per_head(queries[..., :nope], self._kv_b[:, :nope])
        attended = self._kernels.attention(latent, queries[..., nope:], scale, cache, chosen, batch)
        return _per_head(attended, self._kv_b[:, nope:].mT)


def _replace_gain(norm: Norm) -> Tensor:
    """Give a norm a gain at which its results fit FP8, and return the factors that restore them.

    Without its gain, no channel of a normalized row is larger than the root of their number.
    """
    uniform_gain = 2.0 ** math.floor(math.log2(LARGEST_IN_ANY_FP8 / len(norm.weight) ** 0.5))
    gain = norm.weight.float() / uniform_gain
    norm.weight.fill_(uniform_gain)
    return gain


class _Forms(NamedTuple):
    """Divides a step's tokens between the two forms of attention."""

    expanded: list[Span]
    absorbed: Batch
    indices: Tensor  # These are the places in the step of the absorbed batch's tokens.


def _forms(batch: Batch) -> _Forms | None:
    """Return None if no span is long enough to be expanded."""
    expanded = [span for span in batch.spans if span.length >= LEAST_EXPANDED]
    if not expanded:
        return None
    spans: list[Span] = []
    places: list[int] = []
    for span in batch.spans:
        if span.length < LEAST_EXPANDED:
            spans.append(span._replace(offset=len(places)))
            places += range(span.offset, span.offset + span.length)
    indices = upload(places, batch.positions.device)
    inputs = batch.token_ids[indices], batch.req_indices[indices], batch.positions[indices]
    absorbed = Batch(*inputs, batch.tables, batch.decodes, spans, batch.most_drafts)
    return _Forms(expanded, absorbed, indices)


def _buffer_bytes(loader: WeightLoader, config: V3Config) -> int:
    """Bound the indexer's scores or the expanded rows, and the unpacked copy of an FP8 cache."""
    context = context_limit(loader.setup.config.max_model_len, config.max_position_embeddings)
    unpacked = context * (config.kv_lora_rank + config.qk_rope_head_dim) * loader.dtype.itemsize
    # A pass of expanded rows may be rounded up to a whole tile, which adds a few percent.
    return SCORES_BYTES * 17 // 16 + (unpacked if loader.kv_dtype.itemsize == 1 else 0)


def _per_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply `x` [tokens, heads, inputs] by `matrices` [heads, inputs, outputs]."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2])
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out


class Indexer:
    """Scores a token's rows by `sum(weights * relu(query . key))`, and chooses the highest."""

    def __init__(self, loader: WeightLoader, config: V3Config, prefix: str) -> None:
        assert config.indexer and config.q_lora_rank
        self._kernels, self._top_k = MLAKernels(loader.setup), config.indexer.index_topk
        heads, dim = config.indexer.index_n_heads, config.indexer.index_head_dim
        hidden, rope = config.hidden_size, config.qk_rope_head_dim
        self.wq_b = Linear(loader, {f"{prefix}.wq_b": heads * dim}, config.q_lora_rank)
        self.wk = Linear(loader, {f"{prefix}.wk": dim}, hidden)
        self.k_norm = [loader.tensor(f"{prefix}.k_norm.{part}", dim) for part in ("weight", "bias")]
        weights = {f"{prefix}.weights_proj": heads}
        self.weights_proj = Linear(
            loader, weights, hidden, out_dtype=torch.float32, usual_bits=None
        )
        # Its first channels are the rotated ones, but our kernels rotate neighbours at the end.
        # Putting queries and keys in that order changes no dot product.
        turned = torch.arange(rope)
        turned = turned if config.indexer.interleaved else turned.view(2, -1).T.flatten()
        self._order = torch.cat([torch.arange(rope, dim), turned]).to(loader.device)
        loader.reserve_activations("indexer", 2 * heads * dim, 12 * self._top_k)

    def __call__(
        self, x: Tensor, low_rank: Tensor, rotation: Rotation, cache: KVCache, batch: Batch
    ) -> Tensor:
        kernels, order = self._kernels, self._order
        weight, bias = self.k_norm
        keys = F.layer_norm(self.wk(x), order.shape, weight, bias, INNER_EPS)
        kernels.store_rows(keys.index_select(1, order), None, rotation, cache, batch)
        queries = self.wq_b(low_rank).unflatten(1, (-1, len(order))).index_select(2, order)
        kernels.rotate(queries, rotation)

        def choose(batch: Batch, queries: Tensor, weights: Tensor) -> Tensor:
            return kernels.indexer_topk(queries, weights, cache, 1, self._top_k, batch)

        return batch.outside_graphs(choose, queries, self.weights_proj(x))
