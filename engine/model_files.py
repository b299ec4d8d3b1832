"""Reads the text files of a model's folder, with errors that name the file and the cause.

It imports no torch, because the router and the command line read the same files as the workers.
"""

import json
import os
from pathlib import Path
from typing import Any

from protocol.errors import ConfigError

MAX_TEXT_BYTES = 256 << 20  # The largest tokenizers have about an eighth of this.
_LFS_POINTER = b"version https://git-lfs"


def is_present(path: Path) -> bool:
    """A broken link counts, so that reading it fails and the file is not silently done without."""
    return os.path.lexists(path)


def check_file(path: Path) -> None:
    """Raise ConfigError if `path` cannot be opened, or only stands in for its content."""
    try:
        with path.open("rb") as file:
            head = file.read(len(_LFS_POINTER))
    except OSError as error:
        cause = error.strerror
        if isinstance(error, FileNotFoundError) and path.is_symlink():
            cause = f"it links to {os.readlink(path)}, which is missing. Copy models with `cp -rL`"
        raise ConfigError(f"cannot read {path}: {cause}") from None
    if head == _LFS_POINTER:
        raise ConfigError(
            f"cannot read {path}: it is a Git LFS pointer, and not the file itself. "
            "Run `git lfs pull` in its folder"
        )


def read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and leave out a byte-order mark."""
    check_file(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            raise ConfigError(f"cannot read {path}: it is over {MAX_TEXT_BYTES >> 20} MiB")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"cannot read {path}: it is not UTF-8, at byte {error.start}") from None


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f"it is not JSON. {error}" if text.strip() else "it is empty"
        raise ConfigError(f"cannot read {path}: {cause}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return content
