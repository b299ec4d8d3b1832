"""Real workers crash in the middle of an answer, and the client gets what it would have got."""

import json

import openai
import pytest

from decode_worker.role import DecodeRole
from tests.router.simulated import wait_until
from tests.router.test_real_workers import SCHEMA, ask, real_cluster
from tests.support.oracle import assert_greedy, random_prompt

POISON = random_prompt(30, seed="poison")
TOOLS = [{"type": "function", "function": {"name": "cross", "parameters": SCHEMA}}]
TEN = {"type": "array", "items": SCHEMA, "minItems": 10}
REQUESTS = {
    "seed": {"top_p": 0.9, "frequency_penalty": 1, "logprobs": True, "top_logprobs": 2},
    "choices": {"n": 3, "extra_body": {"ignore_eos": True}},
    "grammar": {"n": 2, "response_format": {"type": "json_schema", "json_schema": {"schema": TEN}}},
    "tool call": {"n": 2, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
}


@pytest.fixture
def crash_when(monkeypatch):
    """Takes a test of a sequence that has just got a token. Its worker dies without sending it."""

    def arm(is_fatal):
        advance = DecodeRole.advance

        def advance_or_crash(role, progress, now):
            if any(is_fatal(sampled[0]) for sampled in progress.sampled):
                raise RuntimeError("a crash that the test asked for")
            advance(role, progress, now)

        monkeypatch.setattr(DecodeRole, "advance", advance_or_crash)

    return arm


def bury_the_dead(router):
    dead = [worker for worker in router.workers if worker.status().state == "failed"]
    router.workers[:] = [worker for worker in router.workers if worker not in dead]
    return len(dead)


def streamed_chat(router, fields):
    """Each choice as a client would put it together, and the usage."""
    usual = {"temperature": 1, "seed": 11, "max_tokens": 90}
    *chunks, last = router.chat(
        stream=True, stream_options={"include_usage": True}, **usual | fields
    )
    choices = {}
    for step in (choice for chunk in chunks for choice in chunk.choices):
        own = choices.setdefault(step.index, {"text": "", "calls": [], "tokens": [], "ends": []})
        own["text"] += step.delta.content or ""
        own["tokens"] += [entry.bytes for entry in step.logprobs.content] if step.logprobs else []
        own["ends"] += [step.finish_reason] if step.finish_reason else []
        for call in step.delta.tool_calls or ():
            if call.id:
                own["calls"].append([call.function.name, ""])
            own["calls"][call.index][1] += call.function.arguments or ""
    return choices, last.usage.prompt_tokens, last.usage.completion_tokens


@pytest.mark.parametrize("kind", REQUESTS)
def test_an_answer_is_the_same_after_two_crashes(tiny_model, crash_when, kind):
    fatal_lengths = [2, 50]  # just after the first token, and within a call's arguments

    def is_fatal(sequence):
        answered = len(sequence.tokens) - sequence.prompt_length
        return fatal_lengths and answered >= fatal_lengths[0] and fatal_lengths.pop(0)

    with real_cluster(tiny_model(), decode=4) as router:  # a pool's last one would be spared
        expected = streamed_chat(router, REQUESTS[kind])
        crash_when(is_fatal)
        assert streamed_chat(router, REQUESTS[kind]) == expected
        assert bury_the_dead(router) == 2
    if kind == "tool call":
        for choice in expected[0].values():
            [(name, arguments)] = choice["calls"]
            assert (name, set(json.loads(arguments))) == ("cross", {"tide", "late"})


@pytest.mark.parametrize(("choices", "fatal_length"), [(1, 1), (8, 4)])
def test_a_poisonous_request_takes_a_bounded_number_of_workers(
    tiny_model, crash_when, choices, fatal_length
):
    crash_when(lambda s: [*s.tokens[:30]] == POISON and len(s.tokens) >= 30 + fatal_length)
    with real_cluster(tiny_model(), decode=6) as router:
        with pytest.raises(openai.InternalServerError, match="gave up") as failure:
            ask(router, POISON, n=choices, ignore_eos=True)
        assert failure.value.status_code == 503
        router.wait_until_idle()
        prompt = random_prompt(30)
        assert_greedy(tiny_model(), prompt, ask(router, prompt).choices[0].token_ids)
        assert bury_the_dead(router) <= 4  # the first attempt, and --max-retries more


def test_decode_workers_compute_prompts_visibly_when_no_prefill_worker_is_left(tiny_model):
    prompt = random_prompt(90)
    with real_cluster(tiny_model()) as router:
        router.workers.pop(0).stop()
        # With no controller to say that it has left, pages granted to it would stay held.
        wait_until(lambda: router.metric("workers") == 1)
        assert_greedy(tiny_model(), prompt, ask(router, prompt).choices[0].token_ids)
        assert router.metric("fallbacks_total") == 1
        assert (router.request("/health").status, router.request("/ready").status) == (200, 503)
        wait_until(lambda: router.workers[0].status().prompt_tokens_computed == len(prompt))
