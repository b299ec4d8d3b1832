"""Splits a step's contexts so that all cores finish together, and merges the partial results.

Agents' contexts differ widely in length, and a CUDA graph knows none of them. So the card itself
makes a plan, once for all layers. It has an entry for each split: the run's first token, the
split's place in the run, and the run's number of splits. Longer runs come first, so the entries
that have partial results lie at the front. The entries that are left over are 0.

A run is a token with any drafts that share its pass over the rows, as in `engine.kernels.runs`.
"""

from typing import NamedTuple

from torch import Tensor

from engine.kernels.launch import LaunchTarget, await_inputs, cdiv, power_of_2, tl, triton

MOST_SPLITS = tl.constexpr(128)  # No run has more, since the merge adds them one after another.
# Starting a split and merging its result take about as long as this many rows.
OVERHEAD_ROWS = tl.constexpr(512)
MERGING_PROGRAMS = 4096  # About this many fit on a card at once.


class SplitLimits(NamedTuple):
    """What the attention kernel allows."""

    least_rows: int  # A run of this many rows, or fewer, is never split.
    at_once: int  # The card runs this many splits at a time.
    most_partials: int  # This many partial results have room. It is at least `at_once`.


@triton.jit
def rows_seen(positions, TOP_K: tl.constexpr):
    return tl.minimum(positions + 1, TOP_K) if TOP_K else positions + 1


@triton.jit
def read_entry(plan, entry):
    return tl.load(plan + 3 * entry), tl.load(plan + 3 * entry + 1), tl.load(plan + 3 * entry + 2)


@triton.jit
def _run_rows(positions, run_lengths, tokens, end_token, TOP_K: tl.constexpr):
    """Return 0 where no run starts. Padding counts as one row, since a program must zero it."""
    starts = tokens < end_token
    if run_lengths is not None:
        starts &= tl.load(run_lengths + tokens, starts, 0) > 0
    return tl.where(starts, tl.maximum(1, rows_seen(tl.load(positions + tokens, starts), TOP_K)), 0)


