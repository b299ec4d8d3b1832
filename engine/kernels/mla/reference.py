"""MLA's kernels in plain torch."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.batch import PADDING, Batch, Span
from engine.kernels import reference
from engine.kernels.deepseek_v4.operands import most_entries
from engine.kernels.deepseek_v4.reference import read, rotate, token_slices, write
from engine.kernels.operands import KVCache, Norm, Rotation


def store_rows(
    rows: Tensor, norm: Norm | None, rotation: Rotation, cache: KVCache, batch: Batch
) -> None:
    """Cache each token's row, with its first channels normalized and its last ones rotated."""
    rows, real = rows.float().clone(), batch.positions != PADDING
    if norm is not None:
        latent = rows[:, : len(norm.weight)]
        latent.copy_(reference.rms_norm(latent, Norm(norm.weight.float(), norm.eps)))
    rotate(rows[:, None], rotation)
    write(cache, batch, real, batch.positions[real], rows[real])


def attention(
    latent_queries: Tensor,
    rope_queries: Tensor,
    scale: float,
    cache: KVCache,
    chosen: Tensor | None,
    batch: Batch,
    unpack: bool,
) -> Tensor:
    """Every head attends to the same rows: all of a row is the key, and its latent part the value.

    The queries are [tokens, heads, channels]. If given, `chosen` is what the indexer returns.
    `unpack` only selects how the Triton kernel divides its work.
    """
    queries, out = (
        torch.cat([latent_queries, rope_queries], dim=2),
        torch.empty_like(latent_queries),
    )
    count = most_entries(batch, cache, 1) if chosen is None else chosen.shape[1]
    ranks = torch.arange(count, device=queries.device)
    for tokens in token_slices(batch, count * sum(queries.shape[1:])):
        live = ranks <= batch.positions[tokens, None]
        rows = read(cache, batch, tokens, ranks if chosen is None else chosen[tokens], live)
        scores = (queries[tokens].float() @ rows.mT * scale).masked_fill_(~live[:, None], -math.inf)
        out[tokens] = scores.softmax(dim=2).nan_to_num_() @ rows[..., : out.shape[2]]
    return out


def expanded_attention(
    queries: Tensor,
    kv_b: Tensor,
    scale: float,
    cache: KVCache,
    batch: Batch,
    spans: Sequence[Span],
    most_rows: int,
    out: Tensor,
) -> None:
    """Fill `out` [tokens, heads, channels] for the tokens of `spans`, which see all earlier rows.

    `kv_b` [heads, outputs, latent] turns a row's latent part into each head's key and then value.
    `most_rows` only bounds how many rows a GPU's kernel expands at a time, up to a whole tile.
    """
    latent, values = kv_b.shape[2], out.shape[2]
    for span in spans:
        at = torch.arange(span.start + span.length, device=out.device)
        rows = read(cache, batch, slice(span.offset, span.offset + 1), at[None], at[None] >= 0)[0]
        tokens = slice(span.offset, span.offset + span.length)
        visible = at <= at[span.start :, None]
        for head, matrix in enumerate(kv_b):
            key, value = (rows[:, :latent] @ matrix.float().T).tensor_split([-values], dim=1)
            key, query = torch.cat([key, rows[:, latent:]], dim=1), queries[tokens, head].float()
            out[tokens, head] = F.scaled_dot_product_attention(
                query, key, value, visible, scale=scale
            )
