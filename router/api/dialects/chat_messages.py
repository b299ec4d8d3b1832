"""Chat's messages and tools, which /tokenize takes too."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from router.api.dialects.history import (
    NO_HOSTED_TOOLS,
    ONLY_TEXT,
    past_call,
    unsupported,
    without_billing_header,
)
from router.api.schema import MAX_MESSAGES, FunctionName, Strict, Tools, convert
from router.errors import invalid
from router.text.conversation import JsonObject, Message, Role

# These tell other servers how to cache or send a tool. Gateways move the first two from request to
# request, so in a prompt they would defeat the prefix cache.
_TOOL_HINTS = "cache_control", "prompt_cache_breakpoint", "defer_loading", "eager_input_streaming"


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
    strict: bool | None = None  # Some clients put it here instead of in the function.


# Clients send earlier replies back with whatever fields those had, so messages are not Strict.
class Part(Struct):
    """One part of a message whose content is a list. Its type says which field has its text."""

    type: Any  # `_read_parts` checks it, so that a refusal can give the reason.
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[str | Part] | None" = None  # Mistral's clients send a list.


class PastFunction(Struct):
    """The function that an earlier assistant message called."""

    name: str
    arguments: Any = None


class ToolCall(Struct):
    """A tool call in an earlier assistant message."""

    function: PastFunction
    id: str | None = None


class ChatMessage(Struct):
    """One message of a conversation."""

    role: Role
    content: str | list[str | Part] | None = None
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
        if (kind := tool.get("type", "function")) != "function":
            reason = f"{NO_HOSTED_TOOLS}, and this route takes only functions"
            raise unsupported(f"{field}[{i}]", kind, reason)
        function = tool.get("function")
        for hint in _TOOL_HINTS:
            tool.pop(hint, None)
            if isinstance(function, dict):
                function.pop(hint, None)
        convert(tool, Tool, f"{field}[{i}]")
    return tools


def _message(given: ChatMessage, field: str) -> Message:
    parts: str | list[str] | None
    thoughts: list[str] = []
    if isinstance(given.content, list):
        parts, thoughts = _read_parts(given.content, f"{field}.content")
    else:  # A tool may return nothing.
        parts = (given.content or "") if given.role == "tool" else given.content
    if given.role in ("system", "developer") and parts:  # It may be Claude Code's, translated.
        parts = without_billing_header([parts] if isinstance(parts, str) else parts)
    reasoning = given.reasoning_content
    if not reasoning and isinstance(given.reasoning, str):
        reasoning = given.reasoning
    if not reasoning and thoughts:
        reasoning = "\n".join(thoughts)
    calls = given.tool_calls or ()
    return Message(
        given.role,
        parts,
        name=given.name,
        reasoning=reasoning,
        tool_calls=[past_call(c.function.name, c.function.arguments, c.id) for c in calls],
        tool_call_id=given.tool_call_id,
        tools=read_tools(given.tools or [], f"{field}.tools"),
        task=given.task,
    )


def _read_parts(parts: list[str | Part], field: str) -> tuple[list[str], list[str]]:
    """Return a message's text and its reasoning."""
    texts, thoughts = [], []
    for i, part in enumerate(parts):
        match part:
            case str(text) | Part("text" | "input_text" | "output_text", text=str(text)):
                texts.append(text)
            case Part("refusal", refusal=str(text)):
                texts.append(text)
            case Part("thinking", thinking=list(inner)):
                thoughts += _read_parts(inner, f"{field}[{i}].thinking")[0]
            case Part("thinking", thinking=str(text)) | Part("reasoning", text=str(text)):
                thoughts.append(text)
            case Part("thinking" | "reasoning" | "redacted_thinking"):
                pass  # Only the server that encrypted it can read it.
            case Part("text" | "input_text" | "output_text"):
                raise invalid(f"{field}[{i}].text", "is required")
            case Part(kind):
                raise unsupported(f"{field}[{i}]", kind, ONLY_TEXT)
    return texts, thoughts
