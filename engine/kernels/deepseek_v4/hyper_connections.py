"""`hc_pre` sums the residual streams into a block's input, and `hc_post` mixes its output back."""

from typing import NamedTuple

from torch import Tensor

from engine.kernels.deepseek_v4.operands import BlockOutput, HyperConnection
from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton
from engine.kernels.operands import Norm

# The GEMM that gives the mixing logits is split along K into parts, so that a few tokens still
# fill the card. Each part has this many slots for its logits. The last holds its sum of squares.
SLOTS = 32
# One program of `_hc_pre` works out the mixing of this many tokens, each in a warp of its own.
# With few tokens, each has a program to itself.
MIXED_TOKENS, FEW_TOKENS = 8, 64


class LogitsTile(NamedTuple):
    """The block sizes and launch options of one program of `_hc_logits`."""

    tokens: int
    columns: int
    warps: int
    parts: int


def logits_tile(tokens: int) -> LogitsTile:
    if tokens <= FEW_TOKENS:
        return LogitsTile(16, 32, 4, 128) if tokens <= 16 else LogitsTile(16, 64, 4, 64)
    return LogitsTile(32, 32, 4, 64) if tokens <= 512 else LogitsTile(64, 32, 4, 32)


@triton.jit
def _mix(residual, out, mixing, tokens, columns, inside, STREAMS, HIDDEN):
    """Mix a block's output into a tile of each stream, in place."""
    residual += tokens * STREAMS * HIDDEN + columns
    mixing += tokens * (1 + STREAMS) * STREAMS
    sources = (tl.load(out + tokens * HIDDEN + columns, inside, other=0.0),)
    for old in tl.static_range(STREAMS):
        values = tl.load(residual + old * HIDDEN, inside, other=0.0)
        sources += (values,)  # type: ignore[assignment]
    streams = ()
    for new in tl.static_range(STREAMS):
        mixed = tl.load(mixing + new) * sources[0].to(tl.float32)
        for old in tl.static_range(1, 1 + STREAMS):
            mixed += tl.load(mixing + old * STREAMS + new) * sources[old].to(tl.float32)
        streams += (mixed.to(values.dtype),)  # type: ignore[assignment]
    tl.debug_barrier()  # Other threads may not have read the old streams yet.
    for new in tl.static_range(STREAMS):
        tl.store(residual + new * HIDDEN, streams[new], inside)


