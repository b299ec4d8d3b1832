"""Lets a parser be written as if its text were all there.

A parser is a generator that yields whenever it needs more text. No method of Scanner answers until
more text could not change the answer, so what a parser finds cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

Result = TypeVar("Result")
Parse = Generator[None, None, Result]
Sink = Callable[[str], object]

# This follows the last of the text, and is never taken. No decoded text has a lone surrogate.
END = "\ud800"
_SPACES = re.compile(r"\s*")


class Markers:
    """Strings to look for. Where several match, the longest wins."""

    def __init__(self, *strings: str) -> None:
        self.strings = strings
        self.longest = max(map(len, strings))
        self.pattern = re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))))
        self._initials = re.compile(f"[{re.escape(''.join(string[0] for string in strings))}]")
        self.prefixes = {string[:length] for string in strings for length in range(len(string))}

    def find(self, text: str, start: int) -> int:
        """Return where the first marker begins, or may begin if the text goes on, or len(text)."""
        while found := self._initials.search(text, start):
            at = found.start()
            if self.pattern.match(text, at) or text[at : at + self.longest] in self.prefixes:
                return at
            start = at + 1
        return len(text)


class Scanner:
    """A position in a text that is still arriving."""

    def __init__(self) -> None:
        self.unread = ""  # The text before `_at` has been taken, and goes at the next `feed`.
        self._at = 0
        self._taken: list[str] = []

    def feed(self, text: str) -> None:
        self.unread, self._at = self.unread[self._at :] + text, 0

    def take(self, length: int) -> str:
        text = self.unread[self._at : self._at + length]
        self._at += length
        self._taken.append(text)
        return text

    def mark(self) -> int:
        """Name the present position, until the next `forget`."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        text = self.since(mark)
        del self._taken[mark:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self.unread, self._at = text + self.unread[self._at :], 0

    def forget(self) -> None:
        self._taken.clear()

    def peek(self) -> Parse[str]:
        while self._at == len(self.unread):
            yield
        return self.unread[self._at]

    def peek_marker(self, markers: Markers) -> Parse[str]:
        """Return the marker that comes next, or an empty string."""
        while self.unread[self._at : self._at + markers.longest] in markers.prefixes:
            yield
        found = markers.pattern.match(self.unread, self._at)
        return found[0] if found else ""

    def peek_past_spaces(self, markers: Markers) -> Parse[str]:
        """Return the marker that comes after any white space, or an empty string."""
        mark = self.mark()
        yield from self.skip_spaces()
        marker = yield from self.peek_marker(markers)
        self.rewind(mark)
        return marker

    def peek_run(self, run: re.Pattern[str]) -> Parse[str]:
        """Return the next run of some class of characters, whose length the pattern limits."""
        while (found := run.match(self.unread, self._at)) and found.end() == len(self.unread):
            yield
        return found[0] if found else ""

    def take_marker(self, markers: Markers) -> Parse[str]:
        return self.take(len((yield from self.peek_marker(markers))))

    def take_run(self, run: re.Pattern[str]) -> Parse[str]:
        return self.take(len((yield from self.peek_run(run))))

    def skip_spaces(self) -> Parse[str]:
        """Take any white space, and peek at the character after it."""
        while True:
            if (spaces := _SPACES.match(self.unread, self._at)) and spaces.end() > self._at:
                self.take(spaces.end() - self._at)
            if self._at < len(self.unread):
                return self.unread[self._at]
            yield

    def until(self, markers: Markers, sink: Sink | None = None) -> Parse[str]:
        """Hand text to the sink as it comes, and peek at the marker that ends it, such as END."""
        while True:
            end = markers.find(self.unread, self._at)
            if end > self._at:
                text = self.take(end - self._at)
                if sink:
                    sink(text)
            if end == len(self.unread):
                yield
            elif marker := (yield from self.peek_marker(markers)):
                return marker
