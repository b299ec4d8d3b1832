"""Turns one choice's tokens into events: reasoning, text and tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from router.text.conversation import JsonObject
from router.text.detokenizer import Detokenizer
from router.text.events import CallArguments, CallStart, Event, Reasoning, Text
from router.text.parsers import END_THINK, THINK, ReasoningParser, ToolParser
from router.text.tokenizer import TokenPieces
from router.text.tool_formats import ToolFormat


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

    @property
    def markers(self) -> tuple[str, ...]:
        found = (THINK, END_THINK) if self.reasoning else ()
        if self.tool_format is None:
            return found
        return (*found, *self.tool_format.openers, self.tool_format.closer or "")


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
        self.reasoning_tokens = 0
        self.called = False  # The answer has calls, and the last one is whole.
        self._parallel = output.parallel_tool_calls
        self._detokenizer = Detokenizer(pieces, stops, keep_stop, min_tokens)
        self._reasoning = ReasoningParser(output.inside_reasoning) if output.reasoning else None
        self._tools = ToolParser(output.tool_format, output.tools) if output.tool_format else None

    @property
    def tokens(self) -> int:
        return self._detokenizer.tokens

    @property
    def matched(self) -> str | None:
        """The stop string that ended the answer."""
        return self._detokenizer.matched

    def feed(self, token_ids: Sequence[int]) -> list[Event]:
        """Tokens after a stop string are ignored."""
        return self._parse(self._detokenizer.feed(token_ids), False)

    def finish(self, cut_off: bool) -> list[Event]:
        """Release what was held back. With `cut_off`, the model did not end its answer itself."""
        return self._parse(self._detokenizer.flush(), True)

    def _parse(self, text: str, final: bool) -> list[Event]:
        events: list[Event] = []
        if self._reasoning:
            reasoning, text = self._reasoning.feed(text, final)
            if reasoning:
                events.append(Reasoning(reasoning))
        text, calls = self._tools.feed(text, final) if self._tools else (text, [])
        if text:
            events.append(Text(text))
        for name, arguments in calls:
            if self._parallel or not self.called:
                events += CallStart(name), CallArguments(arguments)
            self.called = True
        return events
