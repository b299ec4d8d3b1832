"""Uses cuDNN's attention for long prompt chunks, and the Triton kernel for the rest.

cuDNN builds a plan for each pair of lengths that it meets, so it only gets a few, all seen at
warm-up. A chunk is padded to a planned length. Its tokens attend to each other, and then to the
cached keys in pieces of one size. The Triton kernel adds the keys that fill no piece.
"""

import bisect
import itertools
import math

import torch
from torch import Tensor

from engine.batch import Batch, Span
from engine.kernels.attention import PartialAttention, attend_spans
from engine.kernels.launch import LaunchTarget, await_inputs, tl, triton
from engine.kernels.operands import KVCache

# With fewer tokens, the Triton kernel is as fast as gathering the cached keys for cuDNN.
PLANNED_LENGTHS = (*range(2048, 8192, 512), *range(8192, 32769, 2048))
PIECE_KEYS = 8192
# The warm-up must run a chunk of each of these starts and lengths. One leaves keys for Triton.
PLANNED_CHUNKS = ((1, PLANNED_LENGTHS[0]), *itertools.product((0, PIECE_KEYS), PLANNED_LENGTHS))


def prefill_attention(
    target: LaunchTarget,
    qkv: Tensor,
    cache: KVCache,
    batch: Batch,
    out: Tensor,
    sinks: Tensor | None,
) -> None:
    def suits_cudnn(span: Span) -> bool:
        unmasked = span.start + span.length <= (cache.window or math.inf)
        planned = PLANNED_LENGTHS[0] <= span.length <= PLANNED_LENGTHS[-1]
        return planned and unmasked and out.shape[2] in (64, 128)

    for suits, neighbours in itertools.groupby(batch.spans[batch.decodes :], suits_cudnn):
        if not suits:
            attend_spans(target, qkv, cache, batch, out, sinks, list(neighbours))
            continue
        for span in neighbours:
            found = _attend(target, qkv, cache, batch, span)
            if found.rest or sinks is not None:
                attend_spans(target, qkv, cache, batch, out, sinks, [span], found)
            else:
                out[span.offset : span.offset + span.length] = found.attended


@triton.jit(do_not_specialize=["tokens"])
def _merge_piece(
    attended,
    lse,
    more,
    more_lse,
    tokens,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Fold one head's results over more keys into `attended` and `lse`, for 32 tokens."""
    await_inputs(DEPENDENT)
    head, own = tl.program_id(0), tl.program_id(1).to(tl.int64) * 32 + tl.arange(0, 32)[:, None]
    at = (own * HEADS + head) * DIM + tl.arange(0, DIM)[None, :]
    old_log, new_log = tl.load(lse + head * tokens + own), tl.load(more_lse + head * tokens + own)
    old, new = tl.load(attended + at).to(tl.float32), tl.load(more + at).to(tl.float32)
    highest = tl.maximum(old_log, new_log)
    old_weight, new_weight = tl.exp(old_log - highest), tl.exp(new_log - highest)
    total = old_weight + new_weight
    tl.debug_barrier()  # Other threads may not have read the old values yet.
    tl.store(attended + at, old * (old_weight / total) + new * (new_weight / total))
    tl.store(lse + head * tokens + own, highest + tl.log(total))


def _attend(
    target: LaunchTarget, qkv: Tensor, cache: KVCache, batch: Batch, span: Span
) -> PartialAttention:
    own = qkv[span.offset : span.offset + span.length]
    planned = PLANNED_LENGTHS[bisect.bisect_left(PLANNED_LENGTHS, span.length)]
    if planned > span.length:
        own = torch.cat([own, own.new_zeros(planned - span.length, *own.shape[1:])])
    # A plan is tied to strides too, and these do not depend on the batch.
    by_head = own[None].transpose(1, 2)
    query, key, value = by_head.tensor_split([-2 * cache.kv_heads, -cache.kv_heads], dim=1)
    attended, lse = _with_lse(query, key, value, causal=True)

    piece_pages = PIECE_KEYS // cache.page_rows
    pages = span.start // cache.page_rows // piece_pages * piece_pages
    # This is [part, KV head, page, row, word]. Whole words are gathered faster than single values.
    words = cache.pages[:, :, cache.layer].view(torch.int64).permute(2, 1, 0, 3, 4)
    for first in range(0, pages, piece_pages):
        ids = batch.tables[cache.kv_group][span.req_index, first : first + piece_pages]
        rows = words.index_select(2, ids).view(cache.pages.dtype).flatten(2, 3).to(qkv.dtype)
        more = _with_lse(query, rows[:1], rows[1:], causal=False)
        _merge_piece[(lse.shape[0], planned // 32)](
            attended, lse, *more, planned, *attended.shape[1:], **target.options(4)
        )
    rest = range(pages * cache.page_rows, span.start)
    return PartialAttention(attended[: span.length], lse[:, : span.length].contiguous(), rest)


def _with_lse(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Return [tokens, heads, dim], and the log-sum-exp, which torch's public function drops."""
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    attended, lse, *_ = attend(query, key, value, None, True, is_causal=causal)
    return attended[0].transpose(0, 1).contiguous(), lse.view(attended.shape[1:3])
