"""What reaches a Jinja template, and what the router concludes from the prompt."""

import json
import re

import pytest

from protocol.errors import ConfigError
from router.config import RouterConfig
from router.errors import ApiError
from router.text.chat import ChatFormat
from router.text.tokenizer import BREAK, Tokenizer
from router.text.tools.formats import TOOL_FORMATS
from tests.router.text.conversations import conversation_of
from tests.router.text.writers import DSML, SEPARATOR, WRITERS

QUESTION = {"role": "user", "content": "When?"}
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}{# </think> #}"
TURNS += "{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"


@pytest.fixture
def chat_with(with_call_tokens, tmp_path):
    def make(source, folder=with_call_tokens, **defaults):
        (path := tmp_path / "template.jinja").write_text(source)
        settings = {"chat_template": str(path), "default_chat_template_kwargs": defaults}
        config = RouterConfig(folder=folder, served_model_name="model", **settings)
        return ChatFormat(config, Tokenizer(folder))

    return make


def tool_loop(arguments, call_id="call_5ce10d43bc8b251569eb1c1e"):
    call = {"id": call_id, "function": {"name": "tide", "arguments": arguments}}
    turn = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}
    return conversation_of([turn, {"role": "tool", "tool_call_id": call_id, "content": "6"}])


@pytest.mark.parametrize(
    ("expression", "whole", "broken"),
    [
        ("a | tojson", '{"port": "Köln"}', '{"arguments": "{\\"po"}'),
        ("a.items() | map('join', '=') | join", "port=Köln", 'arguments={"po'),
        ("'<' + a + '>'", '<{"port":"Köln"}>', '<{"po>'),
        ("a + '>'", '{"port":"Köln"}>', '{"po>'),
        ("'<' ~ a", '<{"port":"Köln"}', '<{"po'),
        ("a | trim", '{"port":"Köln"}', '{"po'),
    ],
)
def test_past_arguments_suit_any_template_even_if_broken(chat_with, expression, whole, broken):
    source = "{% set a = messages[0].tool_calls[0].function.arguments %}{{ " + expression + " }}"
    chat = chat_with(source)
    assert chat.render(tool_loop('{"port":"Köln"}')) == whole
    assert chat.render(tool_loop('{"po')) == broken
    for odd in "", "null", "[1]", "[" * 5000, '{"a":' * 900 + "1" + "}" * 900, None:
        chat.render(tool_loop(odd))


@pytest.mark.parametrize("key", [".reasoning_content", ".reasoning", "['thinking']"])
def test_past_reasoning_has_the_name_that_the_template_reads(chat_with, key):
    assert chat_with("{{ messages[0]" + key + " }}").render(tool_loop("{}")) == "Hm."


def test_mistrals_templates_get_ids_of_nine_characters(chat_with):
    source = "{{ messages[0].tool_calls[0].id }} {{ messages[1].tool_call_id }}"
    mistral = chat_with("{# [TOOL_CALLS] #}" + source)
    prompts = {mistral.render(tool_loop("{}", i)) for i in ("call_1", "call_2", "x" * 40, None)}
    assert len(prompts) == 4
    assert all(re.fullmatch(r"([a-z0-9]{9}) \1", prompt) for prompt in prompts)
    assert mistral.render(tool_loop("{}", "abcDEF123")) == "abcDEF123 abcDEF123"
    assert chat_with(source).render(tool_loop("{}", "call_1")) == "call_1 call_1"


@pytest.mark.parametrize(
    ("ids", "answered", "expected"),
    [
        ("abc", "bac", "f:0 g:1 =g:1 =f:0 f:2 =f:2 "),
        ("aba", "aba", "f:0 g:1 =f:0 =g:1 f:2 =f:2 "),
        ("abc", "aab", "f:0 g:1 =f:0 =f:0 f:2 =g:1 "),
        ([None] * 3, [None] * 3, "f:0 g:1 =f:0 =g:1 f:2 =f:2 "),
    ],
    ids=["out of order", "reused", "repeated and late", "missing"],
)
def test_kimis_templates_get_the_ids_that_it_writes(chat_with, ids, answered, expected):
    source = "{# <|tool_call_begin|> #}{% for m in messages %}"
    source += "{% for call in m.tool_calls or [] %}{{ call.id }} {% endfor %}"
    source += "{% if m.role == 'tool' %}={{ m.tool_call_id }} {% endif %}{% endfor %}"
    calls = [{"id": i, "function": {"name": name}} for i, name in zip(ids, "fgf", strict=True)]
    results = [{"role": "tool", "tool_call_id": i, "content": ""} for i in answered]
    messages = [{"role": "assistant", "tool_calls": calls[:2]}, *results[:2]]
    messages += {"role": "assistant", "tool_calls": calls[2:]}, results[2]
    prompt = chat_with(source).render(conversation_of(messages))
    assert prompt == re.sub("([fg]:)", r"functions.\1", expected)


