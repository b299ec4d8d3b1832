"""The four warps that score the absorbed form's tiles, and turn the scores into softmax weights."""

from engine.kernels.launch import tl
from engine.kernels.mla.hopper.loading import BLOCK, LATENT
from engine.kernels.mla.hopper.pipeline import (
    buffer_of,
    gl,
    gluon,
    publish,
    reinterpret,
    signal,
    start_scores,
    wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)

# As in FlashAttention-4, the sums are rescaled only when a weight would grow too large, here for
# float16. The largest weight then starts well above 1, so that small ones keep their bits. These
# are logarithms to base 2.
MOST_LOG_WEIGHT, RESCALED_LOG_WEIGHT = gl.constexpr(15), gl.constexpr(8)


@gluon.jit
def _fp8_scores(tiles, rows, rope_keys, query_scales, layout: gl.constexpr):
    keys = reinterpret(rows, gl.float8e4nv, [BLOCK, LATENT], tiles.queries.layout).permute((1, 0))
    fp8_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 32])
    latent = gl.zeros([BLOCK, BLOCK], gl.float32, fp8_layout)
    TERMS: gl.constexpr = tiles.queries.shape[0]
    for step in range(TERMS):  # The smaller term goes first, or its bits would be lost.
        term = tiles.queries.index(TERMS - 1 - step)
        latent = warpgroup_mma(term, keys, latent, use_acc=step > 0)
    scores = gl.convert_layout(latent, layout, assert_trivial=True) * query_scales[:, None]
    return warpgroup_mma(tiles.rope_queries, rope_keys.permute((1, 0)), scores)


@gluon.jit
def score(
    tiles, events, split, first_end, lse,
    HEADS: gl.constexpr, LONGEST: gl.constexpr, SCALE: gl.constexpr, BY_TMA: gl.constexpr,
):  # fmt: skip
    FP8: gl.constexpr = tiles.queries.dtype != gl.bfloat16
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    by_head: gl.constexpr = gl.SliceLayout(1, layout)
    heads = gl.arange(0, BLOCK, by_head)
    lanes = gl.arange(0, BLOCK, gl.SliceLayout(0, layout))
    # Each head sees the rows before its own end, and all see those before the first token's.
    ends = (first_end + (split.first_head + heads) // HEADS)[:, None] if LONGEST > 1 else first_end
    # A padding token ends with these values, and so gives zeros.
    m_i = gl.full([BLOCK], -1e30, gl.float32, by_head)
    l_i = gl.full([BLOCK], 1.0, gl.float32, by_head)
    wait(events.queries_loaded, 0)
    query_scales = tiles.head_factors.load(by_head) if FP8 else None
    for turn in range(split.turns):
        rows, rope_keys = buffer_of(tiles.rows, turn), buffer_of(tiles.rope_keys, turn)
        wait(events.loaded, turn)
        if not BY_TMA:  # The loading warps do not wait for their copies, so they cannot fence them.
            gl.nvidia.hopper.fence_async_shared()
        if FP8:
            scores = _fp8_scores(tiles, rows, rope_keys, query_scales, layout)
        else:
            queries = tiles.queries.index(0)
            scoring = start_scores(queries, tiles.rope_queries, rows, rope_keys, layout)
            scores = warpgroup_mma_wait(0, [scoring])
        start = split.first + turn * split.stride
        if start + BLOCK > first_end:
            scores = gl.where((start + lanes)[None, :] < ends, scores, float("-inf"))
        highest = gl.max(scores, axis=1) * SCALE
        m_new = gl.where(highest > m_i + MOST_LOG_WEIGHT, highest - RESCALED_LOG_WEIGHT, m_i)
        weights, alpha = gl.exp2(scores * SCALE - m_new[:, None]), gl.exp2(m_i - m_new)
        tl.debug_barrier()  # Other warps may still be reading the rotated keys.
        rounded = weights.to(gl.float16 if FP8 else gl.bfloat16)
        rope_keys.store(rounded.to(rope_keys.dtype, bitcast=True))
        buffer_of(tiles.alphas, turn).store(alpha)
        publish(events.scored, turn)
        m_i, l_i = m_new, l_i * alpha + gl.sum(weights, axis=1)
    tiles.head_factors.store(1 / l_i)
    signal(events.all_scored, 0)
    if not split.is_whole:
        gl.store(lse + heads, m_i + gl.log2(l_i), heads < split.heads)
