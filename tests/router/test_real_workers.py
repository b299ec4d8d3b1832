"""The router in front of real workers: a split cluster equals a unified one, and transformers."""

import contextlib
import json
import logging
import re

import pytest

from protocol.kv_transfer.handoff import HandoffReceiver
from protocol.status import Membership
from tests.router.api.test_tools import TOOLS
from tests.router.simulated import RouterUnderTest, wait_until
from tests.support.oracle import assert_greedy, oracle_logits, random_prompt
from tests.support.tiny_models import EOS
from tests.support.workers import SECRET, running_workers

PROMPT = random_prompt(40)
SCHEMA = {
    "type": "object",
    "properties": {"tide": {"enum": ["high", "low"]}, "late": {"type": "boolean"}},
    "required": ["tide", "late"],
    "additionalProperties": False,
}
AS_SCHEMA = {"type": "json_schema", "json_schema": {"name": "crossing", "schema": SCHEMA}}


@contextlib.contextmanager
def real_cluster(folder, prefill=1, decode=1, policy="cache-aware", routing=None, **settings):
    with running_workers(folder, prefill, decode, **settings) as workers:

        def membership():
            return Membership(workers=[w.status() for w in workers], unified=not prefill)

        with contextlib.closing(
            RouterUnderTest(folder, membership, SECRET, policy=policy, **routing or {})
        ) as router:
            router.workers = workers
            wait_until(lambda: router.metric("workers") == len(workers))
            yield router
            wait_until_nothing_is_held(router)


def wait_until_nothing_is_held(router):
    router.wait_until_idle()
    # A status is a snapshot, so only the second one from now is sure to have been begun later.
    for worker in router.workers * 2:
        old = worker.status()
        wait_until(lambda worker=worker, old=old: worker.status() is not old)
    wait_until(lambda: not any(w.status().pages.held or w.status().running for w in router.workers))


def total(router, field):
    return sum(getattr(worker.status(), field) for worker in router.workers)


@pytest.fixture(scope="module")
def split(tiny_model):
    with real_cluster(tiny_model()) as router:
        yield router
        assert total(router, "kv_bytes_received")


@pytest.fixture(scope="module")
def unified(tiny_model):
    with real_cluster(tiny_model(), prefill=0) as router:
        yield router


def ask(router, prompt=PROMPT, **fields):
    """Takes standard fields and vLLM's alike."""
    usual = {"temperature": 0, "max_tokens": 12, "return_token_ids": True}
    return router.complete(prompt, stream=fields.pop("stream", False), extra_body=usual | fields)


def outcome(reply):
    choices = [(c.text, c.token_ids, c.finish_reason) for c in reply.choices]
    return choices, reply.usage.prompt_tokens, reply.usage.completion_tokens


def streamed_outcome(chunks):
    *chunks, last = chunks
    steps = [chunk.choices[0] for chunk in chunks]
    choices = []
    for index in sorted({step.index for step in steps}):
        own = [step for step in steps if step.index == index]
        token_ids = [token_id for step in own for token_id in step.token_ids]
        choices.append(("".join(step.text for step in own), token_ids, own[-1].finish_reason))
    return choices, last.usage.prompt_tokens, last.usage.completion_tokens


def ask_streamed(router, prompt=PROMPT, **fields):
    return ask(router, prompt, stream=True, stream_options={"include_usage": True}, **fields)


@pytest.mark.parametrize("max_tokens", [1, 2, 30])
def test_greedy_tokens_are_the_oracle_s(split, tiny_model, max_tokens):
    prompt = random_prompt(50, seed=max_tokens)
    (choice,) = ask(split, prompt, max_tokens=max_tokens, ignore_eos=True).choices
    assert (len(choice.token_ids), choice.finish_reason) == (max_tokens, "length")
    assert_greedy(tiny_model(), prompt, choice.token_ids)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1, "seed": 5, "n": 3},
        {"temperature": 1, "seed": -(1 << 63), "top_p": 0.5, "top_k": 20, "min_p": 0.05},
        {"presence_penalty": 2, "frequency_penalty": -1.5, "repetition_penalty": 1.7},
        {"temperature": 1, "seed": 1, "response_format": AS_SCHEMA, "max_tokens": 60, "n": 2},
    ],
    ids=["seed", "truncation", "penalties", "schema"],
)
def test_split_equals_unified_streamed_and_not(split, unified, fields):
    expected = outcome(ask(unified, **fields))
    assert expected != outcome(ask(unified))
    assert outcome(ask(split, **fields)) == expected
    assert streamed_outcome(ask_streamed(split, **fields)) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-300},
        {"temperature": 2, "top_p": 0},
        {"temperature": 2, "top_p": 1e-300},
        {"temperature": 2, "min_p": 1, "top_k": (1 << 31) - 1, "seed": (1 << 63) - 1},
    ],
    ids=str,
)
def test_extreme_sampling_is_greedy(split, fields):
    assert outcome(ask(split, **fields)) == outcome(ask(split))


