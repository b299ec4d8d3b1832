"""Anthropic's /v1/messages, which Claude Code speaks."""

from typing import ClassVar

from router.api.answer import Answer
from router.api.dialects.base import Dialect, Reply
from router.api.dialects.messages.reply import MessagesReply
from router.api.dialects.messages.request import MessagesBody, translate
from router.api.schema import parse_body
from router.text.conversation import JsonObject


class MessagesDialect(Dialect):
    """A request to /v1/messages or /v1/messages/count_tokens."""

    field_names: ClassVar = {"messages": "messages", "reasoning_effort": "output_config.effort"}

    def __init__(self, raw: bytes) -> None:
        self.request = translate(parse_body(raw, MessagesBody))

    def reply(self, answer: Answer) -> Reply:
        return MessagesReply(answer)

    @staticmethod
    def token_count(count: int) -> JsonObject:
        return {"input_tokens": count}
