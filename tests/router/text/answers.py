"""Runs the output parser on text that is cut into tokens in many ways."""

import json
import random
from typing import NamedTuple

from router.text.events import CallArguments, CallStart, Reasoning
from router.text.output import OutputFormat, OutputParser
from router.text.tools.formats import TOOL_FORMATS

TEXT = {"type": "string"}
SCHEMAS = {
    "tide": {"properties": {"port": TEXT, "days": {"type": "integer"}}},
    "save": {"properties": {"path": TEXT, "text": TEXT, "lines": {"type": "array"}}},
    "shell": {"properties": {"command": TEXT}},
}


class Answer(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()  # Arguments that are not JSON stay a string.
    called: bool = False


def output_format(form, tools=SCHEMAS, **fields):
    return OutputFormat(True, tool_format=TOOL_FORMATS.get(form), tools=tools, **fields)


def steps_of(parts, output, stops=(), cut_off=False):
    """Feeds each part as one token. Returns the parser, and the events of each step."""
    parser = OutputParser(output, [part.encode() for part in parts], list(stops))
    return parser, [*(parser.feed([i]) for i in range(len(parts))), parser.finish(cut_off)]


def answer_of(parts, output, **options):
    parser, steps = steps_of(parts, output, **options)
    reasoning, text, calls, previous = "", "", [], Reasoning
    for event in (event for step in steps for event in step):
        if isinstance(event, CallStart):
            calls.append([event.name, ""])
        elif isinstance(event, CallArguments):
            assert previous in (CallStart, CallArguments)
            calls[-1][1] += event.text
        elif isinstance(event, Reasoning):
            assert previous is Reasoning
            reasoning += event.text
        else:
            text += event.text
        assert isinstance(event, CallStart) or event.text
        previous = type(event)
    return Answer(reasoning, text, tuple((n, decoded(given)) for n, given in calls), parser.called)


def decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def parse(text, output, **options):
    """Returns the answer, which must be the same however the text is cut."""
    whole = answer_of([text], output, **options)
    edges = sorted(random.Random(text).choices(range(len(text) + 1), k=6))
    pieces = [text[start:end] for start, end in zip([0, *edges], [*edges, None], strict=True)]
    for parts in list(text), pieces:
        assert answer_of(parts, output, **options) == whole, parts
    return whole


def calling(*calls, text="", reasoning=""):
    return Answer(reasoning, text, calls, True)