@triton.jit(do_not_specialize=["first_token", "end_token", *SplitLimits._fields])
def _choose_split_size(
    positions,
    run_lengths,
    out,
    first_token,
    end_token,
    least_rows,
    at_once,
    most_partials,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """A size is the most rows in a split. Try 32, and keep the one that ends the step soonest."""
    await_inputs(DEPENDENT)
    total, longest_run = 0.0, 0
    for first in range(first_token, end_token, BLOCK):
        rows = _run_rows(positions, run_lengths, first + tl.arange(0, BLOCK), end_token, TOP_K)
        total, longest_run = total + tl.sum(rows), tl.maximum(longest_run, tl.max(rows))
    # The sizes range from a quarter of an even share to over twice it. A run that is split has
    # under 2 * rows / size splits, so at the largest size the partial results always have room.
    shares = tl.exp2(tl.arange(0, 32) / 10 - 2) * (total / at_once)
    sizes = tl.ceil(tl.minimum(shares, longest_run)).to(tl.int32)
    sizes = tl.maximum(sizes, tl.maximum(least_rows, tl.cdiv(longest_run, MOST_SPLITS)))

    all_splits, partials, longest = tl.zeros_like(sizes), tl.zeros_like(sizes), 0 * shares
    for first in range(first_token, end_token, BLOCK):
        rows = _run_rows(positions, run_lengths, first + tl.arange(0, BLOCK), end_token, TOP_K)
        splits = tl.cdiv(rows[None, :], sizes[:, None])
        all_splits += tl.sum(tl.where(rows[None, :] > 1, splits, 0), axis=1)  # Padding is quick.
        partials += tl.sum(tl.where(splits > 1, splits, 0), axis=1)
        longest = tl.maximum(longest, tl.max(rows[None, :] / tl.maximum(1, splits), axis=1))
    # The step takes no longer than it would in waves that each wait for the longest split. Nor
    # does it take longer than an even share of the work, with the longest split after that.
    longest += OVERHEAD_ROWS
    in_waves = tl.cdiv(all_splits, at_once) * longest
    in_shares = (total + all_splits * OVERHEAD_ROWS) / at_once + longest
    times = tl.where(partials <= most_partials, tl.minimum(in_waves, in_shares), float("inf"))
    tl.store(out, tl.max(tl.where(times == tl.min(times), sizes, 0)))


@triton.jit(do_not_specialize=["first_token", "end_token"])
def _list_splits(
    positions,
    run_lengths,
    split_size,
    plan,
    first_token,
    end_token,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Each program writes the entries of one run, after those of all longer ones."""
    await_inputs(DEPENDENT)
    token, size, first_entry = first_token + tl.program_id(0), tl.load(split_size), 0
    own_rows = _run_rows(positions, run_lengths, token, end_token, TOP_K)
    for first in range(first_token, end_token, BLOCK):
        others = first + tl.arange(0, BLOCK)
        rows = _run_rows(positions, run_lengths, others, end_token, TOP_K)
        earlier = (rows > own_rows) | ((rows == own_rows) & (others < token))
        first_entry += tl.sum(tl.where(earlier, tl.cdiv(rows, size), 0))
    splits, places = tl.cdiv(own_rows, size), tl.arange(0, MOST_SPLITS)
    entries = plan + 3 * (first_entry + places)
    tl.store(entries, token, places < splits)
    tl.store(entries + 1, places, places < splits)
    tl.store(entries + 2, splits, places < splits)


def plan_splits(
    target: LaunchTarget,
    positions: Tensor,
    run_lengths: Tensor | None,
    tokens: range,
    top_k: int,
    limits: SplitLimits,
) -> Tensor:
    """Return the plan [entry, 3] for some tokens. Its length does not depend on their contexts."""
    entries = min(len(tokens) + limits.most_partials, len(tokens) * MOST_SPLITS.value)
    plan, split_size = positions.new_zeros(entries, 3), positions.new_empty(1)
    ends = tokens.start, tokens.stop
    _choose_split_size[(1,)](
        positions, run_lengths, split_size, *ends, *limits, top_k, 64, **target.options(8)
    )
    _list_splits[(len(tokens),)](
        positions, run_lengths, split_size, plan, *ends, top_k, 512, **target.options(4)
    )
    return plan


@triton.jit
def _merge_partials(
    partials,
    lse,
    plan,
    run_lengths,
    out,
    HEADS: tl.constexpr,
    LONGEST: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """Combine a run's partial results, weighted by their log-sum-exp.

    The programs of all its entries take turns at its heads, so more splits get more programs.
    """
    STRIDE: tl.constexpr = LONGEST * HEADS
    await_inputs(DEPENDENT)
    token, place, splits = read_entry(plan, tl.program_id(1))
    if splits <= 1:
        return
    length = 1 if run_lengths is None else tl.load(run_lengths + token)
    lanes, dims = tl.arange(0, MOST_SPLITS), tl.arange(0, BLOCK_D)
    first_head = place * tl.num_programs(0) + tl.program_id(0)
    for head in range(first_head, length * HEADS, splits * tl.num_programs(0)):
        first = (tl.program_id(1) - place) * STRIDE + head
        logs = tl.load(lse + first + lanes * STRIDE, lanes < splits, other=float("-inf"))
        highest = tl.max(logs)
        total, acc = tl.sum(tl.exp2(logs - highest)), tl.zeros((BLOCK_D,), tl.float32)
        for split in tl.range(splits, loop_unroll_factor=4):
            part = first + split * STRIDE
            values = tl.load(partials + part * LATENT + dims, dims < LATENT, other=0.0)
            acc += values * tl.exp2(tl.load(lse + part) - highest)
        own = token.to(tl.int64) * HEADS + head
        tl.store(out + own * LATENT + dims, acc / total, dims < LATENT)


def merge_partials(
    target: LaunchTarget,
    partials: Tensor,
    lse: Tensor,
    plan: Tensor,
    run_lengths: Tensor | None,
    out: Tensor,
) -> None:
    """`partials` are [entry, head of its run, channel], and `out` is [token, head, channel]."""
    entries, run_heads, (_, heads, latent) = min(len(plan), len(lse)), lse.shape[1], out.shape
    # A run that is split has at least two entries, so none needs programs for over half its heads.
    _merge_partials[(min(cdiv(run_heads, 2), cdiv(MERGING_PROGRAMS, entries)), entries)](
        *(partials, lse, plan, run_lengths, out),
        *(heads, run_heads // heads, latent, power_of_2(latent)),
        **target.options(2),
    )
