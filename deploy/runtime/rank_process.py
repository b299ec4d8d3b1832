"""Runs a rank as a child. Only from outside can a process be watched while it hangs or dies."""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from deploy.controller.bundle import hide, secrets_in
from deploy.log_stream import LogStream
from deploy.logs import as_json_line, dropped_notice
from deploy.runtime.messages import CrashReport, ProcessStatus
from protocol.cluster import LogFormat

LOG_VARIABLE = "KVFERRY_WORKER_LOG"
REPORT_BYTES = 16 << 10  # A CrashReport holds this much of the stacks, and of the output.
STOP_TIMEOUT_S = 4.0
# After SIGKILL, a GPU driver needs time to take back a whole GPU's pinned memory.
EXIT_TIMEOUT_S = 30.0
_ANSWER_S = 0.1
_STACKS_S, _DOOMED_ANSWER_S = 3.0, 0.5
_LINES, _LINE_BYTES = 200, 8 << 10
# Python looks for modules in its working folder first, and the user's may hold a `deploy`.
_ROOT = Path(__file__).resolve().parents[2]


class RankProcess:
    """Starts one rank's process, relays its output, and reports whether it answers or has ended."""

    def __init__(
        self, greetings: list[bytes], secret: str, log_format: LogFormat, env: dict[str, str]
    ) -> None:
        self._env = os.environ | {name: os.path.expandvars(value) for name, value in env.items()}
        self._secrets = [secret, *secrets_in(self._env)]
        self._stacks = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        near, far = socket.socketpair()
        with far:
            descriptors = [far.fileno(), self._stacks.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-m", "deploy.runtime.rank", *map(str, descriptors)],
                cwd=_ROOT,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
            )
        self._socket, self._connection = near, Connection(os.dup(near.fileno()))
        self._output: deque[str] = deque(maxlen=_LINES)
        self._relay = threading.Thread(target=self._relay_output, args=[log_format], daemon=True)
        self._relay.start()
        self._caller = ThreadPoolExecutor(1)
        self._asking: Future[None] = self._caller.submit(self._greet, greetings)
        self._report = b""
        self._stopped_at: float | None = None

    def tell(self, desired: bytes) -> ProcessStatus:
        """Send a DesiredState without waiting long. A rank that still owes an answer misses this
        one.
        """
        if self._asking.done():
            self._asking = self._caller.submit(self._ask, desired)
        wait([self._asking], _ANSWER_S)
        if self._process.poll() is not None:
            return ProcessStatus(report=self._report, ending=self._ending())
        now, stopped = time.monotonic(), self._state() == psutil.STATUS_STOPPED
        # The stop is timed from when it was first seen, because no controller may have polled for a
        # long time before.
        self._stopped_at = (self._stopped_at or now) if stopped else None
        return ProcessStatus(
            silent=not self._asking.done() or self._asking.exception() is not None,
            report=self._report,
            stopped_s=now - (self._stopped_at or now),
        )

    def inspect(self, doomed: bool) -> CrashReport:
        """Collect the rank's stacks and its last output.

        A `doomed` rank is about to be removed. If it does not answer, a signal makes it dump its
        stacks. That works in a hung process, but can crash one whose other threads still run.
        """
        alive = self._process.poll() is None
        state = self._state() if alive else self._ending()
        self._stacks.seek(0)  # The rank shares this offset, and would leave a hole of zeros.
        self._stacks.truncate(0)
        if alive and doomed:
            self._process.send_signal(signal.SIGCONT)
            if not self._ask_for_stacks(_DOOMED_ANSWER_S):
                self._process.send_signal(signal.SIGUSR1)
                self._await_stacks()
        elif alive:
            self._ask_for_stacks(_STACKS_S)
        # The main thread, which runs the worker, comes last.
        size = os.fstat(self._stacks.fileno()).st_size
        stacks = os.pread(self._stacks.fileno(), REPORT_BYTES, max(0, size - REPORT_BYTES))
        return CrashReport(
            pid=self._process.pid,
            process=state,
            stacks=stacks.decode(errors="replace"),
            output="\n".join(self._output.copy())[-REPORT_BYTES:],
        )

    def stop(self) -> None:
        """Return once the process is gone, and with it its memory."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for patience in (STOP_TIMEOUT_S, EXIT_TIMEOUT_S):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
            self._process.kill()

    def _greet(self, greetings: list[bytes]) -> None:
        for greeting in greetings:
            self._connection.send_bytes(greeting)

    def _ask(self, desired: bytes) -> None:
        self._connection.send_bytes(desired)
        self._report = self._connection.recv_bytes() or self._report

    def _ask_for_stacks(self, patience_s: float) -> bool:
        if not wait([self._asking], patience_s).done:
            return False
        self._asking = self._caller.submit(self._ask, b"")
        return bool(wait([self._asking], patience_s).done)

    def _await_stacks(self) -> None:
        deadline, size = time.monotonic() + _STACKS_S, 0
        while time.monotonic() < deadline:
            time.sleep(0.05)
            size, before = os.fstat(self._stacks.fileno()).st_size, size
            if size and size == before:
                return

    def _state(self) -> str:
        try:
            return psutil.Process(self._process.pid).status()
        except psutil.Error:
            return psutil.STATUS_DEAD

    def _ending(self) -> str:
        self._relay.join(1)
        if (code := self._process.returncode) < 0:
            names = {number.value: number.name for number in signal.Signals}
            return names.get(-code, f"signal {-code}")
        return ": ".join([f"exit status {code}", *list(self._output)[-1:]])[:500]

    def _relay_output(self, log_format: LogFormat) -> None:
        assert self._process.stdout
        # A rank writes its log straight into this pipe, so the reading must never pause.
        notice = functools.partial(dropped_notice, "worker", log_format)
        outputs = [LogStream(2, notice)]
        if path := self._env.get(LOG_VARIABLE):
            try:
                flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
                outputs.append(LogStream(os.open(path, flags, 0o666), notice))
            except OSError as error:
                print(f"cannot write to {LOG_VARIABLE}: {error}", file=outputs[0])
        while data := self._process.stdout.readline(_LINE_BYTES):
            line = hide(data.decode(errors="replace").rstrip(), self._secrets)
            if line:
                self._output.append(line)
                line = as_json_line(line, "worker") if log_format == "json" else line
                for output in outputs:
                    output.write(line + "\n")
