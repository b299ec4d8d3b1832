"""Splits an answer into reasoning, content and tool calls, however its text is cut up."""

from collections.abc import Collection

from router.text.detokenizer import unfinished_marker
from router.text.tool_formats import ToolCall, ToolFormat

THINK, END_THINK = "<think>", "</think>"


class ReasoningParser:
    """Splits the reasoning off the start of an answer. With `inside`, the prompt has opened it."""

    def __init__(self, inside: bool) -> None:
        self._state = "reasoning" if inside else "start"
        self._held = ""

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """Return new reasoning and new content."""
        text, self._held = self._held + text, ""
        reasoning = ""
        if self._state == "start":
            opening = text.lstrip()
            if opening.startswith(THINK):
                self._state, text = "reasoning", opening[len(THINK) :]
            elif THINK.startswith(opening) and not final:
                self._held, text = text, ""
            else:
                self._state = "content"
        if self._state == "reasoning":
            reasoning, ended, text = text.partition(END_THINK)
            if ended:
                self._state = "gap"
            elif not final:
                safe = unfinished_marker(reasoning, END_THINK)
                reasoning, self._held = reasoning[:safe], reasoning[safe:]
        if self._state == "gap" and (text := text.lstrip()):
            self._state = "content"
        return reasoning, text


class ToolParser:
    """Extracts whole tool calls. What is not a well-formed call of a known tool stays content."""

    def __init__(self, tool_format: ToolFormat, names: Collection[str]) -> None:
        self._format = tool_format
        self._names = names
        self._held = ""  # This includes the white space before a call, which a valid call drops.
        self._searched = 0  # No closer that starts before this offset ends a valid call.
        self._content_began = False
        self._after_call = False

    def feed(self, text: str, final: bool) -> tuple[str, list[ToolCall]]:
        """Return new content and new calls."""
        self._held += text
        if self._format.closer is None:
            return self._whole_answer(final)
        content, calls = "", []
        while True:
            content += self._text_before_call()
            if not (found := self._closed_call(self._format.closer)):
                break
            calls += found
        if final:
            # Some models end their turn in place of writing the closer.
            if found := self._read(self._held):
                calls += found
            elif self._held.strip() or not self._after_call:
                content += self._held
        return content, calls

    def _whole_answer(self, final: bool) -> tuple[str, list[ToolCall]]:
        if not self._content_began:
            opening = self._held.lstrip()
            if final and (calls := self._read(opening)):
                return "", calls
            if not final and any(o.startswith(opening[: len(o)]) for o in self._format.openers):
                return "", []
        self._content_began = True
        content, self._held = self._held, ""
        return content, []

    def _text_before_call(self) -> str:
        (opener,) = self._format.openers
        start = self._held.find(opener)
        if start < 0:
            start = unfinished_marker(self._held, opener)
        content = self._held[:start].rstrip()
        if content:
            self._held, self._searched, self._after_call = self._held[len(content) :], 0, False
        return content

    def _closed_call(self, closer: str) -> list[ToolCall]:
        # An argument may quote the closer, so each one is tried in turn.
        while (end := self._held.find(closer, self._searched)) >= 0:
            self._searched = end + len(closer)
            if calls := self._read(self._held[:end]):
                self._held, self._searched, self._after_call = self._held[self._searched :], 0, True
                return calls
        self._searched = max(self._searched, len(self._held) - len(closer))
        return []

    def _read(self, block: str) -> list[ToolCall]:
        block = block.lstrip()
        try:
            calls = self._format.read(block) if block.startswith(self._format.openers) else []
        except (ValueError, RecursionError):
            return []
        return calls if all(call.name in self._names for call in calls) else []
