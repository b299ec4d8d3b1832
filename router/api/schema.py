"""Parses the bodies that clients send, within limits, and declares what all dialects share."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from protocol.requests import Count
from router.api.body_json import decode_object
from router.api.harmless import meaningful_fields
from router.errors import invalid
from router.text.conversation import JsonObject

MAX_MESSAGES = 8192
MAX_TOOLS = 1024
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_STOP_TOKEN_IDS = 256
MAX_LOGIT_BIASES = 1024
MAX_ALLOWED_TOKEN_IDS = 1 << 18

Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
# As a tuple, it is shared by all of a request's prompts.
AllowedIds = Annotated[tuple[Count, ...], Meta(min_length=1, max_length=MAX_ALLOWED_TOKEN_IDS)]
FunctionName = Annotated[str, Meta(pattern=r"^[\w.:-]{1,128}\Z")]
Level = Annotated[str, Meta(max_length=32)]  # Each model has its own levels of effort.
Salt = Annotated[str, Meta(max_length=1024)]
Tools = Annotated[list[JsonObject], Meta(max_length=MAX_TOOLS)]


class Strict(Struct, kw_only=True, forbid_unknown_fields=True):
    """A JSON object in which an unknown field is an error."""


class Thinking(Struct):
    """Switches reasoning on or off, as in Anthropic's and DeepSeek's APIs."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]

    @property
    def enabled(self) -> bool:
        return self.type != "disabled"


class Body(Strict, kw_only=True):
    """The base of every request body."""

    model: str | None = None
    # As in vLLM, a lower number is served sooner. A word names a tier that only other servers have.
    priority: int | str = 0


class GenerationBody(Body, kw_only=True):
    """The fields that every dialect takes. None means the model's default."""

    min_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] | None = None
    logit_bias: Annotated[dict[Count, Bias], Meta(max_length=MAX_LOGIT_BIASES)] = {}
    allowed_token_ids: AllowedIds | None = None
    stop: Stop | Stops = []
    stop_token_ids: Annotated[list[Count], Meta(max_length=MAX_STOP_TOKEN_IDS)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None
    truncation_side: Literal["left", "right"] = "left"  # Tokens are cut from this side.
    stream: bool = False
    cache_salt: Salt = ""
    # OpenAI's bookkeeping cannot change an answer, so only its types are checked.
    user: str = ""
    store: bool = False
    metadata: JsonObject = {}
    service_tier: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""


AnyBody = TypeVar("AnyBody", bound=Body)
Shape = TypeVar("Shape")


def parse_body(raw: bytes, shape: type[AnyBody]) -> AnyBody:
    return convert(meaningful_fields(decode_object(raw)), shape)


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
