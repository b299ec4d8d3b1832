"""The kernels in plain torch. They are the CPU path, and the oracle for the Triton kernels.

What to change for each addition:

- A kernel: Write it in Triton under `engine/kernels`, with a function of the same name in
  `reference.py`. Bind it in `Kernels`. A new operation also goes in `KERNEL_CHOICES` and `defaults`
  in `hardware/platform.py`, and in `GRAPH_KERNELS` if a CUDA graph cannot replay its reference.
- Its tile: Launch it through `target.tiles.launch`, with a key and the choices for each field.
  `kvferry tune` then finds it.
- Its test: Add a trial in `engine/selfcheck`. The interpreter tests, the compilation for AMD and
  `kvferry doctor --kernels` all run the trials.
- A weight layout, with its GEMM: Subclass `QuantMethod` in `engine/layers/quantization.py`, and
  select it in `Linear`. Routed experts take only `GroupedMethod`'s layout, which their fused kernel
  reads.
- A checkpoint format: Accept its config in `engine/model_loader/formats.py`, its dtypes in
  `engine/model_loader/sources.py`, and its tensors in `engine/layers/linear.py`.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.batch import Batch, Span, upload
from engine.kernels.operands import (
    FP8_GROUP,
    FP8_MAX,
    LEAST_AMAX,
    KVCache,
    LinearWeight,
    Norm,
    Rotation,
)

# This bounds the keys that one call gathers for a group of decodes.
GATHER_TOKENS = 1 << 13
# With a mask and shared KV heads, torch on a GPU may hold all of one call's scores at once.
MOST_SCORES = 1 << 26


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate).mul_(up)


def linear(x: Tensor, linear: LinearWeight, add_to: Tensor | None = None) -> Tensor:
    weight = linear.values
    if linear.scales is not None:
        weight = dequantize_groups(weight, linear.scales.T).to(x.dtype)
        x = dequantize_groups(*quantize_groups(x, linear.values.dtype, linear.group)).to(x.dtype)
    if add_to is None:
        return F.linear(x, weight, linear.bias)
    add_to.addmm_(x, weight.T)
    return add_to if linear.bias is None else add_to.add_(linear.bias)


def quantize_groups(x: Tensor, fp8: torch.dtype, group: int = FP8_GROUP) -> tuple[Tensor, Tensor]:
    """Return FP8 values, and float32 scales [rows, groups]."""
    groups = F.pad(x.float(), (0, -x.shape[1] % group)).unflatten(1, (-1, group))
    scales = groups.abs().amax(dim=2).clamp(min=1e-12) / torch.finfo(fp8).max
    values = (groups / scales[:, :, None]).flatten(1)[:, : x.shape[1]]
    return _saturated(values, fp8).contiguous(), scales


def split_into_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return codes [rows, group, input], and each group's least power of two that fits it.

    DeepSeek's reference rounds so. gfx942 gets the same from halved values and doubled scales.
    """
    groups = F.pad(x.float(), (0, -x.shape[1] % FP8_GROUP)).unflatten(1, (-1, FP8_GROUP))
    needed = groups.abs().amax(dim=2, keepdim=True).clamp(min=LEAST_AMAX) / FP8_MAX
    scales = ((needed.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return (groups / scales).to(torch.float8_e4m3fn), scales


def round_to_fp8(x: Tensor) -> Tensor:
    codes, scales = split_into_fp8(x)
    return (codes.float() * scales).flatten(1)[:, : x.shape[1]].to(x.dtype)


def dequantize_groups(values: Tensor, scales: Tensor) -> Tensor:
    if scales.shape[1] > 1:
        scales = scales.repeat_interleave(FP8_GROUP, dim=1)[:, : values.shape[1]]
    return values.float() * scales


def _saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.itemsize == 1:
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.to(dtype)


def rotate_and_store(
    qkv: Tensor,
    qk_norms: tuple[Norm, Norm] | None,
    rotation: Rotation,
    cache: KVCache,
    batch: Batch,
) -> None:
    """Norm and rotate the queries and keys of `qkv` in place, and write keys and values to pages.

    `qkv` is [tokens, heads, head_dim]: the query heads, then the keys', then the values'.
    """
    kv_heads = cache.kv_heads
    turning = qkv[:, :-kv_heads].float()
    if qk_norms is not None:
        parts = turning.split([turning.shape[1] - kv_heads, kv_heads], dim=1)
        norms = [Norm(weight.float(), eps) for weight, eps in qk_norms]
        turning = torch.cat(list(map(rms_norm, parts, norms)), dim=1)
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    low, high = turning.chunk(2, dim=2)
    qkv[:, :-kv_heads] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)

    slots = batch.derive(
        ("slots", cache.kv_group),
        lambda: _slots(cache, batch, batch.req_indices, batch.positions[:, None]),
    )
    stored = _saturated(qkv[:, -2 * kv_heads :], cache.pages.dtype).flatten(0, 1)
    _layer_words(cache).index_copy_(0, slots.flatten(), stored.view(torch.float32))


def _slots(cache: KVCache, batch: Batch, req_indices: Tensor, positions: Tensor) -> Tensor:
    """Return indices [sequence, k/v, kv_head, position] into `_layer_words`."""
    page_stride, head_stride, _, part_stride = (
        stride // cache.pages.shape[5] for stride in cache.pages.stride()[:4]
    )
    pages = batch.tables[cache.kv_group][req_indices[:, None], positions // cache.page_rows].long()
    parts = torch.arange(2, device=positions.device)[:, None, None] * part_stride
    heads = torch.arange(cache.kv_heads, device=positions.device)[:, None] * head_stride
    return (pages * page_stride + positions % cache.page_rows)[:, None, None] + parts + heads


def _layer_words(cache: KVCache) -> Tensor:
    """View all rows from this layer's first on as 4-byte words, since torch cannot index FP8."""
    return cache.pages.flatten(0, 4)[cache.layer * 2 * cache.page_rows :].view(torch.float32)


class _SpanGroup(NamedTuple):
    """Spans of one length, which share one call of torch's attention."""

    tokens: Tensor
    slots: Tensor
    visible: Tensor  # This is the mask, as [span, 1, query, key].


def decode_attention(
    qkv: Tensor, cache: KVCache, batch: Batch, out: Tensor, sinks: Tensor | None
) -> None:
    def groups() -> list[_SpanGroup]:
        def size_class(span: Span) -> int:
            return min(span.start, cache.window or span.start).bit_length()

        result = []
        by_size = sorted(batch.spans[: batch.decodes], key=size_class)
        for bits, members in itertools.groupby(by_size, size_class):
            spans, most = list(members), max(1, GATHER_TOKENS >> bits)
            starts = range(0, len(spans), most)
            result += [_group(spans[i : i + most], cache, batch) for i in starts]
        return result

    for group in batch.derive(("decode groups", cache.kv_group), groups):
        _attend(qkv, cache, group, out, sinks)


def prefill_attention(
    qkv: Tensor, cache: KVCache, batch: Batch, out: Tensor, sinks: Tensor | None
) -> None:
    def groups() -> list[_SpanGroup]:
        return [_group([span], cache, batch) for span in batch.spans[batch.decodes :]]

    for group in batch.derive(("prefill groups", cache.kv_group), groups):
        _attend(qkv, cache, group, out, sinks)


def _group(spans: Sequence[Span], cache: KVCache, batch: Batch) -> _SpanGroup:
    device, length = batch.req_indices.device, spans[0].length
    window = cache.window or 1 << 30
    req_indices, _, _, offsets = upload(spans, device).T
    starts = batch.positions[offsets]
    width = max(min(span.start, window - 1) for span in spans) + length
    steps = torch.arange(length, device=device)
    queries = (starts[:, None] + steps)[:, :, None]
    keys = (starts[:, None] - window + 1).clamp(min=0) + torch.arange(width, device=device)
    visible = (keys[:, None] <= queries) & (keys[:, None] > queries - window)
    # A masked NaN would still spoil the sum, so shorter spans repeat their own last row.
    slots = _slots(cache, batch, req_indices, torch.minimum(keys, queries[:, -1]))
    return _SpanGroup((offsets[:, None] + steps).flatten(), slots, visible[:, None])


def _attend(
    qkv: Tensor, cache: KVCache, group: _SpanGroup, out: Tensor, sinks: Tensor | None
) -> None:
    spans, heads, dim = len(group.slots), out.shape[1], out.shape[2]
    rows = _layer_words(cache).index_select(0, group.slots.flatten())
    keys, values = (
        rows.view(cache.pages.dtype).to(qkv.dtype).view(*group.slots.shape, dim).unbind(1)
    )
    queries = qkv[:, :heads].index_select(0, group.tokens)
    if len(queries) == spans:  # In a decode, a KV head's query heads act as a sequence of queries.
        queries = queries.view(spans, cache.kv_heads, -1, dim)
        attended = _softmax_attention(queries, keys, values, group.visible, sinks)
    else:
        queries = queries.view(spans, -1, heads, dim).transpose(1, 2)
        most = max(1, MOST_SCORES // (heads * keys.shape[2]))
        parts = [
            _softmax_attention(some, keys, values, visible, sinks)
            for some, visible in zip(
                queries.split(most, dim=2), group.visible.split(most, dim=2), strict=True
            )
        ]
        attended = torch.cat([part.transpose(1, 2) for part in parts], dim=1)
    out.index_copy_(0, group.tokens, attended.reshape(-1, heads, dim))


def _softmax_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None
) -> Tensor:
    if sinks is not None:  # A sink is one more key, of zeros, whose score comes from the mask.
        keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
        scores = sinks.to(queries.dtype).view(queries.shape[1], -1, 1)
        is_sink = torch.arange(keys.shape[2], device=keys.device) == mask.shape[3]
        hidden = torch.where(is_sink, scores, -torch.inf)
        mask = torch.where(F.pad(mask, (0, 1)), 0.0, hidden)
    shared = queries.shape[1] > keys.shape[1]
    return F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=shared)


def sample(logits: Tensor, settings: Tensor, req_indices: Tensor, positions: Tensor) -> Tensor:
    """Sample by Gumbel-max, with noise that depends only on the request's key and the position.

    A small change in the logits rarely changes the outcome, unlike with inverse-CDF sampling.
    """
    logits = logits.float().nan_to_num(-torch.inf, 1e30, -torch.inf)
    tokens = logits.argmax(dim=1).int()
    chosen = settings.index_select(0, req_indices).cpu()
    floats, integers = chosen[:, :3].view(torch.float32).tolist(), chosen[:, 3:].tolist()
    for i, position in enumerate(positions.tolist()):
        (temperature, top_p, min_p), (top_k, key_low, key_high) = floats[i], integers[i]
        if temperature > 0:
            ids = _candidates(logits[i], temperature, top_k, top_p, min_p)
            noise = _gumbel(ids, key_low, key_high, position)
            tokens[i] = ids[(logits[i, ids] + temperature * noise).argmax()]
    return tokens


def _candidates(
    logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float
) -> Tensor:
    """Apply top-k, then top-p to what is left, then min-p. Tokens that tie stay or go together."""
    weights = ((logits - logits.max()) / temperature).exp().nan_to_num(1.0)
    kept = weights >= min_p
    in_top_k = torch.ones_like(kept)
    if 0 < top_k < len(logits):
        in_top_k = logits >= logits.topk(top_k).values[-1]
    if top_p < 1:
        total = weights[in_top_k].sum()
        # Tokens this light cannot add up to the excluded share, so the sort can do without them.
        heavy = in_top_k & (weights >= (total * (1 - top_p) / len(logits)).clamp(max=1))
        ranked, order = logits[heavy].sort(descending=True)
        inside = (weights[heavy][order].cumsum(0)[:-1] < top_p * total).sum()
        kept &= logits >= ranked[inside]
    return (kept & in_top_k).nonzero().flatten()


def _scramble(x: Tensor) -> Tensor:
    """Compute a 32-bit hash in 64-bit integers."""
    x = x & 0xFFFFFFFF
    x = (x ^ (x >> 16)) * 0x21F0AAAD & 0xFFFFFFFF
    x = (x ^ (x >> 15)) * 0x735A2D97 & 0xFFFFFFFF
    return x ^ (x >> 15)


def _gumbel(ids: Tensor, key_low: int, key_high: int, position: int) -> Tensor:
    first = _scramble(_scramble(torch.tensor(position + 1)) ^ key_low)
    second = _scramble(first + key_high)
    bits = _scramble(_scramble(ids ^ first) + second)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()
