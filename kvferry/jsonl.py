"""Reads files of JSON records: one a line, pretty-printed, or in an array."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kvferry.text_file import read_text
from protocol.errors import ConfigError

T = TypeVar("T")
_VALUE_START = re.compile(r"[^\s,\ufeff]")  # joined files keep their byte-order marks


def read_records(path: Path, kind: type[T]) -> list[T]:
    records = []
    for place, value in _values(path):
        try:
            records.append(msgspec.convert(value, kind, strict=False))
        except msgspec.ValidationError as error:
            raise ConfigError(f"{path}, {place}: {error}") from None
    if not records:
        raise ConfigError(f"{path} holds no records")
    return records


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    text = read_text(path)
    decoder, line, previous, end = json.JSONDecoder(), 1, 0, 0
    while start := _VALUE_START.search(text, end):
        line += text.count("\n", previous, start.start())
        previous = start.start()
        try:
            value, end = decoder.raw_decode(text, previous)
        except json.JSONDecodeError as error:
            problem = f"not JSON: {error.msg} (line {error.lineno}, column {error.colno})"
            raise ConfigError(f"{path}, line {line}: {problem}") from None
        if isinstance(value, list):
            yield from ((f"record {i}", item) for i, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
