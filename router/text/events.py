"""What an answer is made of, in the order that the model writes it."""

from msgspec import Struct


class Reasoning(Struct, frozen=True, gc=False):
    """More of the reasoning. Only in Harmony may it follow another kind of event."""

    text: str


class Text(Struct, frozen=True, gc=False):
    """More of the text that is meant for the user."""

    text: str


class CallStart(Struct, frozen=True, gc=False):
    """A tool call begins. It lasts until an event other than CallArguments."""

    name: str


class CallArguments(Struct, frozen=True, gc=False):
    """More of the JSON object that holds the latest call's arguments."""

    text: str
    broken: bool = False  # The JSON has gone wrong, at or before the start of this text.


Event = Reasoning | Text | CallStart | CallArguments
