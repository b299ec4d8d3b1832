"""Neither a long prompt nor a request of many choices holds up the requests behind it."""

import pytest

from engine.core.scheduler import MAX_TABLE_ENTRIES
from engine.core.sequence import Sequence, SequenceStatus
from protocol.overtaking import PromptWork
from protocol.requests import SamplingParams
from tests.engine.core.bare import Bare, text

COLD = text(300_000, "cold")
STEPS_ALONE = 37
HISTORY = text(20_000, "history")


def warm(pool_tokens=1 << 20, max_num_seqs=16):
    bare = Bare(pool_tokens, max_num_seqs)
    bare.run(HISTORY)
    bare.steps = 0
    return bare


def turn(seed):
    return HISTORY + text(1000, seed)


@pytest.mark.parametrize("max_tokens", [None, 1], ids=["prefill", "unified"])
@pytest.mark.parametrize("steps_before", [0, 1, 20, 36])
def test_a_short_turn_behind_cold_prompts_is_computed_in_the_next_step(max_tokens, steps_before):
    bare = warm()
    bare.add(COLD, max_tokens)
    bare.add(text(300_000, "another"), max_tokens)
    for _ in range(steps_before):
        bare.step()
    short = bare.add(turn(0), max_tokens)
    assert short in bare.step()
    assert short.status in (SequenceStatus.PREFILLED, SequenceStatus.FINISHED)


@pytest.mark.parametrize("turns_per_step", [1, 8])
def test_a_long_prompt_loses_at_most_a_tenth_to_any_number_of_short_turns(turns_per_step):
    bare, turns = warm(), []
    cold = bare.add(COLD)
    while cold.status is not SequenceStatus.PREFILLED:
        turns += [bare.add(turn(len(turns) + i)) for i in range(turns_per_step)]
        bare.step()
    assert STEPS_ALONE < bare.steps <= 1.1 * STEPS_ALONE
    assert sum(short.status is SequenceStatus.PREFILLED for short in turns) >= 20


def test_short_turns_pass_a_prompt_that_waits_for_pages_but_do_not_starve_it():
    bare = warm(pool_tokens=310_000)
    running = [bare.add(turn("first"), max_tokens=10)]
    bare.step()
    cold = bare.add(COLD, max_tokens=1)
    # Their answers overlap, so their history would be held for as long as they kept coming.
    while cold.status is SequenceStatus.WAITING:
        assert bare.steps < 100
        running.append(bare.add(turn(bare.steps), max_tokens=10))
        bare.step()
    assert sum(short.status is SequenceStatus.FINISHED for short in running) >= 20


def test_a_handoff_does_not_wait_for_prompts_that_are_computed_here():
    bare = warm()
    bare.add(COLD, max_tokens=1)
    bare.step()
    bare.add(text(100_000, "local"), max_tokens=1)
    remote = bare.add(text(100_000, "remote"), max_tokens=1, min_remote_tokens=0)
    bare.step()
    assert remote in bare.step()


def fork(bare, n, max_tokens, length=300):
    parent = bare.add(text(length, "parent"))
    while parent.status is not SequenceStatus.PREFILLED:
        bare.step()
    sampling = SamplingParams(max_tokens=max_tokens)
    choices = [Sequence(parent.tokens[:], length, sampling, choice=i) for i in range(n)]
    for choice in choices:
        bare.scheduler.fork(parent, choice)
    bare.scheduler.end(parent)
    return choices


@pytest.mark.parametrize("max_num_seqs", [16, 64])
def test_64_choices_take_the_whole_batch_only_while_nobody_else_wants_it(max_num_seqs):
    bare = Bare(1 << 20, max_num_seqs)
    choices = fork(bare, 64, max_tokens=20)
    assert len(bare.step()) == max_num_seqs
    others = [bare.add(text(100, seed), max_tokens=5) for seed in range(max_num_seqs - 1)]
    bare.step()
    assert set(bare.step()) == {choices[0], *others}
    bare.finish(*others, *choices)
    assert {len(choice.answer) for choice in choices} == {20}
    assert not bare.scheduler.counters.preemptions and not bare.cache.counts().held


def test_the_choices_of_a_long_prompt_bring_their_page_tables_over_several_steps():
    bare = Bare(1 << 20, max_num_seqs=64)
    choices = fork(bare, 64, max_tokens=20, length=200_000)
    other = bare.add(text(100, "other"), max_tokens=5)
    entries = sum(len(table.held) for table in choices[0].kv.tables)
    first = bare.step()
    assert other in first and len(first) - 1 == -(-MAX_TABLE_ENTRIES // entries) < 16
    bare.finish(other, *choices)
    assert {len(choice.answer) for choice in choices} == {20}


@pytest.mark.parametrize(("length", "announced"), [(1000, 16), (100_000, 3)])
def test_of_a_long_prompts_choices_only_the_last_are_announced(length, announced):
    bare, ended = Bare(1 << 20, max_num_seqs=16), []
    choices = fork(bare, 16, max_tokens=20, length=length)
    assert len(bare.cache.conversations) == 1  # The prompt itself has been announced.
    bare.cache.end_watchers.append(ended.append)
    for choice in choices:
        bare.scheduler.end(choice)
    assert [len(each.hashes) for each in ended] == [length // bare.cache.block] * announced
    assert not bare.cache.counts().held


@pytest.mark.parametrize("steps_before", [300, 700])
def test_extra_choices_give_up_their_pages_too(steps_before):
    bare = Bare(16_384, max_num_seqs=64, step_tokens=512)
    choices = fork(bare, 64, max_tokens=1500)
    for _ in range(steps_before):
        bare.step()
    newcomer = bare.add(text(2000, "newcomer"), max_tokens=2)
    assert any(newcomer in bare.step() for _ in range(3))
    for choice in choices:
        bare.scheduler.end(choice)
    bare.finish(newcomer)
    assert not bare.cache.counts().held


def test_turns_with_long_histories_use_up_the_allowance_sooner():
    cold, passing = PromptWork(300_000, 300_000), []
    for history in 115_000, 500_000:
        turn = PromptWork(history + 1000, 1000)
        passing.append(
            sum(turn.may_overtake(cold, n * turn.delay_to(cold), 8192) for n in range(99))
        )
    assert passing == [25, 13]


def test_every_choice_ends_although_other_requests_always_wait():
    bare = Bare(1 << 20, max_num_seqs=2)
    choices = fork(bare, 8, max_tokens=3)
    while any(choice.status is not SequenceStatus.FINISHED for choice in choices):
        assert bare.steps < 50
        bare.add(text(10, bare.steps), max_tokens=3)
        bare.step()
