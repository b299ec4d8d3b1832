"""Turns one choice's tokens into text that is safe to send at once."""

from codecs import utf_8_decode
from collections.abc import Sequence

from router.text.tokenizer import TokenPieces


def unfinished_marker(text: str, marker: str) -> int:
    """Return the start of the longest suffix that could grow into `marker`, or else len(text)."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0:
        if marker.startswith(text[start:]):
            return start
        start = text.find(marker[0], start + 1)
    return len(text)


class Detokenizer:
    """Decodes tokens incrementally, and matches stop strings.

    It holds back the bytes of an unfinished character, and text that may become a stop string.
    """

    def __init__(
        self, pieces: TokenPieces, stops: list[str], keep_stop: bool = False, min_tokens: int = 0
    ) -> None:
        self.tokens = 0
        self.matched: str | None = None  # This stop string ended the text.
        self._pieces = pieces
        self._stops = stops
        self._keep_stop = keep_stop
        self._min_tokens = min_tokens
        self._bytes = b""
        self._text = ""

    def feed(self, token_ids: Sequence[int]) -> str:
        """Return new text. Tokens after a stop string are ignored, however they were batched."""
        released = ""
        for token_id in token_ids:
            self.tokens += 1
            data = self._bytes + self._pieces[token_id]
            text, used = utf_8_decode(data, "replace", False)
            self._bytes = data[used:]
            released += self._match(text) if self._stops else text
            if self.matched:
                break
        return released

    def flush(self) -> str:
        return "" if self.matched else self._text + self._bytes.decode(errors="replace")

    def _match(self, new: str) -> str:
        text = self._text + new
        if self.tokens > self._min_tokens:
            matches = [
                (start + len(stop), start, stop)
                for stop in self._stops
                if (start := text.find(stop, max(0, len(self._text) - len(stop) + 1))) >= 0
            ]
            if matches:
                end, start, self.matched = min(matches)
                return text[: end if self._keep_stop else start]
        safe = min([unfinished_marker(text, stop) for stop in self._stops])
        self._text = text[safe:]
        return text[:safe]
