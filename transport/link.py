"""The writer's end of a pair, and what every back end provides."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import msgspec
import numpy as np

from hardware.memory import Pool
from protocol.errors import TransportError, WireError
from transport.process import Process
from transport.spans import LENGTH, SOURCE, TARGET, check_bounds, merge

if TYPE_CHECKING:
    from torch.cuda import Event

T = TypeVar("T")
MAX_QUEUED_WRITES = 1 << 16


class Transfer:
    def __init__(self, finished: Callable[[], bool]) -> None:
        self._finished = finished
        self.finished_at: float | None = None  # if the link knows it better than whoever polls

    def poll(self) -> bool:
        """Whether every byte can be read in the target's pool.

        A TransportError comes only once the source is no longer read. It breaks the link, and
        some bytes may still land, so the target must fence.
        """
        return self._finished()

    @classmethod
    def failed(cls, problem: str) -> "Transfer":
        def fail() -> bool:
            raise TransportError(problem)

        return cls(fail)


class Link(ABC):
    backend = ""
    reason = ""  # why this back end was chosen

    def __init__(self, pool: Pool, target_bytes: int) -> None:
        self._source_bytes, self._target_bytes = pool.nbytes, target_bytes
        self._thread = ThreadPoolExecutor(1, "link")
        self._problem = ""
        self.closed = False

    def write(self, spans: np.ndarray, after: "Event | None" = None) -> Transfer:
        """Start moving the spans, behind the step that `after` marks."""
        if spans.dtype != np.int64 or spans.shape[1:] != (3,):
            raise WireError(f"spans are int64 rows of three, not {spans.dtype} {spans.shape}")
        check_bounds(spans, SOURCE, self._source_bytes)
        check_bounds(spans, TARGET, self._target_bytes)
        if self._problem:
            return Transfer.failed(self._problem)
        return self._start(spans[spans[:, LENGTH] > 0], after)

    def close(self) -> None:
        """Let go of the peer's pool once the writes in flight are final. They may fail."""
        if not self.closed:
            self.closed = True
            self._break("it was closed")
            self._interrupt()
            self._thread.submit(self._release)
            self._thread.shutdown(wait=False)

    def _break(self, cause: object) -> None:
        self._problem = self._problem or f"the {self.backend} link is broken: {cause}"

    @abstractmethod
    def _start(self, spans: np.ndarray, after: "Event | None") -> Transfer: ...

    def _interrupt(self) -> None:  # noqa: B027
        """Hurry the write in flight to its end, where that is possible."""

    def _release(self) -> None:  # noqa: B027
        """Runs on the link's thread, as its last job."""


class ThreadedLink(Link):
    """Sends one write after another, on a thread of its own."""

    _started = 0
    _finished = 0

    def _start(self, spans: np.ndarray, after: "Event | None") -> Transfer:
        if self._started - self._finished >= MAX_QUEUED_WRITES:
            self._break(f"{MAX_QUEUED_WRITES} writes are waiting")
            return Transfer.failed(self._problem)
        self._started += 1
        sent: Future[bool] = self._thread.submit(self._run, spans, after)
        transfer = Transfer(lambda: sent.done() and sent.result())
        sent.add_done_callback(lambda _: setattr(transfer, "finished_at", time.monotonic()))
        return transfer

    def _run(self, spans: np.ndarray, after: "Event | None") -> bool:
        try:
            if not self._problem:
                self._send(merge(spans), after)
                return True
        except (OSError, TransportError) as error:
            self._break(error)
        finally:
            self._finished += 1
        raise TransportError(self._problem)

    @abstractmethod
    def _send(self, spans: np.ndarray, after: "Event | None") -> None:
        """Return once the bytes have arrived. Raise only once the source is no longer read."""


class Backend(ABC):
    """One way into a pool and out of it. Its constructor raises ConfigError if it cannot work."""

    @abstractmethod
    def offer(self, writer_id: str, writer: Process) -> bytes:
        """What this writer needs in order to connect, or a TransportError with why it cannot."""

    @abstractmethod
    def fence(self, writer_id: str, writer: Process) -> bool:
        """Start shutting the writer out, and say whether that is complete."""

    @abstractmethod
    def connect(self, details: bytes) -> Link:
        """Blocks, and so runs on a thread of its own."""

    def forget(self, writer_id: str) -> None:  # noqa: B027
        pass

    def revoked(self) -> list[str]:
        return []

    def stats(self) -> dict[str, int]:
        return {}

    def close(self) -> None:  # noqa: B027
        pass


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WireError(f"malformed {kind.__name__}: {error}") from error
