"""Overlapped steps, a GPU's normal mode, give the answers of steps that run one at a time."""

import itertools
import random
from pathlib import Path

import pytest

from engine.core.sequence import Sequence
from engine.engine import Engine
from protocol.config import EngineConfig
from protocol.requests import YIELDING_PRIORITY, SamplingParams
from tests.engine.driver import SMALL, small_runner
from tests.engine.spec_decode.injection import inject, inject_answers, verify_all
from tests.engine.spec_decode.test_output import DRAFTS, HOT, PROMPTS, REQUESTS, ask_all, by_prompt
from tests.support.late_runner import finishing_when, load_late_runner
from tests.support.oracle import random_prompt
from tests.support.ranks import Group
from tests.worker.rig import Rig
from tests.worker.test_sampling import GRAMMAR

SETTINGS = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
ANSWER = 24


@pytest.fixture(scope="module", params=["plain", "ngram", "mtp"])
def rigs(request, tiny_model, with_head):
    """One engine whose steps finish at once, and a pair whose steps finish late."""
    folder = with_head.folder if request.param == "mtp" else tiny_model("qwen2-mixed")
    drafts = None if request.param == "plain" else DRAFTS
    with (
        Rig(folder, prefill=0, **SETTINGS) as prompt,
        Rig(folder, load=load_late_runner, speculative_tokens=drafts, **SETTINGS) as late,
    ):
        yield prompt, late
        assert late.prefill.engine.runner.overlapped


@pytest.mark.parametrize("kind", [*REQUESTS, "more choices than fit"])
def test_answers_do_not_change(rigs, kind):
    prompt, late = rigs
    asked = REQUESTS.get(kind, {"request": {"choices": (0, 1, 2)}, **HOT, "presence_penalty": 1})
    expected = ask_all(prompt, PROMPTS, ANSWER, **asked)
    if late.decode.engine.drafts:
        inject_answers(late.decode, by_prompt(PROMPTS, expected), itertools.cycle([1, 3, 0, 2]))
    before = late.decode.engine.runner.overlapped
    answers = ask_all(late, PROMPTS, ANSWER, **asked)
    assert late.decode.engine.runner.overlapped > before
    for answer, wanted in zip(answers, expected, strict=True):
        assert (answer.choices, answer.finish_reasons) == (wanted.choices, wanted.finish_reasons)
        for ours, theirs in zip(answer.logprobs[0], wanted.logprobs[0], strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)


def test_answers_that_skip_steps_for_their_masks_do_not_change(rigs, monkeypatch):
    def skip_some(running, waiting):
        return {sequence for sequence in running if draws.random() < 0.5}

    (prompt, late), draws = rigs, random.Random(0)
    asked = {"request": {"choices": (0, 1, 2)}, "grammar": GRAMMAR, "presence_penalty": 1, **HOT}
    expected = ask_all(prompt, PROMPTS, ANSWER, **asked)
    engine = late.decode.engine
    if engine.drafts:
        inject_answers(late.decode, by_prompt(PROMPTS, expected), itertools.cycle([1, 3, 0, 2]))
    monkeypatch.setattr(engine.grammars, "plan", skip_some)
    overlapped, accepted = engine.runner.overlapped, late.decode.status.accepted_drafts
    answers = ask_all(late, PROMPTS, ANSWER, **asked)
    assert engine.runner.overlapped > overlapped
    assert (late.decode.status.accepted_drafts > accepted) == bool(engine.drafts)
    assert by_prompt(PROMPTS, answers) == by_prompt(PROMPTS, expected)


def test_a_first_token_waits_for_no_launch_while_the_device_has_work(tiny_model):
    runner, finished = small_runner(tiny_model()), set()
    runner.launch, runner.max_steps_in_flight = finishing_when(runner, finished.__contains__), 2
    engine = Engine(runner)
    engine.scheduler.add(Sequence([5, 6], 2, SamplingParams(max_tokens=8)))
    first, second = (engine.step().launched and engine.newest_step for _ in range(2))
    finished.add(first)
    output = engine.step()
    assert output.sampled and output.stepped and not output.launched
    assert engine.step().launched
    finished.add(second)
    output = engine.step()
    assert output.sampled and output.launched


def late_engine(folder, **settings):
    config = EngineConfig(folder=str(folder), speculative_tokens=DRAFTS, **(SMALL | settings))
    return Engine(load_late_runner(config))


@pytest.mark.parametrize("drafter", ["with_head", "with_dspark"])
def test_a_step_verifies_drafts_that_the_host_has_not_seen(request, drafter):
    """At this temperature the noise alone picks each token, so every draft must be right."""
    folder, steps = request.getfixturevalue(drafter).folder, 4
    hot = SamplingParams(max_tokens=1 + steps * (1 + DRAFTS), temperature=1e6)
    engine = late_engine(folder)
    verify_all(engine.drafts)
    assert engine.generate(PROMPTS[:2], hot) == Engine(small_runner(folder)).generate(
        PROMPTS[:2], hot
    )
    assert engine.runner.overlapped == steps
    assert engine.scheduler.counters.accepted_drafts == 2 * steps * DRAFTS


