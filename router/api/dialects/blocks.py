"""What the replies of Responses and Messages share: they are lists of blocks."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

from router.api.answer import Answer, Choice
from router.api.dialects.base import Reply
from router.api.pieces import encode
from router.text.conversation import JsonObject
from router.text.events import CallArguments, CallStart, Event, Reasoning, Text


def named_event(name: str, /, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))


class BlockReply(Reply):
    """Groups a choice's events into blocks: of reasoning, of text, or of one tool call.

    A whole reply is what the stream adds up to, so the two cannot disagree.
    """

    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._continued_by: type | None = None  # Events of this type add to the open block.

    def whole(self) -> Iterator[bytes]:
        for _ in self._events(self._answer.choices[0]):
            pass  # Joining the events of a long answer would hold the GIL, to no purpose.
        yield encode(self._snapshot())

    def step(self, choice: Choice) -> bytes:
        return b"".join(self._events(choice))

    def _events(self, choice: Choice) -> Iterator[bytes]:
        if choice.is_first:
            yield self._begin()
        for event in choice.events:
            if type(event) is not self._continued_by:
                if self._continued_by:
                    yield self._close_block(cut_off=False)
                yield self._open_block(event)
                self._continued_by = CallArguments if type(event) is CallStart else type(event)
            if not isinstance(event, CallStart):
                yield self._add_to_block(event)
        if choice.finish_reason and self._continued_by:
            in_call = self._continued_by is CallArguments and not choice.parser.called
            yield self._close_block(cut_off=in_call or choice.finish_reason == "length")

    @abstractmethod
    def _begin(self) -> bytes: ...

    @abstractmethod
    def _open_block(self, first: Event) -> bytes: ...

    @abstractmethod
    def _add_to_block(self, event: Reasoning | Text | CallArguments) -> bytes:
        """This runs for every token."""

    @abstractmethod
    def _close_block(self, cut_off: bool) -> bytes: ...

    @abstractmethod
    def _snapshot(self) -> JsonObject:
        """Return the reply, once its last block is closed."""
