"""Requests for benchmarks/router.py in each dialect, and what the model writes in answer."""

import json
from typing import Any, Literal, NamedTuple

from protocol.cluster import ToolCallFormat
from router.text.tools.tags import DSML

Kind = Literal["text", "reasoning", "arguments"]
# Code has the characters at which a parser must stop and look.
CODE = 'Check `depth` first:\nif (depth < draft[i]) { log("too shallow: 浅い"); return; }\n'
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}


class Output(NamedTuple):
    """An answer that is `opening`, and then `text` over and over."""

    name: str
    kind: Kind
    parser: ToolCallFormat
    opening: str
    text: str = CODE


class Dialect(NamedTuple):
    """How to ask one API for a stream, and how to tell that it was the right one."""

    path: str
    messages_field: str
    limit_field: str
    tool: dict[str, Any]
    deltas: dict[Kind, bytes]  # Each delta of that kind holds these bytes.
    end: bytes

    def body(self, content: str, max_tokens: int) -> dict[str, Any]:
        return {
            self.messages_field: [{"role": "user", "content": content}],
            self.limit_field: max_tokens,
            "tools": [self.tool],
            "stream": True,
        }


OUTPUTS = [
    Output("text", "text", "deepseek_v4", ""),
    Output("reasoning", "reasoning", "deepseek_v4", "<think>"),
    Output(
        "a call in DSML",
        "arguments",
        "deepseek_v4",
        f'<{DSML}tool_calls>\n<{DSML}invoke name="save">\n'
        f'<{DSML}parameter name="text" string="true">',
    ),
    Output(
        "a call in JSON",
        "arguments",
        "hermes",
        '<tool_call>\n{"name": "save", "arguments": {"text": "',
        json.dumps(CODE, ensure_ascii=False)[1:-1],
    ),
]
DIALECTS = [
    Dialect(
        "/v1/chat/completions",
        "messages",
        "max_tokens",
        {"type": "function", "function": {"name": "save", "parameters": SCHEMA}},
        {"text": b'"content"', "reasoning": b'"reasoning_content"', "arguments": b'"arguments"'},
        b"data: [DONE]",
    ),
    Dialect(
        "/v1/responses",
        "input",
        "max_output_tokens",
        {"type": "function", "name": "save", "parameters": SCHEMA},
        {
            "text": b'output_text.delta"',
            "reasoning": b'reasoning_text.delta"',
            "arguments": b'arguments.delta"',
        },
        b"event: response.incomplete",
    ),
    Dialect(
        "/v1/messages",
        "messages",
        "max_tokens",
        {"name": "save", "input_schema": SCHEMA},
        {"text": b"text_delta", "reasoning": b"thinking_delta", "arguments": b"input_json_delta"},
        b"event: message_stop",
    ),
]
