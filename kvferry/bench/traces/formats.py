"""Reads a trace in either published format, and names the place of anything wrong."""

from pathlib import Path, PurePath
from typing import Any

import msgspec

from kvferry.bench.traces import agents, mooncake
from kvferry.bench.traces.conversation import Conversation, Trace
from kvferry.bench.traces.files import trace_texts
from kvferry.jsonl import json_values
from protocol.errors import ConfigError


def read_trace(path: Path | str, block_size: int = mooncake.BLOCK_SIZE) -> Trace:
    """Read a file, a folder or a tar archive. `block_size` applies to Mooncake's format."""
    recorded: list[Conversation] = []
    arrivals: list[Conversation] = []
    arrivals_file = None
    for file, text in trace_texts(Path(path)):
        stem = PurePath(file.rpartition(":")[2]).stem
        for number, (place, value) in enumerate(json_values(file, text)):
            try:
                if _is_conversation(value):
                    recording = msgspec.convert(value, agents.Recording, strict=False)
                    recorded.append(agents.conversation(recording, f"{stem} {number:09}"))
                else:
                    line = msgspec.convert(value, mooncake.Line, strict=False)
                    arrivals.append(mooncake.conversation(line, f"request {number}", block_size))
                    if (arrivals_file := arrivals_file or file) != file:
                        raise ValueError(f"{arrivals_file} has a clock and ids too: name one file")
                if recorded and arrivals:
                    raise ValueError("conversations and Mooncake's requests cannot be mixed")
            except (msgspec.ValidationError, ValueError) as error:
                raise ConfigError(f"{file}, {place}: {error}") from None
    if arrivals:
        return mooncake.timed_trace(arrivals)
    # They are sorted, so that a seed picks the same ones from a folder and from its archive.
    conversations = sorted((c for c in recorded if c.turns), key=lambda c: c.name)
    if not conversations:
        raise ConfigError(f"{path} holds no requests")
    return Trace(tuple(conversations), timed=False)


def _is_conversation(value: Any) -> bool:
    keys = value.keys() if isinstance(value, dict) else set()
    if "requests" in keys:
        return True
    if keys & set(mooncake.Line.__struct_fields__):
        return False
    if "conversations" in keys:
        raise ValueError("this looks like ShareGPT: use --dataset-name sharegpt")
    raise ValueError(
        "expected a conversation with `requests`, or a request with "
        "`timestamp`, `input_length`, `output_length` and `hash_ids`"
    )
