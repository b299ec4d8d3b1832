"""Splits text into prose and tool calls, in any format."""

from router.text.conversation import JsonObject
from router.text.events import Event, Reasoning, Text
from router.text.tools.formats import ToolFormat
from router.text.tools.markdown import CodeTracker
from router.text.tools.scanner import END, Markers, Parse, Scanner
from router.text.tools.writer import CallWriter

_ONLY_END = Markers(END)


class ToolParser:
    """Appends to `events` as text is fed. What turns out to be no call is kept, as prose.

    A call in reasoning or in code is a draft or an example, unless the model ends its turn with it.
    """

    def __init__(
        self,
        events: list[Event],
        tool_format: ToolFormat,
        tools: dict[str, JsonObject],
        parallel: bool = True,
        prose: type[Text | Reasoning] = Text,
        constrained: bool = False,
    ) -> None:
        """If the answer is `constrained`, it is either calls or prose, never both."""
        self.scanner = Scanner()
        self._events = events
        self._format = tool_format
        self._prose = prose
        self._calls = CallWriter(events, tools, parallel)
        self._calls.known_only = constrained
        self._in_prose = _ONLY_END if constrained else tool_format.in_prose
        self._code = CodeTracker()
        self._spaces: list[str] = []  # These are dropped if a call comes next.
        self._calls_before_prose = 0  # So many calls had been sent when prose was last seen.
        self._cut_off = False
        self._parsing = self._parse()

    @property
    def called(self) -> bool:
        return bool(self._calls.sent) and self._calls.complete

    def feed(self, text: str) -> None:
        self.scanner.feed(text)
        next(self._parsing, None)

    def finish(self, cut_off: bool) -> None:
        self._cut_off = cut_off
        if cut_off:
            self._calls.cut_off()
            if self._calls.streaming:  # Closing its arguments would pass half a call off as whole.
                return
        self.feed(END)
        if self._spaces and self._calls.sent == self._calls_before_prose:
            self._events.append(self._prose("".join(self._spaces)))

    def _parse(self) -> Parse[None]:
        scanner, calls = self.scanner, self._calls
        opener = yield from self._opener_here(self._format.at_start)
        while opener != END:
            if not calls.holding:
                self._keep_as_prose()
                if not opener:
                    opener = yield from scanner.until(self._in_prose, self._write_prose)
                    continue
                calls.quoted = self._prose is Reasoning or self._code.inside()
            calls.follows_call = yield from self._format.reader.read(scanner, calls)
            if not calls.follows_call:
                broken, opener = calls.broken, ""
                calls.discard()
                if broken:  # It may have been one entry of a list.
                    opener = yield from self._opener_here(self._format.after_call)
                continue
            if not calls.quoted:
                calls.send()
                scanner.forget()
                self._spaces.clear()
            opener = yield from self._opener_here(self._format.after_call)
            calls.streaming = False
            if not opener:
                calls.discard()
                calls.follows_call = False
        if calls.holding and not self._cut_off:
            calls.send()
        else:
            self._keep_as_prose()

    def _opener_here(self, openers: Markers) -> Parse[str]:
        yield from self.scanner.skip_spaces()
        return (yield from self.scanner.peek_marker(openers))

    def _keep_as_prose(self) -> None:
        if text := self.scanner.since(0):
            self._write_prose(text)
        self.scanner.forget()

    def _write_prose(self, text: str) -> None:
        self.scanner.forget()
        self._code.add(text)
        words = text.rstrip()
        if words:
            self._events.append(self._prose("".join(self._spaces) + words))
            self._spaces.clear()
            self._calls_before_prose = self._calls.sent
        if len(words) < len(text):
            self._spaces.append(text[len(words) :])
