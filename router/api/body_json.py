"""Decodes a body's JSON within limits, without holding the GIL for long.

msgspec decodes in one call, during which every stream pauses. So a body with very many values is
left to Python's own scanner, which is far slower but lets other threads run.
"""

import json
import json.scanner
import math
import re
from typing import Any

import msgspec

from router.errors import ApiError, invalid
from router.text.conversation import JsonObject

MAX_NESTING = 64
MAX_BRACKETS = 1 << 18
MAX_COMMAS = 1 << 21
MAX_KEYS = 1 << 17  # This is for one object.
# msgspec takes about 40 ms for this many commas, or for this many quotation marks.
QUICK_COMMAS, QUICK_QUOTES = (1 << 20) + 1024, 2 * MAX_KEYS
_CONVERSATION_FIELDS = ("messages", "system", "input", "instructions", "tools")
_SURROGATE = re.compile("[\ud800-\udfff]")


def decode_object(raw: bytes) -> JsonObject:
    brackets = raw.count(b"[") + raw.count(b"{")
    commas, quotes = (raw.count(b","), raw.count(b'"')) if len(raw) > QUICK_QUOTES else (0, 0)
    if brackets > MAX_BRACKETS or commas > MAX_COMMAS:
        raise ApiError(413, f"the body has over {MAX_BRACKETS} brackets or {MAX_COMMAS} commas")
    try:
        is_quick = commas <= QUICK_COMMAS and quotes <= QUICK_QUOTES
        fields = _decode_quickly(raw) if is_quick else _decode_slowly(raw)
    except RecursionError:
        raise ApiError(400, f"the body is nested deeper than {MAX_NESTING} levels") from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body must be a JSON object")
    if brackets > MAX_NESTING:
        for name, value in fields.items():
            check_nesting(value, name)
    return fields


def check_nesting(value: Any, field: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        containers = [item for item in level if isinstance(item, (dict, list))]
        if not containers:
            return
        members = (item.values() if isinstance(item, dict) else item for item in containers)
        level = [child for children in members for child in children]
    raise invalid(field, f"is nested deeper than {MAX_NESTING} levels")


def _decode_quickly(raw: bytes) -> Any:
    try:
        return msgspec.json.decode(raw)
    except ValueError as error:
        try:
            return _decode_slowly(raw)
        except ValueError:
            raise error from None


def _decode_slowly(raw: bytes) -> Any:
    """Unlike msgspec, it takes lone surrogates in a conversation, and replaces them.

    Agents that cut a tool's output in the middle of an emoji send one in each later request.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_as_object)
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    fields = decoder.decode(raw.decode(errors="surrogatepass"))
    for name, value in fields.items() if isinstance(fields, dict) else ():
        try:
            fields[_cleaned(name, False)] = _cleaned(value, name in _CONVERSATION_FIELDS)
        except ValueError:
            printable = name[:100].encode(errors="replace").decode()
            raise invalid(printable, "holds NaN, an infinite number or a lone surrogate") from None
    return fields


def _as_object(pairs: list[tuple[str, Any]]) -> JsonObject:
    if len(pairs) > MAX_KEYS:
        raise ApiError(413, f"an object in the body has over {MAX_KEYS} keys")
    return dict(pairs)


def _cleaned(value: Any, may_replace: bool) -> Any:
    """Return a value that JSON can hold, or raise ValueError."""
    if isinstance(value, list):
        return [_cleaned(item, may_replace) for item in value]
    if isinstance(value, dict):
        return {_cleaned(k, may_replace): _cleaned(v, may_replace) for k, v in value.items()}
    if isinstance(value, str) and not value.isascii():
        if may_replace:
            return _SURROGATE.sub("\ufffd", value)
        value.encode()  # This raises on a surrogate.
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError
    return value
