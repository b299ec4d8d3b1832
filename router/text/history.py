"""Rearranges the histories that agents send, for the templates that would refuse them."""

import itertools

from msgspec.structs import replace

from router.text.conversation import Message

_INSTRUCTING = ("system", "developer", "latest_reminder")


def with_alternating_roles(messages: list[Message]) -> list[Message]:
    """Mistral's templates want one system message, and an answer before each further question."""
    instructions = [message for message in messages if message.role in _INSTRUCTING]
    runs = [instructions] if instructions else []
    for message in messages:
        if message.role == "user" and runs and runs[-1][0].role in ("user", "tool"):
            runs[-1].append(message)
        elif message.role not in _INSTRUCTING:
            runs.append([message])
    return [replace(run[0], content="\n\n".join(m.text("\n") for m in run)) for run in runs]


def with_single_calls(messages: list[Message]) -> list[Message]:
    """Llama's templates want one call in a message, though the model may write several."""
    split: list[Message] = []
    waiting: list[Message] = []  # These hold the latest calls, and go before their results.
    for is_result, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            rank = {turn.tool_calls[0].id: index for index, turn in enumerate(waiting)}
            results = sorted(run, key=lambda result: rank.get(result.tool_call_id, len(rank)))
            split += filter(None, itertools.chain(*itertools.zip_longest(waiting, results)))
            waiting = []
            continue
        for message in run:
            split += waiting
            calls = message.tool_calls
            waiting = [replace(message, tool_calls=[call]) for call in calls[:1]]
            waiting += (Message("assistant", tool_calls=[call]) for call in calls[1:])
            split += [] if calls else [message]
    return split + waiting