def test_the_first_token_obeys_every_rule(split):
    eos_first = {"logit_bias": {EOS: 100}}
    assert outcome(ask(split, **eos_first)) == ([("", [EOS], "stop")], 40, 1)
    (choice,) = ask(split, min_tokens=3, **eos_first).choices
    assert choice.token_ids.index(EOS) == 3
    (x,) = split.request("/tokenize", {"prompt": "x"}).json["tokens"]
    assert outcome(ask(split, logit_bias={x: 100}, stop="xx")) == ([("", [x, x], "stop")], 40, 2)


def test_a_schema_and_a_forced_call_are_obeyed(split):
    for choice in split.chat(response_format=AS_SCHEMA, n=4, seed=0).choices:
        answer = json.loads(choice.message.content)
        assert answer["tide"] in ("high", "low")
        assert isinstance(answer["late"], bool)
    tools = [{"type": "function", "function": {"name": "cross", "parameters": SCHEMA}}, TOOLS[1]]
    reply = split.chat(tools=tools, tool_choice="required", parallel_tool_calls=False, n=8, seed=0)
    assert {choice.finish_reason for choice in reply.choices} == {"tool_calls"}
    functions = [choice.message.tool_calls[0].function for choice in reply.choices]
    found = {(function.name, *json.loads(function.arguments)) for function in functions}
    assert found == {("cross", "tide", "late"), ("time",)}


def test_a_schema_that_no_text_can_meet_fails_alone(split):
    endless = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#"}}}
    response = split.request("/v1/completions", {"prompt": "a", "response_format": endless})
    assert (response.status, response.json["error"]["param"]) == (400, "response_format")
    assert ask(split).choices[0].token_ids


def test_choices_share_one_prefill(split):
    prompts = [random_prompt(70, seed) for seed in ("a", "b")]
    wait_until_nothing_is_held(split)
    before = total(split, "prompt_tokens_computed")
    reply = ask(split, prompts, n=3, temperature=1, ignore_eos=True)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 6
    wait_until_nothing_is_held(split)
    assert 2 * 70 <= total(split, "prompt_tokens_computed") - before <= 2 * (69 + 3)


def test_leaving_midway_frees_every_page(split):
    prompts = [random_prompt(70, seed) for seed in ("c", "d")]
    before = total(split, "tokens_generated")
    with ask_streamed(split, prompts, n=3, max_tokens=900, ignore_eos=True) as stream:
        next(stream)
        wait_until(lambda: split.workers[-1].status().pages.held)
    wait_until_nothing_is_held(split)
    assert total(split, "tokens_generated") - before < 6 * 900  # it did not merely finish


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echoed_logprobs_are_the_oracle_s_cold_and_warm(split, unified, tiny_model, max_tokens):
    prompt = random_prompt(45, seed=f"echo {max_tokens}")
    for router in split, split, unified:
        reply = ask(router, prompt, echo=True, logprobs=3, max_tokens=max_tokens, n=2)
        for choice in reply.choices:
            tokens = prompt + choice.token_ids
            expected = oracle_logits(tiny_model(), tokens[:-1]).log_softmax(dim=1)
            own = expected[range(len(tokens) - 1), tokens[1:]].tolist()
            assert len(tokens) == 45 + max_tokens
            assert choice.logprobs.token_logprobs == pytest.approx([None, *own], abs=1e-4)
            for top, row in zip(choice.logprobs.top_logprobs[1:], expected, strict=True):
                best = sorted(top.values(), reverse=True)[:3]
                assert best == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)


def test_prompt_logprobs_are_the_oracle_s_cold_and_behind_a_cached_prefix(split, tiny_model):
    text = "High water is at six, and the ferry leaves as soon as it floats."
    for question in text, f"{text} When is that?":
        fields = {"prompt_logprobs": 2, "return_token_ids": True}
        asked = {"messages": [{"role": "user", "content": question}], "max_tokens": 1}
        reply = split.chat(**asked, extra_body=fields)
        first, *positions = reply.prompt_logprobs
        *context, _ = prompt = reply.prompt_token_ids
        expected = oracle_logits(tiny_model(), context).log_softmax(dim=1)
        for token, position, row in zip(prompt[1:], positions, expected, strict=True):
            assert set(map(int, position)) == {token, *row.topk(2).indices.tolist()}
            for other, entry in position.items():
                own = row[int(other)].item()
                assert entry["logprob"] == pytest.approx(own, abs=1e-4)
                assert (row > own + 1e-4).sum() < entry["rank"] <= (row > own - 1e-4).sum()
        assert first is None
        assert split.chat(**asked).usage.prompt_tokens_details.cached_tokens > len(text) - 16


