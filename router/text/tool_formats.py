"""How each family of models writes a tool call."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

PYTHON_TAG = "<|python_tag|>"
DSML = "\uff5cDSML\uff5c"
_INVOKE = re.compile(rf'\s*<{DSML}invoke name="([^"]*)">')
_PARAMETER = re.compile(
    rf'\s*<{DSML}parameter name="([^"]*)" string="(true|false)">(.*?)</{DSML}parameter>', re.S
)
_END_OF_INVOKE = re.compile(rf"\s*</{DSML}invoke>\s*")


class ToolCall(NamedTuple):
    """A call that was parsed from the model's output."""

    name: str
    arguments: str  # This is a JSON object, as text.


class ToolFormat(NamedTuple):
    """The markers around a model's tool calls, and the function that parses them."""

    openers: tuple[str, ...]
    closer: str | None  # This is None if the calls make up the whole answer.
    # This takes the text from the opener up to the closer, and may raise ValueError.
    read: Callable[[str], list[ToolCall]]


def _call(name: Any, arguments: Any) -> ToolCall:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    text.encode()  # This raises a ValueError on a lone surrogate.
    return ToolCall(name, text)


def _json_call(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        raise ValueError("a call is an object")
    return _call(value.get("name"), value.get("arguments", value.get("parameters", {})))


def _read_hermes(block: str) -> list[ToolCall]:
    return [_json_call(msgspec.json.decode(block.removeprefix("<tool_call>")))]


def _read_llama(block: str) -> list[ToolCall]:
    calls = []
    rest = block.removeprefix(PYTHON_TAG).lstrip()
    while rest:
        value, end = json.JSONDecoder().raw_decode(rest)
        calls.append(_json_call(value))
        rest = rest[end:].lstrip("; \t\r\n")
    return calls


def _read_deepseek(block: str) -> list[ToolCall]:
    calls = []
    at = block.index(">") + 1
    while invoke := _INVOKE.match(block, at):
        arguments = {}
        at = invoke.end()
        while parameter := _PARAMETER.match(block, at):
            name, is_string, value = parameter.groups()
            arguments[name] = value if is_string == "true" else msgspec.json.decode(value)
            at = parameter.end()
        if not (end := _END_OF_INVOKE.match(block, at)):
            raise ValueError("an invoke element is not closed")
        calls.append(_call(invoke[1], arguments))
        at = end.end()
    if at < len(block):
        raise ValueError("text stands between the calls")
    return calls


def _read_list(block: str) -> list[ToolCall]:
    return [_json_call(value) for value in msgspec.json.decode(block, type=list)]


TOOL_FORMATS = {
    "hermes": ToolFormat(("<tool_call>",), "</tool_call>", _read_hermes),
    "llama3_json": ToolFormat((PYTHON_TAG, "{"), None, _read_llama),
    "deepseek_v4": ToolFormat((f"<{DSML}tool_calls>",), f"</{DSML}tool_calls>", _read_deepseek),
}
# A grammar makes any model write this format when tool_choice demands a call.
FORCED_FORMAT = ToolFormat(("[",), None, _read_list)


def detect_tool_format(template: str) -> ToolFormat | None:
    for sign, name in (DSML, "deepseek_v4"), ("<tool_call>", "hermes"), ("ipython", "llama3_json"):
        if sign in template:
            return TOOL_FORMATS[name]
    return None
