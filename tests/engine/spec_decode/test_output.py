"""Speculation changes how many steps an answer takes, and nothing else."""

import itertools
import urllib.request
from collections import Counter

import pytest

from engine.core.sequence import Sequence
from engine.spec_decode.ngram import guess_by_ngrams
from tests.engine.spec_decode.injection import inject_answers, verify_all
from tests.support.oracle import assert_greedy, random_prompt
from tests.support.tiny_models import EOS
from tests.worker.rig import Rig
from tests.worker.test_sampling import GRAMMAR

DRAFTS = 3
PROMPTS = [random_prompt(length) for length in (1, 14, 119)]
HOT = {"temperature": 0.9, "top_p": 0.9, "seed": 3}
LIMITED_RULES = """start: name "=" value ";"
name[max_tokens=5]: /[a-z]+/
value[stop="0"]: /[1-9]*/
"""
REQUESTS = {
    "greedy": {},
    "seeded": {"request": {"choices": (0, 1)}, **HOT},
    "allowed tokens": {"allowed_token_ids": (5, 9, 31, 32)},
    "logprobs": {"logprobs": 2, "prompt_logprobs": 0},
    "penalties": {"frequency_penalty": 0.7, "repetition_penalty": 1.2},
    # The bias makes tokens repeat within a run of drafts, so each of their counts matters.
    "repeats": {"frequency_penalty": 0.4, "presence_penalty": 0.3, "logit_bias": {9: 9, 31: 9}},
    "min_tokens": {"min_tokens": 6, "stop_token_ids": (9,), "logit_bias": {9: 100}},
    "grammar": {"grammar": GRAMMAR, "stop_token_ids": (EOS,), **HOT},
    "grammar past its end": {"grammar": GRAMMAR},
    "grammar without rollback": {"grammar": LIMITED_RULES, "stop_token_ids": (EOS,), **HOT},
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((drafts, device), id=f"{drafts}-{device}", marks=marks)
        for drafts in ("ngram", "head", "dspark")
        for device, marks in (("cpu", ()), ("cuda", pytest.mark.gpu))
    ],
)
def rigs(request, tiny_model, with_head, with_dspark):
    """One plain engine, and a pair that speculates."""
    drafts, device = request.param
    folders = {"head": with_head.folder, "dspark": with_dspark.folder}
    folder = folders.get(drafts) or tiny_model("qwen2-mixed")
    settings = {"device": device, "max_num_seqs": 6, "max_num_batched_tokens": 64}
    with (
        Rig(folder, prefill=0, **settings) as plain,
        Rig(folder, speculative_tokens=DRAFTS, **settings) as speculating,
    ):
        assert speculating.decode.status.kernels["drafts"] == drafts
        yield plain, speculating


def ask_all(rig, prompts, max_tokens, **asked):
    answers = [rig.submit(prompt, max_tokens, **asked) for prompt in prompts]
    rig.finish(*answers)
    assert not any(answer.failed for answer in answers)
    return answers


def by_prompt(prompts, answers):
    return {
        (tuple(prompt), choice): tokens
        for prompt, answer in zip(prompts, answers, strict=True)
        for choice, tokens in answer.choices.items()
    }


@pytest.mark.parametrize("kind", REQUESTS)
def test_output_is_the_same_at_every_accepted_length(rigs, kind):
    plain, speculating = rigs
    expected = ask_all(plain, PROMPTS, 38, **REQUESTS[kind])
    inject_answers(
        speculating.decode, by_prompt(PROMPTS, expected), itertools.cycle([3, 0, 2, 3, 1])
    )
    before = speculating.decode.status.accepted_drafts
    answers = ask_all(speculating, PROMPTS, 38, **REQUESTS[kind])
    assert speculating.decode.status.accepted_drafts > before
    for answer, wanted in zip(answers, expected, strict=True):
        assert (answer.choices, answer.finish_reasons) == (wanted.choices, wanted.finish_reasons)
        for ours, theirs in zip(answer.logprobs[0], wanted.logprobs[0], strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)


def test_answers_that_skip_steps_for_their_masks_keep_their_drafts(rigs, monkeypatch):
    def skip_in_turn(running, waiting):
        return {sequence for sequence in running if sequence.answering and next(skips)}

    plain, speculating = rigs
    expected = ask_all(plain, PROMPTS, 38, **REQUESTS["grammar"])
    skips = itertools.cycle([True, False, True, True, False])
    monkeypatch.setattr(speculating.decode.engine.grammars, "plan", skip_in_turn)
    inject_answers(speculating.decode, by_prompt(PROMPTS, expected), itertools.cycle([3, 0, 2]))
    before = speculating.decode.status.accepted_drafts
    answers = ask_all(speculating, PROMPTS, 38, **REQUESTS["grammar"])
    assert speculating.decode.status.accepted_drafts > before
    assert by_prompt(PROMPTS, answers) == by_prompt(PROMPTS, expected)