def test_truncation_and_allowed_tokens_follow_the_oracle_cold_and_warm(split, tiny_model):
    prompt, allowed = random_prompt(2000, seed="truncated"), [5, 31, 32, 63, 200]
    for cached in 0, 48:
        reply = ask(split, prompt, truncate_prompt_tokens=50, allowed_token_ids=allowed)
        tokens, usage = reply.choices[0].token_ids, reply.usage
        logits = oracle_logits(tiny_model(), prompt[-50:] + tokens[:-1])[49:, allowed]
        assert tokens == [allowed[best] for best in logits.argmax(1)]
        assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (50, cached)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{2}:\d{2}"}}, r"\d{2}:\d{2}"),
        ({"guided_choice": ["ebb", "flood", "渡し"]}, "ebb|flood|渡し"),
        ({"guided_grammar": 'root ::= "a" ("b" | "c") "d"'}, "a[bc]d"),
    ],
    ids=["regex", "choice", "grammar"],
)
def test_vllms_constraints_are_obeyed(split, fields, pattern):
    for choice in ask(split, **fields, temperature=2, seed=0, n=4, max_tokens=30).choices:
        assert re.fullmatch(pattern, choice.text) and choice.finish_reason == "stop"


def test_a_prompt_that_fills_the_context_can_be_scored(split):
    reply = ask(split, random_prompt(1024), echo=True, logprobs=0, max_tokens=0)
    assert len(reply.choices[0].logprobs.token_logprobs) == 1024


def test_cached_tokens_are_those_that_nobody_computed(split):
    prompt = random_prompt(100, seed="usage")
    wait_until_nothing_is_held(split)
    for salt, cached in ("", 0), ("", 96), ("another tenant", 0), ("another tenant", 96):
        before = total(split, "prompt_tokens_computed")
        usage = ask(split, prompt, cache_salt=salt).usage
        wait_until_nothing_is_held(split)
        assert usage.prompt_tokens_details.cached_tokens == cached
        assert total(split, "prompt_tokens_computed") - before == 100 - cached


def test_a_retry_does_not_count_its_first_attempt_as_cached(tiny_model, monkeypatch):
    verified, damage = HandoffReceiver.verified, []

    def verify_damaged(self, attempt, checksums):
        return verified(self, attempt, damage.pop() if damage else checksums)

    monkeypatch.setattr(HandoffReceiver, "verified", verify_damaged)
    prompt = random_prompt(200, seed="retry")
    with real_cluster(tiny_model()) as router:
        for retries, (length, cached) in enumerate([(100, 0), (200, 96)], 1):
            damage.append([b"damaged"])
            usage = ask(router, prompt[:length], max_tokens=1).usage
            assert router.metric("retries_total", cause="handoff") == retries
            assert usage.prompt_tokens_details.cached_tokens == cached
            wait_until_nothing_is_held(router)


def test_the_request_id_is_in_the_logs_of_all_three(split, caplog):
    caplog.set_level(logging.INFO)
    split.request("/v1/completions", {"prompt": "confidential " * 9}, {"X-Request-Id": "r-9"})

    def speakers():
        return {r.name.partition(".")[0] for r in caplog.records if "request r-9" in r.getMessage()}

    wait_until(lambda: "router" in speakers())
    assert speakers() == {"router", "decode_worker", "prefill_worker"}
    assert "confidential" not in caplog.text


def test_placement_follows_real_cache_events(tiny_model):
    with real_cluster(tiny_model(), prefill=3, decode=2) as router:
        histories = [random_prompt(100, seed) for seed in range(4)]
        for turn in range(3):
            for history in histories:
                usage = ask(router, history, max_tokens=2).usage
                assert usage.prompt_tokens_details.cached_tokens == [0, 96, 128][turn]
                history += random_prompt(32, turn)
                router.settle()
        assert all(worker.status().prompt_tokens_computed for worker in router.workers[:3])


@pytest.mark.parametrize("prefill", [0, 2])
def test_a_turn_that_goes_to_another_worker_fetches_its_history(tiny_model, prefill):
    with real_cluster(tiny_model(), prefill, decode=2, policy="round-robin") as router:
        history = random_prompt(290)
        for turn, cached in enumerate([0, 288, 288]):
            reply = ask(router, history, max_tokens=4, ignore_eos=True)
            assert_greedy(tiny_model(), history, reply.choices[0].token_ids)
            assert reply.usage.prompt_tokens_details.cached_tokens == cached
            history += reply.choices[0].token_ids + random_prompt(12, turn)
            wait_until_nothing_is_held(router)
        # The third turn is back on the first worker, where a fetch would save too little.
        assert (total(router, "fetches"), total(router, "fetched_tokens")) == (1, 288)


@pytest.mark.parametrize("constrained", [False, True])
def test_a_stream_outlives_its_decode_worker(unified, tiny_model, constrained):
    fields = {"temperature": 1, "seed": 3, "n": 2, "max_tokens": 400, "presence_penalty": 1}
    if constrained:
        many = {"type": "array", "items": SCHEMA, "minItems": 20}
        fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": many}}
    else:
        fields["ignore_eos"] = True
    with real_cluster(tiny_model(), decode=2) as router:
        stream = ask_streamed(router, **fields)
        chunks = [next(stream) for _ in range(6)]
        (victim,) = wait_until(lambda: [w for w in router.workers[1:] if w.status().running])
        victim.stop()
        resumed = streamed_outcome([*chunks, *stream])
        router.workers.remove(victim)
        assert router.metric("retries_total") == 1
    assert resumed == outcome(ask(unified, **fields))
