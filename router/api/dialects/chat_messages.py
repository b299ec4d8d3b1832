"""Chat's messages and tools, which /tokenize takes too."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from router.api.dialects.history import without_billing_header
from router.api.schema import MAX_MESSAGES, FunctionName, Strict, Tools, convert
from router.text.conversation import JsonObject, Message, PastCall, Role


class Function(Strict):
    """A function that the model may call."""

    name: FunctionName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Strict):
    """An entry of `tools`, or a `tool_choice` that names one."""

    function: Function
    type: Literal["function"] = "function"


# Clients send earlier replies back with whatever fields those had, so messages are not Strict.
class TextPart(Struct):
    """One part of a message whose content is a list."""

    type: Literal["text"]
    text: str


class PastFunction(Struct):
    """The function that an earlier assistant message called."""

    name: str
    arguments: str | JsonObject | None = None


class ToolCall(Struct):
    """A tool call in an earlier assistant message."""

    function: PastFunction
    id: str | None = None


class ChatMessage(Struct):
    """One message of a conversation."""

    role: Role
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # This is vLLM's name for it. Some gateways put an object here.
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    tools: Tools | None = None
    task: str | None = None


ChatMessages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]


def read_messages(messages: list[ChatMessage]) -> list[Message]:
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def read_tools(tools: list[JsonObject], field: str = "tools") -> list[JsonObject]:
    """Validate tools, and otherwise leave them as they were sent, since templates print them."""
    for i, tool in enumerate(tools):
        # Gateways move this mark from request to request, which would defeat the prefix cache.
        tool.pop("cache_control", None)
        if isinstance(function := tool.get("function"), dict):
            function.pop("cache_control", None)
        convert(tool, Tool, f"{field}[{i}]")
    return tools


def _message(given: ChatMessage, field: str) -> Message:
    content = given.content
    parts = [part.text for part in content] if isinstance(content, list) else content
    if given.role == "system" and parts:  # A gateway may have translated Claude Code's request.
        parts = without_billing_header([parts] if isinstance(parts, str) else parts)
    reasoning = given.reasoning_content
    if not reasoning and isinstance(given.reasoning, str):
        reasoning = given.reasoning
    calls = given.tool_calls or ()
    return Message(
        given.role,
        parts,
        name=given.name,
        reasoning=reasoning,
        tool_calls=[PastCall(c.function.name, c.function.arguments, c.id) for c in calls],
        tool_call_id=given.tool_call_id,
        tools=read_tools(given.tools or [], f"{field}.tools"),
        task=given.task,
    )
