"""Mooncake's traces: a request on each line, with its time of arrival."""

from dataclasses import replace

from msgspec import Struct

from kvferry.bench.traces.conversation import Conversation, Trace, Turn
from kvferry.bench.traces.records import HashId, OutputLen, PromptLen, Time, blocks_of

BLOCK_SIZE = 512  # The files do not state it.


class Line(Struct):
    """One request as published."""

    timestamp: Time  # It is in milliseconds.
    input_length: PromptLen
    output_length: OutputLen
    hash_ids: list[HashId]


def conversation(line: Line, name: str, block_size: int) -> Conversation:
    try:
        blocks = blocks_of(line.hash_ids, line.input_length, block_size, name)
    except ValueError as error:
        raise ValueError(f"{error}: is --timed-trace-chunk-hash-size right?") from None
    turn = Turn(0, line.input_length, max(1, line.output_length), blocks)
    return Conversation(name, (turn,), line.timestamp / 1000, global_ids=True)


def timed_trace(requests: list[Conversation]) -> Trace:
    """Time starts at the first arrival, so that an excerpt does not begin with a wait."""
    ordered = sorted(requests, key=lambda request: request.start_s)
    first = ordered[0].start_s
    return Trace(tuple(replace(r, start_s=r.start_s - first) for r in ordered), timed=True)
