"""The writer's end of a pair, and what every back end provides.

To add a transport, implement `Backend` and `Link`. `ThreadedLink` suits one whose writes block.

- The constructor runs in both workers. Register the whole pool and any host tier, or raise
  `ConfigError` with the fix.
- `offer` runs in the decode worker. Return what one writer needs to connect. A port that it opens
  demands the cluster's secret.
- `connect` runs in the prefill worker. Return a `Link`.
- `Link._start` or `ThreadedLink._send` runs in the prefill worker. Finish only once every byte can
  be read in the target, and fail only once the source is no longer read.
- `fence` runs in the decode worker. Return true only once no byte of that writer can land any more.
  Pages are reused on its word.

Then add its name to `BackendName` in `protocol/config.py` and to `open_backends` in
`transport/backends/selection.py`, and write the chart's schema again with `kvferry schema >
deploy/helm/kvferry/config.schema.json`. If it crosses a network, list it beside `mori` and `tcp` in
`transport/endpoint.py`, so that a failed connection counts as an unreachable peer. Describe each
figure of its `stats` in `worker/metrics.py`.

Import a vendor's package through `hardware/vendor.py` only.
"""

import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

import msgspec
import numpy as np

from hardware.memory import Pool
from hardware.pending import Pending
from protocol.errors import TransportError, WireError
from transport.process import Process
from transport.spans import LENGTH, SOURCE, TARGET, check_bounds, merge

if TYPE_CHECKING:
    from torch.cuda import Event

T = TypeVar("T")
MAX_QUEUED_WRITES = 1 << 16


def failed_write(problem: str) -> Pending[float]:
    def fail() -> float:
        raise TransportError(problem)

    return Pending(lambda: True, fail)


class Link(ABC):
    """A writer's connection to one target pool."""

    backend = ""
    reason = ""  # It says why this back end was chosen.

    def __init__(self, pool: Pool, target_bytes: int) -> None:
        self._pool, self._target_bytes = pool, target_bytes
        self._thread = ThreadPoolExecutor(1, "link")
        self._problem = ""
        self.closed = False

    def write(self, spans: np.ndarray, after: "Event | None" = None) -> Pending[float]:
        """Start moving the spans, once the step that `after` marks has run.

        The result is the monotonic time by which every byte could be read in the target's pool. A
        TransportError comes only once the source is no longer read. It breaks the link, and some
        bytes may still land, so the target must fence.
        """
        return self.write_from(self._pool, spans, after)

    def write_from(
        self, source: Pool, spans: np.ndarray, after: "Event | None" = None
    ) -> Pending[float]:
        """Write from the pool, or from the host tier that the endpoint was opened with."""
        if spans.dtype != np.int64 or spans.shape[1:] != (3,):
            raise WireError(f"spans are int64 rows of three, not {spans.dtype} {spans.shape}")
        check_bounds(spans, SOURCE, source.nbytes)
        check_bounds(spans, TARGET, self._target_bytes)
        if self._problem:
            return failed_write(self._problem)
        return self._start(source, spans[spans[:, LENGTH] > 0], after)

    def close(self) -> None:
        """Let go of the peer's pool once the writes in flight have ended. They may fail."""
        if not self.closed:
            self.closed = True
            self._break("it was closed")
            self._interrupt()
            self._thread.submit(self._release)
            self._thread.shutdown(wait=False)

    def _break(self, cause: object) -> None:
        self._problem = self._problem or f"the {self.backend} link is broken: {cause}"

    @abstractmethod
    def _start(self, source: Pool, spans: np.ndarray, after: "Event | None") -> Pending[float]: ...

    def _interrupt(self) -> None:  # noqa: B027
        """Hurry the write in flight to its end, where that is possible."""

    def _release(self) -> None:  # noqa: B027
        """Free the link's resources. It runs on the link's thread, after every write."""


class ThreadedLink(Link):
    """Sends one write after another, on a thread of its own."""

    _started = 0
    _finished = 0

    def _start(self, source: Pool, spans: np.ndarray, after: "Event | None") -> Pending[float]:
        if self._started - self._finished >= MAX_QUEUED_WRITES:
            self._break(f"{MAX_QUEUED_WRITES} writes are waiting")
            return failed_write(self._problem)
        self._started += 1
        sent = self._thread.submit(self._run, source, spans, after)
        return Pending(sent.done, sent.result)

    def _run(self, source: Pool, spans: np.ndarray, after: "Event | None") -> float:
        try:
            if not self._problem:
                self._send(source, merge(spans), after)
                return time.monotonic()
        except (OSError, TransportError) as error:
            self._break(error)
        finally:
            self._finished += 1
        raise TransportError(self._problem)

    @abstractmethod
    def _send(self, source: Pool, spans: np.ndarray, after: "Event | None") -> None:
        """Return once the bytes have arrived. It raises only once the source is no longer read."""


class Backend(ABC):
    """One way into a pool and out of it. Its constructor raises ConfigError if it cannot work."""

    nic = ""  # It names the RDMA NIC that the back end uses, if any.

    @abstractmethod
    def offer(self, writer_id: str, writer: Process) -> bytes:
        """Return what this writer needs to connect, or raise TransportError if it cannot."""

    @abstractmethod
    def fence(self, writer_id: str, writer: Process) -> bool:
        """Start shutting the writer out, and return whether that is complete."""

    @abstractmethod
    def connect(self, details: bytes) -> Link:
        """Connect to a target's offer. It may block, because it runs on a thread of its own."""

    def forget(self, writer_id: str) -> None:  # noqa: B027
        """Drop the records of a writer that has drained, or that chose another back end."""

    def revoked(self) -> list[str]:
        """Return the writers whose offers have stopped working since the last call."""
        return []

    def stats(self) -> dict[str, int]:
        return {}

    def close(self) -> None:  # noqa: B027
        """Stop listening, and free what the back end holds."""


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WireError(f"malformed {kind.__name__}: {error}") from error
