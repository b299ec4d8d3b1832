"""Turns one choice's tokens into events: reasoning, text and tool calls."""

from codecs import utf_8_decode
from collections.abc import Sequence
from dataclasses import dataclass, field

from router.text import harmony
from router.text.conversation import JsonObject
from router.text.events import Event, Reasoning, Text
from router.text.reasoning import END_THINK, THINK, ReasoningParser
from router.text.stop_strings import StopStrings
from router.text.tokenizer import TokenPieces
from router.text.tools.formats import ToolFormat
from router.text.tools.parser import ToolParser


@dataclass
class OutputFormat:
    """What to parse out of an answer's text, and the grammar that the answer must follow."""

    reasoning: bool = False
    inside_reasoning: bool = False  # The prompt has already opened the reasoning.
    tool_format: ToolFormat | None = None
    tools: dict[str, JsonObject] = field(default_factory=dict)  # These are schemas, by name.
    parallel_tool_calls: bool = True
    grammar: str | None = None
    grammar_field: str | None = None  # An error in the grammar names this field of the request.
    is_harmony: bool = False  # If so, `HarmonyParser` finds both the reasoning and the calls.
    open_header: str | None = None  # The prompt ends inside a Harmony message with this header.

    @property
    def markers(self) -> tuple[str, ...]:
        if self.is_harmony:
            return harmony.TOKENS
        found = (THINK, END_THINK) if self.reasoning else ()
        return found + (self.tool_format.tokens if self.tool_format else ())


class OutputParser:
    """Parses one choice. Its events, once joined, do not depend on how the tokens were batched."""

    def __init__(
        self,
        output: OutputFormat,
        pieces: TokenPieces,
        stops: list[str],
        keep_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        self.tokens = 0
        self.reasoning_tokens = 0  # These include the tags around the reasoning.
        self.matched: str | None = None  # This stop string ended the answer.
        self.called = False  # The answer has calls, and the last one was not cut off.
        self._pieces = pieces
        self._min_tokens = min_tokens
        self._bytes = b""  # These begin a character that is not finished.
        self._events: list[Event] = []
        self._stops = StopStrings(stops, keep_stop) if stops else None
        self._stops_after_reasoning = END_THINK in stops
        self._reasoning = ReasoningParser(output.inside_reasoning) if output.reasoning else None
        self._calls = self._calls_in_reasoning = None
        if output.tool_format:
            shared = self._events, output.tool_format, output.tools, output.parallel_tool_calls
            self._calls = ToolParser(*shared, Text, constrained=output.grammar is not None)
            if output.reasoning:
                self._calls_in_reasoning = ToolParser(*shared, Reasoning)

    def feed(self, token_ids: Sequence[int]) -> list[Event]:
        """Tokens after a stop string are ignored."""
        for token_id in token_ids:
            if self.matched:
                break
            self.tokens += 1
            data = self._bytes + self._pieces[token_id]
            text, used = utf_8_decode(data, "replace", False)
            self._bytes = data[used:]
            if self._reasoning:
                text = self._split_reasoning(self._reasoning, text, False)
            if text:
                self._answer(text)
        return self._take_events()

    def finish(self, cut_off: bool) -> list[Event]:
        """Release what was held back. With `cut_off`, the model did not end its answer itself."""
        if not self.matched:
            text = self._bytes.decode(errors="replace")
            if self._reasoning:
                text = self._split_reasoning(self._reasoning, text, True)
            if text:
                self._answer(text)
            if self._stops and self._stops.held:
                self._write(self._stops.held)
        for calls in self._calls_in_reasoning, self._calls:
            if calls:
                calls.finish(cut_off or self.matched is not None)
                self.called |= calls.called
        reasoning = self._reasoning
        if reasoning and reasoning.opened and not reasoning.closed and not self.called:
            self.reasoning_tokens = self.tokens
        return self._take_events()

    def _split_reasoning(self, parser: ReasoningParser, text: str, final: bool) -> str:
        """Turn the reasoning into events, and return the text that belongs to the answer."""
        was_closed, events = parser.closed, len(self._events)
        reasoning, text = parser.feed(text, final)
        if reasoning and self._calls_in_reasoning:
            self._calls_in_reasoning.feed(reasoning)
        elif reasoning:
            self._events.append(Reasoning(reasoning))
        just_closed = parser.opened and parser.closed and not was_closed
        if just_closed or len(self._events) > events:
            self.reasoning_tokens = self.tokens
        if just_closed:
            if self._calls_in_reasoning:  # Any call that it holds was only a draft.
                self._calls_in_reasoning.finish(cut_off=True)
                self._calls_in_reasoning = None
            if self._stops_after_reasoning and self.tokens > self._min_tokens:
                self.matched = END_THINK
                return ""
        if parser.done:
            self._reasoning = None
        return text

    def _answer(self, text: str) -> None:
        if self._stops:
            text = self._stops.feed(text, self.tokens > self._min_tokens)
            self.matched = self._stops.matched
        if text:
            self._write(text)

    def _write(self, text: str) -> None:
        if self._calls:
            self._calls.feed(text)
        else:
            self._events.append(Text(text))

    def _take_events(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events
