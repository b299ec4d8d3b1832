"""The tags of the formats that write a call as elements: DeepSeek's, Qwen3-Coder's and GLM's."""

import re
from typing import Literal, NamedTuple

from router.text.tools.json_text import JsonReader
from router.text.tools.scanner import END, Markers, Parse, Scanner

DSML = "\uff5cDSML\uff5c"
_REST_OF_TAG = re.compile(f"[^<>\n{END}]{{0,300}}")
_BARE_NAME = re.compile(f"[^<>{{\n{END}]{{0,128}}")
_ATTRIBUTE = re.compile(r"""\s*(\w+)\s*=\s*("[^"=]*"|'[^'=]*'|"?[^"\s/]+"?)""")
_DSML_TAG = re.compile(
    r"(?P<head></?|)(?P<sign>[\uff5c|]*DSML[\uff5c|]*|\uff5c?)(?P<slash>/?)\s*"
    r"(?P<word>[\w\u2581-]*(?: calls)?)\uff5c?"
    rf'(?:="?(?P<name>[\w.-]+)"?)?(?P<attributes>(?:{_ATTRIBUTE.pattern})*)'
)
_BLOCK_WORDS = ("tool_call", "tool_calls", "function_calls")
_WORDS = (*_BLOCK_WORDS, "invoke", "parameter")


class Tag(NamedTuple):
    """A tag that may be misspelt or lack its last bracket."""

    # A block holds calls, and a call holds parameters.
    element: Literal["block", "call", "parameter", "unknown"]
    closing: bool
    name: str = ""
    string: bool | None = None  # DSML says whether a parameter's text is a string or JSON.
    empty: bool = False  # The tag closes itself.
    reserved: bool = False  # The tag holds a token that ordinary text has no use for.

    def opens(self, element: str) -> bool:
        return self.element == element and not self.closing

    def closes(self, element: str) -> bool:
        return self.element == element and self.closing


class TagSyntax:
    """How one format spells its tags."""

    padded: bool  # A line break at each end of a value is not part of it.
    has_blocks = True  # Calls stand inside a wrapping element.

    def __init__(self, *starts: str, reserved: tuple[str, ...] = ()) -> None:
        self._starts = Markers(*starts)
        self.in_text = Markers(*starts, END)
        self.in_value = Markers(*starts, END, *(f"\n{start}" for start in (*starts, END)))
        # JSON may quote a tag that is not reserved, but has no raw line break before it.
        self.json = JsonReader(*reserved, *(f"\n{start}" for start in (*starts, END)))

    def take(self, scanner: Scanner) -> Parse[Tag | None]:
        """Text that only begins like a tag gives None, and that beginning is taken."""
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

    def _rest(self, scanner: Scanner, start: str) -> Parse[Tag | None]:
        raise NotImplementedError


class DsmlSyntax(TagSyntax):
    """DeepSeek's markup language, with the spellings that the model is known to slip into."""

    padded = False

    def __init__(self) -> None:
        signs = "\uff5c", "|DSML", "DSML"
        starts = [bracket + start for start in (*signs, *_WORDS) for bracket in ("<", "</")]
        # A stray closer is among them, lest its sign be read as an opener without a bracket.
        self.openers = (DSML, "</\uff5c", *(f"<{start}" for start in (*signs, *_BLOCK_WORDS)))
        super().__init__(DSML, *starts, reserved=(f"<{DSML}", f"</{DSML}"))

    def _rest(self, scanner: Scanner, start: str) -> Parse[Tag | None]:
        text = start + (yield from scanner.peek_run(_REST_OF_TAG))
        found = _DSML_TAG.match(text)
        assert found, "every part of the pattern is optional"
        word, reserved = found["word"].lower(), "DSML" in found["sign"]
        if word not in _WORDS and not (reserved and found["head"]):
            return None
        ending = text[found.end() :].strip()
        if ending in ("", "/", '"'):
            scanner.take(len(text) - len(start))
            if (yield from scanner.peek()) == ">":
                scanner.take(1)
        else:
            scanner.take(found.end() - len(start))
        given = {key: value.strip("\"'") for key, value in _ATTRIBUTE.findall(found["attributes"])}
        name = given.get("name") or found["name"] or ""
        string = {"true": True, "false": False}.get(given.get("string", "").lower())
        closing = "/" in found["head"] + found["slash"]
        tag = Tag("unknown", closing, name, string, ending == "/", reserved)
        if word.startswith("par"):
            return tag._replace(element="parameter")
        if word.startswith("inv") or (name and not closing):
            return tag._replace(element="call")
        return tag._replace(element="block") if "call" in word or not closing else tag


class QwenSyntax(TagSyntax):
    """Qwen3-Coder's `<tool_call>`, `<function=NAME>` and `<parameter=NAME>`."""

    padded = True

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


class GlmSyntax(TagSyntax):
    """GLM's `<tool_call>NAME` and `<arg_key>NAME</arg_key><arg_value>`, each read as one tag."""

    padded = False
    has_blocks = False

    def __init__(self) -> None:
        self._after_name = Markers("<arg_key>", "</tool_call>", "{")
        self._after_key = Markers("</arg_key>"), Markers("<arg_value>")
        super().__init__("<tool_call>", "</tool_call>", "<arg_key>", "</arg_value>")

    def _rest(self, scanner: Scanner, start: str) -> Parse[Tag | None]:
        if start.startswith("</"):
            return Tag("call" if start == "</tool_call>" else "parameter", closing=True)
        mark = scanner.mark()
        tag = yield from (self._call if start == "<tool_call>" else self._parameter)(scanner)
        if not (tag and tag.name):
            scanner.rewind(mark)
        return tag

    def _call(self, scanner: Scanner) -> Parse[Tag | None]:
        """Nothing marks the end of a name, so only what follows tells it from a sentence."""
        scanner.take((yield from scanner.peek()) == "\n")
        name = (yield from scanner.take_run(_BARE_NAME)).rstrip()
        following = yield from scanner.peek_past_spaces(self._after_name)
        if not name:  # The model may have written the whole call as JSON.
            return Tag("block", closing=False) if following == "{" else None
        return Tag("call", False, name) if following and not name[0].isspace() else None

    def _parameter(self, scanner: Scanner) -> Parse[Tag | None]:
        name, tag = (yield from scanner.take_run(_REST_OF_TAG)).strip(), None
        for markers in self._after_key:
            if (yield from scanner.peek_past_spaces(markers)):
                yield from scanner.skip_spaces()
                yield from scanner.take_marker(markers)
                tag = Tag("parameter", False, name)
        return tag if name else None
