"""What is particular to /v1/messages."""

import collections
import json
import random
import re
from types import SimpleNamespace

import anthropic
import jiter
import msgspec
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from router.api.dialects.messages.reply import MessagesReply
from tests.router.api.dialects import SCHEMA, Messages, hermes, server_events
from tests.router.simulated import HELLO, MODEL
from tests.router.text.answers import output_format, steps_of
from tests.router.text.random_calls import NOISE, random_calls, text_of
from tests.router.text.writers import READERS

PATH = "/v1/messages"
CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
TIDE = {"name": "tide", "description": "Tides.", "input_schema": SCHEMA}
OSLO = {"port": "Oslo"}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def create(router, **options):
    options = {"model": MODEL, "messages": HELLO, "max_tokens": 100} | options
    return Message.model_validate(router.anthropic.messages.create(**options).to_dict())


def test_the_order_of_events(mirrored):
    cluster, router = mirrored()
    cluster.say("<think>Hm.</think>Wait." + hermes("tide", OSLO))
    body = {"messages": HELLO, "max_tokens": 100, "tools": [TIDE], "stream": True}
    response = router.request(f"{PATH}?beta=true", body)
    events = server_events(response)
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    names = [(e.get("delta", {}).get("type", e["type"]), e.get("index")) for e in events]

    def block(index, *deltas):
        return [(name, index) for name in ("content_block_start", *deltas, "content_block_stop")]

    assert list(dict.fromkeys(names)) == [
        ("message_start", None),
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "text_delta"),
        *block(2, "input_json_delta"),
        ("message_delta", None),
        ("message_stop", None),
    ]
    start = events[0]["message"]
    assert start["id"] == f"msg_{response.headers['Request-Id']}"
    assert start["usage"]["input_tokens"] == len(cluster.generates[0].prompt)


