"""Reads the formats in which each argument is an element, and writes the arguments as JSON."""

import math
from collections.abc import Callable
from typing import Any

from router.text.tools.json_calls import HELD_CHARACTERS, TOOL_NAME, JsonCalls
from router.text.tools.json_text import escaped, to_json
from router.text.tools.scanner import END, Parse, Scanner, Sink
from router.text.tools.tags import Tag, TagSyntax
from router.text.tools.values import Parameters, typed
from router.text.tools.writer import CallWriter

_CONTAINERS = {"{": "object", "[": "array"}


class XmlCalls:
    """Reads a call, though any one of its tags may be missing."""

    def __init__(self, syntax: TagSyntax, json_calls: JsonCalls | None = None) -> None:
        self._syntax = syntax
        self._json_calls = json_calls  # This reads a block that holds JSON in place of elements.

    def read(self, scanner: Scanner, calls: CallWriter) -> Parse[bool]:
        syntax, mark, in_block = self._syntax, scanner.mark(), calls.follows_call
        tag = yield from syntax.take(scanner)
        while tag and tag.opens("block"):
            if (yield from scanner.skip_spaces()) in ("{", "`") and self._json_calls:
                scanner.rewind(mark)
                return (yield from self._json_calls.read(scanner, calls))
            mark, in_block = scanner.mark(), True
            tag = yield from syntax.take(scanner)
        if not (tag and tag.opens("call") and TOOL_NAME.fullmatch(tag.name)):
            return False
        # Outside a block, only its closing tag tells a call from a sentence about one.
        trusted = (in_block or not syntax.has_blocks) and not calls.quoted
        calls.start(tag.name, 0 if trusted else math.inf)
        call = _Call(scanner, syntax, calls, Parameters(calls.tools.get(tag.name, {})))
        if not tag.empty and not (yield from call.read_body()) and not calls.streaming:
            following = yield from syntax.peek(scanner)
            if not ((trusted or call.members) and following and following.opens("call")):
                return False
        calls.write("}" if call.members else "{}")
        calls.complete = True
        while (following := (yield from syntax.peek(scanner))) and following.closing:
            yield from scanner.skip_spaces()
            yield from syntax.take(scanner)
        return True


