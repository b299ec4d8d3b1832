"""Tells whether a text has reached the inside of Markdown's code, where a call is an example."""

import re

from router.text.tools.token_calls import DEEPSEEK_TOKENS

_FENCE = re.compile(r" {0,3}(?P<fence>`{3,}(?!.*`)|~{3,})(?P<info>.*)")
_LONGEST_FENCE_LINE = 200
_BATCH = 256


class CodeTracker:
    """Follows fenced blocks, and the backticks of the last line. It reads the text in batches."""

    def __init__(self) -> None:
        self._unread: list[str] = []
        self._fence = ""  # This opened the block that the text is in.
        self._line = ""
        self._backticks = 0

    def add(self, text: str) -> None:
        self._unread.append(text)
        if len(self._unread) > _BATCH:
            self._read()

    def inside(self) -> bool:
        self._read()
        return bool(self._fence or self._backticks % 2)

    def _read(self) -> None:
        for index, part in enumerate("".join(self._unread).split("\n")):
            if index:
                self._end_line()
            self._line = (self._line + part)[:_LONGEST_FENCE_LINE]
            self._backticks += part.count("`")
        self._unread.clear()

    def _end_line(self) -> None:
        # DeepSeek-V3 ends a call on the line of its closing fence.
        if found := _FENCE.match(self._line.partition(DEEPSEEK_TOKENS.end_call)[0]):
            if not self._fence:
                self._fence = found["fence"]
            elif found["fence"].startswith(self._fence) and not found["info"].strip():
                self._fence = ""
        self._line, self._backticks = "", 0