def test_preemptions_and_aborts_under_steps_in_flight_spoil_no_answer(tiny_model):
    folder, draws = tiny_model("qwen2-mixed"), random.Random(0)
    prompts = [random_prompt(length) for length in (3, 9, 17, 22, 30)]
    sampling = SamplingParams(max_tokens=30, frequency_penalty=0.5, **HOT)
    answers = Engine(small_runner(folder)).generate(prompts, sampling)
    expected = dict(zip(map(len, prompts), answers, strict=True))
    engine = late_engine(folder, kv_cache_tokens=128, max_num_seqs=3)
    counts = (draws.randint(0, DRAFTS) for _ in itertools.count())
    inject(engine, lambda own, _: expected[own.prompt_length][len(own.answer) :], counts)
    sequences = [Sequence(prompt[:], len(prompt), sampling) for prompt in 4 * prompts]
    for sequence in sequences:
        engine.scheduler.add(sequence)
    while engine.scheduler.waiting or engine.scheduler.running or engine.newest_step:
        engine.step()
        if engine.scheduler.running and draws.random() < 0.02:
            engine.scheduler.end(draws.choice(engine.scheduler.running))
    for sequence in sequences:
        assert sequence.answer == expected[sequence.prompt_length][: len(sequence.answer)]
    assert {sequence.finish_reason for sequence in sequences} == {None, "length"}
    assert engine.scheduler.counters.preemptions and engine.scheduler.counters.accepted_drafts
    assert engine.cache.counts().held == 0


@pytest.mark.parametrize("drafter", ["with_head", "with_dspark"])
def test_ranks_overlap_while_one_waits_for_masks_and_one_skips_its_drafter(request, drafter):
    folder = request.getfixturevalue(drafter).folder
    asked = [SamplingParams(max_tokens=9, temperature=1e6, grammar=g) for g in (None, GRAMMAR)]
    plain = Engine(small_runner(folder), tokenizer_file=Path(folder, "tokenizer.json"))
    with Group(folder, 2, 2, load=load_late_runner, speculative_tokens=DRAFTS) as group:
        for engine in group.engines:
            verify_all(engine.drafts)
        in_turn = itertools.cycle([True, False, False])
        group.engines[1].drafts.budget.worth_drafting = lambda chances: next(in_turn)
        answers = group.run(*(lambda e, own=own: e.generate(PROMPTS[:2], own) for own in asked))
    assert answers == [plain.generate(PROMPTS[:2], own) for own in asked]
    for engine in group.engines:
        assert engine.runner.overlapped and engine.scheduler.counters.drafted_steps


def test_choices_priorities_and_aborts_in_a_small_pool_spoil_no_answer(with_dspark):
    folder, draws = with_dspark.folder, random.Random(0)
    prompts = [random_prompt(length) for length in (5, 28, 61)]
    samplings = [SamplingParams(max_tokens=12, frequency_penalty=p, **HOT) for p in (0, 0.5)]

    def choice(prompt, number, priority=0):
        return Sequence(prompt[:], len(prompt), samplings[number], number, priority=priority)

    plain, expected = Engine(small_runner(folder)), {}
    for prompt, number in itertools.product(prompts, range(2)):
        expected[len(prompt), number] = sequence = choice(prompt, number)
        plain.scheduler.add(sequence)
    plain.generate([], samplings[0])

    def right_answer(own):
        return expected[own.prompt_length, own.choice].answer

    engine = late_engine(folder, kv_cache_tokens=1024, max_num_seqs=3, max_num_batched_tokens=32)
    counts = (draws.randint(0, DRAFTS) for _ in itertools.count())
    inject(engine, lambda own, _: right_answer(own)[len(own.answer) :], counts)
    scheduler, choices, arriving = engine.scheduler, [], 3 * prompts
    while arriving or scheduler.waiting or scheduler.running or engine.newest_step:
        if arriving and draws.random() < 0.1:
            prompt, priority = arriving.pop(), draws.choice([-1, 0, YIELDING_PRIORITY])
            scheduler.add(Sequence(prompt[:], len(prompt), None, priority=priority))
        for parent in engine.step().prefilled:
            for number in range(2):
                choices.append(choice(parent.tokens, number, parent.priority))
                scheduler.fork(parent, choices[-1])
            scheduler.end(parent)
        if scheduler.running and draws.random() < 0.02:
            scheduler.end(draws.choice(scheduler.running))
    for each in choices:
        assert each.answer == right_answer(each)[: len(each.answer)]
    assert {each.finish_reason for each in choices} == {None, "length"}
    assert scheduler.counters.preemptions and scheduler.counters.accepted_drafts
    assert engine.cache.counts().held == 0
