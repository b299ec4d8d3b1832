"""Reads the content blocks of /v1/messages."""

from functools import partial
from typing import Any, Literal

from msgspec import Struct

from router.api.dialects.history import ONLY_TEXT, History, past_call, unsupported
from router.api.dialects.messages.tools import read_tool
from router.api.schema import convert
from router.text.conversation import JsonObject, Role

Content = str | list[JsonObject]


class TextBlock(Struct):
    """Plain text. Its cache_control is ignored, since every prefix is cached."""

    text: str


class ThinkingBlock(Struct):
    """The reasoning of an earlier answer. Its signature is not checked."""

    thinking: str = ""


class ToolUse(Struct):
    """A call in an earlier answer."""

    id: str
    name: str
    input: Any = None


class ToolResult(Struct):
    """What a call returned."""

    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


class ToolReference(Struct):
    """A tool that the client's own tool search has found."""

    tool_name: str


class ChangedTool(Struct):
    """The name of one of the request's tools, or the definition of a new one."""

    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    definition: JsonObject = {}


class ToolChange(Struct):
    """A system message's notice that a tool is available from here on, or no longer is."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class Source(Struct):
    """Where a document's contents are."""

    type: str
    data: str = ""
    content: Content = ""


class Document(Struct):
    """A file that comes with a message."""

    source: Source
    title: str | None = None
    context: str | None = None


class SearchResult(Struct):
    """A passage that the client has found."""

    source: str
    title: str
    content: Content


def add_message(
    history: History, tools: list[JsonObject], role: Role, content: Content, field: str
) -> None:
    """A tool that the message defines is added to `tools`."""
    add_text = history.add_system if role == "system" else partial(history.add_text, role)
    if isinstance(content, str) or not content:
        add_text(text_parts(content, field))
        return
    for i, block in enumerate(content):
        path = f"{field}[{i}]"
        match role, block.get("type"):
            case "assistant", "thinking":
                history.add_reasoning(convert(block, ThinkingBlock, path).thinking)
            case "assistant", "redacted_thinking":
                pass  # Only Anthropic can read it.
            case "assistant", "tool_use":
                call = convert(block, ToolUse, path)
                history.add_call(past_call(call.name, call.input, call.id))
            case "user", "tool_result":
                result = convert(block, ToolResult, path)
                # Templates have no mark for a failure, so one that says nothing needs a word.
                output = result.content or ("Error" if result.is_error else "")
                history.add_result(result.tool_use_id, text_parts(output, f"{path}.content"))
            case "system", "tool_addition" | "tool_removal":
                add_text([_tool_notice(convert(block, ToolChange, path), tools, path)])
            case _:
                add_text(_block_text(block, path))


def text_parts(content: Content, field: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [part for i, block in enumerate(content) for part in _block_text(block, f"{field}[{i}]")]


def _tool_notice(change: ToolChange, tools: list[JsonObject], field: str) -> str:
    """A tool that is removed stays in the list, since a new list would cost the cached prefix."""
    name = change.tool.name
    if change.tool.type == "tool_definition":
        tools.append(read_tool(change.tool.definition, f"{field}.tool.definition"))
        name = tools[-1]["function"]["name"]
    return f"The tool {name} is {'no longer ' * (change.type == 'tool_removal')}available."


def _block_text(block: JsonObject, field: str) -> list[str]:
    match kind := block.get("type"):
        case "text":
            return [convert(block, TextBlock, field).text]
        case "tool_reference":
            return [f"The tool {convert(block, ToolReference, field).tool_name} is available."]
        case "search_result":
            found = convert(block, SearchResult, field)
            return [found.title, found.source, *text_parts(found.content, f"{field}.content")]
        case "document":
            document = convert(block, Document, field)
            source = document.source
            if source.type in ("text", "content"):
                body = text_parts(source.data or source.content, f"{field}.source.content")
                return [*filter(None, (document.title, document.context)), *body]
    raise unsupported(field, kind, f"{ONLY_TEXT}, and the client's own tool calls")
