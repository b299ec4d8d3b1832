"""Harmony's prompts, against OpenAI's own library."""

import datetime
import json
import random
import re

import openai_harmony as oh
import pytest

from protocol.errors import ConfigError
from router.config import RouterConfig
from router.errors import ApiError
from router.text.chat import ChatFormat
from router.text.conversation import Constraint
from router.text.harmony import TOKENS
from router.text.harmony.typescript import REFERENCED_BYTES, declare_functions
from router.text.tokenizer import Tokenizer
from tests.router.text.conversations import conversation_of

WORDS = ["tide", " ", "\n", "渡し船", '"', "\\", "{x}", "<b>", "🛳️", "null"]
VALUES = [0, -7, 1.5, True, None, [], "low", 'a "b"', [1, {"é": "a\nb"}]]
HI = {"role": "user", "content": "Hi"}
# The library puts a call's recipient before its channel. The model, and OpenAI's guide, do not.
RECIPIENT_FIRST = re.compile(r"(?<=<\|start\|>assistant)( to=[\w.]+)(<\|channel\|>commentary)")


def chat_format(folder, **settings):
    config = RouterConfig(folder=folder, served_model_name="model", **settings)
    return ChatFormat(config, Tokenizer(folder))


@pytest.fixture(scope="module")
def render(folder):
    chat = chat_format(folder)
    return lambda messages, **fields: chat.render(conversation_of(messages, **fields))


def text(draws):
    return "".join(draws.choices(WORDS, k=draws.randint(1, 4)))


def random_schema(draws, depth, kind=None):
    def inner():
        return random_schema(draws, depth - 1)

    kinds = ["string", "enum", "integer", "number", "boolean", "null", "union", "any", "array"]
    schema = {"type": (kind := kind or draws.choice(kinds + ["object", "oneOf"] * depth))}
    if kind == "object":
        names = draws.sample("xyzab", draws.randint(depth > 2, 3))
        schema |= {"properties": {name: inner() for name in names}, "required": names[::2]}
    elif kind == "oneOf":
        schema = {"oneOf": [inner() for _ in range(draws.randint(1, 3))]}
    elif kind == "array" and depth:
        schema["items"] = inner()
    elif kind in ("enum", "union", "any"):
        others = {"enum": {"type": "string", "enum": ["low", 3, text(draws)]}, "any": {}}
        schema = others.get(kind, {"type": ["integer", "null"]})
    notes = {
        "description": draws.choice(["Same.", text(draws)]),
        "title": text(draws),
        "default": draws.choice(VALUES),
        "examples": draws.sample(VALUES, draws.randrange(3)),
        "nullable": draws.random() < 0.7,
    }
    return schema | {key: value for key, value in notes.items() if draws.random() < 0.3}


def random_conversation(draws):
    """Returns Chat's messages and fields, and the same conversation in the library's terms."""
    effort = draws.choice([None, "low", "medium", "high"])
    system = oh.SystemContent.new().with_conversation_start_date(str(datetime.date.today()))
    system = system.with_reasoning_effort(oh.ReasoningEffort((effort or "medium").title()))
    functions = [
        {"name": name, "description": draws.choice(["", text(draws)])}
        | draws.choice([{}, {"parameters": random_schema(draws, 3, "object")}])
        for name in draws.sample(["f", "g.h"], draws.randrange(3))
    ]
    ours, developer = [], oh.DeveloperContent.new()
    if draws.random() < 0.5:
        ours.append({"role": draws.choice(["system", "developer"]), "content": text(draws)})
        developer = developer.with_instructions(ours[0]["content"])
    if functions:
        developer = developer.with_function_tools([oh.ToolDescription(**f) for f in functions])
    theirs = [oh.Message.from_role_and_content(oh.Role.SYSTEM, system)]
    theirs += [oh.Message.from_role_and_content(oh.Role.DEVELOPER, developer)] * bool(
        ours or functions
    )

    def add(role, content, channel=None, name=None, **header):
        author, parts = oh.Author(role=role, name=name), [oh.TextContent(text=content)]
        theirs.append(oh.Message(author=author, content=parts, channel=channel, **header))
        return content

    for turn in range(draws.randint(1, 3)):
        ours.append({"role": "user", "content": add("user", text(draws))})
        for step in range(draws.randrange(3)):
            ours.append(message := {"role": "assistant", "tool_calls": []})
            for key, channel in ("reasoning_content", "analysis"), ("content", "commentary"):
                if draws.random() < 0.6:
                    message[key] = add("assistant", text(draws), channel)
            results = []
            for number, name in enumerate(draws.choices(["f", "g.h"], k=draws.randint(1, 2))):
                given, tool = {"x": draws.choice(VALUES)}, f"functions.{name}"
                written = json.dumps(given, ensure_ascii=False, separators=(",", ":"))
                add(
                    "assistant",
                    written,
                    "commentary",
                    recipient=tool,
                    content_type="<|constrain|>json",
                )
                result = add("tool", text(draws), "commentary", tool, recipient="assistant")
                call_id = f"{turn}.{step}.{number}"
                arguments = draws.choice([given, json.dumps(given, ensure_ascii=False)])
                function = {"name": name, "arguments": arguments}
                message["tool_calls"].append({"id": call_id, "function": function})
                results.insert(0, {"role": "tool", "tool_call_id": call_id, "content": result})
            ours += results
        if draws.random() < 0.6:
            # The guide drops all reasoning before a final answer. The library drops only some.
            theirs = [message for message in theirs if message.channel != "analysis"]
            answer = add("assistant", text(draws), "final")
            ours.append({"role": "assistant", "content": answer, "reasoning_content": "Hm."})
    tools = [{"type": "function", "function": function} for function in functions]
    return ours, {"tools": tools, "reasoning_effort": effort}, oh.Conversation(messages=theirs)


