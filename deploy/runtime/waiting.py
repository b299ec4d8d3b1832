"""Waits for several workers at once, where one that fails or is late must not hold up the rest."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterable


async def wait_for_all(calls: Iterable[Awaitable[object]], timeout_s: float) -> None:
    """Return once every call has ended in any way, or the time is up."""
    ended = asyncio.gather(*calls, return_exceptions=True)
    # If the caller is cancelled, asyncio would log a traceback because nobody read the outcome.
    ended.add_done_callback(lambda future: future.cancelled() or future.exception())
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(ended, timeout_s)
