"""No request's grammar holds up or breaks another request."""

import gc
import itertools
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from llguidance import LLMatcher, LLParserLimits

from engine.core.sequence import Sequence
from engine.core.step_builder import PlannedDrafts
from engine.sample.grammar import Grammars
from engine.sample.grammar_compiler import COMPILER_THREADS, GrammarCompiler
from engine.sample.grammar_matcher import GrammarMatcher, mask_words
from engine.sample.mask_limits import MASKS_PER_REQUEST
from protocol.requests import YIELDING_PRIORITY, SamplingParams
from tests.support.oracle import random_prompt
from tests.support.tiny_models import EOS
from tests.worker.rig import Rig
from tests.worker.test_sampling import GRAMMAR, HOT, PROMPT

LETTERS, DIGITS = (LLMatcher.grammar_from_regex(pattern) for pattern in ("[a-z]*", "[0-9]*"))
JSON = {"grammar": GRAMMAR, "stop_token_ids": (EOS,), **HOT}


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model("qwen2-mixed")


@pytest.fixture(scope="module")
def alone(folder):
    with Rig(folder, prefill=0) as rig:
        yield rig


@pytest.fixture
def compilations(monkeypatch):
    """Lists the grammars as their compilation starts. Those of LETTERS wait for `go_on`."""

    class Started(list):
        go_on = threading.Event()

    def compile_later(compiler, grammar, answer):
        started.append(grammar)
        assert grammar != LETTERS or started.go_on.wait(60)
        return compile_now(compiler, grammar, answer)

    started, compile_now = Started(), GrammarCompiler._compile
    monkeypatch.setattr(GrammarCompiler, "_compile", compile_later)
    yield started
    started.go_on.set()


def choices(count, **more):
    return {"request": {"choices": tuple(range(count)), **more}}


def test_a_request_s_prompts_and_choices_share_one_compilation(folder, alone, compilations):
    expected = {c: alone.ask(PROMPT, 100, request={"choices": (c,)}, **JSON) for c in range(6)}
    expected = {choice: answer.choices[choice] for choice, answer in expected.items()}
    compilations.clear()
    with Rig(folder) as rig:
        answers = [rig.submit(PROMPT, 100, **choices(6, batch_id="one"), **JSON) for _ in range(2)]
        rig.finish(*answers)
    assert [answer.choices for answer in answers] == [expected] * 2
    assert len({tuple(tokens) for tokens in expected.values()}) > 1
    assert compilations == [GRAMMAR]


@pytest.mark.parametrize("budget_s", [1e6, -1], ids=["in the step", "in the background"])
def test_an_answer_that_exhausts_its_lexer_fails_alone(folder, monkeypatch, budget_s):
    def with_few_states(*arguments, **options):
        return LLMatcher(*arguments, **options, limits=LLParserLimits(max_lexer_states=60))

    monkeypatch.setattr("engine.sample.grammar_matcher.LLMatcher", with_few_states)
    monkeypatch.setattr("engine.sample.grammar.BUDGET_S", budget_s)
    # A client may give all its requests one trace id.
    asked = {"grammar": LLMatcher.grammar_from_regex("a{200}|b+"), "request": {"trace_id": "same"}}
    with Rig(folder, prefill=0) as rig:
        a, b = rig.decode.engine.grammars.compiler._tokenizer.tokenize_str("ab")
        beside = rig.submit(PROMPT, 150, logit_bias={b: 100}, **asked)
        failed = rig.ask(PROMPT, 150, logit_bias={a: 100}, **asked).failed
        assert failed.cause == "invalid" and "too many states" in failed.message
        after = rig.ask(PROMPT, 150, logit_bias={b: 100}, **asked)
        rig.finish(beside)
    assert beside.tokens == after.tokens == [b] * 150


def test_other_answers_go_on_while_a_grammar_compiles(folder, compilations, monkeypatch):
    with Rig(folder) as rig:
        # The tokenizer was built at start-up.
        monkeypatch.setattr("engine.sample.grammar_compiler.LLTokenizer", None)
        constrained = rig.submit(PROMPT, 10, grammar=LETTERS)
        rig.run_until(lambda: constrained.prefilled)
        assert len(rig.ask(random_prompt(30), 8).tokens) == 8 and not constrained.tokens
        compilations.go_on.set()
        rig.finish(constrained)
    assert len(constrained.tokens) == 10


