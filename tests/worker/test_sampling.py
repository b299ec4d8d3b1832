"""What a request asks beyond greedy tokens is the same split and unified, and is right."""

import json
from collections import Counter

import pytest
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer

from tests.support.oracle import assert_greedy, oracle_logits, random_prompt
from tests.support.tiny_models import EOS
from tests.worker.rig import Rig

PROMPT = random_prompt(43)
HOT = {"temperature": 1.0, "seed": 7}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["ferry", "barge"]}, "afloat": {"type": "boolean"}},
    "required": ["name", "afloat"],
    "additionalProperties": False,
}
GRAMMAR = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model("qwen2-mixed")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({"prefill": 1}, id="split"),
        pytest.param({"prefill": 0}, id="unified"),
        pytest.param({"prefill": 1, "device": "cuda"}, id="split-gpu", marks=pytest.mark.gpu),
    ],
)
def rig(request, folder):
    with Rig(folder, max_num_batched_tokens=24, max_num_seqs=8, **request.param) as rig:
        yield rig


@pytest.fixture(scope="module")
def alone(folder):
    """One unsplit engine with room to spare, asked one thing at a time."""
    with Rig(folder, prefill=0) as rig:
        yield rig


def assert_logprobs(reported, logits, tokens, alternatives):
    expected = logits.log_softmax(dim=1)
    assert len(reported) == len(tokens)
    for entry, row, token in zip(reported, expected, tokens, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert entry.top_logprobs == pytest.approx(row.topk(alternatives).values.tolist(), abs=1e-4)
        assert entry.top_logprobs == pytest.approx(row[entry.top_ids].tolist(), abs=1e-4)


@pytest.mark.parametrize("max_tokens", [0, 1, 2])
def test_the_first_token_counts_like_any_other(rig, max_tokens):
    answer = rig.ask(PROMPT, max_tokens)
    assert len(answer.tokens) == max_tokens and answer.finish_reasons == {0: "length"}


def test_a_stop_token_ends_even_the_first_step_unless_it_is_too_early(rig):
    [first] = rig.ask(PROMPT, 1).tokens
    stopped = rig.ask(PROMPT, stop_token_ids=(first,))
    assert stopped.tokens == [first] and stopped.finish_reasons == {0: "stop"}
    eager = {"stop_token_ids": (first,), "logit_bias": {first: 100}}
    held_back = rig.ask(PROMPT, min_tokens=3, **eager)
    assert held_back.tokens.index(first) == 3 and held_back.finish_reasons == {0: "stop"}


def test_a_seed_gives_the_same_text_in_any_batch_and_from_any_point(rig, alone):
    expected = alone.ask(PROMPT, 24, **HOT).tokens
    assert expected != alone.ask(PROMPT, 24, temperature=1.0, seed=8).tokens
    crowd = [rig.submit(random_prompt(30, seed), 24, **HOT) for seed in range(3)]
    assert rig.ask(PROMPT, 24, **HOT).tokens == expected
    assert rig.ask(PROMPT, 24, request={"emitted": expected[:9]}, **HOT).tokens == expected[9:]
    rig.finish(*crowd)


@pytest.mark.parametrize("length", [1, 33, 43])
def test_choices_fork_from_one_prefill(rig, alone, length):
    prompt, choices = random_prompt(length, seed=5), tuple(range(11))

    def computed():
        return sum(node.status.prompt_tokens_computed for node in rig.nodes)

    before = computed()
    answer = rig.ask(prompt, 20, request={"choices": choices}, **HOT)
    assert computed() - before == length - 1 + len(choices)
    for choice in choices:
        expected = alone.ask(prompt, 20, request={"choices": (choice,)}, **HOT)
        assert answer.choices[choice] == expected.choices[choice]
    assert len({tuple(tokens) for tokens in answer.choices.values()}) == len(choices)


def test_a_cancelled_request_leaves_one_conversation_whatever_its_choices(rig, monkeypatch):
    monkeypatch.setattr(rig.decode.engine.cache, "end_watchers", [(ended := []).append])
    answer = rig.submit(PROMPT, 200, request={"choices": (0, 1, 2, 3)}, **HOT)
    rig.run_until(lambda: len(answer.choices) == 4)
    ended.clear()  # The prompt that they forked from has ended.
    rig.cancel(answer)
    rig.settle()
    assert len(ended) == 1


def test_one_choice_can_be_cancelled(rig, folder):
    answer = rig.submit(PROMPT, 200, request={"choices": (0, 1)})
    rig.run_until(lambda: answer.choices)
    rig.cancel(answer, choice=0)
    rig.run_until(lambda: 1 in answer.finish_reasons)
    assert len(answer.choices[0]) < len(answer.choices[1]) == 200
    assert_greedy(folder, PROMPT, answer.choices[1])


@pytest.mark.parametrize("alternatives", [0, 3])
def test_logprobs_are_the_models_own_on_a_cold_and_a_warm_prefix(rig, folder, alternatives):
    prompt = random_prompt(60, seed=alternatives)
    asked = {"logprobs": alternatives, "prompt_logprobs": alternatives, "frequency_penalty": 1.0}
    for _ in range(2):
        neighbour = rig.submit(random_prompt(5), 20)
        answer = rig.ask(prompt, 6, **asked, **HOT)
        rig.finish(neighbour)
        logits = oracle_logits(folder, prompt + answer.tokens[:-1])
        assert_logprobs(answer.prefilled.prompt_logprobs, logits[:59], prompt[1:], alternatives)
        own = logits[range(59), prompt[1:]][:, None]
        least, most = ((logits[:59] > own + margin).sum(1) for margin in (1e-4, -1e-4))
        for entry, above, ties in zip(answer.prefilled.prompt_logprobs, least, most, strict=True):
            assert above < entry.rank <= ties
        assert_logprobs(answer.logprobs[0], logits[59:], answer.tokens, alternatives)
        assert answer.prefilled.cached_tokens == 0
        assert not neighbour.logprobs[0]


@pytest.mark.parametrize(
    "edits",
    [
        {"repetition_penalty": 1.7},
        {"frequency_penalty": -0.4},
        {"presence_penalty": 1.5},
        {"repetition_penalty": 0.8, "frequency_penalty": 0.3, "logit_bias": {9: 2.5, 10: -100}},
    ],
)
def test_penalties_and_biases_follow_their_definitions(rig, folder, edits):
    tokens = rig.ask(PROMPT, 40, **edits).tokens
    assert tokens != rig.ask(PROMPT, 40).tokens
    assert rig.ask(PROMPT, 40, request={"emitted": tokens[:25]}, **edits).tokens == tokens[25:]
    for step, row in enumerate(oracle_logits(folder, PROMPT + tokens[:-1])[len(PROMPT) - 1 :]):
        logits, repetition = row.tolist(), edits.get("repetition_penalty", 1)
        for token, bias in edits.get("logit_bias", {}).items():
            logits[token] += bias
        for token in {*PROMPT, *tokens[:step]}:
            logits[token] *= 1 / repetition if logits[token] > 0 else repetition
        for token, count in Counter(tokens[:step]).items():
            logits[token] -= count * edits.get("frequency_penalty", 0)
            logits[token] -= edits.get("presence_penalty", 0)
        assert tokens[step] == torch.tensor(logits).argmax()


def test_allowed_token_ids_leave_the_likeliest_of_them_and_spare_the_neighbours(rig, folder):
    allowed = (5, 31, 32, 63, 200, 258)  # Some are at the ends of the mask's words.
    neighbour = rig.submit(PROMPT, 20)
    tokens = rig.ask(PROMPT, 20, allowed_token_ids=allowed).tokens
    rig.finish(neighbour)
    assert_greedy(folder, PROMPT, neighbour.tokens)
    logits = oracle_logits(folder, PROMPT + tokens[:-1])[len(PROMPT) - 1 :, allowed]
    assert tokens == [allowed[best] for best in logits.argmax(1)]
    assert set(rig.ask(PROMPT, 150, allowed_token_ids=allowed, temperature=9.0).tokens) == {
        *allowed
    }


@pytest.mark.parametrize("seed", range(3))
def test_a_grammar_shapes_the_answer_and_can_be_continued(rig, alone, folder, seed):
    asked = {"grammar": GRAMMAR, "stop_token_ids": (EOS,), "temperature": 1.0, "seed": seed}
    answer = rig.ask(PROMPT, 100, **asked)
    text = Tokenizer.from_file(f"{folder}/tokenizer.json").decode(answer.tokens)
    assert json.loads(text)["name"] in ("ferry", "barge") and answer.tokens[-1] == EOS
    assert answer.tokens == alone.ask(PROMPT, 100, **asked).tokens
    rest = rig.ask(PROMPT, 100, request={"emitted": answer.tokens[:11]}, **asked)
    assert rest.tokens == answer.tokens[11:]


def test_choices_that_fork_over_several_turns_are_the_same(rig, monkeypatch):
    asked = {"request": {"choices": tuple(range(6))}, "allowed_token_ids": (7, 8, 9), **HOT}
    expected = rig.ask(PROMPT, 3, **asked).choices
    monkeypatch.setattr("decode_worker.role.FORKED_TOKENS_PER_TURN", 1)
    whole, cancelled = rig.submit(PROMPT, 3, **asked), rig.submit(PROMPT, 3, **asked)
    rig.cancel(whole, choice=4)
    whole.open_choices.remove(4)
    rig.run_until(lambda: cancelled.choices)
    assert len(cancelled.choices) < 6
    rig.cancel(cancelled)
    rig.finish(whole)
    rig.settle()
    assert whole.choices == {choice: expected[choice] for choice in (0, 1, 2, 3, 5)}


def test_a_finished_grammar_outranks_min_tokens_and_survives_an_ignored_eos(rig):
    stopped = rig.ask(PROMPT, 60, grammar=GRAMMAR, stop_token_ids=(EOS,), min_tokens=60).tokens
    assert len(stopped) < 60 and stopped[-1] == EOS
    assert rig.ask(PROMPT, 60, grammar=GRAMMAR).tokens == stopped + [EOS] * (60 - len(stopped))


def test_preemption_keeps_the_seed_the_penalties_and_the_choices(folder, alone):
    asked = {"request": {"choices": (0, 1, 2)}, "frequency_penalty": 0.5, "logprobs": 0, **HOT}
    prompts = [random_prompt(21, seed) for seed in range(3)]
    with Rig(folder, kv_cache_tokens=96) as rig:
        answers = [rig.submit(prompt, 50, **asked) for prompt in prompts]
        doomed = rig.submit(PROMPT, 50)
        rig.run_until(lambda: rig.decode.status.preemptions)
        rig.cancel(doomed)
        rig.finish(*answers)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.choices == alone.ask(prompt, 50, **asked).choices
        assert [len(logprobs) for logprobs in answer.logprobs.values()] == [50] * 3
