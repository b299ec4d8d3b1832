"""Calls the actors of a worker's ranks, and never waits long for a slow one."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from ray.exceptions import ActorUnavailableError, RayActorError, RayError

from deploy.runtime.messages import VANISHED, ProcessStatus

_ANSWER = msgspec.msgpack.Decoder(ProcessStatus | list[ProcessStatus])


class ActorCalls:
    """Keeps at most one call open to each actor, and the last status of each rank."""

    def __init__(self, ranks: int, patience_s: float) -> None:
        self._patience_s = patience_s
        self._open: dict[int, asyncio.Future[bytes]] = {}
        self._processes = [ProcessStatus()] * ranks

    async def make(self, calls: Mapping[int, Callable[[], Any]]) -> list[ProcessStatus]:
        """Start these ranks' calls. An actor answers for its own rank, or for all of them."""
        for rank, call in calls.items():
            if rank not in self._open:
                self._open[rank] = asyncio.ensure_future(call())
        await asyncio.wait(self._open.values(), timeout=self._patience_s)
        for rank in [rank for rank, call in self._open.items() if call.done()]:
            try:
                answer = _ANSWER.decode(self._open.pop(rank).result())
            except ActorUnavailableError:
                continue  # The actor may come back.
            except RayError as error:
                answer = ProcessStatus(ending=describe_loss(error))
            if isinstance(answer, list):
                self._processes = answer
            else:
                self._processes[rank] = answer
        return list(self._processes)

    def cancel(self) -> None:
        for call in self._open.values():
            call.cancel()


def describe_loss(error: RayError) -> str:
    return VANISHED if has_vanished(error) else str(error).strip().splitlines()[-1]


def has_vanished(error: RayError) -> bool:
    return isinstance(error, RayActorError) and not error.actor_init_failed
