"""Runs an object in a child process, so that the caller survives if that process aborts."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec

from protocol import errors
from protocol.errors import KvferryError, TransportError

# Python looks for modules in its working folder first, and the user's may hold a `transport`.
_ROOT = Path(__file__).resolve().parent.parent


class ChildDied(TransportError):
    """The child process ended, or gave no answer in time."""


class Child:
    """Calls the methods of the object that `module` serves, with msgpack for arguments."""

    def __init__(
        self, module: str, timeout_s: float, environment: dict[str, str] | None = None
    ) -> None:
        self._timeout_s = timeout_s
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        near, far = socket.socketpair()
        with far:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, str(far.fileno())],
                cwd=_ROOT,
                env=os.environ | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[far.fileno()],
            )
        self._connection = Connection(near.detach())

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send_bytes(msgspec.msgpack.encode((method, arguments)))
            if not self._connection.poll(self._timeout_s):
                raise ChildDied(f"{method} gave no answer in {self._timeout_s:g} s")
            error, result = msgspec.msgpack.decode(self._connection.recv_bytes())
        except (EOFError, OSError):
            code = self.process.wait(self._timeout_s)
            end = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise ChildDied(f"{method} ended its process ({end}): {self._last_words()}") from None
        if error:
            raise getattr(errors, error)(result)
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()
        self._output.close()

    def _last_words(self) -> str:
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return " | ".join(lines[-3:]) or "it printed nothing"


def serve(target: object) -> None:
    """Answer calls in the child process. It exits with its parent, even during a call."""
    connection = Connection(int(sys.argv[1]))
    threading.Thread(target=_exit_after, args=[os.getppid()], daemon=True).start()
    while True:
        try:
            method, arguments = msgspec.msgpack.decode(connection.recv_bytes())
        except EOFError:
            os._exit(0)
        try:
            answer = None, getattr(target, method)(*arguments)
        except KvferryError as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
            answer = kind.__name__, str(error)  # type: ignore[assignment]
        connection.send_bytes(msgspec.msgpack.encode(answer))


def _exit_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
