"""Translates the body of /v1/responses."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from router.api.dialects.history import NO_HOSTED_TOOLS, History, unsupported
from router.api.dialects.responses.items import add_item
from router.api.dialects.responses.tools import ToolSet, full_name
from router.api.dialects.structured import StructuredOutputs, only_constraint
from router.api.request import InferenceRequest
from router.api.schema import MAX_MESSAGES, GenerationBody, Level, Strict, Tools, convert
from router.errors import invalid
from router.text.conversation import Constraint, Conversation, JsonObject

MAX_ITEMS = 4 * MAX_MESSAGES  # A turn of Chat is several items here.


class ReasoningOptions(Strict):
    """How hard to think. The reasoning is sent whole, and the template decides what it keeps."""

    effort: Level | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None


class TextFormat(Strict, omit_defaults=True):
    """Whether the answer is free text, any JSON object, or JSON of a schema."""

    type: Literal["text", "json_object", "json_schema"]
    schema: JsonObject | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class TextOptions(Strict):
    """The shape of the answer's text."""

    format: TextFormat | None = None
    verbosity: Level | None = None


class NamedTool(Strict):
    """A `tool_choice` that names one tool, or an entry of AllowedTools."""

    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Strict):
    """A `tool_choice` that leaves the model only some of the tools."""

    type: Literal["allowed_tools"]
    tools: list[NamedTool]
    mode: Literal["auto", "required"] = "auto"


class ResponsesBody(GenerationBody, kw_only=True):
    """The body of /v1/responses and /v1/responses/input_tokens."""

    input: str | Annotated[list[JsonObject], Meta(max_length=MAX_ITEMS)] = []
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, lt=1 << 31)] | None = None
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | JsonObject = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    structured_outputs: StructuredOutputs | None = None
    chat_template_kwargs: JsonObject = {}
    include: list[str] = []
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"  # An overlong input is refused either way.
    # These need stored state, and are declared so that their refusal can say what to do.
    previous_response_id: str = ""
    conversation: Any = None
    stream_options: Any = None  # None of them changes these events.


def translate(body: ResponsesBody, tools: ToolSet) -> InferenceRequest:
    """The request's tools are added to `tools`, by which the reply spells their calls."""
    _refuse_unsupported(body)
    tools.add(body.tools, "tools")
    history = History()
    history.add_system([body.instructions or ""])
    if isinstance(body.input, str):
        history.add_text("user", [body.input])
    else:
        for i, item in enumerate(body.input):
            add_item(history, tools, item, f"input[{i}]")
    if not history.messages:
        raise invalid("input", "is required")
    text = body.text or TextOptions()
    verbosity = {"verbosity": text.verbosity} if text.verbosity else {}
    others = body.structured_outputs.constraints() if body.structured_outputs else []
    conversation = Conversation(
        history.messages,
        list(tools.functions.values()),
        parallel_tool_calls=body.parallel_tool_calls,
        constraint=only_constraint(_constraints(text.format or TextFormat("text")) + others),
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        chat_template_kwargs=verbosity | body.chat_template_kwargs,
    )
    _choose_tools(conversation, body)
    return InferenceRequest(
        body, conversation, max_tokens=body.max_output_tokens, max_tokens_field="max_output_tokens"
    )


def _refuse_unsupported(body: ResponsesBody) -> None:
    for name in ("previous_response_id", "conversation"):
        if getattr(body, name):
            problem = "is not supported: nothing is stored, so send the whole conversation as input"
            raise invalid(name, problem)
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        field = "top_logprobs" if body.top_logprobs else "include"
        raise invalid(field, "logprobs are not supported here, but on /v1/chat/completions")


def _constraints(wanted: TextFormat) -> list[Constraint]:
    if wanted.type == "text":
        return []
    if wanted.type == "json_object":
        return [Constraint("json_object", field="text.format")]
    if wanted.schema is None:
        raise invalid("text.format.schema", "is required")
    return [Constraint("json", wanted.schema, "text.format")]


def _choose_tools(conversation: Conversation, body: ResponsesBody) -> None:
    if isinstance(choice := body.tool_choice, str):
        conversation.tool_choice = choice
    elif (kind := choice.get("type")) in ("function", "custom"):
        named = convert(choice, NamedTool, "tool_choice")
        conversation.tool_choice = "required"
        conversation.named_tool = full_name(named.namespace, named.name)
    elif kind == "allowed_tools":
        allowed = convert(choice, AllowedTools, "tool_choice")
        conversation.tool_choice = allowed.mode
        conversation.allow_only({full_name(tool.namespace, tool.name) for tool in allowed.tools})
    else:
        raise unsupported("tool_choice", kind, NO_HOSTED_TOOLS)
