"""Reads the input items of /v1/responses."""

from typing import Any, Literal

from msgspec import Struct

from router.api.dialects.history import ONLY_TEXT, History, past_call, unsupported
from router.api.dialects.responses.tools import CUSTOM_INPUT, TOOL_SEARCH, ToolSet, full_name
from router.api.schema import Tools, convert
from router.text.conversation import JsonObject

Content = str | list[JsonObject] | None


# Clients send earlier items back with whatever fields those had, so none of these is Strict.
class MessageItem(Struct):
    """A message of any role."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class AgentMessage(Struct):
    """A task or a report that one of Codex's agents has sent to another."""

    content: Content


class SealedPart(Struct):
    """Text that OpenAI's server would have encrypted. A call from this server has left it plain."""

    encrypted_content: str


class TextPart(Struct):
    """A part of a message, of a tool's output or of reasoning."""

    text: str


class RefusalPart(Struct):
    """The words with which another server's model declined to answer."""

    refusal: str


class ReasoningItem(Struct):
    """The reasoning of an earlier answer. Another server's encrypted_content cannot be read."""

    content: list[TextPart] | None = None
    summary: list[TextPart] | None = None


class CallItem(Struct):
    """An earlier call. A function has `arguments`, and a custom tool has `input`."""

    name: str
    call_id: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str = ""


class OutputItem(Struct):
    """What a call returned."""

    output: Content = None
    call_id: str | None = None


class ToolsItem(Struct):
    """Tools that join the conversation on its way."""

    tools: Tools
    call_id: str | None = None


def add_item(history: History, tools: ToolSet, item: JsonObject, field: str) -> None:
    # A reference may leave its type out, as a message may.
    implied = "item_reference" if item.keys() == {"id"} else "message"
    match kind := item.get("type") or implied:
        case "message":
            message = convert(item, MessageItem, field)
            parts = _text_parts(message.content, f"{field}.content")
            if message.role in ("system", "developer"):
                history.add_system(parts)
            else:
                history.add_text(message.role, parts)
        case "agent_message":
            content = convert(item, AgentMessage, field).content
            history.add_text("user", _text_parts(content, f"{field}.content"))
        case "reasoning":
            reasoning = convert(item, ReasoningItem, field)
            thoughts = reasoning.content or reasoning.summary or ()
            history.add_reasoning("\n".join(part.text for part in thoughts))
        case "function_call" | "custom_tool_call":
            call = convert(item, CallItem, field)
            arguments = call.arguments if kind == "function_call" else {CUSTOM_INPUT: call.input}
            name = full_name(call.namespace, call.name)
            history.add_call(past_call(name, arguments, call.call_id))
        case "function_call_output" | "custom_tool_call_output":
            result = convert(item, OutputItem, field)
            history.add_result(result.call_id, _text_parts(result.output, f"{field}.output"))
        case "tool_search_call":
            call = convert(item | {"name": TOOL_SEARCH}, CallItem, field)
            history.add_call(past_call(call.name, call.arguments, call.call_id))
        case "tool_search_output":
            found = convert(item, ToolsItem, field)
            names = ", ".join(tools.add(found.tools, f"{field}.tools")) or "none"
            history.add_result(found.call_id, [f"Tools found: {names}"])
        case "additional_tools":
            tools.add(convert(item, ToolsItem, field).tools, f"{field}.tools")
        case "item_reference":
            reason = "nothing is stored, so set store to false and send the item itself"
            raise unsupported(field, kind, reason)
        case _:
            reason = "send messages, reasoning, and calls of the client's own tools"
            raise unsupported(field, kind, reason)


def _text_parts(content: Content, field: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_part_text(part, f"{field}[{i}]") for i, part in enumerate(content or ())]


def _part_text(part: JsonObject, field: str) -> str:
    match kind := part.get("type"):
        case "input_text" | "output_text" | "text":
            return convert(part, TextPart, field).text
        case "refusal":
            return convert(part, RefusalPart, field).refusal
        case "encrypted_content":
            return convert(part, SealedPart, field).encrypted_content
    raise unsupported(field, kind, ONLY_TEXT)
