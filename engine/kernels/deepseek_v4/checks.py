"""Runs DeepSeek-V4's kernels and the experts' beside their twins, on random data."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.kernels.checks import FP8_TOLERANCE, TOLERANCES, Check, Shape, Trial, relative_error
from engine.kernels.deepseek_v4 import V4Kernels, twins
from engine.kernels.deepseek_v4.operands import (
    Compressor,
    HyperConnection,
    Memory,
    Plane,
    RowFormat,
)
from engine.kernels.experts import ExpertKernels
from engine.kernels.experts.operands import BLOCK, FP4_GROUP, Experts, Gate, Matrices
from engine.kernels.operands import Rotation
from engine.runner.batch import Batch, Span, pack_tokens, upload
from hardware.platform import KERNEL_CHOICES, ResolvedConfig


@dataclass(frozen=True)
class V4Shape(Shape):
    """Flash's widths, with fewer experts. `fp8` packs the cache."""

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
    token_counts: tuple[int, ...] = (5, 150)
    decode_positions: tuple[int, ...] = (0, 3, 127, 128, 2051, 4607)
    chunks: tuple[tuple[int, int], ...] = ((0, 140), (2550, 30))


class V4Trial(Trial):
    shape: V4Shape

    def __init__(self, setup: ResolvedConfig, shape: V4Shape) -> None:
        super().__init__(setup, shape)
        self.v4_ops, self.expert_ops = V4Kernels(setup), ExpertKernels(setup)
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
        self.kv_format = RowFormat(shape.head_dim, cached, shape.rotated)
        self.key_format = RowFormat(shape.index_dim, cached)

    def integers(self, end: int, *size: int) -> Tensor:
        return torch.randint(end, size, generator=self._generator, device=self.device)

    def rotation(self) -> Rotation:
        angles = 3 * self.random(self.tokens, self.shape.rotated // 2).float()
        return Rotation(angles.cos(), angles.sin())

    def matrices(self, groups: int, outputs: int, inputs: int, bits: int | None) -> Matrices:
        matrices = Matrices.empty((groups, outputs, inputs), bits, self.dtype, self.device)
        rows, size = groups * outputs, inputs**-0.5
        if bits == 4:
            matrices.write(0, self.integers(256, rows, inputs // 2).byte())
            exponents = self.integers(3, rows, -(-inputs // FP4_GROUP))
            matrices.write_scales(0, (exponents + 125 + int(math.log2(size))).byte())
        elif bits == 8:
            matrices.write(0, self.random(rows, inputs).to(torch.float8_e4m3fn))
            matrices.write_scales(0, size * (1 + self.random(rows, -(-inputs // BLOCK)) / 4))
        else:
            matrices.write(0, self.random(rows, inputs) * size)
        return matrices

    def plane(self, form: RowFormat, page_rows: int, live: Callable[[int, int], range]) -> Plane:
        """Shuffled pages, all NaN but for each span's rows `live(start, end)`."""
        rows = [live(span.start, span.start + span.length) for span in self.batch.spans]
        width = max(own.stop for own in rows) // page_rows + 1
        order = torch.randperm(len(rows) * width, generator=self._generator, device=self.device)
        table = order.int().view(len(rows), width)
        pool = (len(order), 2, page_rows, form.row_bytes)
        pages = torch.full(pool, 0xFF, dtype=torch.uint8, device=self.device)[:, 1]
        for sequence, own in enumerate(rows):
            at = torch.arange(own.start, own.stop, device=self.device)
            values = self.random(len(at), form.width)
            pages[table[sequence, at // page_rows], at % page_rows] = twins.encode(values, form)
        self._tables.append(table)
        return Plane(pages, len(self._tables) - 1, form)

    def entries(self, form: RowFormat, ratio: int) -> Plane:
        return self.plane(form, 256 // ratio, lambda start, end: range(end // ratio))

    def window(self, form: RowFormat, tokens: int) -> Plane:
        return self.plane(form, 32, lambda start, end: range(max(0, start + 1 - tokens), end))


def _contents(plane: Plane) -> Tensor:
    return twins.decode(plane.pages, plane.format).nan_to_num(0.0, 0.0, 0.0)


def _experts(trial: V4Trial) -> Iterator[Tensor]:
    shape, ops = trial.shape, trial.expert_ops
    hidden, inner, count = shape.hidden, shape.inner, shape.experts
    for bits in shape.weight_bits:
        gate_up = trial.matrices(count, 2 * inner, hidden, bits)
        down, grouped = (trial.matrices(groups, hidden, inner, bits) for groups in (count, 2))
        gate = Gate(
            down._replace(outputs=count),
            shape.per_token,
            softmax=bits is None,
            normalize=bool(bits),
            factor=1.5,
        )
        if bits == 8:
            gate = gate._replace(bias=trial.random(count).float())
        elif bits == 4:
            gate = gate._replace(by_token_id=trial.integers(count, 9, shape.per_token).int())
        for tokens in shape.token_counts:
            yield ops.product(trial.random(tokens, 2 * inner), grouped, dtype=torch.float32)
            # Distinct, since nothing says which of two equal scores wins.
            logits = trial.random(tokens, count).argsort(dim=1) * (16 / count) - 8
            chosen, weights = ops.route(logits, gate, trial.integers(9, tokens).int())
            yield from (chosen, weights)
            x, out = trial.random(tokens, hidden), trial.random(tokens, hidden) / 9
            ops.add_chosen(x, Experts(gate, gate_up, down, 1.5), chosen, weights, out)
            yield out
            # As one of several ranks, with choices both below and above the experts that it holds.
            out, among = (
                trial.random(tokens, hidden) / 9,
                gate._replace(matrix=down._replace(outputs=2 * count)),
            )
            choices = torch.where(chosen == 0, -1, 2 * chosen - 1)
            ops.add_chosen(x, Experts(among, gate_up, down, 1.5, first=2), choices, weights, out)
            yield out


def _hyper_connections(trial: V4Trial) -> Iterator[Tensor]:
    streams, hidden = trial.shape.streams, trial.shape.hidden
    for tokens, kinds in [(3, 1), *((tokens, 3) for tokens in trial.shape.token_counts)]:
        rows = streams if kinds == 1 else (2 + streams) * streams
        matrix = trial.random(rows, streams * hidden).float() / math.sqrt(streams * hidden)
        base, scale = trial.random(rows).float(), 1 + trial.random(kinds).float() / 4
        connection = HyperConnection(matrix, base, scale, rounds=3, eps=1e-2)
        residual = 3 * trial.random(tokens, streams, hidden)
        x, mixing = trial.v4_ops.collapse(residual, connection, trial.norm(hidden))
        yield x
        if kinds == 3:
            trial.v4_ops.expand(residual, trial.random(tokens, hidden), mixing)
            yield from (mixing, residual)


def _rope(trial: V4Trial) -> Iterator[Tensor]:
    shape = trial.shape
    for eps in (None, 1e-2):
        heads = trial.random(trial.tokens, shape.heads, shape.head_dim)
        trial.v4_ops.rotate(heads, trial.rotation(), eps)
        yield heads
    kv = trial.random(trial.tokens, 2 * shape.head_dim)[:, shape.head_dim :]
    window = trial.window(trial.kv_format, 1)
    trial.v4_ops.store_window(kv, trial.norm(shape.head_dim), trial.rotation(), window, trial.batch)
    yield _contents(window)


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
        trial.v4_ops.compress(projected, compressor, trial.rotation(), raw, entries, trial.batch)
        yield from map(_contents, (raw, entries))


def _indexer(trial: V4Trial) -> Iterator[Tensor]:
    """Gives the sorted scores of what was chosen, which ties cannot change."""
    shape, batch, keys = trial.shape, trial.batch, trial.entries(trial.key_format, 4)
    queries = trial.random(trial.tokens, shape.index_heads, shape.index_dim)
    weights = trial.random(trial.tokens, 2 * shape.index_heads).float()[:, shape.index_heads :]
    chosen = trial.v4_ops.choose(queries, weights, keys, 4, shape.top_k, batch)
    seen = (batch.positions[:, None] + 1) // 4
    live = (torch.arange(shape.top_k, device=trial.device) < seen) & (chosen >= 0) & (chosen < seen)
    products = twins.read(keys, batch, slice(None), chosen, live) @ queries.float().mT
    yield (products.relu() @ weights[..., None])[..., 0].sort().values


def _sparse_attention(trial: V4Trial) -> Iterator[Tensor]:
    shape, form = trial.shape, trial.kv_format
    queries = 2 * trial.random(trial.tokens, shape.heads, shape.head_dim)
    sinks = 2 * trial.random(shape.heads).float()
    seen = ((trial.batch.positions[:, None] + 1) // 4).clamp(min=1)
    chosen = (trial.integers(1 << 20, trial.tokens, shape.top_k) % seen).int()
    window = trial.window(form, shape.window), shape.window
    for memory in (
        Memory(*window),
        Memory(*window, trial.entries(form, 128), 128),
        Memory(*window, trial.entries(form, 4), 4, chosen),
    ):
        yield trial.v4_ops.attend(queries, sinks, memory, trial.batch)


V4_TRIALS: dict[str, Callable[[V4Trial], Iterator[Tensor]]] = {
    "experts": _experts,
    "hyper_connections": _hyper_connections,
    "rope": _rope,
    "compressor": _compressor,
    "indexer": _indexer,
    "sparse_attention": _sparse_attention,
}


def check_v4_kernel(operation: str, setup: ResolvedConfig, shape: V4Shape) -> Check:
    plain = replace(setup, kernels=dict.fromkeys(KERNEL_CHOICES, "torch"))
    actual, expected = (V4_TRIALS[operation](V4Trial(each, shape)) for each in (setup, plain))
    rounds_to_fp8 = shape.fp8 and operation in ("rope", "compressor")
    tolerance = FP8_TOLERANCE if rounds_to_fp8 else TOLERANCES[setup.dtype]
    return Check(operation, max(map(relative_error, actual, expected)), tolerance)
