"""Runs the kernels of DeepSeek-V4, of MLA and of MoE beside their references, on random data."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.batch import Batch, Span, pack_tokens, upload
from engine.kernels.deepseek_v4 import V4Kernels, reference
from engine.kernels.deepseek_v4.operands import (
    AttentionKV,
    BlockOutput,
    Compressor,
    HyperConnection,
)
from engine.kernels.experts.operands import (
    MOST_TRITON_ROWS,
    ExpertWeights,
    GroupedWeight,
    Routing,
)
from engine.kernels.mla import MLAKernels
from engine.kernels.operands import FP4_GROUP, FP8_GROUP, KVCache, Rotation, RowFormat
from engine.selfcheck.kernels import (
    KernelCheck,
    Trial,
    TrialShape,
    compare_with_reference,
)
from hardware.platform import ResolvedConfig

RANK_HEADS = 8  # Each of 8 tensor-parallel ranks has this many of Flash's heads.


@dataclass(frozen=True)
class V4Shape(TrialShape):
    """The defaults are Flash's widths, with fewer experts. `fp8` packs the KV cache."""

    hidden: int = 4096
    inner: int = 2048
    heads: int = 64
    head_dim: int = 512
    rotated: int = 64
    window: int = 128
    index_heads: int = 64
    index_dim: int = 128
    top_k: int = 512
    streams: int = 4
    experts: int = 12
    per_token: int = 6
    weight_bits: tuple[int | None, ...] = (None, 8, 4)
    token_counts: tuple[int, ...] = (1, 5, 150, 600)
    decode_positions: tuple[int, ...] = (0, 3, 127, 128, 2051, 4607)
    chunks: tuple[tuple[int, int], ...] = ((0, 140), (2550, 30))