HISTORY = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<{{ call.function.name }}>{% endfor %}|{% endfor %}"
)


@pytest.mark.parametrize(
    ("signs", "expected"),
    [
        ("", "s:S|s:D|u:A|u:B|a:So<f><g>|t:2|t:1|u:C|s:L|a:<h>|u:E|a:<f><g>|"),
        (
            "[TOOL_CALLS] roles must alternate",
            "s:S+D+L|u:A+B|a:So<f><g>|t:2|t:1+C|a:<h>|u:E|a:<f><g>|",
        ),
        (
            "only supports single tool-calls",
            "s:S|s:D|u:A|u:B|a:So<f>|t:1|a:<g>|t:2|u:C|s:L|a:<h>|u:E|a:<f>|a:<g>|",
        ),
    ],
)
def test_a_history_is_rearranged_for_a_template_that_would_refuse_it(chat_with, signs, expected):
    def say(role, content, calls="", **fields):
        made = [{"id": name, "function": {"name": name}} for name in calls]
        return {"role": role, "content": content, "tool_calls": made, **fields}

    messages = [say("system", "S"), say("developer", "D"), say("user", "A"), say("user", "B")]
    messages += say("assistant", "So", "fg"), say("tool", "2", tool_call_id="g")
    messages += say("tool", "1", tool_call_id="f"), say("user", "C"), say("system", "L")
    messages += say("assistant", None, "h"), say("user", "E"), say("assistant", None, "fg")
    prompt = chat_with(f"{{# {signs} #}}{HISTORY}").render(conversation_of(messages))
    assert prompt.replace("\n\n", "+") == expected


SHOWN = "{{ m.role[0] }}:{{ m.content }}|"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
            "{{ raise_exception('not first') }}{% endif %}" + SHOWN + "{% endfor %}",
            "s:S+D|u:A|a:So|u:L+B|a:So|u:C|u:E|",
        ),
        (
            "{% set m = messages | selectattr('role', 'eq', 'system') | list | last %}"
            "{% if m %}" + SHOWN + "{% endif %}"
            "{% for m in messages if m.role != 'system' %}" + SHOWN + "{% endfor %}",
            "s:S+D|u:A|a:So|u:L+B|a:So|u:C|u:E|",
        ),
        (
            "{% for m in messages if m.role != 'developer' %}" + SHOWN + "{% endfor %}",
            "s:S|s:D|u:A|a:So|s:L|u:B|a:So|u:C|u:E|",
        ),
        (
            "{# developer #}{% for m in messages %}" + SHOWN + "{% endfor %}",
            "s:S|d:D|u:A|a:So|s:L|u:B|a:So|u:C|u:E|",
        ),
    ],
    ids=["refuses a second", "keeps the last", "drops developers", "takes all"],
)
def test_no_instruction_is_refused_or_lost(chat_with, source, expected):
    said = [("system", "S"), ("developer", "D"), ("user", "A"), ("assistant", "So")]
    said += ("system", "L"), ("user", "B"), ("assistant", "So"), ("user", "C"), ("user", "E")
    messages = [{"role": role, "content": content} for role, content in said]
    assert chat_with(source).render(conversation_of(messages)).replace("\n\n", "+") == expected


@pytest.mark.parametrize(
    ("condition", "expected"),
    [("m.content is none", "[Wait.][tide][6]"), ("m.tool_calls", "[Wait.tide][6]")],
)
def test_past_calls_reach_a_template_that_shows_them_only_without_content(
    chat_with, condition, expected
):
    calls = f"{{% if {condition} %}}{{{{ m.tool_calls[0].function.name }}}}{{% endif %}}"
    source = "{% for m in messages %}[{{ m.content or '' }}" + calls + "]{% endfor %}"
    conversation = tool_loop("{}")
    conversation.messages[0].content = "Wait."
    assert chat_with(source).render(conversation) == expected


