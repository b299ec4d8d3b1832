"""Tool calls, reasoning and structured output, through the official client."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer
from openai.types.chat import ChatCompletion

from router.text.tokenizer import Tokenizer
from tests.router.simulated import EOS, HELLO, MODEL
from tests.router.text.writers import WRITERS

PLACE = {"$defs": {"name": {"type": "string"}}, "type": "object", "additionalProperties": False}
PLACE |= {"properties": {"city": {"$ref": "#/$defs/name"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": "time"}},
]
CALLS = [("weather", {"city": "東京"}), ("time", {})]
AS_PLACE = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}


def both_ways(router, **options):
    """The reply's choice, which the client must also assemble from a stream."""
    plain = ChatCompletion.model_validate(router.chat(**options).to_dict()).choices[0]
    with router.client.chat.completions.stream(model=MODEL, messages=HELLO, **options) as stream:
        streamed = stream.get_final_completion().choices[0]
    assert summary(streamed) == summary(plain)
    return plain


def summary(choice):
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", None)
    return reasoning, message.content or None, calls, choice.finish_reason


def allows(folder, rules, text):
    """Whether a worker could write the text, and end there, under the grammar."""
    tokenizer = LLTokenizer(f"{folder}/tokenizer.json", eos_token=EOS)
    matcher = LLMatcher(tokenizer, rules, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(Tokenizer(folder).encode(text, False)) and matcher.is_accepting()


@pytest.mark.parametrize("parser", WRITERS)
def test_tool_calls(simulate, parser):
    cluster, router = simulate(tool_call_parser=parser, reasoning_parser="think")
    cluster.say("<think>Hmm.</think>\n\n" + WRITERS[parser](CALLS))
    choice = both_ways(router, tools=TOOLS)
    assert summary(choice) == ("Hmm.", None, CALLS, "tool_calls")
    assert choice.message.content is None
    assert len({call.id for call in choice.message.tool_calls}) == 2
    assert summary(both_ways(router, tools=TOOLS, parallel_tool_calls=False))[2] == CALLS[:1]
    assert summary(both_ways(router, tools=TOOLS, tool_choice="none"))[2:] == ([], "stop")
    cut = router.chat(tools=TOOLS, max_tokens=15).choices[0]
    assert (cut.message.tool_calls, cut.finish_reason) == (None, "length")
    cluster.say("It is sunny.")
    assert summary(both_ways(router, tools=TOOLS)) == (None, "It is sunny.", [], "stop")


def test_a_reply_goes_back_into_the_conversation(simulate):
    cluster, router = simulate(tool_call_parser="hermes")
    cluster.say(WRITERS["hermes"](CALLS[:1]))
    message = router.chat(tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    router.chat([*HELLO, message.model_dump(), result], tools=TOOLS)
    prompt = cluster.tokenizer.decode(cluster.generates[-1].prompt)
    assert prompt.startswith(json.dumps(TOOLS))
    assert '"arguments": {"city": "東京"}' in prompt
    assert "tool\nrain" in prompt


def test_parsers_are_chosen_by_the_template(simulate, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{# <tool_call> </think> #}{{ messages[0].content }}{{ opening }}")
    cluster, router = simulate(chat_template=str(template))
    cluster.say("Hmm.</think>Wait." + WRITERS["hermes"](CALLS))

    def opened_by(opening):
        extra = {"chat_template_kwargs": {"opening": opening}}
        return summary(both_ways(router, tools=TOOLS, extra_body=extra))

    assert opened_by("<think>\n") == ("Hmm.", "Wait.", CALLS, "tool_calls")
    assert opened_by("<think></think>") == (None, "Hmm.</think>Wait.", CALLS, "tool_calls")


def test_tool_choice_forces_calls(cluster, router, folder):
    weather, time = (json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in CALLS)
    cluster.say(f"[{weather}, {time}]")
    assert summary(both_ways(router, tools=TOOLS, tool_choice="required"))[2] == CALLS
    required = cluster.generates[-1].sampling.grammar
    assert allows(folder, required, f"[{weather}, {time}]")
    for wrong in "[]", "Hello", f"[{weather.replace('city', 'town')}]":
        assert not allows(folder, required, wrong)
    cluster.say(f"[{time}]")
    only_time = {"type": "function", "function": {"name": "time"}}
    assert summary(both_ways(router, tools=TOOLS, tool_choice=only_time))[2] == CALLS[1:]
    named = cluster.generates[-1].sampling.grammar
    answers = f"[{time}]", f"[{weather}]", f"[{time}, {time}]"
    assert [allows(folder, named, answer) for answer in answers] == [True, False, False]


def test_response_formats_become_grammars(cluster, router, folder):
    for wanted in {"type": "text"}, {"type": "json_object"}, AS_PLACE:
        router.chat(response_format=wanted)
    router.complete(extra_body={"response_format": AS_PLACE})
    free, any_object, place, completed = (r.sampling.grammar for r in cluster.generates)
    assert free is None
    answers = '{"city": "Oslo"}', '{"a": [1, null]}', "[1]", '{"city": "Oslo"', '{\n"city": "Oslo"}'
    assert [allows(folder, any_object, a) for a in answers] == [True, True, False, False, False]
    for grammar in place, completed:
        assert [allows(folder, grammar, a) for a in answers] == [True, False, False, False, False]