def test_a_conversation_as_claude_code_sends_it(mirrored):
    cluster, router = mirrored()
    result = {"type": "tool_result", "tool_use_id": "toolu_1"}
    document = {"type": "document", "title": "Log", "source": {"type": "text", "data": "Calm."}}
    body = {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Code."), text("!", **CACHED)],
        "messages": [
            {"role": "user", "content": [text("<system-reminder>"), document, text("Fix it.")]},
            {"role": "system", "content": "Skills: none."},
            {
                "role": "assistant",
                "content": [
                    {"type": "redacted_thinking", "data": "AA=="},
                    {"type": "thinking", "thinking": "Look.", "signature": "any"},
                    text("Looking.", citations=None),
                    {"type": "tool_use", "id": "toolu_1", "name": "tide", "input": OSLO},
                    {"type": "tool_use", "id": "toolu_2", "name": "tide", "input": {}},
                    {"type": "tool_use", "id": "toolu_3", "name": "ToolSearch", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    result | {"content": [text("06:10")]},
                    text("Go on.", **CACHED),
                    result | {"tool_use_id": "toolu_2", "is_error": True},
                    result | {"content": [{"type": "tool_reference", "tool_name": "tide"}]},
                ],
            },
        ],
        "tools": [TIDE | CACHED | {"defer_loading": True, "eager_input_streaming": True}],
        "thinking": {"type": "adaptive", "display": "summarized"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "safeguards": [{"type": "dangerous_tool_use"}],
        "metadata": {"user_id": "{}"},
    }
    usage = router.request(f"{PATH}?beta=true", body | {"max_tokens": 32000}).json["usage"]
    seen = cluster.last_variables()
    assert [(m["role"], m["content"], m.get("reasoning_content")) for m in seen["messages"]] == [
        ("system", "Code.\n!", None),
        ("user", "<system-reminder>\nLog\nCalm.\nFix it.\nSkills: none.", None),
        ("assistant", "Looking.", "Look."),
        ("tool", "06:10", None),
        ("tool", "Error", None),
        ("tool", "The tool tide is available.", None),
        ("user", "Go on.", None),
    ]
    function = {"name": "tide", "description": "Tides.", "parameters": SCHEMA}
    assert seen["tools"] == [{"type": "function", "function": function}]
    assert (seen["thinking"], seen["effort"]) == (True, "high")
    counted = router.request(f"{PATH}/count_tokens?beta=true", body).json
    assert counted == {"input_tokens": usage["input_tokens"]}


def test_system_messages_change_the_tools_and_the_effort(mirrored):
    cluster, router = mirrored()
    named = {"type": "tool_reference", "name": "tide"}
    defined = {"type": "tool_definition", "definition": TIDE | {"name": "time"}}
    changes = [{"type": "tool_addition", "tool": tool} for tool in (named, defined)]
    changes.append({"type": "tool_removal", "tool": named})
    messages = [*HELLO, {"role": "system", "content": [text("News:"), *changes]}]
    messages.append({"role": "system", "output_config": {"effort": "low"}})
    tools = [TIDE | {"input_examples": [OSLO]}]
    create(router, messages=messages, tools=tools, output_config={"effort": "high"})
    seen = cluster.last_variables()
    assert seen["messages"][0]["content"].split("\n") == [
        *("Hello", "News:", "The tool tide is available.", "The tool time is available."),
        "The tool tide is no longer available.",
    ]
    tide, time = (tool["function"] for tool in seen["tools"])
    assert tide["description"] == 'Tides.\nExample input: {"port": "Oslo"}'
    assert (time["name"], seen["effort"]) == ("time", "low")


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_tool_runner_is_told_to_go_on_without_a_thread(mirrored, stream):
    cluster, router = mirrored()
    answers = iter([hermes("tide", OSLO), "At six."])
    cluster.script = lambda request, choice: cluster.encode(next(answers))

    @anthropic.beta_tool
    def tide(port: str) -> str:
        """Gives the time of high water."""
        return f"{port}: 06:10"

    options = {"model": MODEL, "messages": HELLO, "max_tokens": 100, "stream": stream}
    last = router.anthropic.beta.messages.tool_runner(tools=[tide], **options).until_done()
    assert last.content[0].text == "At six."
    seen = [message["content"] for message in cluster.last_variables()["messages"]]
    assert seen == ["Hello", "", "Oslo: 06:10"]


def test_thinking_is_switched(mirrored):
    cluster, router = mirrored()
    create(router, thinking={"type": "enabled", "budget_tokens": 1024})
    assert cluster.last_variables()["thinking"] is True
    create(router, thinking={"type": "disabled"})
    assert cluster.last_variables()["thinking"] is False


def test_stop_reasons(cluster, router):
    stopped = create(router, stop_sequences=["never", ","])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ",")
    assert stopped.content[0].text == "Hello"
    assert create(router, max_tokens=1).stop_reason == "max_tokens"
    warmed = create(router, max_tokens=0)
    assert (warmed.content, warmed.stop_reason) == ([], "max_tokens")
    full = create(router, messages=[{"role": "user", "content": "x" * 4070}], max_tokens=9000)
    assert full.stop_reason == "model_context_window_exceeded"
    assert full.usage.input_tokens + full.usage.output_tokens == 4096


@pytest.mark.parametrize("port", ["Oslo", "Oslo" * 20], ids=["held", "streamed"])
def test_a_call_beyond_repair_reaches_the_client_with_no_value_to_act_on(mirrored, port):
    cluster, router = mirrored()
    start = f'<tool_call>\n{{"name": "tide", "arguments": {{"days": 2, "port": "{port}'
    cluster.say(start + '"fjord""}}\n</tool_call>')
    client = Messages(router.anthropic, {"tide": SCHEMA})
    for stream in False, True:
        turn = client.ask(HELLO, stream=stream)
        ((_, arguments),) = turn.calls
        assert f'"{port}"fjord"' in arguments.pop("INVALID_JSON")
        assert (arguments, turn.ending) == ({"days": None, "port": None}, "tool_calls")
    cluster.say(start + "STOP")
    for limit in {"max_tokens": len(cluster.encode(start))}, {"stop_sequences": ["STOP"]}:
        for stream in False, True:
            assert client.ask(HELLO, stream=stream, **limit).calls == [("tide", {"days": 2})]


@pytest.mark.parametrize("form", READERS)
def test_any_damaged_call_has_the_input_that_the_sdk_reads_from_its_deltas(form):
    for seed in range(150):
        draws = random.Random(seed)
        text = READERS[form](random_calls(draws))
        at, cut_off = draws.randrange(len(text)), seed % 3 == 0
        text = text[:at] if cut_off else text[:at] + text_of(draws, NOISE, 3) + text[at + 2 :]
        parser, steps = steps_of([text], output_format(form), cut_off=cut_off)
        choice = SimpleNamespace(is_first=False, parser=parser, finish_reason="stop")
        choice.events = [event for step in steps for event in step]
        reply, deltas = MessagesReply(None), collections.defaultdict(str)
        for line in re.findall(b"^data: (.*partial_json.*)", reply.step(choice), re.M):
            event = json.loads(line)
            deltas[event["index"]] += event["delta"]["partial_json"]
        blocks = json.loads(msgspec.json.encode(reply._blocks))
        for index, written in deltas.items():
            read = jiter.from_json(written.encode(), partial_mode=cut_off)
            assert read == blocks[index]["input"], seed


def test_a_last_assistant_message_is_continued(cluster, router):
    for start, ending in ("The", "assistant\nThe"), ("", "assistant\n"):
        create(router, messages=[*HELLO, {"role": "assistant", "content": start}])
        prompt = cluster.tokenizer.decode(cluster.generates[-1].prompt)
        assert prompt.endswith(f"Hello<|im_end|>\n<|im_start|>{ending}")


def test_tool_choice_and_formats_become_the_grammars_of_chat(mirrored):
    cluster, router = mirrored()
    tools = [TIDE, TIDE | {"name": "time"}]
    nested = [{"function": {"name": tool["name"], "parameters": SCHEMA}} for tool in tools]
    one = {"type": "any", "disable_parallel_tool_use": True}
    for choice, in_chat in [
        ({"type": "any"}, {"tool_choice": "required"}),
        (one, {"tool_choice": "required", "parallel_tool_calls": False}),
        ({"type": "tool", "name": "time"}, {"tool_choice": {"function": {"name": "time"}}}),
    ]:
        create(router, tools=tools, tool_choice=choice)
        router.chat(tools=nested, extra_body=in_chat)
    create(router, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
    router.chat(extra_body={"guided_json": SCHEMA})
    grammars = [request.sampling.grammar for request in cluster.generates]
    assert grammars[::2] == grammars[1::2] and len({*grammars} - {None}) == 4


def from_user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
REFUSALS = [
    (from_user(IMAGE), "messages[0].content[0].type: 'image' is not supported"),
    (
        from_user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}),
        "messages[0].content[0].content[0].type: 'image'",
    ),
    (from_user(IMAGE | {"type": "document"}), "messages[0].content[0].type: 'document'"),
    (from_user({"type": "tool_use"}), "messages[0].content[0].type: 'tool_use'"),
    (from_user({"type": "text"}), "messages[0].content[0].text: is required"),
    ({"messages": []}, "messages: "),
    ({"messages": [{"role": "assistant", "content": ""}]}, "messages: hold no text"),
    ({"tools": [{"type": "web_search_20250305"}]}, "tools[0].type: 'web_search_20250305'"),
    ({"tools": [{"name": "tide"}]}, "tools[0].input_schema: is required"),
    ({"tool_choice": {"type": "tool"}}, "tool_choice.name: is required"),
    ({"tool_choice": {"type": "any"}}, "tool_choice: "),
    ({"mcp_servers": [{"type": "url"}]}, "mcp_servers: is not supported"),
    ({"thread": {"type": "create"}}, "thread: is not supported: nothing is stored"),
    ({"container": "c"}, "container: is not supported"),
    (
        {"context_management": {"edits": [{"type": "compact_20260112"}]}},
        "context_management.edits[0].type: 'compact_20260112'",
    ),
    ({"max_tokens": -1}, "max_tokens: "),
]


