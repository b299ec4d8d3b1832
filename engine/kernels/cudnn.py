"""Uses cuDNN's attention for the start of a long prompt, and the Triton kernel for the rest.

cuDNN builds a plan for each length that it meets, so it only gets a few, all seen at warm-up.
"""

import bisect

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from engine.batch import Batch, Span
from engine.kernels.attention import attend_spans
from engine.kernels.launch import LaunchTarget
from engine.kernels.operands import KVCache

PLANNED_LENGTHS = (*range(2048, 8192, 512), *range(8192, 32769, 2048))


def prefill_attention(
    target: LaunchTarget,
    qkv: Tensor,
    cache: KVCache,
    batch: Batch,
    out: Tensor,
    sinks: Tensor | None,
) -> None:
    _, heads, dim = out.shape
    rest = []
    for span in batch.spans[batch.decodes :]:
        fitting = bisect.bisect_right(
            PLANNED_LENGTHS, min(span.length, cache.window or span.length)
        )
        if span.start > 0 or fitting == 0 or dim not in (64, 128) or sinks is not None:
            rest.append(span)
            continue
        length = PLANNED_LENGTHS[fitting - 1]
        tokens = slice(span.offset, span.offset + length)
        # We slice first, since a plan is tied to strides, which must not depend on the batch.
        by_head = qkv[tokens][None].transpose(1, 2)
        query, key, value = by_head.split([heads, cache.kv_heads, cache.kv_heads], dim=1)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            attended = F.scaled_dot_product_attention(
                query, key, value, is_causal=True, enable_gqa=True
            )
        out[tokens] = attended[0].transpose(0, 1)
        if length < span.length:
            rest.append(Span(span.req_index, length, span.length - length, tokens.stop))
    if rest:
        attend_spans(target, qkv, cache, batch, out, sinks, rest)
