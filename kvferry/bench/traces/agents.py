"""kv-cache-tester's traces of coding agents: a conversation in each JSON object."""

from dataclasses import replace
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from kvferry.bench.traces.conversation import Conversation, Subagent, Turn
from kvferry.bench.traces.records import HashId, OutputLen, PromptLen, Time, blocks_of, name_hash

MAX_SUBAGENT_DEPTH = 8
T = TypeVar("T")


class Recording(Struct):
    """One conversation as published. The defaults are those of the publisher's replayer."""

    requests: list[Any]
    id: str | int | None = None
    block_size: PromptLen = 64
    # Ids are shared by all files, within this file, or within each of its agents.
    hash_id_scope: Literal["global", "local", "per_context"] = "per_context"


class _Request(Struct):
    """An entry of `requests` that went to the model. Times are in seconds."""

    prompt_len: PromptLen = field(name="in")
    output_len: OutputLen = field(name="out")
    hash_ids: list[HashId]
    t: Time = 0.0
    api_time: Time | None = None
    think_time: Time | None = None

    @property
    def ended(self) -> float:
        return self.t + (self.api_time or 0.0)


class _Launch(Struct):
    """An entry of `requests` that holds a subagent."""

    requests: list[Any]
    t: Time = 0.0  # In the published files this is when its result came back, not its start.
    duration_ms: Time | None = None
    status: str | None = None

    @property
    def began(self) -> float:
        return self.t - (self.duration_ms or 0.0) / 1000


def conversation(recording: Recording, fallback_name: str) -> Conversation:
    name = fallback_name if recording.id is None else str(recording.id)
    turns = _turns(recording, name, recording.requests, "requests", depth=0)
    return Conversation(name, turns, global_ids=recording.hash_id_scope == "global")


def _turns(
    recording: Recording, name: str, entries: list[Any], path: str, depth: int
) -> tuple[Turn, ...]:
    if depth > MAX_SUBAGENT_DEPTH:
        raise ValueError(f"{path}: subagents are nested more than {MAX_SUBAGENT_DEPTH} deep")
    namespace = name_hash(path) if depth and recording.hash_id_scope == "per_context" else 0
    turns: list[Turn] = []
    launched: dict[int, list[Subagent]] = {}
    # These are when the last answer ended, and how long subagents took after it.
    answered = waited = 0.0
    for i, entry in enumerate(entries):
        place = f"{path}[{i}]"
        if isinstance(entry, dict) and entry.get("type") == "subagent":
            launch = _convert(entry, _Launch, place)
            inner = _turns(recording, name, launch.requests, f"{place}.requests", depth + 1)
            if not inner:
                continue
            awaited = launch.status != "async_launched"
            delay = max(0.0, launch.began - answered)
            subagent = Subagent(Conversation(f"{name} {place}", inner), delay, awaited)
            # A subagent that is listed before any turn is launched by the first turn.
            launched.setdefault(max(0, len(turns) - 1), []).append(subagent)
            waited = max(waited, launch.t - answered) if awaited else waited
            continue
        request = _convert(entry, _Request, place)
        length, size = request.prompt_len, recording.block_size
        try:
            blocks = blocks_of(request.hash_ids, length, size, f"{name} {place}", namespace)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        # The recorded pause includes the subagents' work, which a replay does again.
        idle = request.t - answered if request.think_time is None else request.think_time
        pause = max(0.0, idle - waited) if turns else 0.0
        turns.append(Turn(len(turns), length, max(1, request.output_len), blocks, pause))
        answered, waited = request.ended, 0.0
    if launched and not turns:
        raise ValueError(f"{path} has subagents, and no request that launches them")
    return tuple(replace(t, subagents=tuple(launched.get(t.index, ()))) for t in turns)


def _convert(entry: Any, kind: type[T], place: str) -> T:
    try:
        return msgspec.convert(entry, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"{place}: {error}") from None
