"""What a chat request asks of the model, whichever dialect it came in."""

import contextlib
from collections.abc import Container
from typing import Any, Literal

from msgspec import Struct

from router.text.large_json import read_object

MAX_ARGUMENT_NESTING = 60  # Templates print arguments by recursion.
JsonObject = dict[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool", "latest_reminder"]


class PastCall(Struct):
    """A tool call in an earlier assistant message. Its arguments may be broken JSON."""

    name: str
    arguments: str | JsonObject | None = None
    id: str | None = None

    def parsed_arguments(self) -> JsonObject:
        """As in DeepSeek's encoder, a text that is no JSON object becomes the only argument."""
        if not isinstance(self.arguments, str):
            return self.arguments or {}
        with contextlib.suppress(ValueError, RecursionError):
            arguments = read_object(self.arguments)
            if not _nested_too_deep(arguments):
                return arguments
        return {"arguments": self.arguments}


def _nested_too_deep(value: Any, room: int = MAX_ARGUMENT_NESTING) -> bool:
    if not isinstance(value, dict | list):
        return False
    members = value.values() if isinstance(value, dict) else value
    return not room or any(_nested_too_deep(member, room - 1) for member in members)


class Message(Struct):
    """One message of a conversation."""

    role: Role
    content: str | list[str] | None = None  # The model's format joins a list's parts.
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[PastCall] = []
    tool_call_id: str | None = None
    # DeepSeek's format lets a message bring tools of its own, or name one of its built-in tasks.
    tools: list[JsonObject] = []
    task: str | None = None

    def text(self, separator: str) -> str:
        return self.content if isinstance(self.content, str) else separator.join(self.content or ())


class Constraint(Struct):
    """The shape that an answer's text must have."""

    kind: Literal["json_object", "json", "regex", "choice", "grammar"]
    value: Any = None  # This is a JSON schema, a pattern, a list of strings or a grammar.
    field: str = "response_format"  # An error names this field of the request.


class Conversation(Struct):
    """The messages, the tools, and how the model is to answer."""

    messages: list[Message]
    tools: list[JsonObject] = []  # These have Chat's shape, and templates print them as sent.
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None  # The required call must be of this tool.
    parallel_tool_calls: bool = True
    constraint: Constraint | None = None
    reasoning_effort: str | None = None
    thinking: bool | None = None
    chat_template_kwargs: JsonObject = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def needs_grammar(self) -> bool:
        return self.tool_choice == "required" or self.constraint is not None

    def callable_functions(self) -> list[JsonObject]:
        """Return the functions that tool_choice allows, with those that messages bring."""
        if self.tool_choice == "none":
            return []
        declared = [tool for message in self.messages for tool in message.tools]
        functions = (tool["function"] for tool in self.tools + declared)
        return [function for function in functions if self.named_tool in (None, function["name"])]

    def allow_only(self, names: Container[str]) -> None:
        self.tools = [tool for tool in self.tools if tool["function"]["name"] in names]
