"""Reads the tools of /v1/messages."""

from msgspec import Struct

from router.api.dialects.history import function_tool, unsupported
from router.api.schema import FunctionName, convert
from router.text.conversation import JsonObject
from router.text.tools.json_text import to_json


class Tool(Struct):
    """A tool that the client runs. Its hints, such as cache_control, are ignored."""

    name: FunctionName
    input_schema: JsonObject
    description: str | None = None
    input_examples: list[JsonObject] | None = None


def read_tool(given: JsonObject, field: str) -> JsonObject:
    if (kind := given.get("type")) not in (None, "custom"):
        raise unsupported(field, kind, "a tool needs an input_schema, and the client must run it")
    tool = convert(given, Tool, field)
    if tool.input_examples:
        examples = (f"Example input: {to_json(example)}" for example in tool.input_examples)
        tool.description = "\n".join(filter(None, (tool.description, *examples)))
    return function_tool(tool.name, tool.description, tool.input_schema)
