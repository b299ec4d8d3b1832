"""OpenAI's /v1/responses, which Codex speaks. Nothing is stored between requests."""

from typing import ClassVar

from router.api.answer import Answer
from router.api.dialects.base import Dialect, Reply
from router.api.dialects.responses.reply import ResponsesReply, repeated_fields
from router.api.dialects.responses.request import ResponsesBody, translate
from router.api.dialects.responses.tools import ToolSet
from router.api.schema import parse_body
from router.errors import CONTEXT_EXCEEDED, ApiError
from router.text.conversation import JsonObject


class ResponsesDialect(Dialect):
    """A request to /v1/responses or /v1/responses/input_tokens."""

    field_names: ClassVar = {"messages": "input", "reasoning_effort": "reasoning.effort"}

    def __init__(self, raw: bytes) -> None:
        self._body = parse_body(raw, ResponsesBody)
        self._tools = ToolSet()
        self.request = translate(self._body, self._tools)
        self._repeated = repeated_fields(self._body)  # A large body is parsed off the event loop.

    def reply(self, answer: Answer) -> Reply:
        return ResponsesReply(answer, self._body, self._repeated, self._tools)

    def streams_error(self, error: ApiError) -> bool:
        """Codex knows that its context is full only from a response.failed event."""
        return self._body.stream and error.code == CONTEXT_EXCEEDED and error.param == "messages"

    @staticmethod
    def token_count(count: int) -> JsonObject:
        return {"object": "response.input_tokens", "input_tokens": count}
