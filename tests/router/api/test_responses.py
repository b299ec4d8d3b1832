"""What is particular to /v1/responses."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from router.api.dialects.responses.reply import MAX_REPEATED_BYTES
from router.api.dialects.responses.tools import CustomInput
from tests.router.api.dialects import SCHEMA, hermes, server_events
from tests.router.simulated import MODEL

PATH = "/v1/responses"
TIDE = {"type": "function", "name": "tide", "parameters": SCHEMA, "strict": False}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edits files."}
PATCH["format"] = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
GOALS = {"type": "namespace", "name": "goals", "description": "Goals.", "tools": [TIDE]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": SCHEMA}
OSLO = {"port": "Oslo"}


def message(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": "msg_1", "role": role, "content": parts}


def checked_stream(router, **fields):
    """The events, which must fit the client's own types and add up to the last one's output."""
    events = server_events(router.request(PATH, {"input": "Hi", "stream": True} | fields))
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for index, item in enumerate(output):
        deltas = [e for e in events if "delta" in e and e["output_index"] == index]
        assert {event["item_id"] for event in deltas} <= {item["id"]}
        if item["type"] != "tool_search_call":
            whole = item.get("arguments", item.get("input"))
            whole = item["content"][0]["text"] if whole is None else whole
            assert "".join(event["delta"] for event in deltas) == whole
    return events


def test_a_plain_question(cluster, router):
    reply = router.client.responses.create(model=MODEL, input="Hi", instructions="Be brief.")
    Response.model_validate(reply.to_dict())
    assert (reply.output_text, reply.status, reply.store) == ("Hello, world!", "completed", False)
    prompt = cluster.tokenizer.decode(cluster.generates[0].prompt)
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<")
    count = router.client.responses.input_tokens.count(input="Hi", instructions="Be brief.")
    assert count.input_tokens == reply.usage.input_tokens == len(cluster.generates[0].prompt)


@pytest.mark.parametrize("field", ["metadata", "text"])
def test_what_a_response_repeats_has_a_limit(cluster, router, field):
    def fields(size):
        if field == "metadata":
            return {field: {"note": "é" * (size // 2)}}
        return {field: {"format": {"type": "text", "description": "é" * (size // 2)}}}

    largest = fields(MAX_REPEATED_BYTES - 200)
    assert checked_stream(router, **largest)[-1]["response"][field] == largest[field]
    with pytest.raises(openai.BadRequestError, match="too large for the response") as refusal:
        router.client.responses.create(model=MODEL, input="Hi", **fields(MAX_REPEATED_BYTES))
    assert refusal.value.param == field and len(cluster.generates) == 1


def test_the_order_of_events(mirrored):
    cluster, router = mirrored()
    cluster.say("<think>Hm.</think>Wait." + hermes("tide", OSLO))
    names = [e["type"].removeprefix("response.") for e in checked_stream(router, tools=[TIDE])]

    def item(stream, has_part):
        inner = [f"{stream}.delta", f"{stream}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if has_part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [name for i, name in enumerate(names) if names[i - 1] != name] == [
        "created",
        "in_progress",
        *item("reasoning_text", True),
        *item("output_text", True),
        *item("function_call_arguments", False),
        "completed",
    ]


def test_an_answer_that_is_cut_off_is_incomplete(router):
    last = checked_stream(router, max_output_tokens=3)[-1]
    response = last["response"]
    assert (last["type"], response["output"][0]["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_call_that_a_stop_string_cuts_off_is_incomplete(mirrored):
    cluster, router = mirrored()
    cluster.say(hermes("apply_patch", {"input": "+a STOP b"}))
    (item,) = checked_stream(router, tools=[PATCH], stop="STOP")[-1]["response"]["output"]
    assert (item["input"], item["status"]) == ("+a ", "incomplete")


def test_a_conversation_as_codex_sends_it(mirrored):
    cluster, router = mirrored()
    thought = {"type": "reasoning", "summary": [], "encrypted_content": None}
    sealed = {"type": "encrypted_content", "encrypted_content": "Check it."}
    history = [
        message("developer", "You are an agent."),
        message("developer", "<skills>", "<permissions>"),
        message("user", "<environment>"),
        message("user", "Fix it."),
        thought | {"content": [{"type": "reasoning_text", "text": "Look."}]},
        {"role": "assistant", "phase": "commentary", "content": "Looking."},
        {"type": "function_call", "namespace": "goals", "name": "tide", "call_id": "a"}
        | {"arguments": json.dumps(OSLO)},
        {"type": "custom_tool_call", "name": "apply_patch", "call_id": "b", "input": "*** x"},
        {"type": "function_call_output", "call_id": "a", "output": "06:10"},
        message("developer", "Approved."),
        {"type": "custom_tool_call_output", "call_id": "b"}
        | {"output": [{"type": "input_text", "text": "Done"}]},
        thought | {"content": None, "encrypted_content": "gAAAA"},
        thought | {"summary": [{"type": "summary_text", "text": "Finished."}]},
        {
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Ok", "annotations": []}],
        },
        message("user", "Thanks."),
        {"type": "agent_message", "author": "/root", "recipient": "/root/tides"}
        | {"content": [{"type": "input_text", "text": "Task:"}, sealed]},
    ]
    fields = {"tools": [PATCH, GOALS], "tool_choice": "auto", "store": False}
    fields |= {"reasoning": {"effort": "high", "summary": "auto"}, "text": {"verbosity": "low"}}
    fields |= {"include": ["reasoning.encrypted_content"], "client_metadata": {"turn_id": "1"}}
    checked_stream(router, input=history, **fields)
    seen = cluster.last_variables()
    assert [(m["role"], m["content"], m.get("reasoning_content")) for m in seen["messages"]] == [
        ("system", "You are an agent.\n<skills>\n<permissions>", None),
        ("user", "<environment>\nFix it.", None),
        ("assistant", "Looking.", "Look."),
        ("tool", "06:10", None),
        ("tool", "Done", None),
        ("user", "Approved.", None),
        ("assistant", "Ok", "Finished."),
        ("user", "Thanks.\nTask:\nCheck it.", None),
    ]
    calls = [tuple(call["function"].values()) for call in seen["messages"][2]["tool_calls"]]
    assert calls == [("goals.tide", OSLO), ("apply_patch", {"input": "*** x"})]
    patch, tide = (tool["function"] for tool in seen["tools"])
    assert tide == {"name": "goals.tide", "description": "Goals.", "parameters": SCHEMA}
    assert seen["effort"] == "high"
    assert patch["description"].startswith("Edits files.") and "/.+/" in patch["description"]


def test_each_kind_of_tool_is_called_by_its_own_kind_of_item(mirrored):
    cluster, router = mirrored()
    patch = '*** Begin Patch\n+print("é\\n🛳️")\n'
    calls = ("apply_patch", {"input": patch}), ("goals.tide", OSLO), ("tool_search", OSLO)
    cluster.say("".join(hermes(*call) for call in calls))
    tools = [PATCH, GOALS, SEARCH]
    whole = router.request(PATH, {"input": "Hi", "tools": tools}).json
    for response in checked_stream(router, tools=tools)[-1]["response"], whole:
        custom, function, search = response["output"]
        assert (custom["type"], custom["input"]) == ("custom_tool_call", patch)
        assert (function["namespace"], function["name"]) == ("goals", "tide")
        assert (search["type"], search["arguments"]) == ("tool_search_call", OSLO)
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [GOALS]}
    router.request(PATH, {"input": [message("user", "Hi"), search, found], "tools": [SEARCH]})
    seen = cluster.last_variables()
    assert [tool["function"]["name"] for tool in seen["tools"]] == ["tool_search", "goals.tide"]
    assert seen["messages"][-1]["content"] == "Tools found: goals.tide"


@pytest.mark.parametrize("step", [1, 2, 5, 1000])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (json.dumps({"input": 'a"\\\né🛳️/'}), 'a"\\\né🛳️/'),
        ('{"input": "raw\nline", "more": "x"}', "raw\nline"),
        ('{"why": "To fix it.", "input": "+a"}', "+a"),
        ('{"path": "a", "n": 1, "patch": "+line"}', "+line"),
        ('{"patch": "cut', '{"patch": "cut'),
        ("{}", "{}"),
        ('{"input": "bad \\q escape"}', 'bad \\q escape"}'),
        ('{"input": "half \\ud83d"}', 'half \\ud83d"}'),
        ('{"input": 5}', '{"input": 5}'),
    ],
)
def test_a_custom_tools_input_is_the_same_however_it_is_cut(arguments, expected, step):
    reader = CustomInput()
    pieces = [reader.feed(arguments[at : at + step]) for at in range(0, len(arguments), step)]
    assert "".join(pieces) + reader.rest() == expected


def test_tool_choice_and_formats_become_the_grammars_of_chat(mirrored):
    cluster, router = mirrored()
    tools = [TIDE, TIDE | {"name": "time"}]
    nested = [{"function": {"name": tool["name"], "parameters": SCHEMA}} for tool in tools]
    named = {"type": "function", "name": "time"}
    only_time = {"tools": nested, "tool_choice": {"function": {"name": "time"}}}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
    as_schema = {"type": "json_schema", "name": "place", "schema": SCHEMA}
    for here, in_chat in [
        ({"tools": tools, "tool_choice": "required"}, {"tools": nested, "tool_choice": "required"}),
        ({"tools": tools, "tool_choice": named}, only_time),
        (
            {"tools": tools, "tool_choice": allowed},
            {"tools": nested[1:], "tool_choice": "required"},
        ),
        ({"text": {"format": as_schema}}, {"guided_json": SCHEMA}),
    ]:
        checked_stream(router, **here)
        router.chat(extra_body=in_chat)
        first, second = (request.sampling.grammar for request in cluster.generates[-2:])
        assert first and first == second


IMAGE = [{"type": "input_image", "image_url": "data:image/png;base64,AA=="}]
REFUSALS = [
    ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
    ({"conversation": {"id": "conv_1"}}, "conversation", "whole conversation"),
    ({"background": True}, "background", "not supported"),
    ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
    ({"input": []}, "input", "required"),
    ({"input": [{"type": "item_reference", "id": "rs_1"}]}, "input[0].type", "store to false"),
    ({"input": [{"type": "web_search_call"}]}, "input[0].type", "web_search_call"),
    ({"input": [{"role": "king", "content": "a"}]}, "input[0].role", "king"),
    ({"input": [{"role": "user", "content": IMAGE}]}, "input[0].content[0].type", "input_image"),
    (
        {"input": [{"type": "function_call_output", "call_id": "a", "output": IMAGE}]},
        "input[0].output[0].type",
        "input_image",
    ),
    ({"input": [{"type": "function_call"}]}, "input[0].name", "required"),
    ({"input": [{"type": ["message"]}]}, "input[0].type", "not supported"),
    ({"tools": [TIDE, {"type": "web_search"}]}, "tools[1].type", 'web_search = "disabled"'),
    ({"tools": [{"type": "tool_search"}]}, "tools[0].type", "tool_search"),
    ({"tools": [GOALS | {"tools": [{"type": "mcp"}]}]}, "tools[0].tools[0].type", "mcp"),
    ({"tools": [GOALS | {"name": f"g{i}"} for i in range(1025)]}, "tools", "1024"),
    ({"tool_choice": {"type": "file_search"}}, "tool_choice.type", "file_search"),
    ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice", "not in tools"),
    ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format", ""),
    ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
    ({"max_output_tokens": 5000}, "max_output_tokens", "4096"),
    ({"input": "x" * 5000}, "input", "too long"),
]


def test_a_refusal_names_its_cause(cluster, router):
    for fields, name, words in REFUSALS:
        response = router.request(PATH, {"input": "Hi"} | fields)
        error = response.json["error"]
        assert (response.status, error["param"]) == (400, name)
        assert error["message"].startswith(f"{name}: ") and words in error["message"]
    assert not cluster.generates


def test_a_stream_reports_a_full_context_in_the_event_that_codex_reads(router):
    response = router.request(PATH, {"input": "x" * 5000, "stream": True})
    created, _, error, failed = server_events(response)
    assert (created["type"], failed["type"]) == ("response.created", "response.failed")
    assert failed["response"]["error"]["code"] == error["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="input: prompt is too long"):
        list(router.client.responses.create(model=MODEL, input="x" * 5000, stream=True))
    assert router.metric("requests_total", route=PATH, status="200") == 0
