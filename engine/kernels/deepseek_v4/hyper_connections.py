"""`hc_pre` sums the residual streams into a block's input, and `hc_post` mixes its output back."""

from torch import Tensor

from engine.kernels.deepseek_v4.operands import BlockOutput, HyperConnection
from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton
from engine.kernels.operands import Norm

# The GEMM that gives the mixing logits is split this many ways along K, so that a few tokens still
# fill the card.
PARTS = 32
# Each part has this many slots for its logits. The last one holds its sum of squares.
SLOTS = 32
# Up to this many tokens, a launch costs more than the work in it, so the tiles are small and fused.
FEW_TOKENS = 128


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
def _mix(residual, out, mixing, tokens, columns, inside, STREAMS, HIDDEN):
    """Update the streams in place, and return them as [streams, tokens, columns]."""
    streams = tl.arange(0, STREAMS)[:, None, None]
    residual += tokens * STREAMS * HIDDEN + columns
    mixing += tokens * (1 + STREAMS) * STREAMS + streams
    values = tl.load(out + tokens * HIDDEN + columns, inside, other=0.0)
    mixed = tl.load(mixing) * values.to(tl.float32)
    for old in tl.static_range(STREAMS):
        values = tl.load(residual + old * HIDDEN, inside, other=0.0)
        mixed += tl.load(mixing + (1 + old) * STREAMS) * values.to(tl.float32)
    mixed = mixed.to(values.dtype)
    tl.debug_barrier()  # Other threads may not have read the old streams yet.
    tl.store(residual + streams * HIDDEN, mixed, inside)
    return mixed


@triton.jit(do_not_specialize=["count"])
def _hc_post_logits(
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
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Does `_hc_post` and then `_hc_logits`. A part is the same BLOCK_K columns of every stream."""
    part, slots = tl.program_id(0), tl.arange(0, SLOTS)[None, :]
    columns = part * BLOCK_K + tl.arange(0, BLOCK_K)
    matrix += (slots[None] * STREAMS + tl.arange(0, STREAMS)[:, None, None]) * HIDDEN
    inside = (slots < ROWS)[None] & (columns < HIDDEN)[None, :, None]
    weights = tl.load(matrix + columns[None, :, None], inside, other=0.0)

    await_inputs(DEPENDENT)
    tokens = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    valid, columns = tl.minimum(tokens, count - 1)[None], columns[None, None, :]
    inside = (tokens < count)[None] & (columns < HIDDEN)
    x = _mix(residual, out, mixing, valid, columns, inside, STREAMS, HIDDEN).to(tl.float32)
    acc = tl.sum(tl.dot(x, weights, input_precision=PRECISION), axis=0)
    acc = tl.where(slots == SLOTS - 1, tl.sum(tl.sum(x * x, axis=2), axis=0)[:, None], acc)
    tl.store(partials + (tokens * tl.num_programs(0) + part) * SLOTS + slots, acc, tokens < count)


def _partial_logits(
    target: LaunchTarget, residual: Tensor, matrix: Tensor, previous: BlockOutput | None
) -> Tensor:
    """Mix in the `previous` block's output, and return float32 [tokens, parts, SLOTS]."""
    (tokens, streams, hidden), (rows, width) = residual.shape, matrix.shape
    block_m, block_k = 16 if tokens <= FEW_TOKENS else 64, 64
    # TF32 holds 16-bit streams exactly.
    precision = "tf32" if target.platform.capability >= 80 and residual.itemsize == 2 else "ieee"
    if previous is not None and tokens <= FEW_TOKENS:
        parts = power_of_2(cdiv(hidden, block_k))
        partials = matrix.new_empty(tokens, parts, SLOTS)
        _hc_post_logits[(parts, cdiv(tokens, block_m))](
            *(residual, *previous, matrix, partials, tokens, rows, streams, hidden, SLOTS),
            *(precision, block_m, block_k),
            **target.options(warps=4),
        )
        return partials
    if previous is not None:
        hc_post(target, residual, previous)
    parts = min(PARTS, power_of_2(cdiv(width, block_k)))
    partials = matrix.new_empty(tokens, parts, SLOTS)
    _hc_logits[(parts, cdiv(tokens, block_m))](
        *(residual, matrix, partials, tokens, rows, width, SLOTS, precision, block_m, block_k),
        **target.options(4, min(4, target.platform.pipeline_stages)),
    )
    return partials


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
    if gain is not None:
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
    _hc_pre[(tokens,)](
        *(
            residual,
            partials,
            base,
            scale,
            norm.weight if normalize else None,
            out,
            mixing,
            eps,
            norm.eps,
        ),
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
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    _mix(residual, out, mixing, token, columns, columns < HIDDEN, STREAMS, HIDDEN)


def hc_post(target: LaunchTarget, residual: Tensor, block: BlockOutput) -> None:
    (tokens, streams, hidden), columns = residual.shape, 1024
    _hc_post[(tokens, cdiv(hidden, columns))](
        residual, *block, streams, hidden, columns, **target.options(warps=4)
    )
