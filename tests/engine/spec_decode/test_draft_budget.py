"""The number of drafts follows their confidence, and what steps cost."""

import math

import pytest

from engine.spec_decode.draft_budget import MEMORY_STEPS, DraftBudget

LIKELY, UNLIKELY = [0.9] * 5, [0.2] * 5


def settle(budget, confidences, cost, steps=30):
    """Serves the same batch again and again, and gives each step's lengths."""
    history = []
    for _ in range(steps):
        history.append(budget.lengths(confidences))
        tokens = len(confidences) + sum(history[-1])
        budget.observe(tokens, cost(tokens))
    return history


def rate(confidences, lengths, cost):
    pairs = zip(confidences, lengths, strict=True)
    expected = sum(math.prod(own[:n]) for own, length in pairs for n in range(length + 1))
    return expected / cost(len(lengths) + sum(lengths))


def test_every_draft_is_verified_while_tokens_are_free():
    assert settle(DraftBudget(), [LIKELY, UNLIKELY], lambda tokens: 1)[-1] == [5, 5]


def test_none_is_verified_when_each_costs_as_much_as_a_sure_token():
    assert settle(DraftBudget(), [LIKELY] * 256, lambda tokens: tokens)[-1] == [0] * 256


@pytest.mark.parametrize("sequences", [2, 6, 32, 200])
@pytest.mark.parametrize("fixed", [3, 30, 300])
def test_the_choice_is_close_to_the_best_of_all(sequences, fixed):
    def cost(tokens):
        return fixed + tokens

    half = sequences // 2
    confidences = [UNLIKELY, LIKELY] * half
    chosen = settle(DraftBudget(), confidences, cost)[-1]
    best = max(rate(confidences, [a, b] * half, cost) for a in range(6) for b in range(6))
    assert rate(confidences, chosen, cost) > 0.93 * best


def test_one_slow_step_does_not_rule_its_size_out_for_good():
    budget = DraftBudget()
    budget.observe(6, 100)
    history = settle(budget, [LIKELY], lambda tokens: 1, MEMORY_STEPS + 5)
    assert history[20] < [5] == history[-1]


def test_a_confidence_that_is_not_a_number_counts_as_none():
    lengths = settle(DraftBudget(), [[math.nan] * 5, LIKELY], lambda tokens: 10 + tokens)[-1]
    assert lengths[0] == 0 < lengths[1]
