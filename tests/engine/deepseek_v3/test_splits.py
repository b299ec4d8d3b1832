"""The plan that divides a step's contexts among the cores."""

import heapq
import random

import pytest
import torch

from engine.batch import PADDING
from engine.kernels.launch import LaunchTarget
from engine.kernels.mla.splits import SplitLimits, plan_splits
from tests.engine.deepseek_v4.test_interpreted import setup_for

H100 = SplitLimits(least_rows=128, at_once=66, most_partials=264)


def agents(count):
    draws = random.Random(count)
    return [int(draws.lognormvariate(10.5, 0.7)) for _ in range(count)]


def planned(contexts, run_lengths=None, first=0, top_k=0):
    """Return the entries that are in use."""
    setup, positions = setup_for(), torch.tensor(contexts, dtype=torch.int32) - 1
    target = LaunchTarget(setup.platform, False, setup.tiles)
    lengths = run_lengths and torch.tensor(run_lengths, dtype=torch.int32)
    plan = plan_splits(target, positions, lengths, range(first, len(contexts)), top_k, H100)
    return [tuple(entry) for entry in plan.tolist() if any(entry)]


@pytest.mark.parametrize(
    "contexts",
    [[1], [1 << 20], [129, 128, PADDING + 1], agents(70), [1 << 20] * 200, [9] * 520 + [50_000]],
    ids=["one row", "one long", "short", "agents", "all long", "many"],
)
def test_every_split_is_listed_once_and_has_room_for_its_result(interpreted, contexts):
    entries = interpreted(planned, contexts)
    counts = {token: count for token, _, count in entries}
    longest_first = sorted(range(len(contexts)), key=lambda token: -contexts[token])
    assert entries == [(t, place, counts[t]) for t in longest_first for place in range(counts[t])]
    assert all(count == 1 for _, _, count in entries[H100.most_partials :])
    assert all(count == 1 or 64 * count <= contexts[token] for token, count in counts.items())


@pytest.mark.parametrize(
    ("contexts", "most"),
    [
        ([33_000] * 32, 1.04),
        ([1 << 20], 1.04),
        (agents(16), 1.2),
        (agents(32), 1.2),
        (agents(100), 1.2),
        ([8000] * 200 + [400_000], 1.2),
    ],
    ids=["even", "alone", "16 agents", "32 agents", "100 agents", "one long among many"],
)
def test_no_core_gets_much_more_than_an_even_share(interpreted, contexts, most):
    rows_of_cores = [0] * H100.at_once
    for token, _, count in interpreted(planned, contexts):  # The first free core takes it.
        heapq.heapreplace(rows_of_cores, rows_of_cores[0] + contexts[token] / count)
    assert max(rows_of_cores) <= most * sum(contexts) / H100.at_once


def test_contexts_that_fill_the_card_evenly_are_split_no_further(interpreted):
    splits = interpreted(planned, range(33_000, 33_032))
    assert {count for _, _, count in splits} == {2}


def test_drafts_and_earlier_tokens_get_no_splits_and_chosen_rows_few(interpreted):
    contexts, run_lengths = [9000, 100, 101, 5000, 5001, 5002], [1, 2, 0, 3, 0, 0]
    splits = interpreted(planned, contexts, run_lengths, 1, 256)
    assert splits == [(3, 0, 2), (3, 1, 2), (1, 0, 1)]
