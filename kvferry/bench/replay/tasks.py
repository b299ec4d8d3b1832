"""A stand-in for asyncio.TaskGroup, which Python 3.10 lacks."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

Start = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[Start]:
    """Yield a function that starts a task. The block waits for all, and an error cancels them."""
    tasks: list[asyncio.Task[None]] = []

    def start(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        tasks.append(asyncio.create_task(work))
        return tasks[-1]

    try:
        yield start
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
