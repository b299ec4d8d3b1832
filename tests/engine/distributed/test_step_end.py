"""The leader frees a step's pages on every rank once its own part of that step has ended."""

import pytest

from protocol.requests import SamplingParams
from tests.support.oracle import random_prompt
from tests.support.ranks import Group


def note_late_writes(runner):
    """Fills with whether each step changed the pool after the last sum that its leader awaits."""
    group, launch, late, seen = runner.ranks.tensor, runner.launch, [], []
    all_reduce = group.all_reduce

    def note_pool(x):
        seen[:] = [runner.pool.array.tobytes()]
        return all_reduce(x)

    def note_step(*arguments, **options):
        step = launch(*arguments, **options)
        late.append(seen != [runner.pool.array.tobytes()])
        return step

    group.all_reduce, runner.launch = note_pool, note_step
    return late


@pytest.mark.parametrize(
    ("drafter", "prefill_only"),
    [(None, False), ("with_head", False), ("with_dspark", False), ("with_dspark", True)],
)
def test_no_follower_writes_kv_after_its_leader_could_have_finished(
    request, tiny_model, drafter, prefill_only
):
    folder = request.getfixturevalue(drafter).folder if drafter else tiny_model()
    settings = {"speculative_tokens": 2 if drafter else 0, "prefill_only": prefill_only}
    with Group(folder, 2, max_num_batched_tokens=8, kv_cache_tokens=512, **settings) as group:
        late = note_late_writes(group.runners[1])
        # The first step samples nothing, the second ends the prompt, and the third decodes.
        group.generate([[random_prompt(12)]], SamplingParams(max_tokens=2))
    assert late == [False] * 3