@triton.jit(do_not_specialize=["count"])
def _hc_logits(
    residual,
    out,
    mixing,
    matrix,
    partials,
    count,
    ROWS: tl.constexpr,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCKS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """A part is BLOCKS blocks of every stream's columns. With `out`, it does `_hc_post` first."""
    await_inputs(DEPENDENT)
    part, parts, slots = tl.program_id(0), tl.num_programs(0), tl.arange(0, SLOTS)[:, None]
    tokens = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    real, first = (
        (tokens < count)[:, None],
        part * BLOCKS * BLOCK_K + tl.arange(0, BLOCK_K)[None, :],
    )
    if out is not None:
        valid = tl.minimum(tokens, count - 1)[:, None]
        for block in range(BLOCKS):
            columns = first + block * BLOCK_K
            _mix(residual, out, mixing, valid, columns, real & (columns < HIDDEN), STREAMS, HIDDEN)
        # The new streams are read back from the cache. Handing them straight to the dot would make
        # the compiler repeat the mixing in each warp.
        tl.debug_barrier()

    acc = tl.zeros((SLOTS, BLOCK_M), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for step in range(STREAMS * BLOCKS):
        columns = first + step % BLOCKS * BLOCK_K
        inputs, inside = step // BLOCKS * HIDDEN + columns, columns < HIDDEN
        x = tl.load(
            residual + tokens[:, None] * STREAMS * HIDDEN + inputs, real & inside, other=0.0
        )
        weights = tl.load(
            matrix + slots * STREAMS * HIDDEN + inputs, (slots < ROWS) & inside, other=0.0
        )
        rounded = weights.to(x.dtype)
        acc = tl.dot(rounded, tl.trans(x), acc, input_precision="ieee")
        if x.dtype != tl.float32:  # Two 16-bit terms hold a weight more exactly than TF32 would.
            acc = tl.dot((weights - rounded.to(tl.float32)).to(x.dtype), tl.trans(x), acc)
        squares += x.to(tl.float32) * x.to(tl.float32)
    acc = tl.where(slots == SLOTS - 1, tl.sum(squares, axis=1)[None, :], acc)
    tl.store(
        partials + (tokens[None, :] * parts + part) * SLOTS + slots, acc, (tokens < count)[None, :]
    )


def _partial_logits(
    target: LaunchTarget, residual: Tensor, matrix: Tensor, previous: BlockOutput | None
) -> Tensor:
    """Mix in the `previous` block's output, and return float32 [tokens, parts, SLOTS]."""
    tokens, streams, hidden = residual.shape
    tile = logits_tile(tokens)
    parts = min(tile.parts, power_of_2(cdiv(hidden, tile.columns)))
    partials = matrix.new_empty(tokens, parts, SLOTS)
    _hc_logits[(parts, cdiv(tokens, tile.tokens))](
        *(residual, *(previous or (None, None)), matrix, partials, tokens),
        *(len(matrix), streams, hidden, SLOTS, tile.tokens, tile.columns),
        cdiv(hidden, parts * tile.columns),
        **target.options(tile.warps, target.stages(4, 4 * tile.columns * (tile.tokens + SLOTS))),
    )
    return partials


@triton.jit
def _store_mixing(
    partials, base, scale, mixing, tokens, count, eps, norm_eps,
    STREAMS, HIDDEN, ROUNDS, PARTS, SLOTS,
):  # fmt: skip
    """Works on logits [tokens, rows, streams]. Row 1 shares out the block's output.

    The next rows share out the old streams. Sinkhorn's rounds make each of them, and each of their
    columns, add up to 1.
    """
    rows = tl.arange(0, SLOTS // STREAMS)[None, :, None]
    slots = rows * STREAMS + tl.arange(0, STREAMS)[None, None, :]
    partials += tl.minimum(tokens, count - 1) * PARTS * SLOTS
    if tokens.shape[0] == 1:  # A lone token's parts are loaded at once, by all warps.
        every = tl.arange(0, PARTS)[None, :, None] * SLOTS + tl.arange(0, SLOTS)[None, None, :]
        logits = tl.sum(tl.load(partials + every), axis=1).reshape(slots.shape)
    else:
        logits = tl.load(partials + slots)
        for part in tl.static_range(1, PARTS):
            logits += tl.load(partials + slots + part * SLOTS)
    squares = tl.sum(tl.where(slots == SLOTS - 1, logits, 0.0), axis=2, keep_dims=True)
    logits *= tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / (STREAMS * HIDDEN) + norm_eps)
    used, exchanged = (rows > 0) & (rows < 2 + STREAMS), (rows > 1) & (rows < 2 + STREAMS)
    logits = logits * tl.load(scale + tl.minimum(rows, 2)) + tl.load(base + slots, used, other=0.0)

    exchange = tl.exp(logits - tl.max(logits, axis=2, keep_dims=True))
    exchange = tl.where(exchanged, exchange / tl.sum(exchange, axis=2, keep_dims=True) + eps, 0.0)
    exchange /= tl.sum(exchange, axis=1, keep_dims=True) + eps
    for _ in range(ROUNDS - 1):
        exchange /= tl.sum(exchange, axis=2, keep_dims=True) + tl.where(exchanged, eps, 1.0)
        exchange /= tl.sum(exchange, axis=1, keep_dims=True) + eps
    shares = tl.where(exchanged, exchange, 2 * tl.sigmoid(logits))
    tl.store(
        mixing + (tokens * (1 + STREAMS) - 1) * STREAMS + slots, shares, used & (tokens < count)
    )


@triton.jit(do_not_specialize=["count"])
def _hc_pre(
    residual,
    partials,
    base,
    scale,
    gain,
    out,
    mixing,
    count,
    eps,
    norm_eps,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROUNDS: tl.constexpr,
    PARTS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """The last `count` programs each sum one token's streams. Those before work out the mixing."""
    await_inputs(DEPENDENT)
    token = tl.program_id(0).to(tl.int64) + count - tl.num_programs(0)
    if ROUNDS > 0 and token < 0:
        tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None, None]
        _store_mixing(
            partials, base, scale, mixing, tokens, count, eps, norm_eps,
            STREAMS, HIDDEN, ROUNDS, PARTS, SLOTS,
        )  # fmt: skip
    else:
        streams, columns = tl.arange(0, STREAMS), tl.arange(0, BLOCK)
        own = residual + (token * STREAMS + streams[:, None]) * HIDDEN + columns[None, :]
        values = tl.load(own, (columns < HIDDEN)[None, :], other=0.0)
        parts = partials + (token * PARTS + tl.arange(0, PARTS)) * SLOTS
        logits, squares = tl.load(parts[:, None] + streams[None, :]), tl.load(parts + SLOTS - 1)
        factor, offsets = tl.load(scale), tl.load(base + streams)
        factor *= tl.rsqrt(tl.sum(squares) / (STREAMS * HIDDEN) + norm_eps)
        shares = tl.sigmoid(tl.sum(logits, axis=0) * factor + offsets) + eps
        x = tl.sum(values.to(tl.float32) * shares[:, None], axis=0)
        if gain is not None:
            gains = tl.load(gain + columns, columns < HIDDEN).to(tl.float32)
            x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + norm_eps) * gains
        tl.store(out + token * HIDDEN + columns, x, columns < HIDDEN)


def hc_pre(
    target: LaunchTarget,
    residual: Tensor,
    connection: HyperConnection,
    norm: Norm,
    previous: BlockOutput | None = None,
    normalize: bool = True,
) -> tuple[Tensor, Tensor]:
    matrix, base, scale, rounds, eps = connection
    partials = _partial_logits(target, residual, matrix, previous)
    (tokens, streams, hidden), parts = residual.shape, partials.shape[1]
    out, mixing = residual.new_empty(tokens, hidden), matrix.new_empty(tokens, 1 + streams, streams)
    gain, rounds = norm.weight if normalize else None, rounds if len(scale) > 1 else 0
    mixed = 1 if tokens <= FEW_TOKENS else MIXED_TOKENS
    _hc_pre[(tokens + (cdiv(tokens, mixed) if rounds else 0),)](
        *(residual, partials, base, scale, gain, out, mixing, tokens, eps, norm.eps),
        *(streams, hidden, rounds, parts, SLOTS, mixed, power_of_2(hidden)),
        **target.options(warps=8),
    )
    return out, mixing


@triton.jit
def _hc_post(
    residual,
    out,
    mixing,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _mix(residual, out, mixing, token, columns, columns < HIDDEN, STREAMS, HIDDEN)


def hc_post(target: LaunchTarget, residual: Tensor, block: BlockOutput) -> None:
    (tokens, streams, hidden), columns = residual.shape, 1024
    _hc_post[(tokens, cdiv(hidden, columns))](
        residual, *block, streams, hidden, columns, **target.options(warps=4)
    )
