"""Reads ShareGPT's conversations as alternating questions and answers."""

import logging
from itertools import groupby, pairwise
from pathlib import Path

import msgspec
from msgspec import Struct, field

from kvferry.jsonl import json_values
from kvferry.text_file import read_text
from protocol.errors import ConfigError

# The published files name the model that answered, where one might expect a role.
_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant"), "assistant"),
}

log = logging.getLogger(__name__)


class _Message(Struct):
    """One message as published."""

    speaker: str = field(name="from")
    value: str | None


class _Record(Struct):
    """One conversation as published."""

    conversations: list[_Message]


class Chat(Struct, frozen=True):
    """A conversation in which each question has an answer."""

    system: str
    turns: list[tuple[str, str]]


def read_sharegpt(path: Path) -> list[Chat]:
    """Read the conversations, except the many published ones in which no question is answered."""
    chats, unknown = [], set[str]()
    for place, value in json_values(str(path), read_text(path)):
        try:
            messages = msgspec.convert(value, _Record).conversations
        except msgspec.ValidationError as error:
            is_trace = isinstance(value, dict) and value.keys() & {"requests", "hash_ids"}
            hint = ": this looks like a trace, so use --dataset-name trace" if is_trace else ""
            raise ConfigError(f"{path}, {place}: {error}{hint}") from None
        for speaker in sorted({_speaker(m) for m in messages} - _ROLES.keys() - unknown):
            unknown.add(speaker)
            log.warning("%s, %s: messages from %r are left out", path, place, speaker)
        if (chat := _chat(messages)).turns:
            chats.append(chat)
    if not chats:
        raise ConfigError(f"{path} holds no conversation with a question and its answer")
    return chats


def _speaker(message: _Message) -> str:
    return message.speaker.strip().lower()


def _chat(messages: list[_Message]) -> Chat:
    """Chat templates want roles to alternate, so a speaker's messages in a row become one."""
    # Some texts hold half of a surrogate pair, which cannot be sent as UTF-8.
    said = [
        (_ROLES[_speaker(m)], m.value.encode(errors="replace").decode())
        for m in messages
        if m.value and not m.value.isspace() and _speaker(m) in _ROLES
    ]
    spoken = (message for message in said if message[0] != "system")
    joined = [
        (role, "\n\n".join(text for _, text in group))
        for role, group in groupby(spoken, key=lambda message: message[0])
    ]
    turns = [(asked, answer) for (role, asked), (_, answer) in pairwise(joined) if role == "user"]
    return Chat("\n\n".join(text for role, text in said if role == "system"), turns)
