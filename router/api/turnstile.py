"""Staggers heavy preprocessing, so that it does not pause the streams for long."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

# Work that lasts longer than this is in the tokenizer, which releases the GIL.
HEAD_START_S = 0.025
Result = TypeVar("Result")


class Turnstile:
    """Starts work in a thread pool one call at a time.

    Several busy threads would pass the GIL among themselves while the event loop waits for it.
    """

    def __init__(self, threads: Executor, head_start_s: float = HEAD_START_S) -> None:
        self._threads = threads
        self._head_start_s = head_start_s
        self._gate = asyncio.Lock()

    async def run(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Run `work`. The next call starts when this one ends, or has had its head start."""
        async with self._gate:
            result = asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
            try:
                await asyncio.wait([result], timeout=self._head_start_s)
            except asyncio.CancelledError:
                result.cancel()
                raise
        return await result
