"""How a turn of a conversation is asked and read in each dialect, over plain HTTP.

Only Chat can return token ids. So answers keep to a few letters, each of which is one token.
"""

from collections.abc import Callable
from typing import NamedTuple

LETTERS = "abcdefgh"


class Dialect(NamedTuple):
    path: str
    messages_field: str
    limit_field: str
    last_line: bytes  # of a stream that has ended well
    whole_text: Callable
    delta_text: Callable


DIALECTS = [
    Dialect(
        "/v1/chat/completions",
        "messages",
        "max_tokens",
        b"data: [DONE]",
        lambda reply: reply["choices"][0]["message"]["content"],
        lambda event: event["choices"][0]["delta"].get("content", ""),
    ),
    Dialect(
        "/v1/responses",
        "input",
        "max_output_tokens",
        b"event: response.incomplete",
        lambda reply: reply["output"][0]["content"][0]["text"],
        lambda event: event["delta"] if event["type"] == "response.output_text.delta" else "",
    ),
    Dialect(
        "/v1/messages",
        "messages",
        "max_tokens",
        b"event: message_stop",
        lambda reply: reply["content"][0]["text"],
        lambda event: event["delta"]["text"] if event["type"] == "content_block_delta" else "",
    ),
]
