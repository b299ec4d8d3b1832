"""Grammar rules that make a model write calls in its own format."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from router.text import lark
from router.text.conversation import JsonObject
from router.text.json_schema import (
    alternatives,
    enforceable,
    listed_strings,
    regex_parts,
    standalone,
)
from router.text.lark import Rules
from router.text.tools.tags import DSML
from router.text.tools.token_calls import DEEPSEEK_TOKENS, KIMI_TOKENS, CallTokens

ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_ANY_NAME = "/[\\w.:-]{1,128}/"
_CALL_NUMBER = "/:[0-9]{1,6}/"
_JSON_TOKEN = re.compile(r'("[^"]*"|[:,] )')


class Elements(NamedTuple):
    """The text around a parameter's name and value, in a format that has an element for each."""

    before_name: str
    before_string: str
    before_json: str
    after_value: str


class Layout(NamedTuple):
    """The text around and between calls, as a model was trained to write it."""

    before_name: str
    before_arguments: str
    after_arguments: str
    between_calls: str = ""
    before_calls: str = ""
    after_calls: str = ""
    elements: Elements | None = None  # Without these, the arguments are a JSON object.
    numbered: bool = False  # A colon and the call's number follow its name.


def _framed_by(tokens: CallTokens) -> Layout:
    begin_calls, begin_call, separator, end_call, end_calls = tokens
    return Layout(begin_call, separator, end_call, "", begin_calls, end_calls)


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
HERMES = Layout(f"<tool_call>\n{_NAME}", _ARGUMENTS, "}\n</tool_call>", "\n")
LLAMA = Layout(_NAME, '", "parameters": ', "}", "; ")
JSON_LIST = Layout(_NAME, _ARGUMENTS, "}", ", ", "[", "]")
MISTRAL_LIST = JSON_LIST._replace(before_calls="[TOOL_CALLS][")
MISTRAL_ARGS = Layout("[TOOL_CALLS]", "[ARGS]", "")
DEEPSEEK = Layout(
    f'<{DSML}invoke name="',
    '">\n',
    f"</{DSML}invoke>\n",
    before_calls=f"<{DSML}tool_calls>\n",
    after_calls=f"</{DSML}tool_calls>",
    elements=Elements(
        f'<{DSML}parameter name="', '" string="true">', '" string="false">', f"</{DSML}parameter>\n"
    ),
)
DEEPSEEK_V32 = DEEPSEEK._replace(
    before_calls=f"<{DSML}function_calls>\n", after_calls=f"</{DSML}function_calls>"
)
DEEPSEEK_V31 = _framed_by(DEEPSEEK_TOKENS)
DEEPSEEK_V3 = DEEPSEEK_V31._replace(
    before_name=f"{DEEPSEEK_TOKENS.begin_call}function{DEEPSEEK_TOKENS.separator}",
    before_arguments="\n```json\n",
    after_arguments=f"\n```{DEEPSEEK_TOKENS.end_call}",
    between_calls="\n",
)
KIMI = _framed_by(KIMI_TOKENS)._replace(
    before_name=f"{KIMI_TOKENS.begin_call}functions.", numbered=True
)
_KEY_TO_VALUE = "</arg_key><arg_value>"
GLM = Layout(
    "<tool_call>",
    "",
    "</tool_call>",
    elements=Elements("<arg_key>", _KEY_TO_VALUE, _KEY_TO_VALUE, "</arg_value>"),
)
QWEN_CODER = Layout(
    "<tool_call>\n<function=",
    ">\n",
    "</function>\n</tool_call>",
    "\n",
    elements=Elements("<parameter=", ">\n", ">\n", "\n</parameter>\n"),
)


