"""Sends the operator's commands to workers, and waits for their answers."""

import asyncio
import itertools
from collections.abc import Callable

from protocol.errors import ConfigError, UnreachableError
from protocol.requests import CommandDone, Message
from router.routing.link import WorkerLink


class WorkerCommands:
    """The commands that one scheduler has yet to answer."""

    def __init__(self, worker_id: str) -> None:
        self._worker_id = worker_id
        self._ids = itertools.count()
        self._answers: dict[int, asyncio.Future[CommandDone | None]] = {}

    async def ask(
        self, link: WorkerLink, command: Callable[[int], Message], timeout_s: float
    ) -> CommandDone:
        """Send the message that `command` makes of a new id."""
        if not link.up:
            raise UnreachableError(f"this router cannot reach {self._worker_id}")
        answer = self._answers[command_id := next(self._ids)] = asyncio.Future()
        try:
            link.send(command(command_id))
            done = await asyncio.wait_for(answer, timeout_s)
        except asyncio.TimeoutError:
            message = (
                f"{self._worker_id} did not answer in {timeout_s:g} s; is it an older version?"
            )
            raise UnreachableError(message) from None
        finally:
            del self._answers[command_id]
        if done is None:
            raise UnreachableError(f"{self._worker_id} went away")
        if done.error:
            raise ConfigError(f"{self._worker_id}: {done.error}")
        return done

    def answered(self, done: CommandDone) -> None:
        if (answer := self._answers.get(done.command_id)) and not answer.done():
            answer.set_result(done)

    def abandon(self) -> None:
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result(None)