def test_tools_are_completed_only_for_a_template_that_needs_it(chat_with):
    nullable = {"properties": {"a": {"type": ["string", "null"]}}}
    functions = [{"name": "f"}, {"name": "g", "description": "G.", "parameters": nullable}]
    conversation = conversation_of([QUESTION], tools=[{"function": f} for f in functions])
    shown = "{{ tools | map(attribute='function') | list | tojson }}{{ messages[0].content }}"
    needy = "{% set _ = tools[0].function.description + '' %}"
    printed = [
        json.loads(chat_with(start + shown).render(conversation).removesuffix("When?"))
        for start in ("", needy)
    ]
    either = {"properties": {"a": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    assert printed == [functions, [functions[0] | empty, functions[1] | {"parameters": either}]]


@pytest.mark.parametrize(
    ("defaults", "fields", "expected"),
    [
        ({}, {}, "||"),
        ({"enable_thinking": True}, {}, "True|True|"),
        ({"reasoning_effort": "low"}, {}, "True|True|low"),
        ({"thinking": True}, {"chat_template_kwargs": {"enable_thinking": False}}, "False|False|"),
        ({"enable_thinking": True}, {"thinking": False}, "False|False|"),
        ({"thinking": True}, {"reasoning_effort": "none"}, "False|False|none"),
        ({"thinking": False}, {"reasoning_effort": "high"}, "True|True|high"),
        ({"reasoning_effort": "max"}, {"thinking": True}, "True|True|max"),
    ],
)
def test_a_request_beats_the_default_under_any_name(chat_with, defaults, fields, expected):
    chat = chat_with("{{ thinking }}|{{ enable_thinking }}|{{ reasoning_effort }}", **defaults)
    assert chat.render(conversation_of([QUESTION], **fields)) == expected


def test_a_default_cannot_replace_the_conversation(chat_with):
    with pytest.raises(ConfigError, match="cannot set tools"):
        chat_with(TURNS, tools=[])


@pytest.mark.parametrize(
    ("question", "opening", "begun", "inside"),
    [
        ("When?", "", None, False),
        ("When?", "<think>\n", None, True),
        ("When?", "<think>\nWell,", None, True),
        ("When?", "<think></think>", None, False),
        ("What is <think>", "", None, False),
        ("When?", "", "<think>\nLow water was at six, so", True),
        ("When?", "", "<think>\nIt ends at <|im_end|>, so", True),
        ("When?", "", "<think>Six.</think>At", False),
        ("When?", "", "The tag <think> opens", False),
        ("What is <think>", "", "It is", False),
    ],
)
def test_an_answer_goes_on_as_reasoning_if_its_own_turn_opened_that(
    chat_with, question, opening, begun, inside
):
    chat = chat_with(TURNS, opening=opening)
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": begun}]
    conversation = conversation_of(
        messages[: 2 if begun else 1], continue_final_message=bool(begun)
    )
    assert chat.output_format(conversation, chat.render(conversation)).inside_reasoning == inside


@pytest.mark.parametrize(
    ("signs", "form"),
    [
        ("<tool_call>", "hermes"),
        ("<tool_call> <function=", "qwen3_coder"),
        ("[AVAILABLE_TOOLS]", "mistral"),
        ("ipython", "llama3_json"),
        ("\uff5cDSML\uff5c", "deepseek_v4"),
        (f"<{DSML}function_calls>", "deepseek_v32"),
        (f"{SEPARATOR} ```json", "deepseek_v3"),
        (SEPARATOR, "deepseek_v31"),
        ("<tool_call> <arg_key>", "glm47"),
        ("<|tool_call_begin|>", "kimi_k2"),
    ],
)
def test_the_template_shows_the_format_of_calls(chat_with, signs, form):
    conversation = conversation_of([QUESTION], tools=[{"function": {"name": "f"}}])
    assert chat_with(signs).output_format(conversation, "").tool_format is TOOL_FORMATS[form]


@pytest.mark.parametrize(("form", "fence"), [("deepseek_v3", "```json"), ("deepseek_v31", "")])
def test_deepseek_is_told_of_tools_if_its_template_leaves_them_out(chat_with, form, fence):
    source = f"{{# {SEPARATOR} {fence} #}}{HISTORY}"
    tide = {"name": "tide", "description": f"No {SEPARATOR}.", "parameters": {"type": "object"}}
    tools, system = [{"function": tide}], {"role": "system", "content": "S"}
    chat = chat_with(source)
    for messages, start in ([QUESTION], "s:"), ([system, QUESTION], "s:S\n\n"):
        prompt = chat.render(conversation_of(messages, tools=tools))
        described = f"### tide\nDescription: No <\uff5c{BREAK}{SEPARATOR[2:]}.\n\n"
        assert prompt.startswith(f'{start}## Tools\n\n{described}Parameters: {{"type": "object"}}')
        assert WRITERS[form]([("NAME", 0)] * 2).replace("0", "ARGUMENTS") in prompt
        assert prompt.endswith("|u:When?|")
    assert chat.render(conversation_of([QUESTION], tools=tools, tool_choice="none")) == "u:When?|"
    showing = chat_with("{% for t in tools or [] %}{{ t.function.name }}|{% endfor %}" + source)
    assert showing.render(conversation_of([QUESTION], tools=tools)) == "tide|u:When?|"


def test_r1s_template_shows_no_format_to_a_model_without_its_tokens(chat_with, folder):
    chat = chat_with(f"{{# {SEPARATOR} ```json #}}{HISTORY}", folder)
    conversation = conversation_of([QUESTION], tools=[{"function": {"name": "f"}}])
    assert chat.render(conversation) == "u:When?|"
    with pytest.raises(ApiError, match="tool format is unknown"):
        chat.output_format(conversation, "")
