"""Reads files of JSON records: one a line, pretty-printed, or in an array."""

import difflib
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kvferry.text_file import read_text
from protocol.errors import ConfigError

T = TypeVar("T", bound=msgspec.Struct)
_VALUE_START = re.compile(r"[^\s,\ufeff]")  # Concatenated files keep their byte-order marks.

log = logging.getLogger(__name__)


def read_records(path: Path, kind: type[T]) -> list[T]:
    records, checked = [], set[str]()
    for place, value in json_values(str(path), read_text(path)):
        # Data sets have keys of their own, so an unknown one is no error.
        for key in sorted(value.keys() - checked) if isinstance(value, dict) else []:
            checked.add(key)
            absent = set(kind.__struct_fields__) - value.keys()
            for meant in difflib.get_close_matches(key.lower(), absent, n=1, cutoff=0.85):
                log.warning("%s, %s: %s is ignored: did you mean %s?", path, place, key, meant)
        try:
            records.append(msgspec.convert(value, kind, strict=False))
        except msgspec.ValidationError as error:
            raise ConfigError(f"{path}, {place}: {error}") from None
    if not records:
        raise ConfigError(f"{path} holds no records")
    return records


def json_values(name: str, text: str) -> Iterator[tuple[str, Any]]:
    """Yield each record with its place, such as "line 3". Errors call the file `name`."""
    decoder, line, previous, end = json.JSONDecoder(object_pairs_hook=_object), 1, 0, 0
    while start := _VALUE_START.search(text, end):
        line += text.count("\n", previous, start.start())
        previous = start.start()
        try:
            value, end = decoder.raw_decode(text, previous)
        except json.JSONDecodeError as error:
            found = text[error.pos : error.pos + 20].partition("\n")[0]
            where = f"line {error.lineno}, column {error.colno}, at {found!r}"
            raise ConfigError(f"{name}, line {line}: not JSON: {error.msg} ({where})") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{name}, line {line}: {error}") from None
        if isinstance(value, list):
            yield from ((f"record {i}", item) for i, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"{key} is set twice, to different values")
        found[key] = value
    return found
