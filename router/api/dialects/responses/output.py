"""The output items of /v1/responses, and the events that build each one in a stream."""

import secrets
from typing import Any

from router.api.dialects.responses.tools import CallTarget, CustomInput
from router.text.conversation import JsonObject
from router.text.tools.json_text import from_json

# An event's name without `response.`, and its fields but for those that say where it belongs.
ItemEvent = tuple[str, JsonObject]


class OutputItem:
    """An item that is being written. Its deltas are events named after `stream`."""

    stream = ""

    def __init__(self, id_prefix: str, kind: str, **fields: Any) -> None:
        self.id = f"{id_prefix}_{secrets.token_hex(12)}"
        self.fields: JsonObject = {"id": self.id, "type": kind, "status": "in_progress", **fields}
        self.delta_fields: JsonObject = {}  # Each delta event has these beside its text.

    def opening(self) -> list[ItemEvent]:
        return []

    def delta(self, text: str) -> str:
        """Return what the client is shown of the model's new text."""
        return text

    def last_delta(self) -> str:
        return ""

    def close(self, text: str) -> list[ItemEvent]:
        """Fill in `fields` from all the deltas, and return the events that say so."""
        raise NotImplementedError


class TextItem(OutputItem):
    """A message or reasoning. Either has one part, which holds its text."""

    _part: JsonObject

    def opening(self) -> list[ItemEvent]:
        return [("content_part.added", {"content_index": 0, "part": self._part})]

    def close(self, text: str) -> list[ItemEvent]:
        part = self._part | {"text": text}
        self.fields["content"] = [part]
        return [
            (f"{self.stream}.done", self.delta_fields | {"text": text}),
            ("content_part.done", {"content_index": 0, "part": part}),
        ]


class MessageItem(TextItem):
    """Text for the user."""

    stream = "output_text"

    def __init__(self) -> None:
        super().__init__("msg", "message", role="assistant", content=[])
        self.delta_fields = {"content_index": 0, "logprobs": []}
        self._part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}


class ReasoningItem(TextItem):
    """The reasoning in full. There is no summary."""

    stream = "reasoning_text"

    def __init__(self) -> None:
        super().__init__("rs", "reasoning", summary=[], content=[])
        self.delta_fields = {"content_index": 0}
        self._part = {"type": "reasoning_text", "text": ""}


class FunctionCallItem(OutputItem):
    """A call with JSON arguments."""

    stream = "function_call_arguments"

    def __init__(self, target: CallTarget) -> None:
        super().__init__("fc", target.type, **_callee(target), arguments="")

    def close(self, text: str) -> list[ItemEvent]:
        self.fields["arguments"] = text
        return [(f"{self.stream}.done", {"name": self.fields["name"], "arguments": text})]


class CustomCallItem(OutputItem):
    """A call whose input is free text."""

    stream = "custom_tool_call_input"

    def __init__(self, target: CallTarget) -> None:
        super().__init__("ctc", target.type, **_callee(target), input="")
        self._input = CustomInput()

    def delta(self, text: str) -> str:
        return self._input.feed(text)

    def last_delta(self) -> str:
        return self._input.rest()

    def close(self, text: str) -> list[ItemEvent]:
        self.fields["input"] = text
        return [(f"{self.stream}.done", {"input": text})]


class ToolSearchItem(OutputItem):
    """A call of the client's search for further tools. The API has no deltas for it."""

    def __init__(self, target: CallTarget) -> None:
        call_id = _callee(target)["call_id"]
        super().__init__("tsc", target.type, call_id=call_id, execution="client", arguments={})
        self._arguments: list[str] = []

    def delta(self, text: str) -> str:
        self._arguments.append(text)
        return ""

    def close(self, text: str) -> list[ItemEvent]:
        if isinstance(arguments := from_json("".join(self._arguments)), dict):
            self.fields["arguments"] = arguments
        return []


def call_item(target: CallTarget) -> OutputItem:
    if target.type == "function_call":
        return FunctionCallItem(target)
    return CustomCallItem(target) if target.type == "custom_tool_call" else ToolSearchItem(target)


def _callee(target: CallTarget) -> JsonObject:
    fields = {"call_id": f"call_{secrets.token_hex(12)}", "name": target.name}
    return fields | {"namespace": target.namespace} if target.namespace else fields