def test_a_flood_of_grammars_leaves_the_compilers_to_other_tenants(folder, compilations):
    flooding = {"grammar": LETTERS, "request": {"priority": YIELDING_PRIORITY}}
    with Rig(folder, prefill=0) as rig:
        first, *rest, last = (
            rig.submit(PROMPT, 4, **flooding) for _ in range(2 * COMPILER_THREADS)
        )
        assert rig.ask(PROMPT, 100, **JSON).tokens[-1] == EOS and not first.tokens
        for answer in rest:
            rig.cancel(answer)
        rig.ask(PROMPT, 1)
        gc.collect()
        compilations.go_on.set()
        rig.finish(first, last)
    assert Counter(compilations) == {LETTERS: 2, GRAMMAR: 1}  # Nobody waited for the rest.


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_num_seqs": 3}, {"kv_cache_tokens": 256}, {"speculative_tokens": 3}],
    ids=["plain", "paused", "preempted", "drafts"],
)
def test_masks_from_the_background_give_the_same_answers(folder, alone, monkeypatch, settings):
    asked = [(PROMPT, choices(6) | JSON), (PROMPT[:30], JSON), (PROMPT, {"grammar": LETTERS})]
    expected = [alone.ask(prompt, 60, **fields).choices for prompt, fields in asked]
    threads, fill = Counter(), GrammarMatcher.fill

    def recorded(matcher, masks, drafts):
        threads[threading.current_thread().name.split("_")[0]] += 1
        fill(matcher, masks, drafts)

    monkeypatch.setattr(GrammarMatcher, "fill", recorded)
    monkeypatch.setattr("engine.sample.grammar.BUDGET_S", -1)  # Each step finds a slow request.
    with Rig(folder, **settings) as rig:
        answers = [rig.submit(prompt, 60, **fields) for prompt, fields in asked]
        rig.finish(*answers)
        assert rig.decode.status.preemptions or "kv_cache_tokens" not in settings
    assert [answer.choices for answer in answers] == expected
    assert threads["slow-masks"] > threads["MainThread"] > 0


@pytest.fixture
def spend(monkeypatch):
    """Charges seconds to the calling thread. No other time passes on its CPU clock."""
    clock = threading.local()
    monkeypatch.setattr("time.thread_time", lambda: getattr(clock, "seconds", 0))
    return lambda seconds: setattr(clock, "seconds", time.thread_time() + seconds)


def test_nobody_waits_for_the_masks_of_a_slow_request(folder, alone, monkeypatch, spend):
    def fill_slowly(matcher, masks, drafts):
        """The first answer's fourth mask takes a second, and its later ones wait for the test."""
        matchers.append(matcher)
        if matcher is matchers[0] and matcher.consumed >= 3:
            spend(1)
            assert matcher.consumed == 3 or may_fill.wait(60)
        fill(matcher, masks, drafts)

    expected = alone.ask(PROMPT, 12, grammar=LETTERS).tokens
    may_fill, fill, matchers = threading.Event(), GrammarMatcher.fill, []
    monkeypatch.setattr(GrammarMatcher, "fill", fill_slowly)
    monkeypatch.setattr("engine.sample.grammar._full_collections", lambda: 0)
    with Rig(folder, prefill=0) as rig:
        slow = rig.submit(PROMPT, 12, grammar=LETTERS)
        rig.run_until(lambda: slow.tokens)
        neighbour = rig.ask(PROMPT, 40, grammar=DIGITS)
        assert (len(slow.tokens), len(neighbour.tokens)) == (4, 40)
        may_fill.set()
        rig.finish(slow)
    assert slow.tokens == expected


@pytest.mark.parametrize("seconds", [0, 1])
def test_a_resumed_answer_catches_up_outside_the_steps(folder, alone, monkeypatch, spend, seconds):
    def recorded(matcher, tokens, release_gil=False):
        threads[threading.current_thread().name.split("_")[0]] += len(tokens)
        spend(seconds if matcher.consumed == 5 else 0)
        consume(matcher, tokens, release_gil)

    asked = {"grammar": LETTERS, "min_tokens": 30, "stop_token_ids": (EOS,), **HOT}
    expected = alone.ask(PROMPT, 30, **choices(2), **asked).choices
    emitted = {choice: tokens[:20] for choice, tokens in expected.items()}
    threads, consume = Counter(), GrammarMatcher.consume
    monkeypatch.setattr(GrammarMatcher, "consume", recorded)
    with Rig(folder, prefill=0) as rig:
        request = choices(2, emitted=emitted[0], emitted_by_choice=emitted)
        rest = rig.ask(PROMPT, 30, **request, **asked).choices
    assert rest == {choice: tokens[20:] for choice, tokens in expected.items()}
    assert +threads == {"grammar": 40, "slow-masks" if seconds else "MainThread": 18}


