"""Rearranges the histories that agents send, for the templates that would refuse them.

What a Jinja template gets for each part of the history:

- Reasoning: `reasoning_content`, and `reasoning` or `thinking` if it reads those.
- A call's arguments: an object, which turns into its JSON where the template prints it or joins it
  to a string.
- Arguments that are no JSON object: `{"arguments": TEXT}`, which prints as the text.
- A call's id: the id. Mistral's templates get nine characters that are derived from it. Kimi's get
  `functions.NAME:N`, counted from 0 through the conversation, as the model writes it. Clients keep
  their own ids.
- Several calls in one message: the same. Llama 3's templates get a message for each call, followed
  by its result.
- Text beside calls: the same. The first templates of DeepSeek-V3 and R1 show calls only where the
  content is null, so they get that, and the text as a message before it.
- Several system messages, or a user's message after another or after a tool's result: the same.
  Mistral's templates that demand alternating roles get one system message, and the user's text
  joined to the message before it.
- A second system message, for a template that refuses or drops it (Qwen3.5, DeepSeek-R1): one
  system message at the start. A later one becomes the user's text, where it stands.
- A `developer` message: the same, or a system message if the template does not know the role or
  drops it.
- A tool with no description or parameters, or with a nullable type: the same. Hermes's templates
  get empty ones, and `anyOf`.

Some models' own templates lose part of the history. `--chat-template` replaces them.

- Mistral-Nemo's drops the system prompt in tool loops: it shows it only if the last message is the
  user's.

`auto` finds no format for R1's distilled models, which lack its tokens for calls.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable

from msgspec.structs import replace

from router.text.conversation import Conversation, JsonObject, Message, Role
from router.text.json_schema import rewritten

Repair = Callable[[Conversation], Conversation]
INSTRUCTING = ("system", "developer", "latest_reminder")
_NO_PARAMETERS: JsonObject = {"type": "object", "properties": {}}
_BARE_TOOL = {"type": "function", "function": {"name": "f"}}


def with_alternating_roles(messages: list[Message]) -> list[Message]:
    """Mistral's templates want one system message, and an answer before each further question."""
    instructions = [message for message in messages if message.role in INSTRUCTING]
    runs = [instructions] if instructions else []
    for message in messages:
        if message.role == "user" and runs and runs[-1][0].role in ("user", "tool"):
            runs[-1].append(message)
        elif message.role not in INSTRUCTING:
            runs.append([message])
    return [_joined(run) for run in runs]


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


def with_text_before_calls(messages: list[Message]) -> list[Message]:
    split: list[Message] = []
    for message in messages:
        if message.tool_calls and message.text("\n"):
            split.append(replace(message, tool_calls=[]))
            message = Message("assistant", tool_calls=message.tool_calls)
        split.append(message)
    return split


def with_numbered_calls(messages: list[Message]) -> list[Message]:
    """Kimi names a tool only in its call's id, and would imitate any other kind of id."""
    numbers = itertools.count()
    renamed: list[Message] = []
    waiting: dict[str | None, deque[str]] = {}  # These are new ids, by the id that the client sent.
    for message in messages:
        if message.tool_calls:
            calls, new_ids = [], defaultdict[str | None, deque[str]](deque)
            for call in message.tool_calls:
                new_id = f"functions.{call.name}:{next(numbers)}"
                calls.append(replace(call, id=new_id))
                new_ids[call.id].append(new_id)
            waiting |= new_ids
            message = replace(message, tool_calls=calls)
        elif message.role == "tool" and (ids := waiting.get(message.tool_call_id)):
            message = replace(message, tool_call_id=ids.popleft() if len(ids) > 1 else ids[0])
        renamed.append(message)
    return renamed


def without_developers(conversation: Conversation) -> Conversation:
    """DeepSeek-V3.2's template names the role, and yet drops its messages."""
    messages = conversation.messages
    renamed = [replace(m, role="system") if m.role == "developer" else m for m in messages]
    return replace(conversation, messages=renamed)


def with_one_system_message(conversation: Conversation) -> Conversation:
    """Qwen3.5's template refuses a second one, and DeepSeek-R1's keeps only the last.

    Later instructions become the user's, since moving them to the front would cost the cache.
    """
    leading = list(itertools.takewhile(lambda m: m.role in INSTRUCTING, conversation.messages))
    messages = [replace(_joined(leading), role="system")] if leading else []
    later = conversation.messages[len(leading) :]
    for _, group in itertools.groupby(later, lambda m: m.role in ("user", *INSTRUCTING)):
        run = list(group)
        instructs = any(message.role in INSTRUCTING for message in run)
        messages += [replace(_joined(run), role="user")] if instructs else run
    return replace(conversation, messages=messages)


def with_complete_tools(conversation: Conversation) -> Conversation:
    """Hermes's template needs a description and parameters, and loops on a nullable type."""

    def without_nullable_type(shape: JsonObject) -> JsonObject:
        if isinstance(types := shape.get("type"), list) and "null" in types:
            shape["anyOf"] = [{"type": name} for name in shape.pop("type")]
        return shape

    def completed(function: JsonObject) -> JsonObject:
        parameters = function.get("parameters") or _NO_PARAMETERS
        parameters = rewritten(parameters, without_nullable_type)
        description = function.get("description") or ""
        return function | {"description": description, "parameters": parameters}

    tools = [tool | {"function": completed(tool["function"])} for tool in conversation.tools]
    return replace(conversation, tools=tools)


def _joined(run: list[Message]) -> Message:
    return replace(run[0], content="\n\n".join(message.text("\n") for message in run))


def _samples(*roles: Role) -> list[Conversation]:
    """A model may have one template for conversations with tools, and another for the rest."""
    messages = [Message(role, f"message {i}") for i, role in enumerate(roles)]
    return [Conversation(messages), with_complete_tools(Conversation(messages, [_BARE_TOOL]))]


# A template that fails on a repair's sample, and does not once that is repaired, always gets it.
REPAIRS: dict[Repair, list[Conversation]] = {
    without_developers: _samples("developer", "user"),
    with_one_system_message: _samples("system", "system", "user", "assistant", "system", "user"),
    with_complete_tools: [Conversation([Message("user", "hello")], [_BARE_TOOL])],
}