def test_a_refusal_names_its_cause_in_anthropics_shape(cluster, router):
    for fields, start in REFUSALS:
        response = router.request(PATH, {"messages": HELLO, "max_tokens": 5} | fields)
        assert (response.status, response.json["type"]) == (400, "error")
        assert response.json["error"]["type"] == "invalid_request_error"
        assert response.json["error"]["message"].startswith(start)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error") as raised:
        create(router, model="other")
    assert raised.value.request_id == raised.value.body["request_id"]
    assert not cluster.generates


@pytest.mark.parametrize("length", [4090, 1_000_000])
def test_a_full_context_has_the_words_on_which_claude_code_compacts(router, length):
    messages = [{"role": "user", "content": "x" * length}]
    with pytest.raises(anthropic.BadRequestError) as raised:
        create(router, messages=messages)
    found = re.search(r"prompt is too long\D*(\d+) tokens > (\d+)", raised.value.message)
    assert int(found[1]) > int(found[2]) == 4095
    count = router.anthropic.messages.count_tokens(model=MODEL, messages=messages)
    assert count.input_tokens == length + 19


def test_either_header_may_hold_the_key(simulate):
    _, router = simulate(api_key="sesame")
    for headers, status in [
        ({"x-api-key": "sesame"}, 200),
        ({"Authorization": "Bearer sesame"}, 200),
        ({"Authorization": "Bearer sesame", "x-api-key": "stale"}, 200),
        ({"x-api-key": "sesam"}, 401),
        ({}, 401),
    ]:
        response = router.request(f"{PATH}/count_tokens", {"messages": HELLO}, headers)
        assert response.status == status
    assert (response.json["type"], response.json["error"]["type"]) == (
        "error",
        "authentication_error",
    )
    (card,) = router.anthropic.models.list()
    assert ModelInfo.model_validate(card.to_dict()).max_input_tokens == 4096
