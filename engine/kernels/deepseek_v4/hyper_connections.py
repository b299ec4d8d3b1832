"""`hc_pre` sums the residual streams into a block's input, and `hc_post` mixes its output back."""

from torch import Tensor

from engine.kernels.deepseek_v4.operands import HyperConnection
from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton
from engine.kernels.operands import Norm

# The GEMM that gives the mixing logits is split this many ways along K, so that a few tokens still
# fill the card.
PARTS = 32
# Each part has this many slots for its logits. The last one holds its sum of squares.
SLOTS = 32


@triton.jit(do_not_specialize=["count"])
def _hc_logits(
    residual,
    matrix,
    partials,
    count,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    part, parts = tl.program_id(0), tl.num_programs(0)
    tokens = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    slots = tl.arange(0, SLOTS)[None, :]
    acc = tl.zeros((BLOCK_M, SLOTS), tl.float32)
    squares = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
    for first in range(part * BLOCK_K, WIDTH, parts * BLOCK_K):
        inputs = first + tl.arange(0, BLOCK_K)
        inside = (tokens < count) & (inputs < WIDTH)[None, :]
        x = tl.load(residual + tokens * WIDTH + inputs[None, :], inside, other=0.0).to(tl.float32)
        inside = (slots < ROWS) & (inputs < WIDTH)[:, None]
        weights = tl.load(matrix + slots * WIDTH + inputs[:, None], inside, other=0.0)
        acc = tl.dot(x, weights, acc, input_precision=PRECISION)
        squares += x * x
    acc = tl.where(slots == SLOTS - 1, tl.sum(squares, axis=1)[:, None], acc)
    tl.store(partials + (tokens * parts + part) * SLOTS + slots, acc, tokens < count)


@triton.jit
def _hc_pre(
    residual,
    partials,
    base,
    scale,
    gain,
    out,
    mixing,
    eps,
    norm_eps,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROUNDS: tl.constexpr,
    PARTS: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    await_inputs(DEPENDENT)
    token, streams = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)
    parts = partials + (token * PARTS + tl.arange(0, PARTS)) * SLOTS
    norm = tl.rsqrt(tl.sum(tl.load(parts + SLOTS - 1)) / (STREAMS * HIDDEN) + norm_eps)

    columns = tl.arange(0, BLOCK)
    x = tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(STREAMS):
        logit = tl.sum(tl.load(parts + stream)) * norm * tl.load(scale) + tl.load(base + stream)
        values = residual + (token * STREAMS + stream) * HIDDEN + columns
        values = tl.load(values, columns < HIDDEN, other=0.0).to(tl.float32)
        x += values / (1 + tl.exp(-logit)) + values * eps
    x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + norm_eps)
    x *= tl.load(gain + columns, columns < HIDDEN).to(tl.float32)
    tl.store(out + token * HIDDEN + columns, x, columns < HIDDEN)

    if ROUNDS > 0:
        mixing += token * (1 + STREAMS) * STREAMS
        logits = tl.sum(tl.load(parts[:, None] + STREAMS + streams[None, :]), axis=0) * norm
        logits = logits * tl.load(scale + 1) + tl.load(base + STREAMS + streams)
        tl.store(mixing + streams, 2 * tl.sigmoid(logits))

        cells = tl.arange(0, STREAMS * STREAMS)
        logits = tl.sum(tl.load(parts[:, None] + 2 * STREAMS + cells[None, :]), axis=0) * norm
        logits = logits * tl.load(scale + 2) + tl.load(base + 2 * STREAMS + cells)
        logits = tl.reshape(logits, (STREAMS, STREAMS))
        exchange = tl.exp(logits - tl.max(logits, axis=1)[:, None])
        exchange = exchange / tl.sum(exchange, axis=1)[:, None] + eps
        exchange /= tl.sum(exchange, axis=0)[None, :] + eps
        for _ in range(ROUNDS - 1):
            exchange /= tl.sum(exchange, axis=1)[:, None] + eps
            exchange /= tl.sum(exchange, axis=0)[None, :] + eps
        tl.store(mixing + STREAMS + cells, tl.reshape(exchange, (STREAMS * STREAMS,)))


def hc_pre(
    target: LaunchTarget, residual: Tensor, connection: HyperConnection, norm: Norm
) -> tuple[Tensor, Tensor]:
    matrix, base, scale, rounds, eps = connection
    (tokens, streams, hidden), (rows, width) = residual.shape, matrix.shape
    block_m, block_k = 16 if tokens <= 128 else 64, 64
    parts = min(PARTS, power_of_2(cdiv(width, block_k)))
    partials = matrix.new_empty(tokens, parts, SLOTS)
    # TF32 holds 16-bit streams exactly.
    coarse = target.platform.capability >= 80 and residual.itemsize == 2
    _hc_logits[(parts, cdiv(tokens, block_m))](
        *(residual, matrix, partials, tokens, rows, width, SLOTS),
        *("tf32" if coarse else "ieee", block_m, block_k),
        **target.options(4, min(4, target.platform.pipeline_stages)),
    )
    out, mixing = residual.new_empty(tokens, hidden), matrix.new_empty(tokens, 1 + streams, streams)
    _hc_pre[(tokens,)](
        *(residual, partials, base, scale, norm.weight, out, mixing, eps, norm.eps),
        *(streams, hidden, rounds if len(scale) > 1 else 0, parts, SLOTS, power_of_2(hidden)),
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
    token, streams = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = columns < HIDDEN
    residual += token * STREAMS * HIDDEN + columns
    mixing += token * (1 + STREAMS) * STREAMS + streams
    mixed = tl.load(mixing) * tl.load(out + token * HIDDEN + columns, inside).to(tl.float32)
    for old in tl.static_range(STREAMS):
        values = tl.load(residual + old * HIDDEN, inside).to(tl.float32)
        mixed += tl.load(mixing + (1 + old) * STREAMS) * values
    tl.debug_barrier()  # Other threads may not have read the old streams yet.
    tl.store(residual + streams * HIDDEN, mixed, inside)


def hc_post(target: LaunchTarget, residual: Tensor, out: Tensor, mixing: Tensor) -> None:
    (tokens, streams, hidden), block = residual.shape, 1024
    _hc_post[(tokens, cdiv(hidden, block))](
        residual, out, mixing, streams, hidden, block, **target.options(warps=4)
    )
