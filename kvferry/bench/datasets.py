"""Tells the published workloads from a file of the user's own prompts."""

from contextlib import suppress
from pathlib import Path

from kvferry.bench.results import Dataset
from kvferry.bench.traces.files import is_archive
from kvferry.jsonl import json_values
from kvferry.text_file import read_text
from protocol.errors import ConfigError

# The first of these keys that a record has decides its data set.
_KEYS: dict[str, Dataset] = {
    "prompt": "custom",
    "messages": "custom",
    "hash_ids": "trace",
    "requests": "trace",
    "conversations": "sharegpt",
}


def dataset_in(path: Path) -> Dataset:
    """Judge by the first record. What is wrong with a file is left for its reader to say."""
    if path.is_dir() or is_archive(path):
        return "trace"
    if path.is_file():  # A pipe can be read only once.
        with suppress(ConfigError):
            _, first = next(json_values(str(path), read_text(path)), ("", None))
            keys = first.keys() if isinstance(first, dict) else ()
            return next((name for key, name in _KEYS.items() if key in keys), "custom")
    return "custom"
