"""An output that never makes its writer wait or fail, whatever becomes of the file behind it."""

import io
import os
import select
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

BACKLOG_BYTES = 4 << 20
_PAUSE_S = 0.005  # Lines gather for this long, so that a busy process seldom wakes the thread.


class LogStream(io.TextIOBase):
    """Queues whole lines for a thread that writes them to a file descriptor.

    Lines are dropped while the backlog is full or writes fail, and `on_drop` gets their number.
    When writing works again, so does `notice`, which returns the line that marks the gap.
    """

    encoding = "utf-8"

    def __init__(
        self,
        descriptor: int,
        notice: Callable[[int], str],
        on_drop: Callable[[int], None] = lambda lines: None,
    ) -> None:
        self._descriptor, self._notice, self._on_drop = descriptor, notice, on_drop
        self._queue: SimpleQueue[bytes] = SimpleQueue()
        # The thread never takes this lock, since at exit Python may freeze it anywhere.
        self._lock = threading.RLock()
        self._unfinished = ""
        self._queued_bytes = self._refused_lines = 0  # These are changed under the lock.
        self._handled_bytes = self._failed_lines = 0  # Only the thread changes these.
        self._torn = False  # A write failed within a line.
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def write(self, text: str) -> int:
        with self._lock:
            lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
            self._enqueue(lines + newline)
        return len(text)

    def flush(self) -> None:
        """Queue an unfinished line, such as a spinner's. Only `drain` waits."""
        if self._unfinished:
            with self._lock:
                text, self._unfinished = self._unfinished, ""
                self._enqueue(text)

    def drain(self, timeout_s: float) -> None:
        self.flush()
        deadline = time.monotonic() + timeout_s
        while self._handled_bytes < self._queued_bytes and time.monotonic() < deadline:
            time.sleep(_PAUSE_S)

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def _enqueue(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        if self._queued_bytes - self._handled_bytes + len(data) > BACKLOG_BYTES:
            self._refused_lines += text.count("\n")
            self._on_drop(text.count("\n"))
        elif data:
            self._queued_bytes += len(data)
            self._queue.put(data)

    def _run(self) -> None:
        reported, following = 0, b""
        while True:
            # A pipe keeps writes of up to PIPE_BUF whole, when several processes share it.
            batch, following = following or self._queue.get(), b""
            while not (following or self._queue.empty()):
                following = self._queue.get()
                if len(batch) + len(following) <= select.PIPE_BUF:
                    batch, following = batch + following, b""
            if lost := self._write(batch).count(b"\n"):
                self._failed_lines += lost
                self._on_drop(lost)
            elif (dropped := self._refused_lines + self._failed_lines) > reported:
                unwritten = self._write(f"{self._notice(dropped - reported)}\n".encode())
                reported = reported if unwritten else dropped
            self._handled_bytes += len(batch)
            if not following:
                time.sleep(_PAUSE_S)

    def _write(self, data: bytes) -> bytes:
        """Return the part that could not be written."""
        rest = b"\n" + data if self._torn else data
        while rest:
            try:
                count = os.write(self._descriptor, rest)
            except BlockingIOError:
                time.sleep(_PAUSE_S)
            except OSError:
                break
            else:
                self._torn = count < len(rest) and not rest[:count].endswith(b"\n")
                rest = rest[count:]
        return rest[-len(data) :]
