"""Copies one JSON value as it is written, and mends the slips that have only one reading."""

import json
import re
from typing import Any

import msgspec

from router.text.conversation import MAX_ARGUMENT_NESTING
from router.text.tools.scanner import END, Markers, Parse, Scanner, Sink

INVALID: Any = object()

_CLOSERS = {"{": "}", "[": "]"}
_WORD = re.compile(r"[-+.\w]{0,400}")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null"}
_CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
_ESCAPES = [f"\\{letter}" for letter in '"\\/bfnrtu']
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]{0,4}")
_CONTROLS = [chr(code) for code in range(0x20)]

to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def from_json(text: str) -> Any:
    """Return the value, or INVALID."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return INVALID


def escaped(text: str) -> str:
    return to_json(text)[1:-1]


class JsonReader:
    """Reads JSON that stands in other markup. A string that meets `markup` was never closed."""

    def __init__(self, *markup: str) -> None:
        self._markup = {*markup, END}
        self._in_string = Markers('"', "\\", *_ESCAPES, *_CONTROLS, *self._markup)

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
            elif (yield from (self._string if first == '"' else _word)(scanner, sink)):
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
        if (yield from scanner.peek()) != '"' or not (yield from self._string(scanner, sink)):
            return False
        if (yield from scanner.skip_spaces()) != ":":
            return False
        sink(scanner.take(1) + " ")
        return True

    def _string(self, scanner: Scanner, sink: Sink) -> Parse[bool]:
        sink(scanner.take(1))
        while (marker := (yield from scanner.until(self._in_string, sink))) not in self._markup:
            scanner.take(len(marker))
            if marker == "\\u":
                is_escape = len((yield from scanner.peek_run(_HEX_DIGITS))) == 4
            else:
                is_escape = len(marker) == 2
            # A raw line break, or a backslash that escapes nothing, stands for itself.
            sink(marker if is_escape or marker == '"' else escaped(marker))
            if marker == '"':
                return True
        return False


def _word(scanner: Scanner, sink: Sink) -> Parse[bool]:
    word = yield from scanner.peek_run(_WORD)
    if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
        return False
    sink(_CONSTANTS.get(word, word))
    scanner.take(len(word))
    return True
