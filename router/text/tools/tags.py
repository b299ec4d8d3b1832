"""The tags of the formats that write a call as XML-like elements: DeepSeek's and Qwen3-Coder's."""

import re
from typing import Literal, NamedTuple

from router.text.tools.json_text import JsonReader
from router.text.tools.scanner import END, Markers, Parse, Scanner

DSML = "\uff5cDSML\uff5c"
_REST_OF_TAG = re.compile(f"[^<>\n{END}]{{0,300}}")
_ATTRIBUTE = re.compile(r"""\s*(\w+)\s*=\s*("[^"=]*"|'[^'=]*'|"?[^"\s/]+"?)""")
_DSML_TAG = re.compile(rf"\s*(?P<word>[\w\u2581-]*)(?P<attributes>(?:{_ATTRIBUTE.pattern})*)")


class Tag(NamedTuple):
    """A tag that may be misspelt or lack its last bracket."""

    # A block holds calls, and a call holds parameters.
    element: Literal["block", "call", "parameter", "unknown"]
    closing: bool
    name: str = ""
    string: bool | None = None  # DSML says whether a parameter's text is a string or JSON.
    empty: bool = False  # The tag closes itself.

    def opens(self, element: str) -> bool:
        return self.element == element and not self.closing

    def closes(self, element: str) -> bool:
        return self.element == element and self.closing


class TagSyntax:
    """How one format spells its tags."""

    reserved: bool  # The tags hold a token that ordinary text has no use for.
    padded: bool  # A line break at each end of a value is not part of it.

    def __init__(self, *starts: str) -> None:
        self._starts = Markers(*starts)
        self.in_text = Markers(*starts, END)
        self.in_value = Markers(*starts, END, *(f"\n{start}" for start in (*starts, END)))
        # JSON may quote a tag that is not reserved, but has no raw line break before it.
        breaking = [s for s in self.in_value.strings if self.reserved or s.startswith("\n")]
        self.json = JsonReader(*breaking)

    def take(self, scanner: Scanner) -> Parse[Tag | None]:
        if not (start := (yield from scanner.take_marker(self._starts))):
            return None
        return (yield from self._rest(scanner, start))

    def peek(self, scanner: Scanner) -> Parse[Tag | None]:
        """Return the tag that comes next, after any white space."""
        mark = scanner.mark()
        yield from scanner.skip_spaces()
        tag = yield from self.take(scanner)
        scanner.rewind(mark)
        return tag

    def _rest(self, scanner: Scanner, start: str) -> Parse[Tag]:
        raise NotImplementedError


class DsmlSyntax(TagSyntax):
    """DeepSeek's markup language, with the spellings that the model is known to slip into."""

    reserved, padded = True, False

    def __init__(self) -> None:
        signs = DSML, f"\uff5c{DSML}\uff5c", "|DSML|"
        starts = [bracket + sign for sign in signs for bracket in ("<", "</")]
        # A closer that lacks the sign is told from a value's own text by the tag after it.
        self._unsigned = [
            f"</parameter>{gap}{following}"
            for gap in ("", "\n")
            for following in (f"<{DSML}parameter", f"</{DSML}invoke")
        ]
        self.openers = tuple(f"<{sign}" for sign in signs)
        super().__init__(*starts, *self._unsigned)

    def take(self, scanner: Scanner) -> Parse[Tag | None]:
        if (yield from scanner.peek_marker(self.in_text)) in self._unsigned:
            scanner.take(len("</parameter>"))
            return Tag("parameter", closing=True)
        return (yield from super().take(scanner))

    def _rest(self, scanner: Scanner, start: str) -> Parse[Tag]:
        rest = yield from scanner.peek_run(_REST_OF_TAG)
        found = _DSML_TAG.match(rest)
        assert found, "every part of the pattern is optional"
        ending = rest[found.end() :].strip()
        if ending in ("", "/", '"'):
            scanner.take(len(rest))
            if (yield from scanner.peek()) == ">":
                scanner.take(1)
        else:
            scanner.take(found.end())
        given = {key: value.strip("\"'") for key, value in _ATTRIBUTE.findall(found["attributes"])}
        word, closing, name = found["word"].lower(), "/" in start, given.get("name", "")
        if word.startswith("par"):
            string = {"true": True, "false": False}.get(given.get("string", "").lower())
            return Tag("parameter", closing, name, string, ending == "/")
        if word.startswith("inv") or (name and not closing):
            return Tag("call", closing, name, empty=ending == "/")
        return Tag("block" if "call" in word or not closing else "unknown", closing)


class QwenSyntax(TagSyntax):
    """Qwen3-Coder's `<tool_call>`, `<function=NAME>` and `<parameter=NAME>`."""

    reserved, padded = False, True

    def __init__(self) -> None:
        self._tags = {
            "<tool_call>": Tag("block", closing=False),
            "</tool_call>": Tag("block", closing=True),
            "<function=": Tag("call", closing=False),
            "</function>": Tag("call", closing=True),
            "<parameter=": Tag("parameter", closing=False),
            "</parameter>": Tag("parameter", closing=True),
        }
        super().__init__(*self._tags)

    def _rest(self, scanner: Scanner, start: str) -> Parse[Tag]:
        if start.endswith(">"):
            return self._tags[start]
        name = yield from scanner.take_run(_REST_OF_TAG)
        if (yield from scanner.peek()) == ">":
            scanner.take(1)
        return self._tags[start]._replace(name=name.strip("\"' "))
