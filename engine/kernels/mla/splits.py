"""Splits a step's contexts so that all cores finish together, and merges the partial results.

Agents' contexts differ widely in length, and a CUDA graph knows none of them. So the card itself
lists the splits, once for all layers. Attention has programs for the longest possible list.
"""

from typing import NamedTuple

from torch import Tensor

from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton

MOST_SPLITS = tl.constexpr(128)  # No run has more, since the merge adds them one after another.
# Starting a split and merging its result take about as long as this many rows.
OVERHEAD_ROWS = tl.constexpr(512)
# Most programs of a large merge have nothing to do, so each takes several heads.
MOST_MERGING_PROGRAMS = 4096


class SplitLimits(NamedTuple):
    """What the attention kernel allows."""

    least_rows: int  # No run of this many rows is split.
    at_once: int  # The card runs this many splits at a time.
    partials: int  # There is room for this many partial results, and at least for `at_once`.


class SplitPlan(NamedTuple):
    """The splits of all runs. Longer runs come first, and so do all that have partial results."""

    # A row has its run's first token, its own place in the run, and the run's number of splits.
    # The rows that are left over are 0.
    splits: Tensor
    firsts: Tensor  # A run's first token has the row of its first split, and other tokens have -1.


@triton.jit
def rows_seen(positions, TOP_K: tl.constexpr):
    return tl.minimum(positions + 1, TOP_K) if TOP_K else positions + 1


@triton.jit
def read_split(splits, row):
    return tl.load(splits + 3 * row), tl.load(splits + 3 * row + 1), tl.load(splits + 3 * row + 2)


@triton.jit
def _run_rows(positions, run_lengths, tokens, count, TOP_K: tl.constexpr):
    """Return 0 where no run starts. Padding counts as one row, since a program must zero it."""
    starts = tokens < count
    if run_lengths is not None:
        starts &= tl.load(run_lengths + tokens, starts, 0) > 0
    return tl.where(starts, tl.maximum(1, rows_seen(tl.load(positions + tokens, starts), TOP_K)), 0)


