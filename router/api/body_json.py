"""Decodes the JSON of a body, within limits."""

from typing import Any

import msgspec

from router.errors import ApiError, invalid
from router.text.conversation import JsonObject
from router.text.large_json import (
    TooManyKeys,
    cleaned,
    container_levels,
    is_quick_to_read,
    read_slowly,
)

MAX_NESTING = 64
MAX_BRACKETS = 1 << 18
MAX_COMMAS = 1 << 21
_CONVERSATION_FIELDS = ("messages", "system", "input", "instructions", "tools")


def decode_object(raw: bytes) -> JsonObject:
    brackets = raw.count(b"[") + raw.count(b"{")
    if brackets > MAX_BRACKETS or (len(raw) > MAX_COMMAS and raw.count(b",") > MAX_COMMAS):
        raise ApiError(413, f"the body has over {MAX_BRACKETS} brackets or {MAX_COMMAS} commas")
    try:
        fields = _decode_quickly(raw) if is_quick_to_read(raw) else _decode_slowly(raw)
    except TooManyKeys as error:
        raise ApiError(413, f"in the body, {error}") from None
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
    for depth, _ in enumerate(container_levels(value), 1):
        if depth == MAX_NESTING:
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
    fields = read_slowly(raw.decode(errors="surrogatepass"))
    for name, value in fields.items() if isinstance(fields, dict) else ():
        try:
            fields[cleaned(name, False)] = cleaned(value, name in _CONVERSATION_FIELDS)
        except ValueError:
            printable = name[:100].encode(errors="replace").decode()
            raise invalid(printable, "holds NaN, an infinite number or a lone surrogate") from None
    return fields
