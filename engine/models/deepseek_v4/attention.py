"""DeepSeek-V4's attention: one shared KV head, over a sliding window and compressed entries.

c = norm(wq_a(x));  q = rope(norm(wq_b(c)));  kv = rope(norm(wkv(x)))
out = wo_b(wo_a(inverse_rope(attention(q, window + entries, sinks))))
"""

import torch
from torch import Tensor

from engine.batch import Batch
from engine.kernels.deepseek_v4 import V4Kernels
from engine.kernels.deepseek_v4.operands import SCORES_BYTES, AttentionKV, Compressor
from engine.kernels.operands import KVCache, Rotation
from engine.layers.kv_layout import LayerCaches
from engine.layers.linear import Linear
from engine.layers.rotary import RotaryEmbedding
from engine.model_loader import WeightLoader
from engine.model_loader.sharding import Shard, head_shard
from engine.models.deepseek_v4.config import CSA, HCA, V4Config


class V4Attention:
    """Every `ratio` tokens are compressed into one entry, or none if `ratio` is 0.

    In heavily compressed attention (HCA) a query sees every entry. In compressed sparse attention
    (CSA) it sees those that the indexer ranks highest.
    """

    def __init__(
        self,
        loader: WeightLoader,
        config: V4Config,
        prefix: str,
        ratio: int,
        rotary: RotaryEmbedding,
    ) -> None:
        self._config, self._ratio, self._rotary = config, ratio, rotary
        self._rms_norm, self._kernels = loader.kernels.rms_norm, V4Kernels(loader.setup)
        hidden, dim, rank = config.hidden_size, config.head_dim, config.q_lora_rank
        queries = head_shard(loader.parallel, config.num_attention_heads, dim)
        heads = head_shard(loader.parallel, config.num_attention_heads, 1)
        self.wq_a_kv = Linear(loader, {f"{prefix}.wq_a": rank, f"{prefix}.wkv": dim}, hidden)
        self.q_norm = loader.norm(f"{prefix}.q_norm", rank)
        self.kv_norm = loader.norm(f"{prefix}.kv_norm", dim)
        self.wq_b = Linear(loader, {f"{prefix}.wq_b": queries}, rank)
        self.sinks = loader.tensor(f"{prefix}.attn_sink", heads, dtype=torch.float32)

        # wo_a has a matrix for each group of heads. Ranks that share a group each have some of its
        # inputs, and their results add up.
        low_rank = head_shard(loader.parallel, config.o_groups, config.o_lora_rank)
        width, groups = queries.total // config.o_groups, low_rank.size // config.o_lora_rank
        first = queries.start % width
        in_group = Shard(width, first, min(first + queries.size, width), dim)
        # It is also the one FP8 matrix whose inputs DeepSeek's reference does not round.
        wo_a = {f"{prefix}.wo_a": low_rank}
        self.wo_a = Linear(loader, wo_a, in_group, groups=groups, weight_only=True)
        self.wo_b = Linear(loader, {f"{prefix}.wo_b": hidden}, low_rank)

        # Each compressor is listed under the name of the KV group that it fills.
        self.compressors: dict[str, Compressor] = {}
        raw: dict[str, int] = {}

        def add_compressor(kv_group: str, name: str, width: int, gates: int) -> None:
            bias = loader.tensor(f"{name}.ape", ratio, gates, dtype=torch.float32)
            self.compressors[kv_group] = Compressor(bias, loader.norm(f"{name}.norm", width))
            raw.update({f"{name}.wkv": gates, f"{name}.wgate": gates})

        index_heads, index_dim = config.index_n_heads, config.index_head_dim
        if ratio == HCA:
            add_compressor("hca", f"{prefix}.compressor", dim, dim)
        elif ratio == CSA:
            add_compressor("csa", f"{prefix}.compressor", dim, 2 * dim)
            add_compressor("indexer", f"{prefix}.indexer.compressor", index_dim, 2 * index_dim)
            raw[f"{prefix}.indexer.weights_proj"] = index_heads
            index_queries = {f"{prefix}.indexer.wq_b": index_heads * index_dim}
            self.index_wq_b = Linear(loader, index_queries, rank)
        if raw:  # One GEMM gives each compressor's raw rows, and then the indexer's head weights.
            self.raw_proj = Linear(loader, raw, hidden, out_dtype=torch.float32, usual_bits=None)

        words = 4 * (dim + index_dim) + config.index_topk
        # The aux stream has memory of its own, so attention's scores cannot reuse the indexer's.
        scores_bytes = SCORES_BYTES * (3 if loader.setup.kernels["aux_stream"] == "on" else 2) // 2
        loader.reserve_activations(
            "attention",
            2 * queries.size + low_rank.total + index_heads * index_dim,
            extra_bytes=4 * words + scores_bytes // loader.setup.max_num_batched_tokens,
        )

    def __call__(self, x: Tensor, caches: LayerCaches, batch: Batch) -> Tensor:
        queries, kv, visible = self._project(x, caches, batch)
        return self.wo_b(self.wo_a(self._attend(queries, kv, visible, batch).flatten(1)))

    def _project(
        self, x: Tensor, caches: LayerCaches, batch: Batch
    ) -> tuple[Tensor, Tensor, AttentionKV]:
        """Return the queries, the tokens' own KV rows, and what the queries attend to."""
        config, ratio, visible = self._config, self._ratio, AttentionKV(caches["window"])
        if ratio:
            with batch.on_aux_stream():
                index_weights = self._compress(x, caches, batch)
        low_rank, kv = self.wq_a_kv(x).tensor_split([config.q_lora_rank], dim=1)
        low_rank = self._rms_norm(low_rank, self.q_norm)
        if ratio == HCA:
            visible = AttentionKV(caches["window"], caches["hca"], ratio)
        elif ratio == CSA:
            with batch.on_aux_stream():
                chosen = self._index(low_rank, index_weights, caches["indexer"], batch)
            visible = AttentionKV(caches["window"], caches["csa"], ratio, chosen)
        queries = self.wq_b(low_rank).unflatten(1, (-1, config.head_dim))
        batch.join_aux_stream()
        return queries, kv, visible

    def _attend(self, queries: Tensor, kv: Tensor, visible: AttentionKV, batch: Batch) -> Tensor:
        kernels, rotation = self._kernels, self._rotary.cached(batch)
        kernels.rotate_and_store(queries, kv, self.kv_norm, rotation, visible.window, batch)
        window, entries, ratio, chosen = visible

        def attend(batch: Batch, queries: Tensor, cos: Tensor, sin: Tensor, *top: Tensor) -> Tensor:
            kv = AttentionKV(window, entries, ratio, *top)
            return kernels.sparse_attention(queries, self.sinks, Rotation(cos, sin), kv, batch)

        return batch.outside_graphs(
            attend, queries, *rotation, *([] if chosen is None else [chosen])
        )

    def _compress(self, x: Tensor, caches: LayerCaches, batch: Batch) -> Tensor:
        """Run the layer's compressors, and return the weights of its indexer's heads."""
        rest = self.raw_proj(x)
        # An entry takes the position of its first token.
        rotation = self._rotary.cached(batch, earlier=self._ratio - 1)
        for name, compressor in self.compressors.items():
            raw = caches[f"{name}_raw"]
            rows, rest = rest.tensor_split([raw.format.width], dim=1)
            self._kernels.compress(rows, compressor, rotation, raw, caches[name], batch)
        return rest

    def _index(self, low_rank: Tensor, weights: Tensor, keys: KVCache, batch: Batch) -> Tensor:
        """Return the entries that the indexer ranks highest for each token."""
        config, kernels = self._config, self._kernels
        queries = self.index_wq_b(low_rank).unflatten(1, (config.index_n_heads, -1))
        kernels.rotate(queries, self._rotary.cached(batch))

        def choose(batch: Batch, queries: Tensor, weights: Tensor) -> Tensor:
            return kernels.indexer_topk(queries, weights, keys, CSA, config.index_topk, batch)

        return batch.outside_graphs(choose, queries, weights)
