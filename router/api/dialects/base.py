"""What a dialect must do: read a request, and write its reply."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from router.api.answer import Answer, Choice
from router.api.request import InferenceRequest
from router.errors import ApiError


class Reply(ABC):
    """Spells one answer: either by `whole`, or as server-sent events by the other methods."""

    @abstractmethod
    def whole(self) -> Iterator[bytes]:
        """Yield the JSON of an answer that is complete, piece by piece."""

    @abstractmethod
    def step(self, choice: Choice) -> bytes:
        """Return the events for a choice's new output. Only the first step must have some."""

    def large_step(self, choice: Choice) -> Iterator[bytes]:
        """Yield the same as `step` piece by piece, for a step that may repeat the prompt."""
        yield self.step(choice)

    @abstractmethod
    def ending(self) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...


class Dialect(ABC):
    """One request, as one API spells it."""

    # The core's errors name fields as Chat does. This maps those names to the dialect's own.
    field_names: ClassVar[dict[str, str]] = {}
    request: InferenceRequest

    @abstractmethod
    def __init__(self, raw: bytes) -> None:
        """Parse the body, and translate it into `request`."""

    @abstractmethod
    def reply(self, answer: Answer) -> Reply: ...

    def streams_error(self, error: ApiError) -> bool:
        """Whether a refusal is sent as a stream's events, instead of as an HTTP status."""
        return False

    def reworded(self, error: ApiError) -> ApiError:
        path = error.param or ""
        # The place within a field is dropped, since the translation has moved its parts.
        if name := self.field_names.get(re.split(r"[.\[]", path)[0]):
            message = name + str(error).removeprefix(path)
            return ApiError(error.status, message, param=name, code=error.code)
        return error
