"""Builds a conversation from the items or blocks in which Responses and Messages send it.

Responses and Messages give the same prompt as the same conversation in Chat. These rules keep each
turn's prompt an extension of the last, and within what templates accept:

- Neighbouring parts of one role become one message, and tool results go straight after their calls.
- System and developer messages at the start become one system message. A later one becomes user
  text where it stands, since moving it to the front would change the cached prefix.
- A line `x-anthropic-billing-header: ...` at the start of system text is dropped, in Chat too.
  Claude Code sends it with a new hash in every request.

A call in the history may have any arguments, broken ones included, and its result may be null. A
lone surrogate in a conversation or its tools, as from an emoji that was cut in two, becomes U+FFFD.
Elsewhere it is a 400.
"""

import re
from typing import Any

import msgspec

from router.errors import ApiError, invalid
from router.text.conversation import JsonObject, Message, PastCall, Role

# Claude Code begins its system prompt with this line, which has a new hash in every request.
# A gateway may join the next block straight onto the line's last `key=value;`.
_BILLING_HEADER = re.compile(
    r"\A\s*x-anthropic-billing-header:(?:(?: *[\w.-]+=[^;\s]*;?)+ *\r?|.*)\n*"
)
ONLY_TEXT = "the model reads only text"
NO_HOSTED_TOOLS = "this server runs no tools itself"


def without_billing_header(parts: list[str]) -> list[str]:
    """Drop a line that means nothing to the model, and would defeat the prefix cache."""
    return [rest for part in parts if (rest := _BILLING_HEADER.sub("", part, 1)) or not part]


def function_tool(name: str, description: str | None, parameters: JsonObject | None) -> JsonObject:
    """Describe a tool in Chat's shape, which templates print."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def past_call(name: str, arguments: Any, call_id: str | None) -> PastCall:
    """Take any arguments, since a refusal would end each later turn of the conversation too."""
    if not isinstance(arguments, str | dict | None):
        arguments = msgspec.json.encode(arguments).decode()
    return PastCall(name, arguments, call_id)


def unsupported(field: str, kind: object, reason: str) -> ApiError:
    return invalid(f"{field}.type", f"{str(kind)[:100]!r} is not supported: {reason}")


class History:
    """Joins the parts of each turn into one message, since many templates want roles to alternate.

    A part never changes what came before its turn, so each request's prompt extends the last one's.
    """

    def __init__(self) -> None:
        self.messages: list[Message] = []

    def add_system(self, parts: list[str]) -> None:
        """Agents add instructions as they go. Few templates take those, so they are the user's."""
        if parts := [part for part in without_billing_header(parts) if part]:
            leading = not self.messages or self.messages[-1].role == "system"
            self.add_text("system" if leading else "user", parts)

    def add_text(self, role: Role, parts: list[str]) -> None:
        content = self._turn(role).content
        assert isinstance(content, list)
        content += parts

    def add_reasoning(self, text: str) -> None:
        if text:
            turn = self._turn("assistant")
            turn.reasoning = f"{turn.reasoning}\n{text}" if turn.reasoning else text

    def add_call(self, call: PastCall) -> None:
        self._turn("assistant").tool_calls.append(call)

    def add_result(self, call_id: str | None, parts: list[str]) -> None:
        result = Message("tool", parts, tool_call_id=call_id)
        match self.messages[-2:]:
            # Templates want results straight after their calls, ahead of any note between them.
            case [before, Message(role="user")] if before.tool_calls or before.role == "tool":
                self.messages.insert(-1, result)
            case _:
                self.messages.append(result)

    def _turn(self, role: Role) -> Message:
        if not self.messages or self.messages[-1].role != role:
            self.messages.append(Message(role, []))
        return self.messages[-1]
