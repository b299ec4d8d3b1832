"""Answers in Harmony, on the real vocabulary, against OpenAI's own parser."""

import json
import random

import openai_harmony as oh
import pytest

from router.text.events import CallArguments, CallStart, Reasoning, Text
from router.text.harmony import TOKENS
from router.text.harmony.parser import HarmonyParser
from router.text.output import OutputFormat
from tests.router.text.answers import SCHEMAS, Answer, calling, decoded

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
TIDE = "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>"
OSLO = ("tide", {"port": "Oslo"})
CALL_HEADERS = [
    "<|channel|>commentary to=functions.{} <|constrain|>json",
    "<|channel|>commentary to=functions.{}<|constrain|>json",
    "<|channel|>analysis to=functions.{}",
    " to=functions.{}<|channel|>commentary json",
]
# These spell the format's tokens as text, and split characters between tokens.
WORDS = ["tide", " ", "\n", "渡し船", "🛳️", "𓊝", '"', "\\", "to=x", *TOKENS]


def read(pieces, tokens, stops=(), cut_off=False, **fields):
    output = OutputFormat(is_harmony=True, **{"tools": SCHEMAS} | fields)
    parser = HarmonyParser(output, pieces, list(stops))
    events = [event for token in tokens for event in parser.feed([token])] + parser.finish(cut_off)
    texts, calls = {Reasoning: "", Text: ""}, []
    for before, event in zip([None, *events], events, strict=False):
        if isinstance(event, CallStart):
            calls.append([event.name, ""])
        elif isinstance(event, CallArguments):
            assert event.text and isinstance(before, CallStart | CallArguments)
            calls[-1][1] += event.text
        else:
            assert event.text
            texts[type(event)] += event.text
    calls = tuple((name, decoded(arguments)) for name, arguments in calls)
    return Answer(*texts.values(), calls, parser.called), parser


def test_answers_are_read_as_openai_harmony_reads_them(library):
    encoding, pieces = library
    for seed in range(500):
        draws, tokens, reasoning_tokens = random.Random(seed), [], 0
        for index in range(draws.randint(1, 4)):
            body = "".join(draws.choices(WORDS, k=draws.randint(1, 6)))
            header = "<|channel|>" + draws.choice(["analysis", "commentary", "final"])
            if draws.random() < 0.3:
                header = draws.choice(CALL_HEADERS).format(draws.choice(["tide", "mcp.a-b"]))
                body = json.dumps({"port": body}, ensure_ascii=draws.random() < 0.5)
            opening = f"{'<|start|>assistant' * bool(index)}{header}<|message|>"
            message = encoding.encode(opening, allowed_special="all")
            message += encoding.encode(body, disallowed_special=())
            ending = "<|call|>" if "to=" in header else "<|end|>"
            tokens += (message := message + encoding.encode(ending, allowed_special="all"))
            reasoning_tokens += len(message) * header.endswith("analysis")
        said = {Reasoning: [], Text: [], CallStart: []}
        for each in encoding.parse_messages_from_completion_tokens(tokens, oh.Role.ASSISTANT):
            if each.recipient:
                name = each.recipient.removeprefix("functions.")
                said[CallStart].append((name, json.loads(each.content[0].text)))
            else:
                said[Reasoning if each.channel == "analysis" else Text].append(each.content[0].text)
        reasoning, text, calls = said.values()
        answer, parser = read(pieces, tokens)
        assert answer == ("\n".join(reasoning), "\n".join(text), tuple(calls), bool(calls)), seed
        assert parser.reasoning_tokens == reasoning_tokens, seed


@pytest.mark.parametrize(
    ("written", "options", "expected"),
    [
        (f"{THOUGHT}{FINAL}Yes.", {}, Answer("Hm.", "Yes.")),
        (f'{THOUGHT}{TIDE}{{"port":"Oslo"}}', {}, calling(OSLO, reasoning="Hm.")),
        # Users have reported headers like these, most of which the library refuses.
        ("<|channel|>final json<|message|>[]", {}, Answer(text="[]")),
        ("<|channel|>final <|constrain|>JSON<|message|>[]", {}, Answer(text="[]")),
        ("<|channel|>commentary to=assistant<|channel|>x?<|message|>A", {}, Answer(text="A")),
        ("<|channel|>??<|end|><|start|>assistant" + THOUGHT, {}, Answer("Hm.", "??")),
        (
            "<|channel|>commentary to=functions.tide<|channel|>commentary<|message|>{}",
            {},
            calling(("tide", {})),
        ),
        ('<|channel|>functions.tide<|message|>{"port":"Oslo"}', {}, calling(OSLO)),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", {}, Answer("Hm.", "Yes.")),
        (f"{THOUGHT}<|channel|>final Yes.", {}, Answer("Hm.", "Yes.")),
        ("today, with no header", {"cut_off": True}, Answer(text="today, with no header")),
        ("<|channel|>commentary to=functions.shell<|call|>", {}, calling(("shell", {}))),
        (TIDE + "{'port': 'Oslo',} Done.", {}, calling(OSLO)),
        (TIDE + '{"port": Oslo}', {}, calling(("tide", '{"port": Oslo}'))),
        ("<|channel|>analysis to=python code<|message|>1+1", {}, calling(("python", "1+1"))),
        ("<|channel|>analysis to=python code<|message|>1+1", {"tools": {}}, Answer("1+1")),
        (TIDE + "[]", {"tools": {}}, Answer(text="[]")),
        (
            f'{TIDE}{{"port":"Oslo"}}{NEXT}{TIDE}{{}}',
            {"parallel_tool_calls": False},
            calling(OSLO),
        ),
        (TIDE + '{"port":"Os', {"cut_off": True}, Answer(calls=(("tide", '{"port": "Os'),))),
        (THOUGHT + "<|channel|>fin", {"cut_off": True}, Answer("Hm.")),
        (f"{THOUGHT}{FINAL}So. Hm. No.", {"stops": [" Hm", "final"]}, Answer("Hm.", "So.")),
        (f"{FINAL}So H{NEXT}{TIDE}", {"stops": [" Hm"]}, calling(("tide", {}), text="So H")),
        (" so.", {"open_header": "assistant<|channel|>final"}, Answer(text=" so.")),
        (f"so.{NEXT}{FINAL}A", {"open_header": "<|channel|>analysis"}, Answer("so.", "A")),
    ],
)
def test_slips_limits_and_stops(library, written, options, expected):
    encoding, pieces = library
    assert read(pieces, encoding.encode(written, allowed_special="all"), **options)[0] == expected


def test_no_run_of_tokens_breaks_the_parser():
    words = [*TOKENS, "analysis", "final", " to=", "functions.tide", "{", '"a"', ":", "}", " "]
    pieces = [word.encode() for word in words] + [b"\xf0\x9f"]
    for seed in range(3000):
        draws = random.Random(seed)
        tokens = draws.choices(range(len(pieces)), k=draws.randrange(25))
        answer, parser = read(pieces, tokens, draws.choice([[], [":}"]]), draws.random() < 0.3)
        assert parser.reasoning_tokens <= parser.tokens <= len(tokens), seed
        assert answer.calls or not answer.called, seed
