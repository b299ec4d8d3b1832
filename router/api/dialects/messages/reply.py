"""Writes the reply of /v1/messages."""

import secrets

from msgspec import Raw

from router.api.answer import Answer
from router.api.dialects.blocks import BlockReply, named_event
from router.api.dialects.messages.tool_input import finished_part, voiding_ending
from router.api.pieces import encode
from router.errors import ApiError
from router.text.conversation import JsonObject
from router.text.events import CallArguments, CallStart, Event, Reasoning, Text
from router.text.tools.json_text import INVALID, from_json

# Some clients drop a thinking block that has no signature. Nothing checks this one.
SIGNATURE = "kvferry"
# This gives the type of each block's deltas, and the field that holds their text.
_DELTAS = {
    "text": (b"text_delta", b"text"),
    "thinking": (b"thinking_delta", b"thinking"),
    "tool_use": (b"input_json_delta", b"partial_json"),
}
_DELTA_START = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":'
)


class MessagesReply(BlockReply):
    """A message whose content blocks are thinking, text and tool_use."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self._blocks: list[JsonObject] = []
        self._parts: list[str] = []  # These are the open block's deltas.
        self._broken: list[str] = []  # These come after a fault in its JSON, and are not sent.
        self._delta_start = b""

    def ending(self) -> bytes:
        last = named_event("message_delta", delta=self._stop(), usage=self._usage())
        return last + named_event("message_stop")

    def failure(self, error: ApiError) -> bytes:
        return named_event("error", error=error.anthropic_body(self._answer.trace_id)["error"])

    def _begin(self) -> bytes:
        message = self._message({"stop_reason": None, "stop_sequence": None})
        return named_event("message_start", message=message)

    def _open_block(self, first: Event) -> bytes:
        block: JsonObject = {"type": "text", "text": ""}
        if isinstance(first, Reasoning):
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif isinstance(first, CallStart):
            call_id = f"toolu_{secrets.token_hex(12)}"
            block = {"type": "tool_use", "id": call_id, "name": first.name, "input": {}}
        index = len(self._blocks)
        self._blocks.append(block)
        self._parts, self._broken = [], []
        self._delta_start = _DELTA_START % (index, *_DELTAS[block["type"]])
        return named_event("content_block_start", index=index, content_block=block)

    def _add_to_block(self, event: Reasoning | Text | CallArguments) -> bytes:
        if type(event) is CallArguments and event.broken:
            self._broken.append(event.text)
            return b""
        self._parts.append(event.text)
        return b"%b%b}}\n\n" % (self._delta_start, encode(event.text))

    def _close_block(self, cut_off: bool) -> bytes:
        index, block, text = len(self._blocks) - 1, self._blocks[-1], "".join(self._parts)
        events = b""
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "thinking":
            block |= {"thinking": text, "signature": SIGNATURE}
            delta = {"type": "signature_delta", "signature": SIGNATURE}
            events = named_event("content_block_delta", index=index, delta=delta)
        elif from_json(text) is not INVALID:
            block["input"] = Raw(text)
        elif cut_off:
            block["input"] = finished_part(text)
        else:
            ending = voiding_ending(text, "".join(self._broken))
            block["input"] = from_json(text + ending)
            events = self._add_to_block(CallArguments(ending))
        return events + named_event("content_block_stop", index=index)

    def _snapshot(self) -> JsonObject:
        return self._message(self._stop())

    def _message(self, stop: JsonObject) -> JsonObject:
        return {
            "id": f"msg_{self._answer.trace_id}",
            "type": "message",
            "role": "assistant",
            "model": self._answer.model,
            "content": self._blocks,
            **stop,
            "usage": self._usage(),
        }

    def _stop(self) -> JsonObject:
        choice = self._answer.choices[0]
        reason, sequence = "end_turn", None
        if choice.finish_reason == "length":
            has_all = choice.prompt.sampling.max_tokens == choice.parsed.request.max_tokens
            reason = "max_tokens" if has_all else "model_context_window_exceeded"
        elif choice.ended_in_calls:
            reason = "tool_use"
        elif isinstance(choice.stop_reason, str):
            reason, sequence = "stop_sequence", choice.stop_reason
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> JsonObject:
        """Unlike OpenAI's count, input_tokens leaves the cached tokens out."""
        answer = self._answer
        return {
            "input_tokens": answer.prompt_tokens - answer.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": answer.cached_tokens,
            "output_tokens": answer.completion_tokens,
            "output_tokens_details": {"thinking_tokens": answer.reasoning_tokens},
        }
