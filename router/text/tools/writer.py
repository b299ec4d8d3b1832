"""Turns what a format's reader finds into events, once it is sure to be a call."""

import math

from router.text.conversation import JsonObject
from router.text.events import CallArguments, CallStart, Event


class CallWriter:
    """Holds calls back while they may still turn out to be text. A sent call cannot be recalled."""

    def __init__(self, events: list[Event], tools: dict[str, JsonObject], parallel: bool) -> None:
        self.tools = tools
        self.sent = 0
        self.quoted = False  # The calls stand in reasoning or in code, so all of them are held.
        self.follows_call = False  # Only white space lies between the last call and this one.
        self.known_only = False  # The answer may be JSON that merely looks like a call.
        self.streaming = False  # The latest call has been sent, and its arguments follow at once.
        self.complete = True  # The latest call's arguments have ended.
        self.broken = False
        self._events = events
        self._parallel = parallel
        self._held: list[CallStart | CallArguments] = []
        self._patience = math.inf

    @property
    def holding(self) -> bool:
        return bool(self._held)

    @property
    def _wanted(self) -> bool:
        return self._parallel or self.sent == 1

    def start(self, name: str, patience: float) -> None:
        """Begin a call, which is sent once its arguments have over `patience` characters."""
        self._held.append(CallStart(name))
        self._patience = math.inf if self.quoted else patience
        self.streaming = self.complete = self.broken = False

    def write(self, arguments: str) -> None:
        if not self.streaming:
            self._held.append(CallArguments(arguments, self.broken))
            self._patience -= len(arguments)
            if self._patience < 0:
                self.send()
        elif arguments and self._wanted:
            self._events.append(CallArguments(arguments, self.broken))

    def send(self) -> None:
        for event in self._held:
            self.sent += isinstance(event, CallStart)
            if self._wanted and (isinstance(event, CallStart) or event.text):
                self._events.append(event)
        self._held.clear()
        self.streaming = True

    def mark_broken(self) -> None:
        """The latest call's JSON is beyond repair. If it is still held, it stays so."""
        self.broken = True
        self._patience = math.inf

    def cut_off(self) -> None:
        """The text ends here. Send a call that only waited for more of its arguments."""
        if self._held and self._patience < math.inf:
            self.send()

    def discard(self) -> None:
        self._held.clear()
        self.streaming, self.complete, self.broken = False, True, False