def calls_rule(rules: Rules, layout: Layout, tools: dict[str, JsonObject], several: bool) -> str:
    """Match one call or several, whose arguments fit the tools' schemas."""
    options = []
    for name, given in tools.items():
        schema = enforceable({**(given or _NO_ARGUMENTS), "type": "object"})
        head = layout.before_name + name + layout.before_arguments
        if layout.elements:
            options.append(f"{rules.literal(head)} {_parameters(rules, layout.elements, schema)}")
        elif layout.numbered:
            named, after = map(rules.literal, (layout.before_name + name, layout.before_arguments))
            options.append(f"{named} {_CALL_NUMBER} {after} {rules.json(schema)}")
        else:
            # An answer in JSON may begin alike, and the lexer cannot back up, so cut it like JSON.
            tokens = map(rules.literal, _JSON_TOKEN.split(head))
            options.append(f"{' '.join(tokens)} {rules.json(schema)}")
    call = rules.rule(f"{rules.one_of(options)} {rules.literal(layout.after_arguments)}")
    more = f"({rules.literal(layout.between_calls)} {call})*" if several else ""
    before = rules.literal(layout.before_calls)
    if layout is MISTRAL_LIST:  # Mistral's older tokenizers put a space before the list.
        before = f'{rules.literal("[TOOL_CALLS]")} " "? "["'
    return rules.rule(
        f"{lark.LINE_BREAKS} {before} {call} {more} {rules.literal(layout.after_calls)}"
    )


def _parameters(rules: Rules, elements: Elements, root: JsonObject) -> str:
    before_name = rules.literal(elements.before_name)
    options = []
    for shape in alternatives(root, root):
        properties, required = shape.get("properties", {}), shape.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise ValueError("properties must be an object, and required a list")
        others = shape.get("additionalProperties", "properties" not in shape)
        schemas = properties | {
            str(n): others or True for n in required if str(n) not in properties
        }
        sequence = [
            f"({before_name} {value}){'' if name in required else '?'}"
            for name, schema in schemas.items()
            if (value := _value(rules, elements, name, schema, root))
        ]
        if (
            others is not False
            and not properties
            and (value := _value(rules, elements, "", others, root))
        ):
            sequence.append(f"({before_name} {_ANY_NAME} {value})*")
        options.append(" ".join(sequence) or '""')
    return rules.one_of(options)


def _value(rules: Rules, elements: Elements, name: str, schema: Any, root: JsonObject) -> str:
    """Match a parameter from its name on. The result is empty if the schema allows no value."""
    shapes = alternatives(schema, root)
    before_string = rules.literal(name + elements.before_string)
    before_json = rules.literal(name + elements.before_json)
    conditions = [list(_conditions(s)) for s in shapes if s.get("type", "string") == "string"]
    options = [f"{before_string} {rules.text_before(elements.after_value, c)}" for c in conditions]
    others = [shape for shape in shapes if shape.get("type") != "string"]
    # Where strings are not marked, free text already covers JSON.
    if others and not (before_json == before_string and [] in conditions):
        value = rules.json(standalone({"anyOf": others}, root))
        options.append(f"{before_json} {value} {rules.literal(elements.after_value)}")
    return rules.one_of(options) if options else ""


def _conditions(shape: JsonObject) -> Iterator[str]:
    """Restate a string's schema for text that has neither quotes nor escapes."""
    if listed := listed_strings(shape):
        yield f"({' | '.join(map(lark.quoted, listed))})"
    if "minLength" in shape or "maxLength" in shape:
        yield f"/(?s:.){{{shape.get('minLength', 0):d},{_limit(shape.get('maxLength'))}}}/"
    if isinstance(pattern := shape.get("pattern"), str) and pattern:
        # A schema's pattern may match anywhere, but a terminal has to match all of the text.
        yield lark.regex("|".join(map(_searching, _branches(pattern))))


def _branches(pattern: str) -> list[list[str]]:
    branches: list[list[str]] = [[]]
    depth = 0
    for part in regex_parts(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    return branches


def _searching(parts: list[str]) -> str:
    inner = "".join(part for part in parts if part not in ("^", "$"))
    before, after = ("" if anchor in parts else "(?s:.*)" for anchor in "^$")
    return f"{before}(?:{inner}){after}"


def _limit(length: int | None) -> str:
    return "" if length is None else f"{length:d}"
