"""Copies one JSON value as it is written, and mends the slips that have only one reading."""

import json
import re
from typing import Any

import msgspec

from router.text.conversation import MAX_ARGUMENT_NESTING
from router.text.large_json import dumps
from router.text.tools.scanner import END, Markers, Parse, Scanner, Sink

INVALID: Any = object()

_CLOSERS = {"{": "}", "[": "]"}
_WORD = re.compile(r"[-+.\w]{0,400}")
_PYTHONS_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_ESCAPES = [f"\\{letter}" for letter in '"\\/bfnrt']
_CODES = re.compile(r"[0-9a-fA-F\\u]{0,10}")
_CODE = re.compile(
    r"d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?P<lone>d[89a-f][0-9a-f]{2})|[0-9a-f]{4}", re.I
)
_CONTROLS = [chr(code) for code in range(0x20)]

_quoted = json.JSONEncoder(ensure_ascii=False).encode


def to_json(value: Any) -> str:
    return dumps(value, ensure_ascii=False, allow_nan=False)


def from_json(text: str) -> Any:
    """Return the value, or INVALID."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return INVALID


def escaped(text: str) -> str:
    return _quoted(text)[1:-1]


class JsonReader:
    """Reads JSON that stands in other markup. A string that meets `markup` was never closed."""

    def __init__(self, *markup: str, quotes: str = '"') -> None:
        self._markup = {*markup, END}
        stops = '"', "\\", "\\u", *_ESCAPES, *_CONTROLS, *self._markup
        self._in_string = {quote: Markers(quote, f"\\{quote}", *stops) for quote in quotes}

    def decode(self, scanner: Scanner) -> Parse[Any]:
        """Return the next value, or INVALID."""
        parts: list[str] = []
        valid = yield from self.copy(scanner, parts.append)
        return from_json("".join(parts)) if valid else INVALID

    def copy(self, scanner: Scanner, sink: Sink) -> Parse[bool]:
        """Return whether the value was valid. If not, the scanner stands at the fault."""
        closers: list[str] = []
        while True:
            first = yield from scanner.skip_spaces()
            comma = ""
            if first in _CLOSERS and len(closers) < MAX_ARGUMENT_NESTING:
                sink(scanner.take(1))
                closers.append(_CLOSERS[first])
            elif (yield from (self._string if first in self._in_string else _word)(scanner, sink)):
                comma = ", "
            else:
                return False
            while closers:
                following = yield from scanner.skip_spaces()
                if comma and following == ",":
                    scanner.take(1)
                    if (following := (yield from scanner.skip_spaces())) != closers[-1]:
                        sink(comma)
                        break
                if following == closers[-1]:
                    scanner.take(1)
                    sink(closers.pop())
                    comma = ", "
                elif comma:
                    return False
                else:
                    break
            if not closers:
                return True
            if closers[-1] == "}" and not (yield from self._key(scanner, sink)):
                return False

    def _key(self, scanner: Scanner, sink: Sink) -> Parse[bool]:
        if (yield from scanner.peek()) not in self._in_string:
            return False
        if (
            not (yield from self._string(scanner, sink))
            or (yield from scanner.skip_spaces()) != ":"
        ):
            return False
        sink(scanner.take(1) + " ")
        return True

    def _string(self, scanner: Scanner, sink: Sink) -> Parse[bool]:
        quote = scanner.take(1)
        stops = self._in_string[quote]
        sink('"')
        while (marker := (yield from scanner.until(stops, sink))) not in self._markup:
            scanner.take(len(marker))
            if marker == quote:
                sink('"')
                return True
            if marker == "\\u":
                sink((yield from _unicode_escape(scanner)))
            else:  # A raw line break, or a backslash that escapes nothing, stands for itself.
                sink(marker if marker in _ESCAPES else escaped(marker[-1]))
        return False


def _unicode_escape(scanner: Scanner) -> Parse[str]:
    """Return the whole of an escape whose backslash and `u` have been taken."""
    if not (code := _CODE.match((yield from scanner.peek_run(_CODES)))):
        return escaped("\\u")
    scanner.take(code.end())
    # Half a surrogate pair is no character, and strict parsers refuse it.
    return "\\ufffd" if code["lone"] else f"\\u{code[0]}"


def _word(scanner: Scanner, sink: Sink) -> Parse[bool]:
    word = yield from scanner.peek_run(_WORD)
    if from_json(spelt := _PYTHONS_CONSTANTS.get(word, word)) is INVALID:
        return False
    sink(spelt)
    scanner.take(len(word))
    return True