class _Call:
    """The body of one call, while it is read."""

    def __init__(
        self, scanner: Scanner, syntax: TagSyntax, calls: CallWriter, parameters: Parameters
    ) -> None:
        self.members = 0
        self._scanner = scanner
        self._syntax = syntax
        self._calls = calls
        self._parameters = parameters
        self._reserved = False  # The present value began with a reserved tag.

    def read_body(self) -> Parse[bool]:
        """Return whether a closing tag comes after the parameters."""
        scanner, syntax = self._scanner, self._syntax
        if (yield from scanner.skip_spaces()) == "{":  # The model wrote JSON in their place.
            if not isinstance(arguments := (yield from syntax.json.decode(scanner)), dict):
                return False
            for name, value in arguments.items():
                self._write_member(name, value)
        while True:
            mark = scanner.mark()
            yield from scanner.skip_spaces()
            if self._calls.streaming:  # Stray text must not cost a call its other parameters.
                yield from scanner.until(syntax.in_text)
            tag = yield from syntax.take(scanner)
            if not tag or tag.opens("call") or tag.opens("block"):
                scanner.rewind(mark)
                return False
            if tag.closes("call") or tag.closes("block"):
                return True
            if tag.opens("parameter") and tag.name:
                yield from self._parameter(tag)

    def _parameter(self, tag: Tag) -> Parse[None]:
        scanner, types = self._scanner, self._parameters.types(tag.name)
        self._reserved = tag.reserved
        if tag.empty:
            self._write_member(tag.name, typed("", types, tag.string))
            return
        if self._syntax.padded and (yield from scanner.peek()) == "\n":
            scanner.take(1)
        parts: list[str] = []
        if self._parameters.is_wrapper(tag.name):
            yield from self._text(parts.append)
            self._write_member(tag.name, typed("".join(parts), set(), tag.string))
            return
        self._write_key(tag.name)
        may_be_string = not types or "string" in types
        if may_be_string and (tag.string or (tag.string is None and types == {"string"})):
            yield from self._string(0, types, True)
            return
        mark = scanner.mark()
        first = yield from scanner.skip_spaces()
        scanner.rewind(mark)
        if first in _CONTAINERS and (not types or _CONTAINERS[first] in types):
            yield from self._container(types, tag.string)
        else:
            is_bare = may_be_string and not (first == '"' and tag.string is False)
            yield from self._string(HELD_CHARACTERS if is_bare else math.inf, types, tag.string)

    def _string(self, patience: float, types: set[str], marked: bool | None) -> Parse[None]:
        """Stream the value as a string once it is too long to be anything else."""
        write = self._calls.write
        value = _Delayed(lambda text: write(escaped(text)), patience, lambda: write('"'))
        yield from self._text(value.add)
        write('"' if value.flowing else to_json(typed(value.held(), types, marked)))

    def _container(self, types: set[str], marked: bool | None) -> Parse[None]:
        """Stream an array or an object, once its beginning has proved to be JSON."""
        write, mark = self._calls.write, self._scanner.mark()
        value = _Delayed(write, HELD_CHARACTERS, lambda: None)
        valid = yield from self._syntax.json.copy(self._scanner, value.add)
        parts = [] if value.flowing else [self._scanner.since(mark)]
        rest: list[str] = []
        yield from self._text(rest.append)
        extra = "".join(rest).strip()
        if value.flowing:
            if extra or not valid:
                self._calls.mark_broken()
            write(extra)
        elif valid and not extra:
            write(value.held())
        else:
            text = "".join(parts + rest)
            write(to_json(typed(text if rest else text.removesuffix("\n"), types, marked)))

    def _text(self, sink: Sink) -> Parse[None]:
        """Hand over a value's text, and stop before the tag that ends it."""
        scanner, syntax = self._scanner, self._syntax
        while (marker := (yield from scanner.until(syntax.in_value, sink))).lstrip() != END:
            start = scanner.mark()
            newline = scanner.take(marker.startswith("\n"))
            tag = yield from syntax.take(scanner)
            if tag and (yield from self._ends_value(tag, bool(newline))):
                scanner.rewind(start)
                if newline and tag.closes("parameter") and not syntax.padded:
                    sink(newline)
                return
            sink(scanner.since(start))

    def _ends_value(self, tag: Tag, begins_line: bool) -> Parse[bool]:
        """Tell the markup around a value from a tag that the value quotes, by what follows.

        If the tag is quoted, whatever has been taken after it is part of the value too.
        """
        scanner, names = self._scanner, self._parameters.schemas
        ends_line = (yield from scanner.peek()) == "\n"
        if tag.reserved:
            return ends_line or tag.element == "parameter" or not (yield from self._closes_later())
        if self._reserved:
            return (yield from self._leads_to_markup(tag))
        if tag.opens("parameter"):
            return begins_line or not names or tag.name in names
        if following := (yield from self._syntax.peek(scanner)):
            return not following.closes("parameter")
        if begins_line and ends_line and tag.closes("parameter"):
            return not (yield from self._closes_later())
        mark = scanner.mark()
        ends_answer = (yield from scanner.skip_spaces()) == END
        scanner.rewind(mark)
        return ends_answer

    def _closes_later(self) -> Parse[bool]:
        """Go up to the next tag of a parameter, and return whether it closes one."""
        scanner, syntax = self._scanner, self._syntax
        while (yield from scanner.until(syntax.in_value)).lstrip() != END:
            mark = scanner.mark()
            yield from scanner.skip_spaces()
            tag = yield from syntax.take(scanner)
            if tag and tag.element == "parameter" and tag.reserved >= self._reserved:
                scanner.rewind(mark)
                return tag.closing
        return False

    def _leads_to_markup(self, first: Tag) -> Parse[bool]:
        """Whether a run of tags has lost its reserved token. Else it is XML in the value."""
        scanner, names = self._scanner, self._parameters.schemas
        tag: Tag | None = first
        while tag and not (tag.reserved and tag.closes("parameter")):
            is_parameter = tag.string is not None and tag.name in names
            if (
                tag.reserved
                or is_parameter
                or (tag.opens("call") and tag.name in self._calls.tools)
            ):
                return True
            mark = scanner.mark()
            if (yield from scanner.skip_spaces()) == END:
                return True
            tag = yield from self._syntax.take(scanner)
        scanner.rewind(mark)
        return False

    def _write_key(self, name: str) -> None:
        self._calls.write(f"{', ' if self.members else '{'}{to_json(name)}: ")
        self.members += 1

    def _write_member(self, name: str, value: Any) -> None:
        is_wrapper = self._parameters.is_wrapper(name)
        members = self._parameters.unwrapped(name, value) if is_wrapper else {name: value}
        for key, member in members.items():
            self._write_key(key)
            self._calls.write(to_json(member))


class _Delayed:
    """Holds text until there is more than `patience` of it. From then on, it flows to the sink."""

    def __init__(self, sink: Sink, patience: float, begin: Callable[[], object]) -> None:
        self.flowing = False
        self._sink = sink
        self._patience = patience
        self._begin = begin
        self._parts: list[str] = []

    def add(self, text: str) -> None:
        if self.flowing:
            self._sink(text)
            return
        self._parts.append(text)
        self._patience -= len(text)
        if self._patience < 0:
            self.flowing = True
            self._begin()
            self._sink(self.held())

    def held(self) -> str:
        return "".join(self._parts)
