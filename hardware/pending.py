"""The one future type of a worker, whose single thread polls everything and never blocks."""

import types
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Pending(Generic[T]):
    """A result that a GPU, another thread or another rank has yet to produce.

    It is made of two functions, as in `Pending(future.done, future.result)` for a thread or
    `Pending(event.query, read_back)` for a GPU. `done` never blocks. `result` raises the
    operation's error, if it had one. Call it before `done` is true only where the maker says that
    it then waits.
    """

    done: Callable[[], bool]
    result: Callable[[], T]
    # This gives the result up. It matters only where the result holds a resource.
    cancel: Callable[[], None] = lambda: None

    def poll(self) -> T | None:
        """Return the result, or None while the operation is still running."""
        return self.result() if self.done() else None

    def __await__(self) -> Generator[None, None, T]:
        """Let a coroutine under `spawn` wait for the result. No asyncio loop is involved."""
        while not self.done():
            yield
        return self.result()


@types.coroutine
def next_poll() -> Generator[None, None, None]:
    """Suspend a coroutine under `spawn` until it is polled again."""
    yield


def spawn(coroutine: Coroutine[Any, Any, T]) -> Pending[T]:
    """Run a coroutine up to its first wait. From there it advances only while it is polled."""
    results: list[T] = []

    def done() -> bool:
        if not results:
            try:
                coroutine.send(None)
            except StopIteration as end:
                results.append(end.value)
        return bool(results)

    done()
    return Pending(done, lambda: results[0])
