"""Splits the rows of a few long contexts among all cores, and merges the partial results."""

from engine.kernels.launch import await_inputs, tl, triton

MOST_SPLITS = 128
# Beside a split of this many rows, its partial result is small. The card runs a step's splits
# in at most this many rounds.
LONG_SPLIT, MOST_ROUNDS = tl.constexpr(4096), tl.constexpr(4)


@triton.jit
def rows_seen(positions, TOP_K: tl.constexpr):
    return tl.minimum(positions + 1, TOP_K) if TOP_K else positions + 1


@triton.jit
def count_splits(
    positions, run_lengths, split_counts, first_token, own_rows, length, heads, token_lanes,
    HEADS: tl.constexpr, PARTS: tl.constexpr, TOP_K: tl.constexpr, CORES: tl.constexpr,
    BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Return the splits of a run with `own_rows` rows, so that all programs get about as many rows.

    `token_lanes` counts through the launch's tokens. The merge finds the number in `split_counts`.
    The card runs AT_ONCE splits in a round. Long contexts take several, which evens them out.
    """
    AT_ONCE: tl.constexpr = max(1, CORES // PARTS)
    splits = 1
    if tl.num_programs(1) > 1:
        real = token_lanes < tl.num_programs(0) // PARTS
        all_seen = rows_seen(tl.load(positions + first_token + token_lanes, real, -1), TOP_K)
        if run_lengths is not None:
            all_seen *= tl.load(run_lengths + first_token + token_lanes, real, 0) > 0
        total = tl.maximum(1, tl.sum(all_seen, axis=0))
        rounds = tl.minimum(tl.maximum(1, total // (AT_ONCE * LONG_SPLIT)), MOST_ROUNDS)
        share = (own_rows.to(tl.int64) * AT_ONCE * rounds // total).to(tl.int32)
        most = tl.minimum(tl.cdiv(own_rows, 2 * BLOCK_N), tl.num_programs(1))
        splits = tl.maximum(1, tl.minimum(share, most))
        leads = (heads < length * HEADS) & (heads % HEADS + tl.program_id(1) == 0)
        tl.store(split_counts + tl.program_id(0) // PARTS + heads // HEADS, splits, leads)
    return splits


@triton.jit(do_not_specialize=["first_token", "most"])
def merge_splits(
    partials,
    lse,
    split_counts,
    out,
    first_token,
    most,
    LATENT: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Combine one head's partial results, weighted by their log-sum-exp."""
    await_inputs(DEPENDENT)
    splits = tl.load(split_counts + tl.program_id(1))
    if splits == 1:
        return
    head = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    lanes, dims = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    logs = tl.load(lse + head * most + lanes, lanes < splits, other=float("-inf"))
    highest = tl.max(logs)
    total, acc = tl.sum(tl.exp2(logs - highest)), tl.zeros((BLOCK_D,), tl.float32)
    for part in tl.range(head * most, head * most + splits, loop_unroll_factor=4):
        values = tl.load(partials + part * LATENT + dims, dims < LATENT, other=0.0)
        acc += values * tl.exp2(tl.load(lse + part) - highest)
    head += first_token.to(tl.int64) * tl.num_programs(0)
    tl.store(out + head * LATENT + dims, acc / total, dims < LATENT)
