"""Gives a type to the text of a parameter, in the formats that do not write arguments as JSON."""

import ast
from typing import Any

from router.text.conversation import JsonObject
from router.text.json_schema import alternatives, type_of
from router.text.tools.json_text import INVALID, from_json, to_json

_WRAPPERS = ("arguments", "input", "parameters")
_MAX_PYTHON_LITERAL = 1 << 14  # Python's parser is too slow for the event loop beyond this.


class Parameters:
    """What a tool's schema says about its parameters."""

    def __init__(self, schema: JsonObject) -> None:
        self._root = schema
        self.schemas: dict[str, list[Any]] = {}
        for shape in alternatives(schema, schema):
            if isinstance(properties := shape.get("properties"), dict):
                for name, member in properties.items():
                    self.schemas.setdefault(name, []).append(member)

    def types(self, name: str) -> set[str]:
        """Return the JSON types that the parameter may have. An empty set allows any."""
        shapes = alternatives({"anyOf": self.schemas.get(name, [])}, self._root)
        types = {shape.get("type") for shape in shapes}
        if "number" in types:
            types.add("integer")
        return set() if None in types else {str(name) for name in types}

    def is_wrapper(self, name: str) -> bool:
        """DeepSeek-V4 sometimes puts all arguments in one parameter that the tool does not have."""
        return name in _WRAPPERS and bool(self.schemas) and name not in self.schemas

    def unwrapped(self, name: str, value: Any) -> JsonObject:
        inner = from_json(value) if isinstance(value, str) else value
        if isinstance(inner, dict):
            return inner if inner.keys() <= self.schemas.keys() else {name: value}
        only, *others = self.schemas
        return {name: value} if others or type_of(value) not in self.types(only) else {only: value}


def typed(text: str, types: set[str], marked_as_string: bool | None) -> Any:
    """Return the value that the text stands for. If none fits the schema, the tool will say so."""
    may_be_string = not types or "string" in types
    if marked_as_string and may_be_string:
        return text
    value = _literal(text.strip())
    if value is INVALID:
        return text
    if isinstance(value, str):
        if marked_as_string is False:
            return value if may_be_string else typed(value, types, True)
        return text
    if (
        isinstance(value, float)
        and value.is_integer()
        and types & {"integer", "number"} == {"integer"}
    ):
        value = int(value)
    if not types or type_of(value) in types:
        return value
    if marked_as_string is False and (value is None or not may_be_string):
        return value
    return None if value is None and not may_be_string else text


def _literal(text: str) -> Any:
    if (
        value := from_json(text.lower() if len(text) <= len("false") and text.isalpha() else text)
    ) is not INVALID:
        return value
    # Qwen3-Coder's template shows some values as Python prints them, and the model follows it.
    if len(text) > _MAX_PYTHON_LITERAL or not (text == "None" or text.startswith(("{", "["))):
        return INVALID
    try:
        return from_json(to_json(ast.literal_eval(text)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return INVALID
