"""The number of drafts follows their chances, and what steps cost."""

import math
import random
from collections import deque

import numpy as np
import pytest

from engine.core.kv_cache_manager import KVCacheManager
from engine.core.scheduler import EngineOutput, Scheduler
from engine.core.scheduler_output import ModelRunnerOutput
from engine.core.sequence import Sequence
from engine.spec_decode.acceptance import Acceptance
from engine.spec_decode.draft_budget import MEMORY_STEPS, DraftBudget
from engine.spec_decode.drafts import DraftManager
from protocol.layout import PoolLayout
from protocol.requests import SamplingParams
from tests.engine.core.test_overlap import kv_group

LIKELY, UNLIKELY = [0.9] * 5, [0.2] * 5


def settle(budget, chances, cost, steps=30):
    """Serves the same batch again and again, and gives each step's lengths."""
    history = []
    for _ in range(steps):
        history.append(budget.lengths(np.array(chances), drafting=False))
        tokens = len(chances) + sum(history[-1])
        budget.observe(tokens, cost(tokens), 0, 0)
    return history


def rate(chances, lengths, cost):
    pairs = zip(chances, lengths, strict=True)
    expected = sum(math.prod(own[:n]) for own, length in pairs for n in range(length + 1))
    return expected / cost(len(lengths) + sum(lengths))


def test_every_draft_with_a_chance_is_verified_while_tokens_are_free():
    assert settle(DraftBudget(), [LIKELY, UNLIKELY], lambda tokens: 1)[-1] == [5, 1]


def test_none_is_verified_when_each_costs_as_much_as_a_sure_token():
    assert settle(DraftBudget(), [LIKELY] * 256, lambda tokens: tokens)[-1] == [0] * 256


@pytest.mark.parametrize("sequences", [2, 6, 32, 200])
@pytest.mark.parametrize("fixed", [3, 30, 300])
def test_the_choice_is_close_to_the_best_of_all(sequences, fixed):
    def cost(tokens):
        return fixed + tokens

    half = sequences // 2
    chances = [UNLIKELY, LIKELY] * half
    chosen = settle(DraftBudget(), chances, cost)[-1]
    best = max(rate(chances, [a, b] * half, cost) for a in range(6) for b in range(6))
    assert rate(chances, chosen, cost) > 0.93 * best


def test_one_slow_step_does_not_rule_its_size_out_for_good():
    budget = DraftBudget()
    budget.observe(6, 100, 0, 0)
    history = settle(budget, [LIKELY], lambda tokens: 1, MEMORY_STEPS + 5)
    assert history[20] < [5] == history[-1]


def test_a_stall_in_a_known_size_does_not_change_the_choice():
    budget = DraftBudget()
    assert settle(budget, [LIKELY], lambda tokens: 1)[-1] == [5]
    for tokens in (5, 6):
        budget.observe(tokens, 100, 0, 0)
    assert settle(budget, [LIKELY], lambda tokens: 1, steps=1) == [[5]]


def test_chances_follow_confidences_and_one_that_is_not_a_number_counts_as_none():
    acceptance = Acceptance(3, 5)
    for _ in range(30):
        acceptance.note_confidences(np.arange(3), np.array([[math.nan] * 5, LIKELY, UNLIKELY]))
    assert acceptance.chances([0, 1, 2])[:, 0] == pytest.approx([0, 0.9, 0.2], abs=0.01)


class Serving:
    """A scheduler two steps deep, on a device whose times are modelled. Nothing is really timed."""

    def __init__(self, batch, method):
        cache = KVCacheManager(PoolLayout((kv_group(4096),), (4 * batch,)))
        self.scheduler, self.method = Scheduler(cache, batch, 8192), method
        self.drafts = DraftManager(5, batch, has_drafter=method != "ngram")
        if method == "ngram":
            self.drafts.guess = lambda sequence, count: [1] * count
        for choice in range(batch):
            self.scheduler.add(Sequence([1], 1, SamplingParams(max_tokens=16000), choice))
        self.in_flight, self.draws = deque(), random.Random(0)

    @staticmethod
    def seconds(tokens):
        return 1 + tokens / 256

    def speed_up(self, steps, chance):
        """Against plain steps, when a sequence's drafts are each right with `chance(choice)`."""
        before, elapsed = self.scheduler.counters.tokens_generated, 0
        for _ in range(steps):
            while len(self.in_flight) < 2:
                planned = self.drafts.plan(self.scheduler.running)
                self.in_flight.append(
                    step := self.scheduler.schedule(EngineOutput(), False, planned)
                )
                step.plan.run_drafter = self.drafts.run_drafter
                self.drafts.launched(step)
            result = self.run(step := self.in_flight.popleft(), chance)
            self.scheduler.update_from_output(step, result, EngineOutput())
            self.drafts.observe(step, result)
            elapsed += result.model_s + result.drafter_s
        batch = len(self.scheduler.running)
        tokens = self.scheduler.counters.tokens_generated - before
        return tokens / elapsed / (batch / self.seconds(batch))

    def run(self, step, chance):
        plan = step.plan
        result = ModelRunnerOutput([1] * plan.decodes, model_s=self.seconds(plan.decodes))
        for first, length in plan.runs():
            right, accepted = chance(step.sequences[first].choice), 0
            while accepted < length - 1 and self.draws.random() < right:
                accepted += 1
            result.accepted.append(accepted)
        if plan.run_drafter:
            result.drafter_s = 0.3 * self.seconds(5 * len(result.accepted))
            if self.method == "dspark":  # It is always sure of itself.
                result.confidences = [LIKELY] * len(result.accepted)
        return result


@pytest.mark.parametrize("method", ["dspark", "mtp", "ngram"])
@pytest.mark.parametrize("batch", [1, 32, 256])
def test_drafts_that_are_never_right_cost_little(batch, method):
    serving = Serving(batch, method)
    serving.speed_up(50, lambda choice: 0)
    assert serving.speed_up(600, lambda choice: 0) > 0.93


@pytest.mark.parametrize("method", ["dspark", "mtp", "ngram"])
@pytest.mark.parametrize("batch", [1, 32])
def test_drafts_are_taken_up_again_once_they_are_right(batch, method):
    serving = Serving(batch, method)
    serving.speed_up(200, lambda choice: 0)
    serving.speed_up(300, lambda choice: 0.9)
    assert serving.speed_up(100, lambda choice: 0.9) > 1.9


def test_drafts_go_to_the_requests_whose_drafts_are_right():
    serving = Serving(128, "ngram")
    serving.speed_up(100, lambda choice: 0.95 * (choice % 2))
    planned = serving.drafts.plan(serving.scheduler.running)
    wrong, right = (sum(d.length for s, d in planned.items() if s.choice % 2 == n) for n in (0, 1))
    assert right > 2 * 64 and wrong < 32