@pytest.mark.parametrize(("least_shared_s", "threads"), [(0, True), (1, False)])
def test_costly_masks_go_to_several_threads_and_stay_the_same(
    folder, alone, monkeypatch, least_shared_s, threads
):
    asked = [JSON | {"seed": seed} for seed in range(5)]
    expected = [alone.ask(PROMPT, 100, **fields).tokens for fields in asked]
    monkeypatch.setattr("engine.sample.grammar.WORK_PER_THREAD_S", 1e-12)
    monkeypatch.setattr("engine.sample.grammar.LEAST_SHARED_S", least_shared_s)
    with Rig(folder, prefill=0) as rig:
        rig.decode.engine.grammars._cores = 3
        answers = [rig.submit(PROMPT, 100, **fields) for fields in asked]
        rig.finish(*answers)
        assert bool(rig.decode.engine.grammars._threads._threads) == threads
    assert [answer.tokens for answer in answers] == expected


@pytest.fixture
def grammars(folder, alone):
    return Grammars(Path(folder, "tokenizer.json"), alone.decode.engine.runner.info)


def sequences_of(grammars, request, count):
    """Each has answered one letter."""
    sampling = SamplingParams(max_tokens=99, grammar=LETTERS)
    compiled = grammars.compiler.compile(LETTERS, request)
    tokens = [1, *grammars.compiler._tokenizer.tokenize_str("a")]
    return [Sequence(tokens, 1, sampling, req_index=i, grammar=compiled) for i in range(count)]


def fill(grammars, sequences):
    masks = np.empty((len(sequences), mask_words(grammars._model.vocab_size)), np.int32)
    assert grammars.fill(masks, [(sequence, []) for sequence in sequences]) == []


@pytest.mark.parametrize(("cores", "collected", "left"), [(1, 0, 3), (2, 0, 6), (2, 1, 32)])
def test_one_step_finds_all_the_slow_requests(grammars, monkeypatch, spend, cores, collected, left):
    """A step in which the garbage collector ran proves nothing."""
    monkeypatch.setattr(GrammarMatcher, "fill", lambda *_: spend(0.008))
    monkeypatch.setattr(
        "engine.sample.grammar._full_collections", itertools.count(0, collected).__next__
    )
    grammars._cores = cores
    running = [sequence for request in range(32) for sequence in sequences_of(grammars, request, 1)]
    fill(grammars, running)
    for sequence in running:
        sequence.num_output_placeholders = 1
    assert len(running) - len(grammars.plan(running, [])) == left


@pytest.mark.parametrize(("seconds", "slow"), [(0.011, False), (0.013, True)])
def test_one_request_has_a_budget_of_its_own(grammars, monkeypatch, spend, seconds, slow):
    monkeypatch.setattr(GrammarMatcher, "fill", lambda *_: spend(seconds))
    monkeypatch.setattr("engine.sample.grammar._full_collections", lambda: 0)
    fill(grammars, running := sequences_of(grammars, "request", 1))
    running[0].num_output_placeholders = 1
    assert bool(grammars.plan(running, [])) == slow


def test_a_request_s_choices_take_turns_however_long_they_are(grammars, spend):
    """Their masks may be slow in the next step, and nothing would tell beforehand."""
    many, turns = sequences_of(grammars, "many", 32), Counter()
    many[0].computed = 1000
    others = [sequence for request in range(40) for sequence in sequences_of(grammars, request, 1)]
    for _ in range(20):
        step = {*many, *others} - grammars.plan(many + others, [])
        assert step.issuperset(others) and len(step) - len(others) == MASKS_PER_REQUEST
        fill(grammars, step)
        turns.update(step)
    assert {turns[choice] for choice in many} == {5}


@pytest.mark.parametrize(("count", "length"), [(1, 7), (2, 3), (3, 1), (4, 1), (5, 0), (9, 0)])
def test_drafts_get_the_masks_that_a_request_s_choices_leave(grammars, count, length):
    free = Sequence([1, 2], 1, SamplingParams(max_tokens=99))
    constrained = sequences_of(grammars, "request", count)
    drafts = dict.fromkeys([free, *constrained], PlannedDrafts(7))
    grammars.shorten_drafts(drafts, [free, *constrained])
    assert drafts.pop(free).length == 7
    assert drafts == dict.fromkeys(constrained if length else (), PlannedDrafts(length))
