"""gpt-oss in Chat, Responses and Messages, through their official clients."""

import json

import jsonschema
import pytest
from llguidance import LLMatcher

from router.text import grammar
from router.text.tokenizer import Tokenizer
from tests.router.api.dialects import DIALECTS, Chat, Messages, Responses, connect, with_schema
from tests.router.harmony.test_parser import FINAL, NEXT, OSLO, THOUGHT, TIDE
from tests.router.simulated import HELLO
from tests.router.test_real_workers import SCHEMA, real_cluster, total

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = {"tide": PORT, "time": {"type": "object", "properties": {}}}
TIME = TIDE.replace("tide", "time")
TURN = f'{THOUGHT}<|channel|>commentary<|message|>One moment.{NEXT}{TIDE}{{"port":"Oslo"}}<|call|>'
NAMED = {
    Chat: {"type": "function", "function": {"name": "tide"}},
    Responses: {"type": "function", "name": "tide"},
    Messages: {"type": "tool", "name": "tide"},
}
REQUIRED = {Chat: "required", Responses: "required", Messages: {"type": "any"}}
each_dialect = pytest.mark.parametrize("kind", DIALECTS)


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    """The trial in a child process is slow and has its own tests. This checks the same."""
    monkeypatch.setattr(grammar, "_problem_with", LLMatcher.validate_grammar)


@each_dialect
def test_streamed_and_whole_replies_agree(cluster, router, kind):
    client, cluster.tokens_per_step = connect(kind, router, TOOLS), 3
    for written, options, expected in [
        (TURN, {}, ("Hm.", "One moment.", [OSLO], "tool_calls")),
        (f"{THOUGHT}{FINAL}Plain é.", {}, ("Hm.", "Plain é.", [], "stop")),
        (f"{FINAL}So.{NEXT}{THOUGHT}{TIME}", {}, ("Hm.", "So.", [("time", {})], "tool_calls")),
        (TURN, {kind.limit_field: 12}, ("Hm", "", [], "length")),
        (f"{THOUGHT}{FINAL}a Hm b", {"extra_body": {"stop": "Hm"}}, ("Hm.", "a ", [], "stop")),
    ]:
        cluster.say(written)
        whole = client.ask(HELLO, **options)
        assert (whole.reasoning, whole.text, whole.calls, whole.ending) == expected
        assert client.ask(HELLO, stream=True, **options) == whole


@each_dialect
def test_a_replayed_turn_has_the_tokens_that_the_model_wrote(cluster, router, kind):
    cluster.say(TURN)
    client = connect(kind, router, TOOLS)
    first = client.ask(HELLO, stream=True)
    client.ask([*HELLO, *first.replay, *client.results([(first.call_ids[0], "06:10")])])
    before, after = (cluster.tokenizer.decode(list(each.prompt)) for each in cluster.generates)
    result = "<|start|>functions.tide to=assistant<|channel|>commentary<|message|>06:10"
    assert after == before + TURN + result + NEXT
    assert first.reasoning_tokens == len(cluster.encode(THOUGHT.partition("<|start|>")[0]))


@each_dialect
def test_grammars_force_calls_and_formats_after_free_reasoning(cluster, router, kind):
    client, oslo = connect(kind, router, TOOLS), '{"port": "Oslo"}'
    as_json = f"<|channel|>final <|constrain|>json<|message|>{oslo}"
    answers = [TIDE + oslo, TIME + "{}", TIDE + "{}", FINAL + oslo, as_json, FINAL + "{}", oslo]
    for options, allowed in [
        ({"tool_choice": REQUIRED[kind]}, answers[:2]),
        ({"tool_choice": NAMED[kind]}, answers[:1]),
        (with_schema(kind, PORT), answers[:5]),
    ]:
        client.ask(HELLO, **options)
        for thought in "", THOUGHT:
            assert [text for text in answers if cluster.allows(thought + text)] == allowed
        assert not cluster.allows(THOUGHT.partition("<|end|>")[0])


def test_a_grammar_goes_on_inside_a_continued_message(cluster, router):
    fields = {"continue_final_message": True, "structured_outputs": {"choice": ["high"]}}
    for begun, written, expected in [
        ({"content": "It is "}, "high", (None, "high")),
        ({"reasoning_content": "Let me"}, f" see.{NEXT}{FINAL}high", (" see.", "high")),
    ]:
        cluster.say(written)
        reply = router.chat([*HELLO, {"role": "assistant", **begun}], extra_body=fields)
        message = reply.choices[0].message
        assert (getattr(message, "reasoning_content", None), message.content) == expected
        assert cluster.allows(written) and not cluster.allows(FINAL + "high")


@pytest.mark.parametrize("stream", [False, True])
def test_arguments_that_are_no_json_reach_each_client(cluster, router, stream):
    cluster.say(TIDE + "*** Begin Patch")
    turn = connect(Messages, router, TOOLS).ask(HELLO, stream)
    assert turn.calls == [("tide", {"INVALID_JSON": "*** Begin Patch"})]
    tools = [{"type": "custom", "name": "tide"}]
    (call,) = connect(Responses, router).ask(HELLO, stream, tools=tools).replay
    assert call.input == "*** Begin Patch"


def test_a_real_pair_follows_the_grammars_and_stops_at_a_call(folder):
    """The weights are random, so biases end the reasoning and choose between the EOS tokens."""
    token_id = Tokenizer(folder).token_id
    biases = {token_id("<|end|>"): 30, token_id("<|call|>"): 30}
    extra = {"logit_bias": biases, "temperature": 0, "return_token_ids": True}
    tools = [{"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}]
    with real_cluster(folder) as router:
        (forced,) = router.chat(tools=tools, tool_choice="required", extra_body=extra).choices
        (shaped,) = router.chat(**with_schema(Chat, SCHEMA), extra_body=extra).choices
        assert total(router, "kv_bytes_received")
    assert (forced.finish_reason, forced.token_ids[-1]) == ("tool_calls", token_id("<|call|>"))
    for text in forced.message.tool_calls[0].function.arguments, shaped.message.content:
        jsonschema.validate(json.loads(text), SCHEMA)
