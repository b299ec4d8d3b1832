"""The bodies that clients send, and the limits on their shape."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from protocol.requests import MAX_CHOICES, MAX_LOGPROBS, Count
from router.errors import ApiError, invalid

MAX_NESTING = 64
MAX_BRACKETS = 1 << 18
MAX_COMMAS = 1 << 21
MAX_PROMPTS = 1024  # This limits the number of prompts times n.
MAX_MESSAGES = 8192
MAX_TOOLS = 128
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_STOP_TOKEN_IDS = 256
MAX_LOGIT_BIASES = 1024
# Clients of OpenAI, vLLM and SGLang spell out these defaults, even for fields that we lack.
_SAME_AS_NULL = {
    "best_of": 1,
    "echo": False,
    "include_reasoning": True,
    "length_penalty": 1,
    "logprobs": False,
    "modalities": ["text"],
    "priority": 0,
    "separate_reasoning": True,
    "spaces_between_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
}

Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Alternatives = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
FunctionName = Annotated[str, Meta(pattern=r"^[\w.:-]{1,128}\Z")]
Salt = Annotated[str, Meta(max_length=1024)]
JsonObject = dict[str, Any]


class Strict(Struct, kw_only=True, forbid_unknown_fields=True):
    """A JSON object in which an unknown field is an error."""


class StreamOptions(Strict):
    """What a streamed reply includes beside its text."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchema(Strict):
    """The schema that structured output must match."""

    schema: JsonObject | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Strict):
    """Whether the answer is free text, any JSON object, or JSON of a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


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


class PastCall(Struct):
    """A tool call in an earlier assistant message."""

    function: PastFunction
    id: str | None = None


class ChatMessage(Struct):
    """One message of a conversation."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[list[JsonObject], Meta(max_length=MAX_TOOLS)]  # Templates print them as sent.


class Body(Strict, kw_only=True):
    """The base of every request body."""

    model: str | None = None


class GenerationBody(Body, kw_only=True):
    """The fields that completions and chat share. None means the model's default."""

    max_tokens: Count | None = None
    min_tokens: Count = 0
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] | None = None
    logit_bias: Annotated[dict[Count, Bias], Meta(max_length=MAX_LOGIT_BIASES)] = {}
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[list[Count], Meta(max_length=MAX_STOP_TOKEN_IDS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    cache_salt: Salt = ""
    user: str = ""


class CompletionBody(GenerationBody, kw_only=True):
    """The body of /v1/completions."""

    prompt: str | list[Count | str | list[Count]]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None


class ChatBody(GenerationBody, kw_only=True):
    """The body of /v1/chat/completions."""

    messages: Messages
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}
    reasoning_effort: Annotated[str, Meta(max_length=32)] | None = None
    tools: Tools = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    # These are OpenAI's bookkeeping fields. They are accepted and ignored.
    store: bool = False
    metadata: JsonObject = {}
    service_tier: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""


class TokenizeBody(Body, kw_only=True):
    """The body of /tokenize."""

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = {}
    tools: Tools = []
    return_token_strs: bool = False
    cache_salt: Salt | None = None


class DetokenizeBody(Body, kw_only=True):
    """The body of /detokenize."""

    tokens: list[Count]


PromptBody = CompletionBody | ChatBody
AnyBody = TypeVar("AnyBody", bound=Body)
Shape = TypeVar("Shape")


def needs_grammar(body: PromptBody) -> bool:
    forced = isinstance(body, ChatBody) and body.tool_choice not in ("auto", "none")
    return forced or (body.response_format is not None and body.response_format.type != "text")


def parse_body(raw: bytes, shape: type[AnyBody]) -> AnyBody:
    # Parsing holds the GIL, which pauses every stream, for a time that grows with these counts.
    brackets = raw.count(b"[") + raw.count(b"{")
    if brackets > MAX_BRACKETS or (len(raw) > MAX_COMMAS and raw.count(b",") > MAX_COMMAS):
        raise ApiError(413, f"the body has over {MAX_BRACKETS} brackets or {MAX_COMMAS} commas")
    try:
        fields = msgspec.json.decode(raw)
    except RecursionError:
        raise ApiError(400, f"the body is nested deeper than {MAX_NESTING} levels") from None
    except ValueError as error:
        raise _explain_bad_json(raw, error) from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    if brackets > MAX_NESTING:
        for name, value in fields.items():
            check_nesting(value, name)
    return convert(dict(_normalized(fields)), shape)


def _normalized(fields: JsonObject) -> Iterator[tuple[str, Any]]:
    """Drop the fields that are null or mean null, and turn whole floats into integers."""
    for name, value in fields.items():
        if isinstance(value, float) and value.is_integer() and abs(value) <= 1 << 53:
            value = int(value)  # JSON does not tell 5.0 from 5.
        usual = _SAME_AS_NULL.get(name)
        # 0 equals False, but `logprobs: 0` asks for logprobs.
        if value is not None and (type(value), value) != (type(usual), usual):
            yield name, value


def convert(value: Any, shape: type[Shape], field: str = "") -> Shape:
    """Validate `value` as a `shape`. `field` is its path in the body, for error messages."""
    try:
        return msgspec.convert(value, shape, str_keys=True)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `")
        field += path.partition("$")[2].rstrip("`").replace("[...]", "")
        if named := re.match(r"Object (contains unknown|missing required) field `(.*)`", problem):
            field += f".{named[2][:100]}"
            problem = "is required" if named[1] == "missing required" else "is not supported"
        raise invalid(field.lstrip(".") or "body", problem[:200]) from None


def check_nesting(value: Any, field: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return
        members = (item.values() if isinstance(item, dict) else item for item in containers)
        level = [child for children in members for child in children]
    raise invalid(field, f"is nested deeper than {MAX_NESTING} levels")


def _explain_bad_json(raw: bytes, error: ValueError) -> ApiError:
    """Name the field that holds NaN or a lone surrogate, which Python's parser can read."""
    try:
        fields = json.loads(raw)
    except (ValueError, RecursionError):
        fields = None
    for name, value in fields.items() if isinstance(fields, dict) else ():
        try:
            json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
        except (ValueError, RecursionError):
            printable = name[:100].encode(errors="replace").decode()
            return invalid(printable, "holds NaN, an infinite number or a lone surrogate")
    return ApiError(400, f"the body is not valid JSON: {error}")