@triton.jit(do_not_specialize=["first_token", "end_token", "least_rows", "at_once", "partials"])
def _choose_split_rows(
    positions,
    run_lengths,
    out,
    first_token,
    end_token,
    least_rows,
    at_once,
    partials,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Try 32 limits on a split's rows, and keep the one under which the card finishes first."""
    await_inputs(DEPENDENT)
    total, longest_run = 0.0, 0
    for first in range(first_token, end_token, BLOCK):
        rows = _run_rows(positions, run_lengths, first + tl.arange(0, BLOCK), end_token, TOP_K)
        total, longest_run = total + tl.sum(rows), tl.maximum(longest_run, tl.max(rows))
    # They range from a quarter of an even share to over twice it, where the partials always fit.
    shares = tl.exp2(tl.arange(0, 32) / 10 - 2) * (total / at_once)
    limits = tl.ceil(tl.minimum(shares, longest_run)).to(tl.int32)
    limits = tl.maximum(limits, tl.maximum(least_rows, tl.cdiv(longest_run, MOST_SPLITS)))

    count, partial_count = tl.zeros_like(limits), tl.zeros_like(limits)
    longest = tl.zeros_like(shares)
    for first in range(first_token, end_token, BLOCK):
        rows = _run_rows(positions, run_lengths, first + tl.arange(0, BLOCK), end_token, TOP_K)
        splits = tl.cdiv(rows[None, :], limits[:, None])
        count += tl.sum(tl.where(rows[None, :] > 1, splits, 0), axis=1)
        partial_count += tl.sum(tl.where(splits > 1, splits, 0), axis=1)
        longest = tl.maximum(longest, tl.max(rows[None, :] / tl.maximum(1, splits), axis=1))
    # Each is a bound on the time. The first is tight for equal splits, and the second for many.
    longest += OVERHEAD_ROWS
    in_waves = tl.cdiv(count, at_once) * longest
    in_turn = (total + count * OVERHEAD_ROWS) / at_once + longest
    times = tl.where(partial_count <= partials, tl.minimum(in_waves, in_turn), float("inf"))
    tl.store(out, tl.max(tl.where(times == tl.min(times), limits, 0)))


@triton.jit(do_not_specialize=["first_token", "end_token"])
def _list_splits(
    positions,
    run_lengths,
    split_rows,
    splits,
    firsts,
    first_token,
    end_token,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Each program lists the splits of one run, after those of all longer ones."""
    await_inputs(DEPENDENT)
    token, limit, row = first_token + tl.program_id(0), tl.load(split_rows), 0
    own = _run_rows(positions, run_lengths, token, end_token, TOP_K)
    for first in range(first_token, end_token, BLOCK):
        others = first + tl.arange(0, BLOCK)
        rows = _run_rows(positions, run_lengths, others, end_token, TOP_K)
        earlier = (rows > own) | ((rows == own) & (others < token))
        row += tl.sum(tl.where(earlier, tl.cdiv(rows, limit), 0))
    count, places = tl.cdiv(own, limit), tl.arange(0, MOST_SPLITS)
    tl.store(firsts + tl.program_id(0), tl.where(count > 0, row, -1))
    splits += 3 * (row + places)
    tl.store(splits, token, places < count)
    tl.store(splits + 1, places, places < count)
    tl.store(splits + 2, count, places < count)


def plan_splits(
    target: LaunchTarget,
    positions: Tensor,
    run_lengths: Tensor | None,
    tokens: range,
    top_k: int,
    limits: SplitLimits,
) -> SplitPlan:
    most = min(len(tokens) + limits.partials, len(tokens) * MOST_SPLITS.value)
    plan = SplitPlan(positions.new_zeros(most, 3), positions.new_empty(len(tokens)))
    split_rows, ends = positions.new_empty(1), (tokens.start, tokens.stop)
    _choose_split_rows[(1,)](
        positions, run_lengths, split_rows, *ends, *limits, top_k, 64, **target.options(8)
    )
    _list_splits[(len(tokens),)](
        positions, run_lengths, split_rows, *plan, *ends, top_k, 512, **target.options(4)
    )
    return plan


@triton.jit
def _merge_partials(
    partials,
    lse,
    splits,
    firsts,
    run_lengths,
    out,
    HEADS: tl.constexpr,
    LONGEST: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Combine a run's partial results, weighted by their log-sum-exp."""
    STRIDE: tl.constexpr = LONGEST * HEADS
    await_inputs(DEPENDENT)
    row = tl.load(firsts + tl.program_id(0))
    token, _, count = read_split(splits, tl.maximum(0, row))
    if (row < 0) | (count == 1):
        return
    length = 1 if run_lengths is None else tl.load(run_lengths + token)
    lanes, dims = tl.arange(0, MOST_SPLITS), tl.arange(0, BLOCK_D)
    for head in range(tl.program_id(1), length * HEADS, tl.num_programs(1)):
        first = row * STRIDE + head
        logs = tl.load(lse + first + lanes * STRIDE, lanes < count, other=float("-inf"))
        highest = tl.max(logs)
        total, acc = tl.sum(tl.exp2(logs - highest)), tl.zeros((BLOCK_D,), tl.float32)
        for place in tl.range(count, loop_unroll_factor=4):
            part = first + place * STRIDE
            values = tl.load(partials + part * LATENT + dims, dims < LATENT, other=0.0)
            acc += values * tl.exp2(tl.load(lse + part) - highest)
        own = token.to(tl.int64) * HEADS + head
        tl.store(out + own * LATENT + dims, acc / total, dims < LATENT)


def merge_partials(
    target: LaunchTarget,
    partials: Tensor,
    lse: Tensor,
    plan: SplitPlan,
    run_lengths: Tensor | None,
    out: Tensor,
) -> None:
    """`partials` are [split, head of its run, channel], and `out` is [token, head, channel]."""
    tokens, run_heads, (_, heads, latent) = len(plan.firsts), lse.shape[1], out.shape
    _merge_partials[(tokens, min(run_heads, cdiv(MOST_MERGING_PROGRAMS, tokens)))](
        *(partials, lse, *plan, run_lengths, out),
        *(heads, run_heads // heads, latent, power_of_2(latent)),
        **target.options(2),
    )