class V4Trial(Trial):
    """A trial with one batch of decodes and prompt chunks, to which KV groups are added."""

    shape: V4Shape

    def __init__(self, setup: ResolvedConfig, shape: V4Shape) -> None:
        super().__init__(setup, shape)
        self.setup, self.v4, self.mla = setup, V4Kernels(setup), MLAKernels(setup)
        extents = [(position, 1) for position in shape.decode_positions] + list(shape.chunks)
        offsets = itertools.accumulate((length for _, length in extents), initial=0)
        spans = [Span(row, *extent, next(offsets)) for row, extent in enumerate(extents)]
        rows = [span.req_index for span in spans for _ in range(span.length)]
        positions = [span.start + step for span in spans for step in range(span.length)]
        self.tokens = len(rows)
        self._tables: list[Tensor] = []
        ids, *inputs = upload(pack_tokens(rows, rows, positions), self.device)[:, : self.tokens]
        decodes = len(shape.decode_positions)
        self.batch = Batch(ids, inputs[0], inputs[1], self._tables, decodes, spans)
        cached = self.fp8 if shape.fp8 else self.dtype
        self.kv_format = RowFormat(shape.head_dim, cached, shape.rotated, scaled=True)
        self.latent_format = RowFormat(shape.head_dim + shape.rotated, cached, shape.rotated)
        self.key_format = RowFormat(shape.index_dim, cached, scaled=True)

    def drafted(self, *runs: tuple[int, int], heads: int = 0) -> "V4Trial":
        """Return a trial of decodes alone. Each run is a token's position, and 1 + its drafts."""
        shape = replace(self.shape, decode_positions=(), chunks=runs)
        trial = V4Trial(self.setup, replace(shape, heads=heads or shape.heads))
        most_drafts = max(length for _, length in runs) - 1
        trial.batch = replace(trial.batch, decodes=trial.tokens, most_drafts=most_drafts)
        return trial

    def integers(self, end: int, *size: int) -> Tensor:
        return torch.randint(end, size, generator=self._generator, device=self.device)

    def latent_queries(self) -> Tensor:
        """If MLA's kernel may round them to FP8, they are rounded already for the reference."""
        queries = self.random(self.tokens, self.shape.heads, self.shape.head_dim)
        rounds = self.shape.fp8 and self.setup.kernels["fp8_activations"] == "on"
        return queries.to(torch.float8_e4m3fn).to(self.dtype) if rounds else queries

    def rotation(self) -> Rotation:
        angles = 3 * self.random(self.tokens, self.shape.rotated // 2).float()
        return Rotation(angles.cos(), angles.sin())

    def matrices(
        self, groups: int, outputs: int, inputs: int, bits: int | None, any_scales: bool = False
    ) -> GroupedWeight:
        """Unless `any_scales` is set, FP8 has a power of two for each block, as in DeepSeek-V4."""
        matrices = self.kernels.grouped_weight((groups, outputs, inputs), bits, self.device)
        rows, size = groups * outputs, inputs**-0.5
        matrices.bias = self.random(rows) if self.shape.biases else None
        if bits == 4:
            matrices.write(0, self.integers(256, rows, inputs // 2).byte())
            exponents = self.integers(3, rows, -(-inputs // FP4_GROUP))
            matrices.write_scales(0, (exponents + 125 + int(math.log2(size))).byte())
        elif bits == 8:
            matrices.write(0, self.random(rows, inputs).to(torch.float8_e4m3fn))
            exponents = math.log2(size) + self.random(rows, -(-inputs // FP8_GROUP)).float() / 2
            if not any_scales:
                exponents = exponents.round()[::FP8_GROUP].repeat_interleave(FP8_GROUP, 0)[:rows]
            matrices.write_scales(0, torch.exp2(exponents))
        else:
            matrices.write(0, self.random(rows, inputs) * size)
        return matrices

    def int4_matrices(self, groups: int, outputs: int, inputs: int) -> GroupedWeight:
        shape, rows = (groups, outputs, inputs), groups * outputs
        matrices = self.kernels.grouped_weight(shape, 4, self.device, int4_scales=self.dtype)
        matrices.write(0, self.integers(256, rows, inputs // 2).byte())
        matrices.write_scales(0, self.random(rows, -(-inputs // FP4_GROUP)) * inputs**-0.5 / 4)
        return matrices

    def cache(self, form: RowFormat, page_rows: int, live: Callable[[int, int], range]) -> KVCache:
        """Make shuffled pages that are all NaN but for each span's rows `live(start, end)`."""
        rows = [live(span.start, span.start + span.length) for span in self.batch.spans]
        width = max(own.stop for own in rows) // page_rows + 1
        order = torch.randperm(len(rows) * width, generator=self._generator, device=self.device)
        table = order.int().view(len(rows), width)
        pool = (len(order), 1, 2, 1, page_rows, form.row_bytes)
        pages = torch.full(pool, 0xFF, dtype=torch.uint8, device=self.device)
        cache = KVCache(pages.view(form.dtype), len(self._tables), 1, form)
        for row_table, own in zip(table, rows, strict=True):
            at = torch.arange(own.start, own.stop, device=self.device)
            encoded = reference.encode(self.random(len(at), form.width), form)
            reference.byte_rows(cache)[row_table[at // page_rows], at % page_rows] = encoded
        self._tables.append(table)
        return cache

    def entries(self, form: RowFormat, ratio: int) -> KVCache:
        return self.cache(form, 256 // ratio, lambda start, end: range(end // ratio))

    def window(self, form: RowFormat, tokens: int) -> KVCache:
        cache = self.cache(form, 32, lambda start, end: range(max(0, start + 1 - tokens), end))
        return cache._replace(window=tokens)


def _contents(cache: KVCache) -> Tensor:
    return reference.decode(reference.byte_rows(cache), cache.format).nan_to_num(0.0, 0.0, 0.0)


def _experts(trial: V4Trial) -> Iterator[Tensor]:
    shape, kernels = trial.shape, trial.kernels
    hidden, inner, count = shape.hidden, shape.inner, shape.experts
    grouped = Routing(5, "sigmoid", True, 2.5, trial.random(60).float() / 4, groups=6, top_groups=2)
    logits = trial.random(9, 60).float() + torch.linspace(0, 0.1, 60, device=trial.device)
    yield from kernels.route(logits, grouped, trial.integers(9, 9).int())
    alpha = 1.702 if shape.biases else None  # Experts with biases are gpt-oss's.
    for bits in shape.weight_bits:
        gate_up = trial.matrices(count, 2 * inner, hidden, bits)
        down = trial.matrices(count, hidden, inner, bits, any_scales=True)
        groups = 1 if bits == 8 else 2  # Most FP8 layers are a single matrix.
        unrouted = trial.matrices(groups, hidden, inner, bits)
        narrow = trial.matrices(groups, 48, 1024, bits)  # Its inputs are split among programs.
        yield kernels.grouped_gemm(trial.random(3, groups * 1024), narrow, limit=1.5)
        experts = ExpertWeights(gate_up, down, 1.5, range(count), count, alpha)
        routing = Routing(shape.per_token, "sqrtsoftplus" if bits else "softmax", bool(bits), 1.5)
        if bits == 8:
            routing = routing._replace(bias=trial.random(count).float())
        elif bits == 4:
            routing = routing._replace(by_token_id=trial.integers(count, 9, shape.per_token).int())
        for tokens in shape.token_counts:
            yield kernels.grouped_gemm(
                trial.random(tokens, groups * inner), unrouted, dtype=torch.float32
            )
            sums = trial.random(tokens, groups * 48)
            kernels.grouped_gemm(trial.random(tokens, groups * 1024), narrow, add_to=sums)
            yield sums
            # The logits are distinct, since nothing says which of two equal scores wins.
            logits = trial.random(tokens, count).argsort(dim=1) * (16 / count) - 8
            chosen, weights = kernels.route(logits, routing, trial.integers(9, tokens).int())
            yield from (chosen, weights)
            x, out = trial.random(tokens, hidden), trial.random(tokens, hidden) / 9
            kernels.fused_experts(x, experts, chosen, weights, out)
            yield out
            # Now act as one of several ranks, with choices below and above the experts it holds.
            out = trial.random(tokens, hidden) / 9
            among = experts._replace(held=range(2, 2 + count), total=2 * count)
            choices = torch.where(chosen == 0, -1, 2 * chosen - 1)
            kernels.fused_experts(x, among, choices, weights, out)
            yield out
    if trial.setup.kernels["cublas_gemm"] == "on":
        x = trial.random(MOST_TRITON_ROWS + 1, hidden)
        for bits in (None, 8):
            yield kernels.grouped_gemm(x, trial.matrices(1, 2 * inner, hidden, bits), limit=1.5)
    if 4 in shape.weight_bits:
        int4 = trial.int4_matrices(2, inner, hidden)
        for tokens in shape.token_counts:
            yield kernels.grouped_gemm(trial.random(tokens, 2 * hidden), int4)


def _hyper_connections(trial: V4Trial) -> Iterator[Tensor]:
    streams, hidden = trial.shape.streams, trial.shape.hidden
    for tokens, kinds in [(3, 1), *((tokens, 3) for tokens in trial.shape.token_counts)]:
        rows = streams if kinds == 1 else (2 + streams) * streams
        matrix = trial.random(rows, streams * hidden).float() / math.sqrt(streams * hidden)
        base, scale = trial.random(rows).float(), 1 + trial.random(kinds).float() / 4
        connection = HyperConnection(matrix, base, scale, sinkhorn_iters=3, eps=1e-2)
        residual = 3 * trial.random(tokens, streams, hidden)
        x, mixing = trial.v4.hc_pre(residual, connection, trial.norm(hidden))
        yield x
        if kinds == 1:
            yield trial.v4.hc_pre(residual, connection, trial.norm(hidden), normalize=False)[0]
        else:
            block = BlockOutput(trial.random(tokens, hidden), mixing)
            yield mixing
            yield from trial.v4.hc_pre(residual, connection, trial.norm(hidden), block)
            trial.v4.hc_post(residual, block)
            yield residual


def _rope(trial: V4Trial) -> Iterator[Tensor]:
    shape = trial.shape
    heads = trial.random(trial.tokens, shape.index_heads, shape.index_dim)
    trial.v4.rotate(heads, trial.rotation())
    yield heads
    queries = trial.random(trial.tokens, shape.heads, shape.head_dim)
    kv = trial.random(trial.tokens, 2 * shape.head_dim)[:, shape.head_dim :]
    window, norm = trial.window(trial.kv_format, 1), trial.norm(shape.head_dim)
    trial.v4.rotate_and_store(queries, kv, norm, trial.rotation(), window, trial.batch)
    yield from (queries, _contents(window))
    trial.v4.rotate_and_store(None, -kv, norm, trial.rotation(), window, trial.batch)
    yield _contents(window)
    for form, own_norm in ((trial.latent_format, norm), (trial.key_format, None)):
        cache, rows = trial.window(form, 1), trial.random(trial.tokens, 2 * form.width)
        trial.mla.store_rows(rows[:, form.width :], own_norm, trial.rotation(), cache, trial.batch)
        yield _contents(cache)


def _compressor(trial: V4Trial) -> Iterator[Tensor]:
    for form, ratio, span in (
        (trial.kv_format, 4, 8),
        (trial.key_format, 4, 8),
        (trial.kv_format, 128, 128),
    ):
        gates = form.width * span // ratio
        raw = trial.window(RowFormat(2 * gates, torch.float32), span)
        entries = trial.entries(form, ratio)
        projected = trial.random(trial.tokens, 3 * gates).float()[:, gates:]
        compressor = Compressor(trial.random(ratio, gates).float(), trial.norm(form.width))
        trial.v4.compress(projected, compressor, trial.rotation(), raw, entries, trial.batch)
        yield from map(_contents, (raw, entries))


def _indexer(trial: V4Trial) -> Iterator[Tensor]:
    yield _chosen_scores(trial)
    # The first run sees more than the top k only at its end.
    edge = 4 * (trial.shape.top_k + 1)
    yield _chosen_scores(trial.drafted((edge - 3, 5), (edge + 9, 1), (edge + 70, 2)))


def _chosen_scores(trial: V4Trial) -> Tensor:
    """Compare the sorted scores of the chosen entries, which ties cannot change."""
    shape, batch, keys = trial.shape, trial.batch, trial.entries(trial.key_format, 4)
    queries = trial.random(trial.tokens, shape.index_heads, shape.index_dim)
    weights = trial.random(trial.tokens, 2 * shape.index_heads).float()[:, shape.index_heads :]
    chosen = trial.v4.indexer_topk(queries, weights, keys, 4, shape.top_k, batch)
    seen = (batch.positions[:, None] + 1) // 4
    live = (torch.arange(shape.top_k, device=trial.device) < seen) & (chosen >= 0) & (chosen < seen)
    dots = reference.read(keys, batch, slice(None), chosen, live) @ queries.float().mT
    return (dots.relu() @ weights[..., None])[..., 0].sort().values


def _sparse_attention(trial: V4Trial) -> Iterator[Tensor]:
    shape, form = trial.shape, trial.kv_format
    queries = 2 * trial.random(trial.tokens, shape.heads, shape.head_dim)
    sinks = 2 * trial.random(shape.heads).float()
    seen = ((trial.batch.positions[:, None] + 1) // 4).clamp(min=1)
    chosen = (trial.integers(1 << 20, trial.tokens, shape.top_k) % seen).int()
    window = trial.window(form, shape.window)
    for kv in (
        AttentionKV(window),
        AttentionKV(window, trial.entries(form, 128), 128),
        AttentionKV(window, trial.entries(form, 4), 4, chosen),
    ):
        yield trial.v4.sparse_attention(queries, sinks, trial.rotation(), kv, trial.batch)
    # As in a block of drafts, every token is a decode that sees the same few entries.
    kv = AttentionKV(window, trial.cache(form, 5, lambda *span: range(5)), 0, chosen[:, :5] % 5)
    decodes = replace(trial.batch, decodes=trial.tokens, spans=())
    yield trial.v4.sparse_attention(queries, sinks, trial.rotation(), kv, decodes)
    # With a TP rank's few heads, drafts share a tile. These fill a window, and complete an entry.
    trial = trial.drafted((shape.window - 3, 6), (0, 2), (200, 1), (253, 5), heads=RANK_HEADS)
    queries = 2 * trial.random(trial.tokens, RANK_HEADS, shape.head_dim)
    sinks = 2 * trial.random(RANK_HEADS).float()
    kv = AttentionKV(trial.window(form, shape.window), trial.entries(form, 128), 128)
    yield trial.v4.sparse_attention(queries, sinks, trial.rotation(), kv, trial.batch)


def _absorbed_mla(trial: V4Trial, chosen: Tensor | None = None) -> Tensor:
    # Hopper loads whole tiles from large pages, and gathers chosen rows as it does small pages.
    page_rows = 64 if chosen is None else 16
    cache = trial.cache(trial.latent_format, page_rows, lambda start, end: range(end))
    shape, latent = trial.shape, trial.latent_queries()
    rope = trial.random(trial.tokens, shape.heads, 3 * shape.rotated)[..., -shape.rotated :]
    return trial.mla.attention(latent, rope, 2 * shape.head_dim**-0.5, cache, chosen, trial.batch)


def _mla(trial: V4Trial) -> Iterator[Tensor]:
    shape, batch = trial.shape, trial.batch
    top = trial.integers(1 << 20, trial.tokens, shape.top_k) % (batch.positions[:, None] + 1)
    yield from (_absorbed_mla(trial), _absorbed_mla(trial, top.int()))
    # The last run's drafts begin a tile of rows, of which its first token sees none.
    yield _absorbed_mla(trial.drafted((0, 3), (40, 1), (255, 4), heads=RANK_HEADS))
    cache = trial.cache(trial.latent_format, 16, lambda start, end: range(end))
    width = shape.head_dim // 4
    queries = trial.random(trial.tokens, shape.heads, width + shape.rotated)
    kv_b = trial.random(shape.heads, 2 * width, shape.head_dim) * shape.head_dim**-0.5
    out, spans = queries.new_zeros(*queries.shape[:2], width), batch.spans[batch.decodes :]
    trial.mla.expanded_attention(queries, kv_b, 2 * width**-0.5, cache, batch, spans, 128, out)
    yield out


V4_TRIALS: dict[str, Callable[[V4Trial], Iterator[Tensor]]] = {
    "experts": _experts,
    "hyper_connections": _hyper_connections,
    "rope": _rope,
    "compressor": _compressor,
    "indexer": _indexer,
    "sparse_attention": _sparse_attention,
    "mla": _mla,
}


def check_v4_kernel(operation: str, setup: ResolvedConfig, shape: V4Shape) -> KernelCheck:
    trial, rounds_to_fp8 = V4_TRIALS[operation], shape.fp8 and operation in ("rope", "compressor")
    rounds_to_fp8 |= operation == "experts" and setup.kernels["fp8_activations"] == "on"
    return compare_with_reference(
        operation, setup, lambda each: trial(V4Trial(each, shape)), rounds_to_fp8
    )
