"""Runs each kernel beside its reference on random data, for tests and for `kvferry doctor`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from engine.batch import Batch, Span, pack_tokens, upload
from engine.kernels import Kernels
from engine.kernels.operands import FP8_GROUP, KVCache, Norm, Rotation, RowFormat
from engine.layers.attention import PagedAttention
from engine.layers.quantization import Fp8Method, GemmOptions, QuantMethod, UnquantizedMethod
from engine.runner.request_state import SETTINGS
from hardware.platform import KERNEL_CHOICES, ResolvedConfig

TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}
# A value near the middle of two FP8 neighbours may round either way. If it is the largest in a row
# of 64 channels, that alone moves the row by up to 7%.
FP8_TOLERANCE = 8e-2


class KernelCheck(NamedTuple):
    """The outcome of one check. `error` is the largest in any row, relative to that row's norm."""

    name: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class TrialShape:
    """The sizes and options of a trial's inputs."""

    hidden: int = 1024
    inner: int = 3072
    heads: int = 16
    kv_heads: int = 8
    head_dim: int = 128
    vocab: int = 50000
    page_rows: int = 16
    window: int | None = None
    biases: bool = False
    sinks: bool = False
    qk_norms: bool = True
    fp8: bool = False
    token_counts: tuple[int, ...] = (1, 5, 100, 1100)
    decode_positions: tuple[int, ...] = (0, 15, 16, 700, 5000)
    drafts: int = 5  # In one trial, every other decode is followed by this many.
    # Each chunk of a prompt is given by its start and its length.
    chunks: tuple[tuple[int, int], ...] = ((0, 2200), (3333, 150), (70, 1), (16500, 2100))
    unused_pages: int = 0  # This many pages are skipped at the start of the pool.


