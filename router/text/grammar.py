"""Grammars in llguidance's Lark dialect, for structured output and forced tool calls."""

import functools
import json
import subprocess
import sys

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from router.errors import invalid
from router.text import grammar_trial
from router.text.conversation import Constraint, JsonObject
from router.text.parsers import END_THINK, THINK
from router.text.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 256 << 10
# If white space were free, a model could go on writing it until max_tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


def _json_rule(schema: JsonObject) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _SPACING})


def text_answer(constraint: Constraint) -> str:
    match constraint.kind:
        case "json_object":
            return f"answer: {_json_rule({'type': 'object'})}"
        case "json":
            return f"answer: {_json_rule(constraint.value)}"
        case "choice":
            return "answer: " + " | ".join(map(json.dumps, constraint.value))
        case "regex":
            return f"answer: /{regex_to_lark(constraint.value, '')}/"
        case "grammar":
            return f"answer: %lark {{\n{any_to_lark(constraint.value)}\n}}"


def calls_answer(functions: dict[str, JsonObject], several: bool) -> str:
    rules = [
        'answer: "[" call (", " call)* "]"' if several else 'answer: "[" call "]"',
        "call: " + " | ".join(f"call_{i}" for i in range(len(functions))),
    ]
    for i, (name, parameters) in enumerate(functions.items()):
        opening = json.dumps(f'{{"name": "{name}", "arguments": ', ensure_ascii=False)
        schema = {**(parameters or _NO_ARGUMENTS), "type": "object"}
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
