"""Seeded properties of the parsers: what they find does not depend on how a stream is cut."""

import json
import random

import pytest

from router.text.parsers import ReasoningParser, ToolParser
from router.text.tool_formats import TOOL_FORMATS

DSML = "\uff5cDSML\uff5c"
NAMES = ["f", "get_weather"]
PROSE = ["a", " ", "\n", "船", "<", "</", ">", "tool_call", "think", '"', "\\", "}", ";"]
MARKUP = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "{", "[", "]"]
MARKUP += [f"<{DSML}tool_calls>", f"</{DSML}tool_calls>", f"</{DSML}invoke>", '{"name": "f"}']


def write_hermes(calls):
    blocks = (json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{block}\n</tool_call>" for block in blocks)


def write_llama(calls):
    blocks = (json.dumps({"name": name, "parameters": arguments}) for name, arguments in calls)
    return "<|python_tag|>" * (len(calls) == 2) + "; ".join(blocks)


def write_deepseek(calls):
    lines = [f"\n\n<{DSML}tool_calls>"]
    for name, arguments in calls:
        lines.append(f'<{DSML}invoke name="{name}">')
        for key, value in arguments.items():
            kind, text = ("true", value) if isinstance(value, str) else ("false", json.dumps(value))
            lines.append(f'<{DSML}parameter name="{key}" string="{kind}">{text}</{DSML}parameter>')
        lines.append(f"</{DSML}invoke>")
    return "\n".join([*lines, f"</{DSML}tool_calls>"])


WRITERS = {"hermes": write_hermes, "llama3_json": write_llama, "deepseek_v4": write_deepseek}


def text_of(draws, alphabet):
    return "".join(draws.choices(alphabet, k=draws.randrange(8)))


def random_calls(draws):
    def value():
        text = text_of(draws, PROSE + MARKUP)
        return draws.choice([text, text, 7, -0.5, None, True, [text, {"a": text}]])

    return [
        (draws.choice(NAMES), {key: value() for key in "xyz"[: draws.randrange(4)]})
        for _ in range(draws.randint(1, 3))
    ]


def cuts(text, draws):
    yield [text]
    yield [*text, ""]
    for _ in range(3):
        edges = sorted(draws.choices(range(len(text) + 1), k=4))
        yield [text[start:end] for start, end in zip([0, *edges], [*edges, None], strict=True)]


def feed(parser, parts):
    return [parser.feed(part, i == len(parts) - 1) for i, part in enumerate(parts)]


def parse_tools(form, parts):
    outputs = feed(ToolParser(TOOL_FORMATS[form], NAMES), parts)
    calls = [(call.name, json.loads(call.arguments)) for _, found in outputs for call in found]
    return "".join(content for content, _ in outputs), calls


def parse_reasoning(inside, parts):
    return tuple(map("".join, zip(*feed(ReasoningParser(inside), parts), strict=True)))


@pytest.mark.parametrize("form", WRITERS)
def test_written_calls_are_read_back(form):
    for seed in range(300):
        draws = random.Random(seed)
        calls = random_calls(draws)
        prose = "" if form == "llama3_json" else text_of(draws, PROSE[:6])
        for parts in cuts(prose + WRITERS[form](calls) + "\n", draws):
            assert parse_tools(form, parts) == (prose.rstrip(), calls), seed


@pytest.mark.parametrize("form", WRITERS)
def test_damaged_calls_parse_the_same_at_any_cut_and_lose_no_text(form):
    for seed in range(600):
        draws = random.Random(seed)
        text = WRITERS[form](random_calls(draws))
        for _ in range(draws.randint(1, 3)):
            at = draws.randrange(len(text) + 1)
            text = text[:at] + text_of(draws, PROSE + MARKUP) + text[at + draws.randrange(40) :]
        content, calls = parse_tools(form, [text])
        assert calls or content == text, seed
        for parts in cuts(text, draws):
            assert parse_tools(form, parts) == (content, calls), seed


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"name": "unknown"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 100_000),
        ("llama3_json", '{"name": "Ada", "age": 36}'),
        ("llama3_json", 'Call it as {"name": "f", "parameters": {}}'),
        ("llama3_json", '{"name": "f", "parameters": {"x": NaN}}'),
        ("llama3_json", '{"name": "f", "parameters": {"x": "\\ud800"}}'),
        ("deepseek_v4", f'<{DSML}tool_calls><{DSML}invoke name="f"></{DSML}tool_calls>'),
    ],
    ids=range(8),
)
def test_what_is_no_call_stays_content(form, text):
    assert parse_tools(form, [text]) == (text, [])


def test_a_call_may_lack_its_closer():
    assert parse_tools("hermes", ['<tool_call>{"name": "f"}\n']) == ("", [("f", {})])


@pytest.mark.parametrize("form", WRITERS)
def test_plain_text_is_not_held_back(form):
    assert ToolParser(TOOL_FORMATS[form], NAMES).feed("a < b", False) == ("a < b", [])


@pytest.mark.parametrize("inside", [False, True])
def test_reasoning_is_split_off_at_any_cut(inside):
    for seed in range(500):
        draws = random.Random(seed)
        text = draws.choice(["", "<think>", "\n<think>"]) + text_of(draws, PROSE + MARKUP[2:4] * 3)
        expected = ("", text)
        if inside or text.lstrip().startswith("<think>"):
            thought, _, rest = (text if inside else text.lstrip()[7:]).partition("</think>")
            expected = (thought, rest.lstrip())
        for parts in cuts(text, draws):
            assert parse_reasoning(inside, parts) == expected, seed
