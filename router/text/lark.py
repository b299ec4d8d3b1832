"""Writes the rules of a grammar in llguidance's Lark dialect."""

import json
import re
from collections.abc import Iterable, Sequence

from llguidance import regex_to_lark

from router.text.conversation import JsonObject
from router.text.large_json import dumps

ANY_TEXT = "/(?s:.*)/"
LINE_BREAKS = "/\\n{1,2}/?"
# If white space were free, a model could go on writing it until max_tokens.
_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OPTIONS |= {"coerce_one_of": True}


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, '')}/"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Rules:
    """A grammar's rules so far. Each method returns an expression for use in further rules."""

    def __init__(self, token_ids: dict[str, int]) -> None:
        """Text in a grammar cannot match a special token, so those in `token_ids` go by id."""
        self._token_ids = token_ids
        self._tokens = re.compile(f"({'|'.join(map(re.escape, token_ids)) or '(?!)'})")
        self._names: dict[str, str] = {}
        self._lazy: set[str] = set()  # These rules end at their first match.

    def source(self, start: str) -> str:
        rules = (
            f"{name}{'[lazy]' * (name in self._lazy)}: {body}\n"
            for body, name in self._names.items()
        )
        return f"start: {start}\n{''.join(rules)}"

    def rule(self, body: str) -> str:
        return self._names.setdefault(body, f"rule_{len(self._names)}")

    def one_of(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(options))

    def literal(self, text: str) -> str:
        parts = filter(None, self._tokens.split(text))
        ids = self._token_ids
        return " ".join(f"<[{ids[part]}]>" if part in ids else quoted(part) for part in parts)

    def json(self, schema: JsonObject) -> str:
        return self.rule("%json " + dumps({**schema, "x-guidance": _OPTIONS}))

    def text_before(self, closer: str, conditions: Sequence[str] = ()) -> str:
        """Match text that meets the conditions and does not hold the closer, and then the closer.

        The lexer never backs up, so the text and the closer's beginning have to be one terminal.
        """
        head, *tail = self._tokens.split(closer, maxsplit=1)
        excluded = f"~({ANY_TEXT} {quoted(tail[0] if tail else head.rstrip())} {ANY_TEXT})"
        # Together, the exclusion and a length of 100 would exhaust the lexer in a worker.
        body = f"({' & '.join(conditions or [ANY_TEXT, excluded])}) {quoted(head) if head else ''}"
        terminal = self._names.setdefault(body, f"TEXT_{len(self._names)}")
        if conditions and not tail:
            self._lazy.add(terminal := self.rule(terminal))
        return f"{terminal} {self.literal(''.join(tail))}"
