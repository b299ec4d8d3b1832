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
_NOT_MODELS = {
    "adapter_config.json": "merge this adapter into its base model, and serve the result",
    "*.gguf": "GGUF is not supported, so use the model's safetensors release",
    "params.json": "use the model's release in the Hugging Face format",
    "snapshots/*/config.json": "name that folder, or the model's id",
    "*/config.json": "name that folder",
}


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


def read_tokenizer_settings(folder: Path) -> dict[str, Any]:
    """Return tokenizer_config.json, completed by the file in which older models name tokens."""
    settings: dict[str, Any] = {}
    for name in "special_tokens_map.json", "tokenizer_config.json":
        if is_present(folder / name):
            settings |= read_json(folder / name)
    return settings


def special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Return the text of `eos_token` and its like, each of which may be saved as an object."""
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    texts = {name: t.get("content") if isinstance(t, dict) else t for name, t in named.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def instead_of_config(folder: Path) -> str:
    """Say what a folder that lacks config.json seems to be, as a further sentence, if it shows."""
    for pattern, advice in _NOT_MODELS.items():
        if found := min(folder.glob(pattern), default=None):
            return f". It has {found.relative_to(folder)}: {advice}"
    return ""
