"""Reads and writes a client's JSON without holding the GIL for long.

The fast codecs work in one call, during which every stream pauses. So JSON with very many values is
left to the standard library's Python code, which is far slower but lets other threads run.
"""

import io
import json
import json.decoder
import json.scanner
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec

MAX_KEYS = 1 << 17  # This is for one object, which is built in one call in any case.
# msgspec reads this many commas, or this many quotation marks, in about 15 ms.
QUICK_MARKS = 2 * MAX_KEYS
QUICK_VALUES = 1 << 14  # The standard library writes this many in 10 ms at most.
# This matches a run of token ids in an array, if another number follows it.
_TOKEN_IDS = re.compile(
    r"(?:[ \t\r\n]{0,64}(?:0|[1-9][0-9]{0,9}),){16,8192}(?=[ \t\r\n]{0,64}[0-9])"
)
# Reading or writing an integer takes time in the square of its digits.
_LONG_NUMBER, _DIGITS_TO_ZEROS = b"0" * 100, bytes.maketrans(b"123456789", b"0" * 9)
_SURROGATE = re.compile("[\ud800-\udfff]")


class TooManyKeys(ValueError):
    """An object has over MAX_KEYS."""


def is_quick_to_read(text: bytes) -> bool:
    if len(text) <= QUICK_MARKS:
        return True
    marks = max(text.count(b","), text.count(b'"'))
    return marks <= QUICK_MARKS and _LONG_NUMBER not in text.translate(_DIGITS_TO_ZEROS)


def read_object(text: str) -> dict[str, Any]:
    """Decode a JSON object, or raise ValueError or RecursionError."""
    if is_quick_to_read(data := text.encode()):
        return msgspec.json.decode(data, type=dict)
    if not isinstance(value := read_slowly(text), dict):
        raise ValueError("it is no object")
    return cleaned(value, may_replace=False)


def read_slowly(text: str) -> Any:
    """Unlike msgspec, this takes NaN and lone surrogates. So its result must be `cleaned`."""
    decoder = json.JSONDecoder(object_pairs_hook=_as_object)
    decoder.parse_array = _read_array  # type: ignore[attr-defined]
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)


def cleaned(value: Any, may_replace: bool) -> Any:
    """Return a value that JSON can hold, or raise ValueError. Lone surrogates may be replaced."""
    if isinstance(value, list):
        return [item if type(item) is int else cleaned(item, may_replace) for item in value]
    if isinstance(value, dict):
        return {cleaned(k, may_replace): cleaned(v, may_replace) for k, v in value.items()}
    if isinstance(value, str) and not value.isascii():
        if may_replace:
            return _SURROGATE.sub("\ufffd", value)
        value.encode()  # This raises on a surrogate.
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a number is not finite")
    return value


def dumps(value: Any, **options: Any) -> str:
    """Return what `json.dumps` does."""
    if _is_quick_to_write(value):
        return json.dumps(value, **options)
    written = io.StringIO()
    json.dump(value, written, **options)  # Unlike dumps, this encodes in Python.
    return written.getvalue()


def container_levels(value: Any) -> Iterator[list[Any]]:
    """Yield the objects and arrays at each depth. Their members are read only for the next one."""
    level = [value]
    while containers := [item for item in level if isinstance(item, (dict, list))]:
        yield containers
        level = [child for container in containers for child in _members(container)]


def _members(container: dict[str, Any] | list[Any]) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _read_array(place: tuple[str, int], scan_once: Any) -> tuple[list[Any], int]:
    """Give a long prompt's ids to msgspec in runs, since Python code would take seconds."""
    (text, start), items = place, []
    while run := _TOKEN_IDS.match(text, start):
        items += msgspec.json.decode(f"[{run[0][:-1]}]")
        start = run.end()
    rest, end = json.decoder.JSONArray((text, start), scan_once)  # type: ignore[attr-defined]
    items += rest
    return items, end


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(pairs) > MAX_KEYS:
        raise TooManyKeys(f"an object has over {MAX_KEYS} keys")
    return dict(pairs)


def _is_quick_to_write(value: Any) -> bool:
    room = QUICK_VALUES
    for containers in container_levels(value):
        if (room := room - sum(map(len, containers))) < 0:
            return False
        members = chain.from_iterable(map(_members, containers))
        if any(type(each) is int and each.bit_length() > 64 for each in members):
            return False
    return True
