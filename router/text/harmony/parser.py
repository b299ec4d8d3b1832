"""Turns the messages of an answer in Harmony into events."""

import re
from codecs import utf_8_decode
from collections.abc import Sequence

from router.text import harmony
from router.text.events import CallArguments, CallStart, Event, Reasoning, Text
from router.text.output import OutputFormat, OutputParser
from router.text.tokenizer import TokenPieces
from router.text.tools.json_calls import QUOTES
from router.text.tools.json_text import JsonReader
from router.text.tools.scanner import END, Markers, Parse, Scanner

# Only the token itself has all of such a text as its piece. So a body may spell one, as text.
_CONTROLS = {token.encode(): token for token in harmony.TOKENS}
# Models garble headers, so each part is sought wherever it stands.
_CHANNEL = re.compile(r"<\|channel\|>\W{0,8}(analysis|commentary|final)")
_RECIPIENT = re.compile(r"(?:(?:to=)?functions\.|to=(?!(?:assistant|user|all)\b))([\w.:-]{1,128})")
_HEADER_PARTS = re.compile(
    r"(?:\s|<\|start\|>(?:assistant)?|<\|channel\|>(?:analysis|commentary|final)?"
    r"|<\|constrain\|>(?:json)?|to=[\w.:-]+)*"
)
_JSON, _ONLY_END = JsonReader(quotes=QUOTES), Markers(END)


class HarmonyParser(OutputParser):
    """Reads a header up to `<|message|>`, and streams the body as what the header says it is."""

    def __init__(
        self,
        output: OutputFormat,
        pieces: TokenPieces,
        stops: list[str],
        keep_stop: bool = False,
        min_tokens: int = 0,
    ) -> None:
        super().__init__(output, pieces, stops, keep_stop, min_tokens)
        self._output = output
        self._header: list[str] | None = []  # This is None while a body is read.
        self._lead: str | None = ""  # This is the answer's text, until a header has surely begun.
        self._kind: type[Reasoning | Text | CallArguments] | None = None  # None drops the body.
        self._separator = ""  # This parts a body from an earlier one of its kind.
        self._written: set[type] = set()
        self._counted = 0  # So many tokens belong to the messages that have ended.
        self._scanner = Scanner()
        self._arguments = self._read_arguments()
        if output.open_header is not None:
            self._open(output.open_header)

    def feed(self, token_ids: Sequence[int]) -> list[Event]:
        for token_id in token_ids:
            if self.matched:
                break
            piece = self._pieces[token_id]
            control = _CONTROLS.get(piece)
            if control in (harmony.START, harmony.CHANNEL) and self._header is None:
                self._close(cut_off=False)  # The model has left out <|end|>.
            self.tokens += 1
            if control:
                self._control(control)
            else:
                data = self._bytes + piece
                text, used = utf_8_decode(data, "replace", False)
                self._bytes = data[used:]
                self._read(text)
        return self._take_events()

    def finish(self, cut_off: bool) -> list[Event]:
        self._close(cut_off)
        return self._take_events()

    def _control(self, token: str) -> None:
        self._lead = None
        if token in harmony.ENDINGS:
            self._close(cut_off=False)
        elif self._header is not None and token == harmony.MESSAGE:
            self._open("".join(self._header))
        elif self._header is not None:
            self._header.append(token)

    def _read(self, text: str) -> None:
        if self._header is not None:
            self._header.append(text)
            if self._lead is None:
                return
            self._lead = (self._lead + text).lstrip()
            if "to=".startswith(self._lead[:3]):
                self._lead = self._lead[:3]
                return
            text = "".join(self._header)  # The model answers without any header.
            self._open("")
        if self._kind is Reasoning:
            self._count_reasoning()
            self._write(text)
        else:
            self._answer(text)

    def _open(self, header: str) -> None:
        self._header = self._lead = None
        channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
        self._kind = Reasoning if channel and channel[1] == "analysis" else Text
        self._separator = "\n" if self._kind in self._written else ""
        if recipient and self._output.tools:
            is_wanted = self._output.parallel_tool_calls or not self.called
            self._kind = CallArguments if is_wanted else None
            if is_wanted:
                self._events.append(CallStart(recipient[1]))
                self.called, self._scanner = False, Scanner()
                self._arguments = self._read_arguments()

    def _close(self, cut_off: bool) -> None:
        """End the message. If it had no `<|message|>`, its body is what is no part of a header."""
        if self._header is not None and not cut_off:
            text = "".join(self._header)
            header = _HEADER_PARTS.match(text)
            assert header
            self._open(header[0])
            self._read(text[header.end() :])
        if self._header is None and not self.matched:
            self._read(self._bytes.decode(errors="replace"))
            if self._stops:
                self._write(self._stops.held)
                self._stops.held = ""
            if self._kind is CallArguments and not (cut_off or self.matched):
                self._write(END)
                self.called = True
        self._header, self._bytes, self._counted = [], b"", self.tokens

    def _count_reasoning(self) -> None:
        self.reasoning_tokens += self.tokens - self._counted
        self._counted = self.tokens

    def _write(self, text: str) -> None:
        kind = self._kind
        if kind is CallArguments:
            self._scanner.feed(text)
            next(self._arguments, None)
        elif kind and text:
            self._events.append(kind(self._separator + text))
            self._written.add(kind)
            self._separator = ""

    def _read_arguments(self) -> Parse[None]:
        """Copy and mend a JSON object. Anything else is passed on, as broken arguments."""
        scanner, events = self._scanner, self._events
        first = yield from scanner.skip_spaces()
        if first == END:
            events.append(CallArguments("{}"))
        elif first != "{" or not (
            yield from _JSON.copy(scanner, lambda text: events.append(CallArguments(text)))
        ):
            yield from scanner.until(_ONLY_END, lambda t: events.append(CallArguments(t, True)))
