"""What a chat request asks of the model, whichever dialect it came in."""

from typing import Any, Literal

from msgspec import Struct

JsonObject = dict[str, Any]
Role = Literal["system", "developer", "user", "assistant", "tool", "latest_reminder"]


class PastCall(Struct):
    """A tool call in an earlier assistant message. Its arguments may be broken JSON."""

    name: str
    arguments: str | JsonObject | None = None
    id: str | None = None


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
