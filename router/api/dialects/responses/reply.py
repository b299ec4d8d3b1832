"""Writes the reply of /v1/responses."""

import itertools
import time
from typing import Any

from msgspec import Raw
from msgspec.structs import asdict

from router.api.answer import Answer
from router.api.dialects.blocks import BlockReply, named_event
from router.api.dialects.responses.output import (
    ItemEvent,
    MessageItem,
    OutputItem,
    ReasoningItem,
    call_item,
)
from router.api.dialects.responses.request import ResponsesBody, TextFormat
from router.api.dialects.responses.tools import ToolSet
from router.api.pieces import encode
from router.errors import CONTEXT_EXCEEDED, ApiError, invalid
from router.text.conversation import JsonObject
from router.text.events import CallArguments, CallStart, Event, Reasoning, Text
from router.text.large_json import dumps

# A stream's first and last events are written at once, while every other stream waits.
MAX_REPEATED_BYTES = 4 << 20


class ResponsesReply(BlockReply):
    """A response whose output items are reasoning, messages and calls."""

    def __init__(
        self, answer: Answer, body: ResponsesBody, repeated: JsonObject, tools: ToolSet
    ) -> None:
        super().__init__(answer)
        self._tools = tools
        self._constant = _constant_fields(answer, body) | repeated
        self._numbers = itertools.count()
        self._items: list[OutputItem] = []
        self._deltas: list[str] = []  # These are the open item's.
        self._delta_start = b""

    def ending(self) -> bytes:
        response = self._snapshot()
        return self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> bytes:
        """Clients differ in which event they watch, and in where they look for an error's code."""
        events = b"" if self._answer.choices else self._begin()
        details = error.body()["error"]
        flat = {name: details[name] for name in ("code", "message", "param")}
        events += self._event("error", **flat, error=details)
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        if error.status == 400:
            code = CONTEXT_EXCEEDED if error.code == CONTEXT_EXCEEDED else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return events + self._event("response.failed", response=response)

    def _begin(self) -> bytes:
        response = Raw(encode(self._response("in_progress")))
        created = self._event("response.created", response=response)
        return created + self._event("response.in_progress", response=response)

    def _open_block(self, first: Event) -> bytes:
        if isinstance(first, CallStart):
            item = call_item(self._tools.target(first.name))
        else:
            item = ReasoningItem() if isinstance(first, Reasoning) else MessageItem()
        index = len(self._items)
        self._items.append(item)
        self._deltas = []
        # All of a delta event but its text and number is encoded only once.
        place = {"item_id": item.id, "output_index": index}
        template = named_event(f"response.{item.stream}.delta", **place, **item.delta_fields)
        self._delta_start = template.removesuffix(b"}\n\n")
        added = self._event("response.output_item.added", output_index=index, item=item.fields)
        return added + self._item_events(item.opening())

    def _add_to_block(self, event: Reasoning | Text | CallArguments) -> bytes:
        return self._delta_event(self._items[-1].delta(event.text))

    def _close_block(self, cut_off: bool) -> bytes:
        index, item = len(self._items) - 1, self._items[-1]
        events = self._delta_event(item.last_delta())
        events += self._item_events(item.close("".join(self._deltas)))
        item.fields["status"] = "incomplete" if cut_off else "completed"
        done = self._event("response.output_item.done", output_index=index, item=item.fields)
        return events + done

    def _snapshot(self) -> JsonObject:
        answer = self._answer
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": answer.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": answer.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + answer.completion_tokens,
        }
        if answer.choices[0].finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            return self._response("incomplete") | {"incomplete_details": details, "usage": usage}
        return self._response("completed") | {"completed_at": int(time.time()), "usage": usage}

    def _response(self, status: str) -> JsonObject:
        output = [item.fields for item in self._items]
        unknown = dict.fromkeys(["error", "incomplete_details", "completed_at", "usage"])
        return self._constant | {"status": status, "output": output} | unknown

    def _delta_event(self, text: str) -> bytes:
        if not text:
            return b""
        self._deltas.append(text)
        fields = self._delta_start, encode(text), next(self._numbers)
        return b'%b,"delta":%b,"sequence_number":%d}\n\n' % fields

    def _item_events(self, events: list[ItemEvent]) -> bytes:
        place = {"item_id": self._items[-1].id, "output_index": len(self._items) - 1}
        return b"".join(self._event(f"response.{name}", **place, **rest) for name, rest in events)

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return named_event(name, **fields, sequence_number=next(self._numbers))


def repeated_fields(body: ResponsesBody) -> JsonObject:
    """Encode, once, the large fields that a stream repeats three times."""
    fields = {name: getattr(body, name) for name in ("instructions", "tools", "tool_choice")}
    text_format = (body.text and body.text.format) or TextFormat("text")
    given = {name: value for name, value in asdict(text_format).items() if value is not None}
    fields |= {"metadata": body.metadata, "text": {"format": given}}
    encoded = {
        name: dumps(value, separators=(",", ":"), ensure_ascii=False).encode()
        for name, value in fields.items()
    }
    if sum(map(len, encoded.values())) > MAX_REPEATED_BYTES:
        problem = f"{', '.join(encoded)} together are over {MAX_REPEATED_BYTES} bytes"
        largest = max(encoded, key=lambda name: len(encoded[name]))
        raise invalid(largest, f"is too large for the response to repeat: {problem}")
    return {name: Raw(value) for name, value in encoded.items()}


def _constant_fields(answer: Answer, body: ResponsesBody) -> JsonObject:
    """A response repeats the settings that it was made with."""
    sampling = answer.choices[0].prompt.sampling if answer.choices else body
    return {
        "id": f"resp_{answer.trace_id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": answer.model,
        "max_output_tokens": body.max_output_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": body.reasoning.effort if body.reasoning else None, "summary": None},
        "truncation": "disabled",
        "previous_response_id": None,
        "background": False,
        "store": False,
    }
