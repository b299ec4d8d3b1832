"""Translates the body of /v1/messages."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from protocol.requests import Count
from router.api.dialects.history import NO_HOSTED_TOOLS, History, unsupported
from router.api.dialects.messages.content import Content, add_message, text_parts
from router.api.dialects.messages.tools import read_tool
from router.api.request import InferenceRequest
from router.api.schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    GenerationBody,
    Level,
    Stops,
    Strict,
    Thinking,
    Tools,
)
from router.errors import NO_THREADS, invalid
from router.text.conversation import Constraint, Conversation, JsonObject


class ToolChoice(Strict):
    """Whether the model may call tools, or must call any or a certain one."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputSchema(Strict):
    """The JSON schema that the answer's text must match."""

    type: Literal["json_schema"]
    schema: JsonObject


class OutputConfig(Strict):
    """How hard to think, and in what format to answer."""

    effort: Level | None = None
    format: OutputSchema | None = None


class ContextManagement(Strict):
    """Edits that Anthropic's server would make to the conversation."""

    edits: list[JsonObject] = []


class InputMessage(Struct):
    """One entry of `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Content = ""  # A system message may only change the effort.
    output_config: OutputConfig | None = None


class MessagesBody(GenerationBody, kw_only=True):
    """The body of /v1/messages and /v1/messages/count_tokens."""

    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: Content = ""
    max_tokens: Count | None = None
    stop_sequences: Stops = []
    tools: Tools = []
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputSchema | None = None  # This is the earlier name of output_config.format.
    context_management: ContextManagement | None = None
    mcp_servers: list[JsonObject] = []
    thread: JsonObject | None = None
    chat_template_kwargs: JsonObject = {}


def translate(body: MessagesBody) -> InferenceRequest:
    _refuse_server_features(body)
    history = History()
    history.add_system(text_parts(body.system, "system"))
    tools = [read_tool(tool, f"tools[{i}]") for i, tool in enumerate(body.tools)]
    choice, config = body.tool_choice or ToolChoice(), body.output_config or OutputConfig()
    effort = config.effort
    for i, message in enumerate(body.messages):
        add_message(history, tools, message.role, message.content, f"messages[{i}].content")
        if message.output_config:
            effort = message.output_config.effort or effort
    if len(tools) > MAX_TOOLS:
        raise invalid("messages", f"bring the tools over the limit of {MAX_TOOLS}")
    if choice.type == "tool" and not choice.name:
        raise invalid("tool_choice.name", "is required")
    conversation = Conversation(
        history.messages,
        tools,
        tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
        named_tool=choice.name if choice.type == "tool" else None,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        reasoning_effort=effort,
        thinking=body.thinking.enabled if body.thinking else None,
        chat_template_kwargs=body.chat_template_kwargs,
    )
    if wanted := config.format or body.output_format:
        field = "output_config.format" if config.format else "output_format"
        conversation.constraint = Constraint("json", wanted.schema, field)
    _continue_prefill(conversation)
    # Claude Code asks for 32,000 tokens or more, however full its context is.
    return InferenceRequest(
        body,
        conversation,
        stop=body.stop_sequences,
        max_tokens=body.max_tokens,
        clamp_max_tokens=True,
    )


def _refuse_server_features(body: MessagesBody) -> None:
    if body.thread is not None:
        # On this code, Claude Code and the SDK's tool runner go on without a thread.
        problem = "is not supported: nothing is stored, so send the whole conversation"
        raise invalid("thread", problem, NO_THREADS)
    if body.mcp_servers:
        raise invalid("mcp_servers", f"is not supported: {NO_HOSTED_TOOLS}")
    for i, edit in enumerate(body.context_management.edits if body.context_management else ()):
        # The model's template decides which earlier reasoning it keeps.
        if not str(kind := edit.get("type")).startswith("clear_thinking"):
            reason = "this server does not edit conversations"
            raise unsupported(f"context_management.edits[{i}]", kind, reason)


def _continue_prefill(conversation: Conversation) -> None:
    """A last message of the assistant's is the start of the answer."""
    messages = conversation.messages
    if messages and messages[-1].role == "assistant" and not messages[-1].tool_calls:
        if any(messages[-1].content or ()):
            conversation.continue_final_message = True
        else:
            messages.pop()
    if not messages:
        raise invalid("messages", "hold no text")
