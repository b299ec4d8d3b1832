"""DeepSeek-V4's kernels in plain torch."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.batch import PADDING, Batch
from engine.kernels import reference
from engine.kernels.deepseek_v4.operands import (
    AttentionKV,
    BlockOutput,
    Compressor,
    HyperConnection,
    most_entries,
)
from engine.kernels.operands import SCALE_GROUP, KVCache, Norm, Rotation, RowFormat

# This bounds the values that one slice of a step's queries gathers.
GATHER_VALUES = 1 << 24


def encode(values: Tensor, form: RowFormat) -> Tensor:
    """Turn rows into bytes. A packed row's scales are the least powers of two that fit."""
    if not form.coarse:
        return values.to(form.dtype).contiguous().view(torch.uint8)
    coarse, fine = values.float().split([form.coarse, form.fine], dim=-1)
    exponents = coarse[..., :0]
    if form.scaled:
        groups = F.pad(coarse, (0, -form.coarse % SCALE_GROUP)).unflatten(-1, (-1, SCALE_GROUP))
        needed = groups.abs().amax(dim=-1).clamp(min=1e-4) / torch.finfo(form.dtype).max
        exponents = (needed.view(torch.int32) + 0x7FFFFF) >> 23
        coarse = (groups * torch.exp2(127.0 - exponents)[..., None]).flatten(-2)[..., : form.coarse]
    parts = coarse.to(form.dtype), fine.bfloat16(), exponents.byte()
    packed = torch.cat([part.view(torch.uint8) for part in parts if part.shape[-1]], dim=-1)
    return F.pad(packed, (0, form.row_bytes - packed.shape[-1]))


def decode(rows: Tensor, form: RowFormat) -> Tensor:
    if not form.coarse:
        return rows.view(form.dtype).float()
    codes, fine, exponents = rows.tensor_split([form.coarse, form.width + form.fine], dim=-1)
    coarse = codes.view(form.dtype).float()
    if form.scaled:
        scales = torch.exp2(exponents - 127.0).repeat_interleave(SCALE_GROUP, dim=-1)
        coarse *= scales[..., : form.coarse]
    return torch.cat([coarse, fine.view(torch.bfloat16).float()], dim=-1)


def byte_rows(cache: KVCache) -> Tensor:
    """View one layer of a KV group with one head and one part as uint8 [page, row, byte]."""
    return cache.pages[:, 0, cache.layer, 0].view(torch.uint8)


