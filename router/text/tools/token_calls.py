"""Reads the formats that frame a call's name and JSON with tokens: DeepSeek-V3's and Kimi-K2's."""

import re
from typing import NamedTuple

from router.text.tools.json_calls import FENCE, QUOTES, TOOL_NAME, JsonCalls
from router.text.tools.json_text import JsonReader
from router.text.tools.scanner import END, Markers, Parse, Scanner
from router.text.tools.writer import CallWriter

_HEAD = re.compile(f'[^\n"<>{{}}`{END}]{{0,160}}')
_OPENS_FENCE = Markers(FENCE, f"{FENCE}json")
_AROUND_KIMIS_NAME = re.compile(r"^functions\.|:\d+$")


class CallTokens(NamedTuple):
    """The tokens around a block of calls, around each call, and before its arguments."""

    begin_calls: str
    begin_call: str
    separator: str
    end_call: str
    end_calls: str


# ruff: noqa: RUF001
DEEPSEEK_TOKENS = CallTokens(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
)
KIMI_TOKENS = CallTokens(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)


class TokenCalls(JsonCalls):
    """Reads a name, the separator and the arguments. A block's token or a closer may be missing."""

    def __init__(self, tokens: CallTokens, named_by_id: bool = False) -> None:
        """If calls are `named_by_id`, the model writes `functions.NAME:NUMBER` for a name."""
        super().__init__(tokens.begin_call, tokens.end_call)
        self._named_by_id = named_by_id
        self.openers = tokens.begin_calls, tokens.begin_call
        self._opener = Markers(*self.openers)
        self._separator = Markers(tokens.separator)
        self._ends = Markers(tokens.end_call, tokens.end_calls)
        self._end_of_calls = Markers(tokens.end_calls)
        # A string may quote a token. One that runs into the end of the call was never closed.
        fenced_end = f"\n{FENCE}{tokens.end_call}"
        following = tokens.begin_call, tokens.end_calls, "\n", END
        endings = (tokens.end_call + text for text in following)
        self._json = JsonReader(fenced_end, *endings, tokens.end_calls + END, quotes=QUOTES)
        self._after_fault = Markers(fenced_end, *self.openers, *self._ends.strings, END)
        self._after_unclosed = Markers(*self.openers, END)
        self._trailers = self._fenced_trailers

    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[bool]:
        while (yield from scanner.take_marker(self._opener)):
            yield from scanner.skip_spaces()
        name = yield from self._name(scanner)
        if not TOOL_NAME.fullmatch(name):
            return False
        if (yield from scanner.take_marker(_OPENS_FENCE)):
            yield from scanner.skip_spaces()
        if (yield from scanner.peek()) == "{":
            if not (yield from self._arguments(scanner, calls, name)):
                return (yield from self._broken(scanner, calls, tagged=True))
        elif name in calls.tools and (yield from scanner.peek_marker(self._ends)):
            self._write_whole(calls, name, {})
        else:
            return False
        if (yield from self._take_trailers(scanner, self._trailers)) or calls.streaming:
            return True
        return bool((yield from scanner.peek_past_spaces(self._after_unclosed)))

    def _name(self, scanner: Scanner) -> Parse[str]:
        """Take all that comes before the arguments. The name is empty if no separator follows."""
        name = yield from _head(scanner)
        if not (yield from scanner.take_marker(self._separator)):
            return ""
        yield from scanner.skip_spaces()
        if self._named_by_id:
            return _AROUND_KIMIS_NAME.sub("", name)
        if name == "function":  # V3 and R1 put the call's type where V3.1 puts its name.
            return (yield from _head(scanner)) or name
        return name

    def _take_trailers(self, scanner: Scanner, trailers: Markers) -> Parse[bool]:
        closed = yield from super()._take_trailers(scanner, trailers)
        if not (yield from scanner.peek_past_spaces(self._end_of_calls)):
            return closed
        yield from scanner.skip_spaces()
        yield from scanner.take_marker(self._end_of_calls)
        return True


def _head(scanner: Scanner) -> Parse[str]:
    text = yield from scanner.take_run(_HEAD)
    yield from scanner.skip_spaces()
    return text.strip()
