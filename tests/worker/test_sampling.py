"""What a request asks beyond greedy tokens is the same split and unified, and is right."""

import json
import threading
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer

from engine.core.sequence import Sequence
from engine.sample.grammar import Grammars
from engine.sample.mask_budget import MASK_THREADS, MaskBudget
from protocol.requests import SamplingParams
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


def test_choices_share_one_compiled_grammar_but_not_its_state(folder, alone, monkeypatch):
    asked = {"grammar": GRAMMAR, "stop_token_ids": (EOS,), **HOT}
    choices = tuple(range(6))
    expected = {
        c: alone.ask(PROMPT, 100, request={"choices": (c,)}, **asked).choices[c] for c in choices
    }
    monkeypatch.setattr("engine.sample.grammar.LLMatcher", compiler := Mock(wraps=LLMatcher))
    with Rig(folder) as rig:
        assert rig.ask(PROMPT, 100, request={"choices": choices}, **asked).choices == expected
    assert len({tuple(tokens) for tokens in expected.values()}) > 1
    assert compiler.call_count == 1


def test_other_answers_go_on_while_a_grammar_compiles(folder, alone, monkeypatch):
    def compile_later(*arguments, **options):
        assert may_compile.wait(60)
        return LLMatcher(*arguments, **options)

    may_compile, asked = threading.Event(), {"grammar": GRAMMAR, "stop_token_ids": (EOS,)}
    expected = alone.ask(PROMPT, 100, **asked).tokens
    monkeypatch.setattr("engine.sample.grammar.LLMatcher", compile_later)
    with Rig(folder) as rig:
        monkeypatch.setattr("engine.sample.grammar.LLTokenizer", None)  # It was built at start-up.
        constrained = rig.submit(PROMPT, 100, **asked)
        rig.run_until(lambda: constrained.prefilled)
        assert len(rig.ask(random_prompt(30), 8).tokens) == 8 and not constrained.tokens
        may_compile.set()
        rig.finish(constrained)
    assert constrained.tokens == expected


@pytest.mark.parametrize("max_num_seqs", [64, 14])
def test_choices_with_slow_masks_take_turns_and_nobody_else_waits(
    folder, alone, monkeypatch, max_num_seqs
):
    def recorded(grammars, masks, drafted):
        steps.append(Counter(s.sampling.grammar for s, _ in drafted if s.answer))
        return fill(grammars, masks, drafted)

    slow, other = (LLMatcher.grammar_from_regex(pattern) for pattern in ("[a-z]*", "[0-9]*"))
    asked = {"request": {"choices": tuple(range(40))}, "grammar": slow, "min_tokens": 12, **HOT}
    expected = alone.ask(PROMPT, 12, **asked).choices
    steps, fill = [], Grammars.fill
    monkeypatch.setattr(Grammars, "fill", recorded)
    monkeypatch.setattr("engine.sample.mask_budget.BUDGET_S", 0)
    with Rig(folder, max_num_seqs=max_num_seqs) as rig:
        neighbour = rig.submit(PROMPT, 200, grammar=other)
        rig.run_until(lambda: neighbour.tokens)
        answer = rig.submit(PROMPT, 12, **asked)
        rig.run_until(lambda: answer.finish_reasons)
        begun = [len(tokens) for tokens in answer.choices.values()]
        rig.finish(answer)
        assert not neighbour.done and all(step[other] for step in steps[1:])
        rig.finish(neighbour)
    assert answer.choices == expected
    assert max(step[slow] for step in steps) <= 2 * MASK_THREADS
    assert sum(length > 6 for length in begun) >= min(40, max_num_seqs - 1)


def test_choices_with_quick_masks_soon_share_every_step(folder, monkeypatch):
    monkeypatch.setattr("engine.sample.mask_budget.BUDGET_S", 1e6)
    monkeypatch.setattr("engine.sample.mask_budget.MASKS_PER_CORE", 40)
    asked = {"request": {"choices": tuple(range(40))}, "grammar": GRAMMAR}
    with Rig(folder, max_num_seqs=40) as rig:
        answer = rig.submit(PROMPT, 30, **asked)
        rig.run_until(lambda: answer.finish_reasons)
        assert min(len(answer.choices[choice]) for choice in range(40)) >= 25
        rig.finish(answer)


@pytest.mark.parametrize(
    ("cores", "drafts", "singles", "in_step"),
    [(2, 0, 0, 16), (64, 0, 0, 64), (8, 3, 0, 16), (1, 5, 0, 8), (2, 0, 100, 16)],
)
def test_quick_masks_never_let_one_request_fill_a_step(cores, drafts, singles, in_step):
    """They may be slow in the next step, and nothing would tell beforehand."""
    sampling, choices = SamplingParams(max_tokens=99, grammar="g"), []
    choices += (Sequence([1, 2], 1, sampling, req_index=i, siblings=choices) for i in range(128))
    others = [Sequence([1, 2], 1, sampling, req_index=128 + i) for i in range(singles)]
    budget = MaskBudget(cores, drafts)
    for _ in range(40):
        step = {*choices, *others} - budget.skipped(choices + others)
        budget.observe("g", len(step), 1e-6)
        for sequence in step:
            sequence.computed += 1
    assert step.issuperset(others) and len(step) - singles == in_step
    lengths = [choice.computed for choice in choices]
    assert min(lengths) >= max(1, max(lengths) - 1)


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
