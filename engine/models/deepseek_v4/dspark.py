"""DSpark, which drafts for DeepSeek-V4 from Flash-0731 and Pro-0813 on.

For every token, each of its stages stores a window row that comes from the model's last layers:

    context = main_norm(main_proj(the target layers' mean streams))
    row = rope(kv_norm(wkv(context)))

To draft, it runs a block of the sampled token and noise through all stages at once. A Markov head
then makes each draft depend on the one before:

    x = hc_head(stages([token, noise, noise, ...]))
    logits[i] = lm_head(norm(x[i])) + markov_w2(markov_w1[draft[i - 1]])
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from engine.batch import PADDING, Batch
from engine.kernels.deepseek_v4 import V4Kernels
from engine.kernels.deepseek_v4.operands import AttentionKV
from engine.kernels.operands import KVCache
from engine.layers.embedding import Vocabulary
from engine.layers.kv_layout import KVLayout
from engine.layers.linear import Linear
from engine.layers.rotary import RotaryEmbedding
from engine.model_loader import WeightLoader
from engine.models.deepseek_v4.attention import V4Attention
from engine.models.deepseek_v4.config import V4Config
from engine.models.deepseek_v4.kv_layout import DRAFTER_WINDOW, kv_format
from engine.models.deepseek_v4.layer import V4Layer, hyper_connection
from engine.models.deepseek_v4.residual import Residual
from engine.models.drafter import Anchors, Drafts, Sampler
from protocol.config import SpeculativeMethod


class DSpark:
    """A `Drafter`. Storing takes only a few small matrices, and a prefill worker loads no more."""

    method: SpeculativeMethod = "dspark"
    rows_ahead = 0

    def __init__(
        self,
        loader: WeightLoader,
        config: V4Config,
        vocabulary: Vocabulary,
        kv_layout: KVLayout,
        rotary: RotaryEmbedding,
        stages: int,
    ) -> None:
        self._vocabulary, self._kv_layout, self._rotary = vocabulary, kv_layout, rotary
        self._tp_group = loader.setup.ranks.tensor
        self._kernels, hidden, dim = V4Kernels(loader.setup), config.hidden_size, config.head_dim
        prefixes = [f"mtp.{stage}" for stage in range(stages)]
        inputs = len(config.dspark_target_layer_ids) * hidden
        self.main_proj = Linear(loader, {"mtp.0.main_proj": hidden}, inputs)
        self.main_norm = loader.norm("mtp.0.main_norm", hidden)
        self.wkv = Linear(loader, {f"{prefix}.attn.wkv": dim for prefix in prefixes}, hidden)
        self.kv_norms = [loader.norm(f"{prefix}.attn.kv_norm", dim) for prefix in prefixes]
        loader.reserve_activations("drafter", 2 * (inputs + hidden) + stages * dim)
        self.block = loader.decode_only(lambda own: BlockDrafter(own, config, prefixes, rotary))
        self.tokens_per_anchor = config.dspark_block_size if self.block else 0

    def store(
        self, batch: Batch, following: Tensor, anchors: Tensor, pages: Sequence[Tensor]
    ) -> None:
        context = self.main_proj(torch.cat(batch.aux_hidden_states, dim=1))
        rows = self.wkv(context, self.main_norm).chunk(len(self.kv_norms), dim=1)
        rotation = self._rotary.cached(batch)
        for kv, norm, window in zip(rows, self.kv_norms, self._windows(pages), strict=True):
            self._kernels.rotate_and_store(None, kv, norm, rotation, window, batch)
        if self._tp_group:  # The leader's step must outlast its followers' KV writes.
            self._tp_group.all_reduce(context.new_zeros(1))

    def draft(
        self,
        anchors: Anchors,
        tables: Sequence[Tensor],
        pages: Sequence[Tensor],
        sample: Sampler,
        peer_anchors: Sequence[int],
    ) -> Drafts:
        assert self.block
        batch = self.block.batch(anchors, tables, peer_anchors)
        x = self.block.hidden_states(self._vocabulary, batch, self._windows(pages))
        return self.block.sample(self._vocabulary, x, anchors, sample)

    def dummy_store(self, peer_tokens: Sequence[int]) -> None:
        """Storing uses no experts."""

    def dummy_draft(self, peer_anchors: Sequence[int]) -> None:
        assert self.block
        for stage in self.block.stages:
            stage.moe.dummy_forward([count * self.tokens_per_anchor for count in peer_anchors])

    def _windows(self, pages: Sequence[Tensor]) -> list[KVCache]:
        views = self._kv_layout.views(pages)
        return [caches[DRAFTER_WINDOW] for caches in views if DRAFTER_WINDOW in caches]


class BlockDrafter:
    """The stages and the heads, which turn each anchor into a block of drafts."""

    def __init__(
        self, loader: WeightLoader, config: V4Config, prefixes: list[str], rotary: RotaryEmbedding
    ) -> None:
        self._config, self._count = config, loader.setup.speculative_tokens
        self._rms_norm, self._kernels = loader.kernels.rms_norm, V4Kernels(loader.setup)
        hidden, vocab, rank = config.hidden_size, config.vocab_size, config.dspark_markov_rank
        # The blocks' own rows are needed only within a stage, so they stay out of the pool. Each
        # request index has one page for them, which a table after the pool's tables names.
        form, requests = kv_format(config, loader.kv_dtype), loader.setup.max_num_seqs + 1
        shape = requests, 1, 1, 1, config.dspark_block_size, form.row_bytes
        scratch = KVCache(loader.zeros(*shape, dtype=torch.uint8).view(form.dtype), -1, 0, form)
        self._scratch_table = torch.arange(requests, dtype=torch.int32, device=loader.device)
        self.stages = [
            V4Layer(loader, config, name, BlockAttention(loader, config, name, rotary, scratch))
            for name in prefixes
        ]
        last = prefixes[-1]
        self.hc_head = hyper_connection(loader, config, f"{last}.hc_head", final=True)
        self.final_norm = loader.norm(f"{last}.norm", hidden)
        self.markov_w1 = loader.tensor(f"{last}.markov_head.markov_w1.weight", vocab, rank)

        def head(name: str, outputs: int, inputs: int) -> Linear:
            matrix = {f"{last}.{name}": outputs}
            return Linear(loader, matrix, inputs, out_dtype=torch.float32, usual_bits=None)

        self.markov_w2 = head("markov_head.markov_w2", vocab, rank)
        self.confidence = head("confidence_head.proj", 1, hidden + rank)

    def batch(self, anchors: Anchors, tables: Sequence[Tensor], peers: Sequence[int]) -> Batch:
        size, starts = self._config.dspark_block_size, anchors.positions[:, None]
        slots = torch.arange(size, dtype=torch.int32, device=starts.device)
        noise = self._config.dspark_noise_token_id
        token_ids = torch.where(slots == 0, anchors.token_ids[:, None], noise).flatten()
        return Batch(
            token_ids,
            anchors.req_indices[:, None].repeat(1, size).flatten(),
            torch.where(starts == PADDING, PADDING, starts + 1 + slots).flatten(),
            [*tables, self._scratch_table[:, None]],
            decodes=len(token_ids),
            spans=(),
            peer_tokens=[count * size for count in peers],
        )

    def hidden_states(self, vocabulary: Vocabulary, batch: Batch, windows: list[KVCache]) -> Tensor:
        """Return [anchor, draft, hidden], before the final norm."""
        streams = vocabulary.embed(batch.token_ids)[:, None].repeat(1, self._config.hc_mult, 1)
        residual = Residual(self._kernels, streams)
        for stage, window in zip(self.stages, windows, strict=True):
            stage(residual, {"window": window}, batch)
        x, _ = self._kernels.hc_pre(residual.streams(), self.hc_head, self.final_norm, None, False)
        return x.unflatten(0, (-1, self._config.dspark_block_size))[:, : self._count].contiguous()

    def sample(self, vocabulary: Vocabulary, x: Tensor, anchors: Anchors, draw: Sampler) -> Drafts:
        normed = self._rms_norm(x.flatten(0, 1), self.final_norm)
        base_logits = vocabulary.logits(normed).unflatten(0, x.shape[:2])
        tokens, embedded = [anchors.token_ids], []
        for index in range(self._count):
            embedded.append(self.markov_w1.index_select(0, tokens[-1]))
            logits = self.markov_w2(embedded[-1]).add_(base_logits[:, index])
            tokens.append(draw(logits, anchors.req_indices, anchors.positions + (1 + index)))
        features = torch.cat([x, torch.stack(embedded, dim=1)], dim=2).flatten(0, 1)
        confidences = self.confidence(features).view(x.shape[:2]).sigmoid()
        return Drafts(torch.stack(tokens[1:], dim=1), confidences)


class BlockAttention(V4Attention):
    """Every token of a block sees the whole block, and the window that ends at its anchor."""

    def __init__(
        self,
        loader: WeightLoader,
        config: V4Config,
        stage: str,
        rotary: RotaryEmbedding,
        scratch: KVCache,
    ) -> None:
        super().__init__(loader, config, f"{stage}.attn", 0, rotary)
        self._scratch = scratch

    def _attend(self, queries: Tensor, kv: Tensor, visible: AttentionKV, batch: Batch) -> Tensor:
        kernels, rotation, scratch = self._kernels, self._rotary.cached(batch), self._scratch
        in_block, at_anchor, whole_block = batch.derive("block", lambda: self._views(batch))
        kernels.rotate_and_store(queries, kv, self.kv_norm, rotation, scratch, in_block)
        visible = AttentionKV(visible.window, scratch, ratio=0, chosen=whole_block)
        return kernels.sparse_attention(queries, self.sinks, rotation, visible, at_anchor)

    def _views(self, batch: Batch) -> tuple[Batch, Batch, Tensor]:
        """Place the tokens within their blocks, and at their anchors. List each one's rows too."""
        size, count = self._scratch.page_rows, len(batch.positions)
        slots = torch.arange(size, dtype=torch.int32, device=batch.positions.device)
        own, padding = slots.repeat(count // size), batch.positions == PADDING
        in_block, at_anchor = (
            replace(batch, positions=positions.masked_fill(padding, PADDING), _derived={})
            for positions in (own, batch.positions - 1 - own)
        )
        return in_block, at_anchor, slots.repeat(count, 1)
