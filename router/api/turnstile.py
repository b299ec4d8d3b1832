"""Starts heavy work in threads one piece at a time, so that streams get their turn between."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

# Work that lasts longer is in the tokenizer, which lets other threads run.
HEAD_START_S = 0.025
Result = TypeVar("Result")


class Turnstile:
    """Keeps threads from passing the interpreter among themselves while the event loop waits."""

    def __init__(self, threads: Executor, head_start_s: float = HEAD_START_S) -> None:
        self._threads = threads
        self._head_start_s = head_start_s
        self._gate = asyncio.Lock()

    async def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """The next piece starts when this one ends, or once it has had its head start."""
        async with self._gate:
            result = asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
            try:
                await asyncio.wait([result], timeout=self._head_start_s)
            except asyncio.CancelledError:
                result.cancel()
                raise
        return await result