class Trial:
    """Makes the same inputs each time, for one set of kernels to work on."""

    def __init__(self, setup: ResolvedConfig, shape: TrialShape) -> None:
        self.kernels, self.shape = Kernels(setup), shape
        self.device = torch.device(setup.platform.device)
        self.dtype, self.fp8 = self.kernels.dtype, self.kernels.fp8
        self._generator = torch.Generator(self.device).manual_seed(0)

    def random(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator, device=self.device).to(self.dtype)

    def norm(self, width: int) -> Norm:
        return Norm(1 + self.random(width) / 4, 1e-2)

    def linear(
        self, outputs: int, inputs: int, group: int, limit: float | None = None
    ) -> QuantMethod:
        weight = self.random(outputs, inputs) / math.sqrt(inputs)
        options = GemmOptions(self.random(outputs) if self.shape.biases else None, limit)
        if not self.shape.fp8:
            return UnquantizedMethod(self.kernels, options, weight)
        method = Fp8Method(self.kernels, options, torch.empty_like(weight, dtype=self.fp8), group)
        method.write(0, weight)
        return method

    def attention(self) -> PagedAttention:
        sinks = 3 + 2 * self.random(self.shape.heads) if self.shape.sinks else None
        return PagedAttention(self.kernels, sinks=sinks)

    def step(self, decodes: int, chunks: int, drafts: int = 0) -> tuple[Tensor, KVCache, Batch]:
        """Make `qkv`, a batch, and shuffled pages with NaN in each row that it may not read."""
        shape, rows = self.shape, self.shape.page_rows
        starts = shape.decode_positions[:decodes]
        extents = [(start, 1 + drafts * (row % 2 == 0)) for row, start in enumerate(starts)]
        extents += shape.chunks[:chunks]
        width = max(start + length for start, length in extents) // rows + 1
        pool = (shape.unused_pages + len(extents) * width, shape.kv_heads, 2, 2, rows)
        dtype = self.fp8 if shape.fp8 else self.dtype
        form = RowFormat(shape.head_dim, dtype)
        pages = torch.full((*pool, shape.head_dim), math.nan, device=self.device, dtype=dtype)
        order = torch.randperm(len(extents) * width, generator=self._generator, device=self.device)
        table = (shape.unused_pages + order).int().view(len(extents), width)
        spans, parts, token_rows = [], [], []
        positions: list[int] = []
        for row, (start, length) in enumerate(extents):
            first = max(0, start + 1 - shape.window) if shape.window else 0
            live = torch.arange(first, start + length, device=self.device)
            qkv = self.random(len(live), shape.heads + 2 * shape.kv_heads, shape.head_dim)
            stored = qkv[:, shape.heads :].to(dtype)
            qkv[:, shape.heads :] = stored
            stored = stored.view(torch.uint8).unflatten(1, (2, -1)).transpose(1, 2)
            pages.view(torch.uint8)[table[row, live // rows], :, 1, :, live % rows] = stored
            if row < len(starts):
                spans += [Span(row, start + i, 1, len(positions) + i) for i in range(length)]
            else:
                spans.append(Span(row, start, length, len(positions)))
            parts.append(qkv[-length:])
            token_rows += [row] * length
            positions += range(start, start + length)
        packed = upload(pack_tokens(token_rows, token_rows, positions), self.device)
        ids, *inputs = packed[:, : len(positions)]
        decodes = sum(length for _, length in extents[: len(starts)])
        batch = Batch(ids, inputs[0], inputs[1], [table], decodes, spans, drafts)
        return torch.cat(parts), KVCache(pages, 0, 1, form, shape.window), batch


def _norm(trial: Trial) -> Iterator[Tensor]:
    width = trial.shape.hidden
    yield trial.kernels.rms_norm(trial.random(3, 2 * width)[:, :width], trial.norm(width))


def _activation(trial: Trial) -> Iterator[Tensor]:
    yield trial.kernels.silu_and_mul(3 * trial.random(3, 2 * trial.shape.inner))


def _linear(trial: Trial) -> Iterator[Tensor]:
    hidden, inner, norm = trial.shape.hidden, trial.shape.inner, trial.norm(trial.shape.hidden)
    for group in (None, FP8_GROUP) if trial.shape.fp8 else (None,):
        up = trial.linear(2 * inner, hidden, group or hidden, math.inf)
        down = trial.linear(hidden, inner, group or inner)
        for tokens in trial.shape.token_counts:
            x = 3 * trial.random(tokens, hidden)
            yield up.apply(x, norm)
            yield down.apply(trial.random(tokens, inner))
            down.apply(trial.random(tokens, inner), add_to=x)
            yield x


def _rope(trial: Trial) -> Iterator[Tensor]:
    shape = trial.shape
    qkv, cache, batch = trial.step(len(shape.decode_positions), len(shape.chunks))
    used = cache.pages[shape.unused_pages :]
    used.view(torch.uint8).zero_()
    angles = 3 * trial.random(len(qkv), shape.head_dim // 2).float()
    norms = (trial.norm(shape.head_dim), trial.norm(shape.head_dim)) if shape.qk_norms else None
    trial.kernels.rotate_and_store(qkv, norms, Rotation(angles.cos(), angles.sin()), cache, batch)
    yield from (qkv, used)


def _decode_attention(trial: Trial) -> Iterator[Tensor]:
    for drafts in (0, trial.shape.drafts):
        yield trial.attention()(*trial.step(len(trial.shape.decode_positions), 0, drafts))


def _prefill_attention(trial: Trial) -> Iterator[Tensor]:
    yield trial.attention()(*trial.step(1, len(trial.shape.chunks)))


def _sample(trial: Trial) -> Iterator[Tensor]:
    # Each case is (temperature, top_p, min_p, top_k).
    cases = [(0, 1, 0, 0), (1, 1, 0, 0), (3, 1, 0, 5), (1.5, 0.4, 0, 0), (2, 1, 0.3, 0)]
    cases += [(4, 0.5, 0, 20), (0.7, 0.9, 0.05, 1 << 30), (9, 1e-9, 0, 0), (9, 1, 1, 0)]
    packed = b"".join(SETTINGS.pack(*case, (1 << 63) // (i + 2)) for i, case in enumerate(cases))
    settings = upload(list(memoryview(packed).cast("i")), trial.device).view(len(cases), -1)
    rows = upload([*range(len(cases))][::-1] * 2, trial.device)
    logits = 2 * trial.random(len(rows), trial.shape.vocab)
    logits[:, ::3], logits[:, 1::7] = -math.inf, math.nan
    tokens = trial.kernels.sample(logits, settings, rows, upload(range(len(rows)), trial.device))
    yield torch.nn.functional.one_hot(tokens.long(), trial.shape.vocab)


TRIALS: dict[str, Callable[[Trial], Iterator[Tensor]]] = {
    "norm": _norm,
    "activation": _activation,
    "linear": _linear,
    "rope": _rope,
    "decode_attention": _decode_attention,
    "prefill_attention": _prefill_attention,
    "sample": _sample,
}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.float(), expected.float()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    return errors.nan_to_num(math.inf, math.inf).max().item()


def compare_with_reference(
    operation: str,
    setup: ResolvedConfig,
    run: Callable[[ResolvedConfig], Iterator[Tensor]],
    rounds_to_fp8: bool,
) -> KernelCheck:
    """Run a trial with the chosen kernels and with their references, and compare the outputs."""
    references = {name: "torch" for name, choices in KERNEL_CHOICES.items() if "torch" in choices}
    plain = replace(setup, kernels=setup.kernels | references)
    tolerance = FP8_TOLERANCE if rounds_to_fp8 else TOLERANCES[setup.dtype]
    return KernelCheck(operation, max(map(relative_error, run(setup), run(plain))), tolerance)


def check_kernel(operation: str, setup: ResolvedConfig, shape: TrialShape) -> KernelCheck:
    trial, rounds_to_fp8 = TRIALS[operation], shape.fp8 and operation in ("linear", "rope")
    return compare_with_reference(operation, setup, lambda s: trial(Trial(s, shape)), rounds_to_fp8)
