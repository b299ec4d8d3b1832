"""Presents the kinds of tool in /v1/responses as functions, the only kind that models know."""

import json
import re
from typing import Literal, NamedTuple

from msgspec import Struct

from router.api.dialects.history import NO_HOSTED_TOOLS, function_tool, unsupported
from router.api.schema import MAX_TOOLS, FunctionName, Tools, convert
from router.errors import invalid
from router.text.conversation import JsonObject
from router.text.tools.json_text import from_json

CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]
TOOL_SEARCH = "tool_search"
CUSTOM_INPUT = "input"  # A custom tool takes free text, which the model writes as this argument.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {CUSTOM_INPUT: {"type": "string", "description": "The tool's raw input."}},
    "required": [CUSTOM_INPUT],
    "additionalProperties": False,
}
_INPUT_OPENS = f'{{"{CUSTOM_INPUT}": "'  # The parsers write all JSON with these spaces.
_HEX = "[0-9a-fA-F]"
# This matches the contents of a JSON string, up to the last character that is complete.
_STRING_CONTENTS = re.compile(
    rf'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F]){_HEX}{{4}}'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})*"
)


class InputFormat(Struct):
    """The grammar of a custom tool's input, if it has one."""

    syntax: str = ""
    definition: str = ""


class ClientTool(Struct):
    """A function, a custom tool, or a search for further tools."""

    name: FunctionName
    description: str | None = None
    parameters: JsonObject | None = None
    format: InputFormat | None = None


class Namespace(Struct):
    """A group of tools, such as those of one MCP server."""

    name: FunctionName
    tools: Tools
    description: str | None = None


class CallTarget(NamedTuple):
    """How the client names a tool, and the type of the item that calls it."""

    type: CallType
    name: str
    namespace: str | None = None


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class ToolSet:
    """A request's tools, by the names that the model sees."""

    def __init__(self) -> None:
        self.functions: dict[str, JsonObject] = {}
        self._targets: dict[str, CallTarget] = {}

    def add(self, tools: list[JsonObject], field: str, group: Namespace | None = None) -> list[str]:
        """Add tools, or replace those of the same names. Return their full names."""
        names, namespace = [], group.name if group else None
        for i, given in enumerate(tools):
            path = f"{field}[{i}]"
            if given.get("type") == "namespace" and group is None:
                inner = convert(given, Namespace, path)
                names += self.add(inner.tools, f"{path}.tools", inner)
                continue
            call_type, tool = _read_tool(given, path)
            if group and group.description and i == 0:  # It may hold an MCP server's instructions.
                tool.description = "\n".join(filter(None, (group.description, tool.description)))
            name = full_name(namespace, tool.name)
            self.functions[name] = function_tool(name, tool.description, tool.parameters)
            self._targets[name] = CallTarget(call_type, tool.name, namespace)
            names.append(name)
        if len(self.functions) > MAX_TOOLS:
            raise invalid(field, f"brings the tools over the limit of {MAX_TOOLS}")
        return names

    def target(self, name: str) -> CallTarget:
        """A call of an unknown tool is passed on, so that the client can tell the model."""
        return self._targets.get(name, CallTarget("function_call", name))


class CustomInput:
    """Takes a custom tool's text out of the JSON arguments that hold it, as they are written."""

    def __init__(self) -> None:
        self._held = ""
        self._in_string = False
        self._unstreamed: list[str] = []  # These arguments do not begin with the input.

    def feed(self, arguments: str) -> str:
        if self._unstreamed:
            self._unstreamed.append(arguments)
            return ""
        self._held += arguments
        if not self._in_string:
            if not self._held.startswith(_INPUT_OPENS):
                if not _INPUT_OPENS.startswith(self._held):
                    self._unstreamed.append(self._held)
                return ""
            self._in_string, self._held = True, self._held.removeprefix(_INPUT_OPENS)
        contents = _STRING_CONTENTS.match(self._held)
        assert contents
        self._held = self._held[contents.end() :]
        text: str = json.loads(f'"{contents[0]}"', strict=False)
        return text

    def rest(self) -> str:
        """Return what could not be streamed, so that nothing is lost."""
        if written := "".join(self._unstreamed):
            members = from_json(written)
            if not isinstance(members, dict):
                return written
            # The model may have given the input another name, or put something before it.
            text = members.get(CUSTOM_INPUT, max(members.values(), key=_length, default=None))
            return text if isinstance(text, str) else written
        return "" if self._in_string and self._held.startswith('"') else self._held


def _length(value: object) -> int:
    return len(value) if isinstance(value, str) else -1


def _read_tool(given: JsonObject, field: str) -> tuple[CallType, ClientTool]:
    match kind := given.get("type"):
        case "function":
            return "function_call", convert(given, ClientTool, field)
        case "custom":
            tool = convert(given, ClientTool, field)
            tool.parameters = _CUSTOM_PARAMETERS
            if tool.format and tool.format.definition:
                rule = f"`{CUSTOM_INPUT}` must follow this {tool.format.syntax} grammar:"
                lines = tool.description, rule, tool.format.definition
                tool.description = "\n".join(filter(None, lines))
            return "custom_tool_call", tool
        case "tool_search" if given.get("execution") == "client":
            return "tool_search_call", convert(given | {"name": TOOL_SEARCH}, ClientTool, field)
    hint = ' (in Codex, set web_search = "disabled")' if kind == "web_search" else ""
    reason = f"{NO_HOSTED_TOOLS}, and takes function and custom tools{hint}"
    raise unsupported(field, kind, reason)
