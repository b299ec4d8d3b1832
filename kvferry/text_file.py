"""Reads and writes the user's text files, with errors that name the file."""

import json
from pathlib import Path

from protocol.errors import ConfigError

MAX_FILE_BYTES = 2 << 30


def read_text(path: Path) -> str:
    try:
        check_size(str(path), path.stat().st_size)
        return decode_text(str(path), path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


def write_text(path: Path, text: str) -> None:
    try:
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def decode_text(name: str, data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, as JSON and YAML allow."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{name} is not UTF-8 (at byte {error.start}): save it as such") from None


def check_size(name: str, size: int) -> None:
    """A file is read whole, so a huge one is refused before it fills the memory."""
    if size > MAX_FILE_BYTES:
        raise ConfigError(f"{name} has {size:,} bytes, and the limit is {MAX_FILE_BYTES >> 30} GiB")
