"""Recognises a process from another one on the same host, even after its pid is reused."""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

# These index the fields of /proc/PID/stat that follow the name.
_STATE, _THREADS, _START_TIME = 0, 17, 19


class Process(Struct, frozen=True):
    """Identifies a writer, so that a target on the same host can kill it and see it exit."""

    space: str  # It names the boot, pid namespace and user that `pid` belongs to, if known.
    pid: Annotated[int, Meta(gt=0, lt=1 << 31)]
    started: str  # The start time tells it from a later process with the same pid.

    @classmethod
    def current(cls) -> "Process":
        with suppress(OSError):
            # The /proc of an outer pid namespace shows other processes under our numbers.
            if os.readlink("/proc/self") == str(os.getpid()):
                boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
                space = f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
                return cls(space, os.getpid(), _stat(os.getpid())[_START_TIME])
        return cls("", os.getpid(), "")

    def is_visible(self) -> bool:
        return bool(self.space) and self.space == Process.current().space

    def has_exited(self) -> bool:
        """Return whether its last thread is known to be gone."""
        if not self.is_visible():
            return False
        try:
            stat = _stat(self.pid)
        except (FileNotFoundError, ProcessLookupError):
            return True
        # A process shows as a zombie as soon as its first thread has ended.
        finished = stat[_STATE] in "ZX" and int(stat[_THREADS]) <= 1
        return finished or stat[_START_TIME] != self.started

    def kill(self) -> None:
        if self.is_visible() and not self.has_exited():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