def _places(cache: KVCache, batch: Batch, tokens: Tensor | slice, at: Tensor) -> tuple[Tensor, ...]:
    page_rows = cache.page_rows
    pages = batch.tables[cache.kv_group][batch.req_indices[tokens, None], at // page_rows]
    return pages, at % page_rows


def read(cache: KVCache, batch: Batch, tokens: Tensor | slice, at: Tensor, live: Tensor) -> Tensor:
    """Read rows `at` [token, n] of each token's request as float32, with zeros where not `live`."""
    rows = byte_rows(cache)[_places(cache, batch, tokens, at * live)]
    return decode(rows, cache.format).masked_fill_(~live[..., None], 0)


def write(cache: KVCache, batch: Batch, tokens: Tensor | slice, at: Tensor, values: Tensor) -> None:
    byte_rows(cache)[_places(cache, batch, tokens, at[:, None])] = encode(
        values[:, None], cache.format
    )


def token_slices(batch: Batch, values_per_token: int) -> Iterator[slice]:
    size = max(1, GATHER_VALUES // max(1, values_per_token))
    return (slice(first, first + size) for first in range(0, len(batch.req_indices), size))


def rotate(x: Tensor, rotation: Rotation) -> None:
    """Rotate neighbouring pairs at the end of each head of `x` [tokens, heads, dim], in place."""
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    pairs = x[..., -2 * cos.shape[2] :].unflatten(2, (-1, 2))
    even, odd = pairs.float().unbind(3)
    pairs.copy_(torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=3))


def _finished(values: Tensor, norm: Norm, rotation: Rotation) -> Tensor:
    values = reference.rms_norm(values.float(), Norm(norm.weight.float(), norm.eps))
    rotate(values[:, None], rotation)
    return values


def rotate_and_store(
    queries: Tensor | None,
    kv: Tensor,
    norm: Norm,
    rotation: Rotation,
    window: KVCache,
    batch: Batch,
) -> None:
    """Normalize and rotate each head in place, and each KV row, which goes into the window.

    Only the KV rows take the norm's weight.
    """
    if queries is not None:
        queries.copy_(F.rms_norm(queries.float(), queries.shape[-1:], eps=norm.eps))
        rotate(queries, rotation)
    real = batch.positions != PADDING
    write(window, batch, real, batch.positions[real], _finished(kv, norm, rotation)[real])


def compress(
    projected: Tensor,
    compressor: Compressor,
    rotation: Rotation,
    raw: KVCache,
    entries: KVCache,
    batch: Batch,
) -> None:
    """Store each token's raw row, and an entry for each token that completes one.

    `rotation` is that of the entry which would end at each token.
    """
    ratio, positions = compressor.ratio, batch.positions
    values, gates = projected.chunk(2, dim=1)
    biased = torch.cat([values, gates + compressor.position_bias[positions % ratio]], dim=1)
    write(raw, batch, slice(None), positions, biased)

    tokens = (positions % ratio == ratio - 1).nonzero().flatten()
    if not len(tokens):
        return
    span = ratio * (1 + compressor.overlaps)
    at = positions[tokens, None] + torch.arange(1 - span, 1, device=positions.device)
    rows = read(raw, batch, tokens, at, at >= 0).unflatten(2, (2, -1))
    if compressor.overlaps:
        first_halves, second_halves = rows.chunk(2, dim=3)
        rows = torch.cat([first_halves[:, :ratio], second_halves[:, ratio:]], dim=1)
    values, gates = rows.unbind(2)
    pooled = (values * gates.masked_fill(at[..., None] < 0, -math.inf).softmax(dim=1)).sum(dim=1)
    pooled = _finished(pooled, compressor.norm, Rotation(*(part[tokens] for part in rotation)))
    write(entries, batch, tokens, positions[tokens] // ratio, pooled)


def indexer_topk(
    queries: Tensor,
    weights: Tensor,
    keys: KVCache,
    ratio: int,
    top_k: int,
    batch: Batch,
    unpack: bool,
) -> Tensor:
    """Choose each token's entries with the highest weighted sums of ReLU(query . key)."""
    chosen = batch.req_indices.new_zeros(len(queries), top_k)
    at = torch.arange(most_entries(batch, keys, ratio), device=queries.device)
    for tokens in token_slices(batch, len(at) * sum(queries.shape[1:])):
        live = at < (batch.positions[tokens, None] + 1) // ratio
        dots = read(keys, batch, tokens, at, live) @ queries[tokens].float().mT
        scores = (dots.relu_() @ weights[tokens, :, None])[..., 0].masked_fill(~live, -math.inf)
        chosen[tokens, : len(at)] = scores.topk(min(top_k, len(at))).indices
    return chosen


def sparse_attention(
    queries: Tensor,
    sinks: Tensor,
    rotation: Rotation,
    kv: AttentionKV,
    batch: Batch,
    wide: bool,
    unpack: bool,
    split: bool,
) -> Tensor:
    """Take one softmax over the window, the entries and a sink.

    Each row is both key and value, so the result is rotated back by its token's `rotation`.
    `wide`, `unpack` and `split` only select how the Triton kernel divides its work.
    """
    window, entries, ratio, chosen = kv
    assert window.window is not None
    if chosen is not None:
        count = chosen.shape[1]
    else:
        count = 0 if entries is None else most_entries(batch, entries, ratio)
    ranks = torch.arange(count, device=queries.device)
    out = torch.empty_like(queries)
    for tokens in token_slices(batch, (window.window + len(ranks)) * sum(queries.shape[1:])):
        positions = batch.positions[tokens, None]
        at = positions - torch.arange(window.window, device=queries.device)
        live = at >= 0
        rows = read(window, batch, tokens, at, live)
        if entries is not None:
            seen = ranks < (
                (positions + 1) // ratio if ratio else torch.full_like(positions, count)
            )
            at = ranks if chosen is None else chosen[tokens]
            rows = torch.cat([rows, read(entries, batch, tokens, at, seen)], dim=1)
            live = torch.cat([live, seen], dim=1)
        scores = queries[tokens].float() @ rows.mT * queries.shape[2] ** -0.5
        scores.masked_fill_(~live[:, None], -math.inf)
        scores = torch.cat([scores, sinks.expand(len(scores), -1)[..., None]], dim=2)
        out[tokens] = scores.softmax(dim=2)[..., :-1] @ rows
    rotate(out, Rotation(rotation.cos, -rotation.sin))
    return out


def hc_pre(
    residual: Tensor,
    connection: HyperConnection,
    norm: Norm,
    previous: BlockOutput | None = None,
    normalize: bool = True,
) -> tuple[Tensor, Tensor]:
    """Return a block's normalized input from `residual` [tokens, streams, hidden], and a mixing.

    The `previous` block's output is mixed in first. The model's final connection leaves the mixing
    undefined.
    """
    if previous is not None:
        hc_post(residual, previous)
    matrix, base, scale, rounds, eps = connection
    tokens, streams, _ = residual.shape
    flat = residual.flatten(1).float()
    logits = F.linear(F.rms_norm(flat, flat.shape[1:], eps=norm.eps), matrix)
    logits, base = logits.unflatten(1, (-1, streams)), base.view(-1, streams)
    shares = (logits[:, 0] * scale[0] + base[0]).sigmoid() + eps
    x = (shares[..., None] * residual).sum(dim=1).to(residual.dtype)
    x = reference.rms_norm(x, norm) if normalize else x
    mixing = flat.new_empty(tokens, 1 + streams, streams)
    if len(scale) > 1:
        mixing[:, 0] = 2 * (logits[:, 1] * scale[1] + base[1]).sigmoid()
        exchange = (logits[:, 2:] * scale[2] + base[2:]).softmax(dim=2) + eps
        for dim in [1] + [2, 1] * (rounds - 1):
            exchange /= exchange.sum(dim=dim, keepdim=True) + eps
        mixing[:, 1:] = exchange
    return x, mixing


def hc_post(residual: Tensor, block: BlockOutput) -> None:
    out, mixing = block
    residual.copy_(mixing.mT @ torch.cat([out[:, None], residual], dim=1).float())
