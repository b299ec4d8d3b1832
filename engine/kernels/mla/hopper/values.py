"""Adds up half of the absorbed form's channels in a group of four warps, and stores the result."""

from engine.kernels.mla.hopper.loading import BLOCK, LATENT
from engine.kernels.mla.hopper.pipeline import (
    buffer_of,
    gl,
    gluon,
    reinterpret,
    signal,
    wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)

HALF, QUARTER = gl.constexpr(256), gl.constexpr(128)  # These are parts of a row's latent channels.
# $1 has a pair of FP8 channels from each of two rows. $0 gets one channel of both rows, as float16:
# the even one with WIDEN_EVEN, and the odd one with WIDEN_ODD.
WIDEN_EVEN, WIDEN_ODD = (
    gl.constexpr(f"""{{
        .reg .b32 sorted; .reg .b16 even, odd;
        prmt.b32 sorted, $1, 0, 0x3120; mov.b32 {{even, odd}}, sorted;
        cvt.rn.f16x2.e4m3x2 $0, {channel};
    }}""")
    for channel in ("even", "odd")
)


@gluon.jit
def _must_rescale(tiles, turn):
    """Each warp reads all heads' factors, so that it need not ask the others."""
    alphas = buffer_of(tiles.alphas, turn).load(gl.BlockedLayout([2], [32], [4], [0]))
    return gl.max((alphas != 1).to(gl.int32), axis=0) > 0


@gluon.jit
def _store(sums, start, split):
    """Store `sums` [head, channel] for the heads that exist."""
    layout: gl.constexpr = sums.type.layout
    heads = gl.arange(0, BLOCK, gl.SliceLayout(1, layout))[:, None]
    channels = gl.arange(0, sums.shape[1], gl.SliceLayout(0, layout))[None, :]
    gl.store(start + heads * LATENT + channels, sums, heads < split.heads)


@gluon.jit
def add_bfloat16(tiles, events, split, out, partials, FIRST: gl.constexpr):
    # The assembler fits each instruction in the 128 registers that a thread has at the launch.
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    by_head: gl.constexpr = gl.SliceLayout(1, layout)
    acc = gl.zeros([BLOCK, HALF], gl.float32, layout)
    for turn in range(split.turns):
        wait(events.scored, turn)
        if _must_rescale(tiles, turn):
            acc *= buffer_of(tiles.alphas, turn).load(by_head)[:, None]
        values = buffer_of(tiles.rows, turn).slice(FIRST, HALF, dim=1)
        acc = warpgroup_mma(buffer_of(tiles.rope_keys, turn), values, acc)
        signal(events.free, turn)
    wait(events.all_scored, 0)
    acc *= tiles.head_factors.load(by_head)[:, None]
    if split.is_whole:  # By way of shared memory, threads can store whole vectors.
        staged = tiles.queries.index(0).slice(FIRST, HALF, dim=1)
        staged.store(acc.to(staged.dtype))
        vectors: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
        _store(staged.load(vectors), out + FIRST, split)
    else:
        _store(acc, partials + FIRST, split)


@gluon.jit
def _load_pairs(rows, FIRST: gl.constexpr, layout: gl.constexpr):
    """Load a quarter of the codes as [pair, row]. Hopper transposes only 16 bits at a time."""
    pairs = rows.slice(FIRST // 2, QUARTER // 2, dim=1).permute((1, 0))
    return pairs.load(gl.DotOperandLayout(0, layout, 2))


@gluon.jit
def _add_pairs(sums, pairs, weights):
    """The products run one at a time, which saves registers. The other group fills the gaps."""
    even = gl.inline_asm_elementwise(WIDEN_EVEN, "=r,r", [pairs], gl.float16, is_pure=True, pack=2)
    adding = warpgroup_mma(even, weights, sums[0], is_async=True)
    # Passing the pairs through the wait keeps the compiler from widening the odd channels early.
    even_sums, _, pairs = warpgroup_mma_wait(0, (adding, even, pairs))
    odd = gl.inline_asm_elementwise(WIDEN_ODD, "=r,r", [pairs], gl.float16, is_pure=True, pack=2)
    return even_sums, warpgroup_mma(odd, weights, sums[1])


@gluon.jit
def _scaled(sums, factors):
    return sums[0] * factors[None, :], sums[1] * factors[None, :]


@gluon.jit
def _interleave(even, odd):
    return gl.join(even, odd).permute(1, 0, 2).reshape([BLOCK, QUARTER])


@gluon.jit
def add_fp8(tiles, events, split, out, partials, FIRST: gl.constexpr):
    """The sums are transposed, as [channel, head], with even and odd channels apart.

    That makes the values the left operand, which may lie in registers. They are widened there,
    since Hopper's sums of FP8 products keep too few bits for a long context.
    """
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    by_head: gl.constexpr = gl.SliceLayout(0, layout)
    zeros = gl.zeros([QUARTER // 2, BLOCK], gl.float32, layout)
    low, high = (zeros, zeros), (zeros, zeros)
    for turn in range(split.turns):
        rows, held = buffer_of(tiles.rows, turn), buffer_of(tiles.rope_keys, turn)
        weights = reinterpret(held, gl.float16, held.shape, held.layout).permute((1, 0))
        wait(events.scored, turn)
        pairs = _load_pairs(rows, FIRST, layout)
        if _must_rescale(tiles, turn):
            alpha = buffer_of(tiles.alphas, turn).load(by_head)
            low, high = _scaled(low, alpha), _scaled(high, alpha)
        low = _add_pairs(low, pairs, weights)
        high = _add_pairs(high, _load_pairs(rows, FIRST + QUARTER, layout), weights)
        signal(events.free, turn)
    wait(events.all_scored, 0)
    factors = tiles.head_factors.load(by_head)
    low_sums, high_sums = _interleave(*_scaled(low, factors)), _interleave(*_scaled(high, factors))
    if split.is_whole:
        _store(low_sums, out + FIRST, split)
        _store(high_sums, out + FIRST + QUARTER, split)
    else:
        _store(low_sums, partials + FIRST, split)
        _store(high_sums, partials + FIRST + QUARTER, split)
