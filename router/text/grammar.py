"""Grammars in llguidance's Lark dialect, for structured output and forced tool calls."""

import functools
import json
import subprocess
import sys
from collections.abc import Sequence

from llguidance import LLMatcher

from router.api.schema import Function, JsonObject, ResponseFormat
from router.errors import invalid
from router.text import grammar_trial
from router.text.parsers import END_THINK, THINK
from router.text.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 256 << 10
# If white space were free, a model could go on writing it until max_tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def _json_rule(schema: JsonObject) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _SPACING})


def json_answer(wanted: ResponseFormat) -> str:
    if wanted.type == "json_object":
        return f"answer: {_json_rule({'type': 'object'})}"
    if wanted.json_schema is None or wanted.json_schema.schema is None:
        raise invalid("response_format.json_schema.schema", "is required")
    return f"answer: {_json_rule(wanted.json_schema.schema)}"


def calls_answer(functions: Sequence[Function], several: bool) -> str:
    rules = [
        'answer: "[" call (", " call)* "]"' if several else 'answer: "[" call "]"',
        "call: " + " | ".join(f"call_{i}" for i in range(len(functions))),
    ]
    for i, function in enumerate(functions):
        opening = json.dumps(f'{{"name": "{function.name}", "arguments": ', ensure_ascii=False)
        schema = {**(function.parameters or _NO_ARGUMENTS), "type": "object"}
        rules += [f'call_{i}: {opening} arguments_{i} "}}"', f"arguments_{i}: {_json_rule(schema)}"]
    return "\n".join(rules)


def reasoning_rules(tokenizer: Tokenizer, inside: bool) -> str:
    """Return rules that let the model reason freely before its answer.

    A marker that has a token of its own is named by id, because text in a grammar cannot match it.
    """
    opener, closer = tokenizer.token_id(THINK), tokenizer.token_id(END_THINK)
    opening = json.dumps(THINK) if opener is None else f"<[{opener}]>"
    thought = "thought /\\n{1,2}/?"
    start = f"start: {thought} answer" if inside else f"start: ({opening} {thought})? answer"
    if closer is None:
        return f"{start}\nthought[lazy]: /(?s:.*)<\\/think>/"
    return f"{start}\nthought: /(?s:.*)/ <[{closer}]>"


def build_grammar(answer: str, field: str, start: str | None = None) -> str:
    """Build and validate a grammar. This can take seconds, so call it off the event loop."""
    if len(answer) > MAX_GRAMMAR_BYTES:
        raise invalid(field, f"the schema is over the limit of {MAX_GRAMMAR_BYTES} bytes")
    grammar = LLMatcher.grammar_from_lark(f"{start or 'start: answer'}\n{answer}\n")
    if problem := _problem_with(grammar):
        raise invalid(field, f"the schema cannot be enforced: {problem}")
    return grammar


@functools.lru_cache(maxsize=256)
def _problem_with(grammar: str) -> str:
    command = [sys.executable, grammar_trial.__file__]
    trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=60)
    if trial.returncode < 0:
        return "it is too complex to compile"
    if trial.returncode:
        raise RuntimeError(f"the grammar's trial failed: {trial.stderr.decode()}")
    return trial.stdout.decode().partition("\n")[0][:300]
