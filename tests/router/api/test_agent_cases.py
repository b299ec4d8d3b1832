"""Faults that people report when coding agents meet other servers, one test for each kind.

Each goes through HTTP and the official clients, in every dialect that can express it.
tests/router/text tries many more inputs of each kind on the parsers alone. Further kinds are in
test_ordinary_requests.py, test_responses.py and tests/kvferry/bench/test_replay.py.
"""

import contextlib
import functools
import itertools
import re
import shutil

import pytest

from tests.router.api.dialects import (
    DIALECTS,
    Chat,
    Messages,
    Responses,
    connect,
    hermes,
    with_schema,
)
from tests.router.simulated import SimulatedCluster

# ruff: noqa: RUF001
STRING = {"type": "string"}
TOOLS = {
    "tide": {"type": "object", "properties": {"port": STRING, "days": {"type": "integer"}}},
    "save": {"type": "object", "properties": {"path": STRING, "text": STRING}},
}
QUESTION = [{"role": "user", "content": "When is high water?"}]
OSLO = ("tide", {"port": "Oslo"})


def chatml(instructions, call):
    return (
        "{% if tools %}{{ tools | tojson }}" + instructions + "{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}{% for call in m.tool_calls or [] %}" + call + "{% endfor %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


TEMPLATES = {
    "hermes": chatml("<tool_call>", "{{ call.function | tojson }}"),
    "joins arguments": chatml("<tool_call>", "{{ 'args: ' + call.function.arguments }}"),
    "coder": chatml("<tool_call><function=f><parameter=p>", "{{ call.function | tojson }}"),
    "mistral": (
        "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}"
        "{% if call.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
        "[TOOL_CALLS]{{ call.function | tojson }} id={{ call.id }}{% endfor %}"
        "{% if m.role == 'tool' %} id={{ m.tool_call_id }}{% endif %}{% endfor %}"
    ),
}
V4_ENCODER = 'REASONING_EFFORT_PROMPTS = {"low": "", "high": "[high]", "max": "[max]"}'


@pytest.fixture(scope="module")
def family(folder, tmp_path_factory):
    """Gives the one cluster of a family of models, which is told by its template alone."""
    clusters = []

    @functools.cache
    def start(name):
        path = tmp_path_factory.mktemp("family")
        shutil.copy(f"{folder}/tokenizer.json", path)
        if name == "v4":
            (path / "config.json").write_text('{"model_type": "deepseek_v4"}')
            (path / "encoding").mkdir()
            (path / "encoding/encoding_dsv4.py").write_text(V4_ENCODER)
        else:
            (path / "chat_template.jinja").write_text(TEMPLATES[name])
        clusters.append(cluster := SimulatedCluster(str(path), unified=True))
        cluster.add_worker("decode")
        return cluster, cluster.add_router()

    def borrow(name):
        cluster, router = start(name)
        cluster.say("Hello, world!")  # An earlier test may have scripted an unfinished call.
        return cluster, router

    yield borrow
    for cluster in clusters:
        cluster.close()


def last_prompt(cluster):
    return cluster.tokenizer.decode(cluster.generates[-1].prompt)


def dsml(text):
    return text.replace("</", "\0").replace("<", "<｜DSML｜").replace("\0", "</｜DSML｜")


# Each has a family, what the model writes, and the reasoning, text and calls that it means.
ANSWERS = {
    "Qwen3-Coder's XML": (
        "coder",
        "<tool_call>\n<function=save>\n<parameter=path>\nlog.txt\n</parameter>\n"
        "<parameter=text>\ncalm\nsea\n</parameter>\n</function>\n</tool_call>",
        ("", "", [("save", {"path": "log.txt", "text": "calm\nsea"})]),
    ),
    "Mistral's list": (
        "mistral",
        '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "Oslo"}}]',
        ("", "", [OSLO]),
    ),
    "a call in reasoning that never closes": (
        "hermes",
        f"<think>\nThe table has it.\n{hermes(*OSLO)}",
        ("The table has it.", "", [OSLO]),
    ),
    "a call that is only drafted in reasoning": (
        "hermes",
        f"<think>\nPerhaps {hermes(*OSLO)}\n</think>\n\nAt six.",
        (f"Perhaps {hermes(*OSLO)}", "At six.", []),
    ),
    "a call after a tag that is only mentioned": (
        "hermes",
        "I will use a <tool_call> tag now.\n" + hermes("tide", {"port": "奥斯陆 🛳️"}),
        ("", "I will use a <tool_call> tag now.", [("tide", {"port": "奥斯陆 🛳️"})]),
    ),
    "an unknown tool": ("hermes", hermes("tides", {}), ("", "", [("tides", {})])),
    "DSML without its opener": (
        "v4",
        dsml(
            '<invoke name="tide">\n<parameter name="port" string="true">Oslo</parameter>\n'
            "</invoke>\n</tool_calls>"
        ),
        ("", "", [OSLO]),
    ),
    "DSML without a closing tag": (
        "v4",
        dsml(
            '<tool_calls>\n<invoke name="save">\n<parameter name="path" string="true">log.txt'
            '<parameter name="text" string="true">calm sea</parameter>\n</invoke>\n</tool_calls>'
        ),
        ("", "", [("save", {"path": "log.txt", "text": "calm sea"})]),
    ),
    "DSML that quotes a number": (
        "v4",
        dsml(
            '<tool_calls>\n<invoke name="tide">\n<parameter name="port" string="true">Oslo'
            '</parameter>\n<parameter name="days" string="true">3</parameter>\n</invoke>\n'
            "</tool_calls>"
        ),
        ("", "", [("tide", {"port": "Oslo", "days": 3})]),
    ),
}
every_dialect = pytest.mark.parametrize("kind", DIALECTS)


def both_ways(client, history=QUESTION, **options):
    turn = client.ask(history, **options)
    assert client.ask(history, stream=True, **options) == turn
    assert turn.ending == ("tool_calls" if turn.calls else "stop")
    return turn.reasoning.strip(), turn.text.strip(), turn.calls


@every_dialect
@pytest.mark.parametrize("case", ANSWERS)
def test_what_the_model_meant_is_what_the_agent_gets(family, kind, case):
    name, written, expected = ANSWERS[case]
    cluster, router = family(name)
    cluster.say(written)
    assert both_ways(connect(kind, router, TOOLS)) == expected


@every_dialect
def test_stop_strings_spare_the_reasoning(family, kind):
    cluster, router = family("hermes")
    cluster.say("<think>\nThe Captain: line asks.\n</think>\n\nAt six.\nCaptain: thanks")
    stop = {"stop_sequences" if kind is Messages else "stop": ["Captain:"]}
    said = both_ways(connect(kind, router), extra_body=stop)
    assert said == ("The Captain: line asks.", "At six.", [])


@every_dialect
def test_reasoning_tokens_are_counted(family, kind):
    cluster, router = family("hermes")
    cluster.say("<think>six</think>At noon.")
    turn = connect(kind, router).ask(QUESTION)
    assert (turn.reasoning_tokens, turn.output_tokens) == (5, 14)  # The tags count.


@pytest.mark.parametrize("kind", [Chat, Messages])
def test_a_prompt_that_ends_in_reasoning_goes_on_as_reasoning(family, kind):
    cluster, router = family("hermes")
    cluster.say(" six hours on.\n</think>\n\nAt noon.")
    history = [*QUESTION, {"role": "assistant", "content": "<think>\nLow water was at six, so"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    said = both_ways(connect(kind, router), history, extra_body=fields if kind is Chat else {})
    assert said == ("six hours on.", "At noon.", [])


@every_dialect
@pytest.mark.parametrize("name", ["hermes", "coder", "mistral", "v4"])
def test_arguments_stream_while_the_model_writes_them(family, kind, name):
    cluster, router = family(name)
    opening = {
        "hermes": '<tool_call>\n{"name": "save", "arguments": {"text": "',
        "coder": "<tool_call>\n<function=save>\n<parameter=text>\n",
        "mistral": '[TOOL_CALLS][{"name": "save", "arguments": {"text": "',
        "v4": dsml('<tool_calls>\n<invoke name="save">\n<parameter name="text" string="true">'),
    }
    cluster.say(opening[name] + "~" * 200)
    cluster.hold_after = len(cluster.encode(opening[name])) + 150  # The call is never finished.
    body = {kind.history_field: QUESTION, "tools": connect(kind, router, TOOLS).tools}
    with contextlib.closing(router.start(kind.path, body | {"stream": True})) as connection:
        try:
            lines = iter(connection.getresponse())
            assert any(b'"name":"save"' in line and b"properties" not in line for line in lines)
            deltas = list(itertools.islice((line for line in lines if b"~" in line), 30))
        finally:
            cluster.hold_after = None
    assert len(deltas) == 30 and all(re.search(b"arguments|partial_json", d) for d in deltas)


@every_dialect
def test_a_format_leaves_calls_possible(family, kind):
    cluster, router = family("hermes")
    client, options = connect(kind, router, TOOLS), with_schema(kind, {"type": "object"})
    call = f"<think>\nI need the table.\n</think>\n\n{hermes(*OSLO)}"
    for written, expected in (call, ("I need the table.", "", [OSLO])), ("{}", ("", "{}", [])):
        cluster.say(written)
        assert both_ways(client, **options) == expected
        assert cluster.allows(written)
    assert not cluster.allows("At six.")


@every_dialect
@pytest.mark.parametrize("name", ["hermes", "coder", "mistral", "v4"])
def test_a_forced_call_is_in_the_models_own_format(family, kind, name):
    cluster, router = family(name)
    written = {
        "hermes": hermes(*OSLO),
        "coder": "<tool_call>\n<function=tide>\n<parameter=port>\nOslo\n</parameter>\n"
        "</function>\n</tool_call>",
        "mistral": '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "Oslo"}}]',
        "v4": dsml(
            '<tool_calls>\n<invoke name="tide">\n<parameter name="port" string="true">Oslo'
            "</parameter>\n</invoke>\n</tool_calls>"
        ),
    }[name]
    any_tool, only_save = {
        Chat: ("required", {"type": "function", "function": {"name": "save"}}),
        Responses: ("required", {"type": "function", "name": "save"}),
        Messages: ({"type": "any"}, {"type": "tool", "name": "save"}),
    }[kind]
    cluster.say(written)
    client = connect(kind, router, TOOLS)
    assert both_ways(client, tool_choice=any_tool) == ("", "", [OSLO])
    assert cluster.allows(written) and not cluster.allows("At six.")
    client.ask(QUESTION, tool_choice=only_save)
    assert not cluster.allows(written)
    assert cluster.allows(written.replace("tide", "save").replace("port", "path"))


@every_dialect
def test_the_schemas_of_pydantic_and_zod_are_enforced(family, kind):
    cluster, router = family("hermes")
    depths = {"type": "object", "propertyNames": {"enum": ["low", "high"]}}
    properties = {"chart": STRING | {"format": "path"}}
    properties["depths"] = depths | {"additionalProperties": {"type": "number"}}
    schema = {"type": "object", "properties": properties, "required": ["chart", "depths"]}
    cluster.say(good := '{"chart": "a/b", "depths": {"low": 1.5}}')
    connect(kind, router).ask(QUESTION, **with_schema(kind, schema))
    assert cluster.allows(good) and not cluster.allows(good.replace("low", "mid"))


def past_call(kind, arguments, **more):
    call_id = "call_5ce10d43bc8b251569eb1c1e"
    function = {"name": "tide", "arguments": arguments}
    calls = [{"id": call_id, "type": "function", "function": function}]
    use = {"type": "tool_use", "id": call_id, "name": "tide", "input": arguments}
    answer = {
        Chat: {"role": "assistant", "content": None, "tool_calls": calls, **more},
        Responses: {"type": "function_call", "call_id": call_id, **function},
        Messages: {"role": "assistant", "content": [use]},
    }
    return [*QUESTION, answer[kind], *kind(None).results([(call_id, "06:10")])]


@every_dialect
@pytest.mark.parametrize("name", [*TEMPLATES, "v4"])
def test_any_call_in_the_history_can_be_replayed(family, kind, name):
    cluster, router = family(name)
    for arguments in '{"port": "Oslo"}', '{"port": "Os', "Os", '["Os"]', ["Os"]:
        connect(kind, router, TOOLS).ask(past_call(kind, arguments))
        assert "Os" in last_prompt(cluster) and "06:10" in last_prompt(cluster)


def test_mistrals_ids_still_pair_calls_with_results(family):
    cluster, router = family("mistral")
    router.chat(past_call(Chat, "{}"))
    _, called, answered = last_prompt(cluster).split(" id=")
    assert called == f"{answered}06:10"


def test_reasoning_is_replayed_under_either_name(family):
    cluster, router = family("hermes")
    prompts = set()
    for name in "reasoning", "reasoning_content":
        router.chat(past_call(Chat, "{}", **{name: "The table has it."}))
        prompts.add(last_prompt(cluster))
    assert ["The table has it." in prompt for prompt in prompts] == [True]


@every_dialect
def test_more_effort_is_never_less(family, kind):
    cluster, router = family("v4")
    for effort, text in ("low", "<｜User｜>"), ("high", "[high]"), ("xhigh", "[high]"):
        options = {
            Chat: {"reasoning_effort": effort},
            Responses: {"reasoning": {"effort": effort}},
            Messages: {"output_config": {"effort": effort}},
        }
        connect(kind, router).ask(QUESTION, **options[kind])
        assert last_prompt(cluster).startswith(f"<｜begin▁of▁sentence｜>{text}")


@pytest.mark.parametrize("kind", [Chat, Messages])
def test_deepseeks_own_switch_for_thinking(family, kind):
    cluster, router = family("v4")
    for switch, ending in ("enabled", "<think>"), ("disabled", "</think>"):
        connect(kind, router).ask(QUESTION, extra_body={"thinking": {"type": switch}})
        assert last_prompt(cluster).endswith(f"<｜Assistant｜>{ending}")
