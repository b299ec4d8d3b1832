"""Ends a text at its first stop string."""

from bisect import bisect_right


def unfinished_marker(text: str, marker: str) -> int:
    """Return the start of the longest suffix that could grow into `marker`, or else len(text)."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0:
        if marker.startswith(text[start:]):
            return start
        start = text.find(marker[0], start + 1)
    return len(text)


class StopStrings:
    """Matches stop strings in a stream, and holds back the text that may become one."""

    def __init__(self, stops: list[str], keep_stop: bool) -> None:
        self.matched: str | None = None
        self.held = ""
        self._stops = sorted(stops)
        self._initials = {stop[0] for stop in stops}
        self._keep_stop = keep_stop

    def feed(self, new: str, may_stop: bool) -> str:
        """Return the text that is safe to send."""
        if not self.held and self._initials.isdisjoint(new):  # This is true of most tokens.
            return new
        text = self.held + new
        if may_stop:
            matches = [
                (start + len(stop), start, stop)
                for stop in self._stops
                if (start := text.find(stop, max(0, len(self.held) - len(stop) + 1))) >= 0
            ]
            if matches:
                end, start, self.matched = min(matches)
                self.held = ""
                return text[: end if self._keep_stop else start]
        safe = self._first_unfinished(text)
        self.held = text[safe:]
        return text[:safe]

    def _first_unfinished(self, text: str) -> int:
        """Return where the text may have begun a stop string. Each place is ruled out only once."""
        stops = self._stops
        for start, character in enumerate(text):
            if character in self._initials:
                # The stop strings that go on from a text come straight after it in sorted order.
                after = bisect_right(stops, rest := text[start:])
                if after < len(stops) and stops[after].startswith(rest):
                    return start
        return len(text)