@pytest.mark.parametrize("correct", range(DRAFTS + 1))
def test_each_step_yields_its_right_drafts_and_one_more(rigs, correct, monkeypatch):
    plain, speculating = rigs
    # Drafts that are injected while a step is in flight may be right for longer.
    monkeypatch.setattr(speculating.decode.engine.runner, "max_steps_in_flight", 1)
    prompts, steps = PROMPTS[1:2], 4
    expected = ask_all(plain, prompts, 1 + (steps + 1) * (1 + DRAFTS))
    stop_at = steps * (1 + correct)
    inject_answers(speculating.decode, by_prompt(prompts, expected), itertools.repeat(correct))
    before = speculating.decode.status
    [answer] = ask_all(speculating, prompts, 1 + stop_at)
    after = speculating.decode.status
    assert answer.tokens == expected[0].tokens[: 1 + stop_at]
    assert after.accepted_drafts - before.accepted_drafts == steps * correct
    by_position = Counter(after.accepted_by_position) - Counter(before.accepted_by_position)
    assert by_position == {str(position + 1): steps for position in range(correct)}
    # With one token to go there is nothing to draft.
    assert after.drafted_steps - before.drafted_steps == steps - (correct == 0)


def test_an_answer_that_began_on_a_plain_worker_goes_on_with_the_same_text(rigs):
    plain, speculating = rigs
    expected = ask_all(plain, PROMPTS[1:2], 16, **HOT)
    inject_answers(speculating.decode, by_prompt(PROMPTS[1:2], expected), itertools.cycle([2, 0]))
    tokens = expected[0].tokens
    rest = speculating.ask(PROMPTS[1], 16, request={"emitted": tokens[:5]}, **HOT)
    assert rest.tokens == tokens[5:]


def test_a_stop_token_inside_an_accepted_run_ends_the_answer(rigs):
    plain, speculating = rigs
    expected = ask_all(plain, PROMPTS[1:2], 12, **HOT)
    inject_answers(speculating.decode, by_prompt(PROMPTS[1:2], expected), itertools.repeat(DRAFTS))
    tokens = expected[0].tokens
    answer = speculating.ask(PROMPTS[1], 12, stop_token_ids=(tokens[2],), **HOT)
    assert answer.tokens == tokens[: tokens.index(tokens[2]) + 1]


@pytest.mark.parametrize("drafts", ["ngram", "head"])
def test_answers_reach_the_last_position_of_a_full_pool(tiny_model, with_head, drafts):
    folder, pool = (with_head.folder, 256) if drafts == "head" else (tiny_model(), 64)
    prompts = [random_prompt(pool - 34, seed) for seed in range(3)] + [random_prompt(5)]
    with Rig(folder, speculative_tokens=DRAFTS, kv_cache_tokens=pool) as rig:
        assert rig.decode.status.model.max_model_len == pool
        verify_all(rig.decode.engine.drafts)
        for prompt, answer in zip(prompts, ask_all(rig, prompts, 34), strict=True):
            assert len(answer.tokens) == 34
            assert_greedy(folder, prompt, answer.tokens)


def test_ngram_drafts_speed_up_a_text_that_repeats_itself(tiny_model):
    with Rig(tiny_model(), speculative_tokens=DRAFTS) as rig:
        verify_all(rig.decode.engine.drafts)
        assert rig.ask([5, 9, 9], 41, logit_bias={9: 100}).tokens == [9] * 41
        status = rig.decode.status
        metrics = urllib.request.urlopen(status.metrics_url).read().decode()
    assert (status.drafted_steps, status.accepted_drafts) == (10, 30)
    assert "kvferry_worker_mean_accepted_length 4.0" in metrics
    assert 'kvferry_worker_accepted_drafts_per_pos_total{position="3"} 10.0' in metrics


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 7, 7, 7, 9, 2, 3, 8, 8, 8, 1, 2, 3], [7, 7, 7]),  # the longer match wins
        ([1, 2, 4, 4, 4, 1, 2, 5, 5, 5, 1, 2], [5, 5, 5]),  # then the later one
        ([1, 2, 1, 2], [1, 2, 1]),
        ([1, 2, 3], []),
        ([1], []),
        ([256, 512, 0, 9, 1, 2], []),  # the same bytes, but across token boundaries
    ],
)
def test_ngram_drafts(tokens, drafts):
    assert guess_by_ngrams(Sequence(tokens, 1, None), DRAFTS) == drafts
