"""The token embedding and the LM head, which tensor parallelism divides by token."""

import torch
from torch import Tensor

from engine.layers.quantization import GemmOptions, UnquantizedMethod
from engine.model_loader import WeightLoader
from engine.model_loader.sharding import vocab_shard
from engine.model_loader.sources import FLOATS


class Vocabulary:
    """Holds the embedding and the LM head together, since they may be one tied table."""

    def __init__(self, loader: WeightLoader, embedding_name: str, lm_head_name: str) -> None:
        config, names = loader.config, [embedding_name, lm_head_name]
        self._size, self._tp_group = config.vocab_size, loader.setup.ranks.tensor
        if config.tie_word_embeddings:  # A tied table may be stored under either name, or both.
            names = [name for name in names if name in loader.source.names] or names[:1]
        rows, padded = vocab_shard(loader.parallel, self._size, config.num_attention_heads)
        tables = [loader.zeros(padded, config.hidden_size) for _ in names]
        for name, table in zip(names, tables, strict=True):
            loader.expect(name, FLOATS, rows, config.hidden_size, write=table[: rows.size].copy_)
        self.embedding = tables[0]
        self.lm_head = UnquantizedMethod(loader.kernels, GemmOptions(), tables[-1])
        if len(tables) == 1 and loader.kernels.uses_onednn:  # oneDNN packs a copy of its own.
            loader.weight_bytes += self.embedding.nbytes
        elif len(tables) == 2 and config.tie_word_embeddings and not loader.kernels.uses_onednn:
            loader.after_load.append(lambda: self._tie_if_equal(loader))
        loader.after_load.append(self.lm_head.after_load)

    def embed(self, token_ids: Tensor) -> Tensor:
        table, group = self.embedding, self._tp_group
        if group is None:
            return table.index_select(0, token_ids)
        rows = token_ids - group.rank * len(table)
        held = rows.clamp(0, len(table) - 1)
        own = table.index_select(0, held).masked_fill_((held != rows)[:, None], 0)
        return group.all_reduce(own)

    def logits(self, hidden: Tensor) -> Tensor:
        own = self.lm_head.apply(hidden)
        if self._tp_group is None:
            return own
        firsts = range(0, self._size, own.shape[1])
        parts = zip(self._tp_group.all_gather(own), firsts, strict=False)
        return torch.cat([part[:, : self._size - first] for part, first in parts], dim=1)

    def _tie_if_equal(self, loader: WeightLoader) -> None:
        """As in transformers, two stored tables that differ are both used."""
        if torch.equal(self.embedding, self.lm_head.weight.values):
            self.embedding = self.lm_head.weight.values
            loader.weight_bytes -= self.embedding.nbytes