def test_prompts_equal_those_of_openai_harmony(library, render):
    encoding, _ = library
    for seed in range(600):
        messages, fields, conversation = random_conversation(random.Random(seed))
        tokens = encoding.render_conversation_for_completion(conversation, oh.Role.ASSISTANT)
        expected = RECIPIENT_FIRST.sub(r"\2\1", encoding.decode(tokens))
        assert render(messages, **fields) == expected, seed


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({"reasoning_effort": "none"}, "low"),
        ({"reasoning_effort": "xhigh"}, "high"),
        ({"thinking": False}, "low"),
        ({"thinking": True}, "medium"),
        ({"chat_template_kwargs": {"reasoning_effort": "high"}}, "high"),
    ],
)
def test_other_efforts_become_the_models_three(render, fields, effort):
    assert f"\n\nReasoning: {effort}\n\n" in render([HI], **fields)


CALLING = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": '}}]}


@pytest.mark.parametrize(
    ("messages", "fields", "ending"),
    [
        (
            [{"role": "system", "content": "Be brief."}, HI],
            {"constraint": Constraint("json", {"type": "array"})},
            'Be brief.\n\n# Response Formats\n\n## response\n\n{"type":"array"}<|end|>'
            "<|start|>user<|message|>Hi<|end|><|start|>assistant",
        ),
        (
            [HI, {"role": "system", "content": "Stop."}],
            {"add_generation_prompt": False},
            "Hi<|end|><|start|>developer<|message|># Instructions\n\nStop.<|end|>",
        ),
        (
            [HI, {"role": "assistant", "content": "It is", "reasoning_content": "Hm."}],
            {"continue_final_message": True},
            "analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>It is",
        ),
        (
            [HI, CALLING, {"role": "tool", "content": "Bad.", "tool_call_id": "other"}],
            {},
            '<|message|>{"a": <|call|><|start|>functions.f to=assistant<|channel|>commentary'
            "<|message|>Bad.<|end|><|start|>assistant",
        ),
    ],
)
def test_what_the_library_leaves_to_its_caller(render, messages, fields, ending):
    assert render(messages, **fields).endswith(ending)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [({"reasoning_effort": "vast"}, "must be one of"), ({"continue_final_message": True}, "calls")],
)
def test_what_harmony_cannot_say_is_refused(render, fields, problem):
    with pytest.raises(ApiError, match=problem):
        render([HI, CALLING], **fields)


def test_no_text_of_a_clients_becomes_a_token_of_the_format(folder, render):
    def special_tokens(said):
        call = {"id": said, "function": {"name": said, "arguments": json.dumps({said: said})}}
        messages = [{"role": role, "content": said} for role in ("system", "user", "assistant")]
        messages[-1] |= {"reasoning_content": said, "tool_calls": [call]}
        messages.append({"role": "tool", "content": said, "name": said})
        schema = {"properties": {said: {"const": said}}}
        tools = [{"function": {"name": "f", "description": said, "parameters": schema}}]
        prompt = render(messages, tools=tools, constraint=Constraint("json", schema))
        tokens = tokenizer.encode(prompt, False)
        return [name for name in map(tokenizer.token, tokens) if name in TOKENS]

    tokenizer = Tokenizer(folder)
    assert special_tokens("".join(TOKENS)) == special_tokens("plain")


def declared(schema):
    return declare_functions([{"name": "f", "parameters": schema}]).partition("type f = ")[2]


def test_unions_and_references_are_spelt_out():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
    properties = {
        "unit": {"anyOf": [{"enum": ["m", 1]}, {"type": "null"}]},
        "marks": {"type": "array", "items": {"anyOf": [{"const": "x"}, {"type": "integer"}]}},
        "first": {"$ref": "#/$defs/node"},
    }
    assert declared({"properties": properties, "$defs": {"node": node}}).startswith(
        '(_: {\nunit?: "m" | 1 | null,\nmarks?: ("x" | number)[],\n'
        "first?: {\n    next?: any,\n    },\n}) => any;\n"
    )
    assert declared({"type": "object", "properties": {}}).startswith("() => any;")


def test_references_cannot_multiply_a_schema_without_bound():
    levels = {
        str(n): {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/{n + 1}"})}  # noqa: RUF024
        for n in range(40)
    }
    assert 1000 < len(declared({"$ref": "#/$defs/0", "$defs": levels})) < 10 * REFERENCED_BYTES


@pytest.mark.parametrize("value", [*VALUES, {}, [{}], {"a": 1}])
def test_a_keyword_of_any_type_is_no_error(value):
    keys = ["type", "properties", "required", "oneOf", "anyOf", "$ref", "items", "enum", "examples"]
    for key in [*keys, "description", "title", "default", "nullable"]:
        for kind in "object", "array", "string":
            assert "x?:" in declared({"properties": {"x": {"type": kind, key: value}}})


def test_a_given_template_replaces_the_prompt_but_not_the_parser(folder):
    source = "{{ messages[0].content }}<|start|>assistant<|channel|>analysis<|message|>"
    chat, conversation = chat_format(folder, chat_template=source), conversation_of([HI])
    assert (prompt := chat.render(conversation)).startswith("Hi<|start|>")
    assert chat.output_format(conversation, prompt).open_header.endswith("analysis")
    with pytest.raises(ConfigError, match="in Harmony, so leave"):
        chat_format(folder, tool_call_parser="hermes")
