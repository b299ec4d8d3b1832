"""The policy on simulated traffic whose mix of prompt and answer lengths shifts."""

import copy
import itertools
import math
from dataclasses import replace

import pytest

from deploy.controller.autoscaler_policy import Goals, History, PoolLoad, Window, decide
from protocol.cluster import ROLES
from tests.deploy.autoscaler.simulation import Mix, Simulation, fewest_workers

HOUR = 3600
TTFT_S, TPOT_S = 1.0, 0.03
# At this rate, each of the mixes below needs about 200 workers.
FULL_RATE = 600
BALANCED, LONG_PROMPTS, LONG_ANSWERS = (2000, 500), (5000, 150), (500, 750)


def goals(least=1, most=256):
    return Goals(TTFT_S, TPOT_S, dict.fromkeys(ROLES, least), dict.fromkeys(ROLES, most))


def sized_for(mix, **options):
    sizes = {role: math.ceil(1.25 * n) for role, n in fewest_workers(mix, TPOT_S).items()}
    return Simulation(goals(), sizes, **options)


def missed(minutes):
    return [minute for minute in minutes if minute.ttft_s > TTFT_S or minute.tpot_s > TPOT_S]


def reversals(sizes, role):
    """How often a pool turned from growing to shrinking, or back."""
    steps = [after[role] - before[role] for before, after in itertools.pairwise(sizes)]
    return sum(a * b < 0 for a, b in itertools.pairwise(filter(None, steps)))


@pytest.mark.parametrize(
    ("rate", "capacity", "minutes_to_recover"),
    [(12, math.inf, 10), (60, math.inf, 10), (FULL_RATE, math.inf, 10), (FULL_RATE, 256, 20)],
)
def test_the_targets_are_held_as_the_mix_shifts(rate, capacity, minutes_to_recover):
    mixes = [Mix(rate, *lengths) for lengths in (BALANCED, LONG_PROMPTS, LONG_ANSWERS, BALANCED)]
    scaled, fixed = (sized_for(mixes[0], capacity=capacity) for _ in range(2))
    for mix in mixes:
        hour = scaled.run(HOUR, mix).minutes[-60:]
        assert not missed(hour[minutes_to_recover:])
        assert all(reversals([minute.sizes for minute in hour], role) <= 1 for role in ROLES)
        assert sum(scaled.sizes.values()) <= 1.7 * sum(fewest_workers(mix, TPOT_S).values()) + 1
        fixed.run(HOUR, mix, scaling=False)
    assert len(missed(fixed.minutes)) > 60


def test_it_switches_roles_before_it_asks_for_workers():
    simulation = Simulation(goals(), {"prefill": 200, "decode": 56})
    simulation.run(HOUR // 4, Mix(FULL_RATE, *LONG_ANSWERS))
    first = simulation.changes[0]
    assert first.switched > 0 and first.started == 0
    assert sum(c.switched for c in simulation.changes) > sum(c.started for c in simulation.changes)
    assert not missed(simulation.minutes[-5:])


def test_pools_on_their_own_nodes_give_up_nothing_for_each_other():
    simulation = Simulation(replace(goals(), share_nodes=False), {"prefill": 200, "decode": 56})
    simulation.run(HOUR // 2, Mix(FULL_RATE, *LONG_ANSWERS))
    assert not any(change.switched for change in simulation.changes)
    assert simulation.sizes["prefill"] < 100 and not missed(simulation.minutes[-5:])


def test_it_asks_for_workers_when_no_pool_has_any_to_spare():
    simulation = sized_for(Mix(60, *BALANCED)).run(HOUR // 2, Mix(180, *BALANCED))
    assert not any(change.switched for change in simulation.changes)
    assert sum(change.started for change in simulation.changes) > 30
    assert not missed(simulation.minutes[-15:])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rate", [3, 8.5, 17, 45, 500])
def test_it_does_not_flap_under_steady_random_traffic(rate, seed):
    mix = Mix(rate, *BALANCED)
    simulation = sized_for(mix, seed=seed).run(2 * HOUR, mix)
    sizes = [minute.sizes for minute in simulation.minutes]
    assert all(reversals(sizes, role) <= 1 for role in ROLES)
    assert len(simulation.changes) <= 4
    assert len(missed(simulation.minutes)) <= 4


def test_it_does_not_follow_a_mix_that_swings_every_two_minutes():
    mixes = [Mix(60, 3000, 300), Mix(60, 1000, 600)]
    simulation = sized_for(mixes[0]).run(2 * HOUR, lambda now: mixes[now // 120 % 2])
    assert len([change for change in simulation.changes if change.at > HOUR]) <= 2  # of 30 swings
    assert not missed(simulation.minutes[60:])


def test_it_stays_within_its_bounds():
    simulation = Simulation(goals(least=3, most=10), {"prefill": 4, "decode": 4})
    assert max(simulation.run(HOUR // 4, Mix(200, *BALANCED)).sizes.values()) == 10
    assert simulation.run(3 * HOUR, Mix(0, *BALANCED)).sizes == {"prefill": 3, "decode": 3}
    assert all(3 <= n <= 10 for change in simulation.changes for n in change.sizes.values())


def test_a_target_that_no_number_of_workers_can_meet_adds_none():
    hopeless = Goals(0.01, 0.001, goals().least, goals().most)
    simulation = Simulation(hopeless, {"prefill": 2, "decode": 2}).run(HOUR, Mix(0.3, 2000, 200))
    assert sum(simulation.sizes.values()) <= 4


def test_one_bad_window_changes_nothing_and_the_policy_keeps_no_state():
    sizes = {"prefill": 4, "decode": 4}
    calm = PoolLoad(ready=4, busy=0.7, sequences=20, fullness=0.7, tokens_per_s=1000)
    swamped = PoolLoad(ready=4, busy=1, sequences=20, fullness=0.7, tokens_per_s=1000)
    bad = Window(30, 5.0, 0.02, {"prefill": swamped, "decode": calm})
    wanted, memory = decide(goals(), sizes, bad, History())
    assert wanted == sizes
    arguments = (goals(), sizes, bad, memory)
    untouched = copy.deepcopy(arguments)
    assert decide(*arguments) == decide(*arguments)
    assert decide(*arguments)[0]["prefill"] > 4
    assert arguments == untouched
