"""Turns a user's file into text."""

import json
from pathlib import Path

from protocol.errors import ConfigError


def read_text(path: Path) -> str:
    """From UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, as JSON and YAML allow."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 (at byte {error.start}): save it as such") from None
