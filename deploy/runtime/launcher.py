"""Starts a cluster's driver process, and removes its processes and files afterwards."""

import asyncio
import contextlib
import os
import re
import shutil
import socket
import sys
import sysconfig
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import msgspec
import psutil

from protocol.admin import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, SECRET_VARIABLE
from protocol.cluster import ClusterConfig
from protocol.errors import KvferryError

_RAY_TIMEOUT_S = 180.0
_EXIT_TIMEOUT_S = 20.0
_LONGEST_TEMP_DIR = 20  # Ray puts Unix sockets deep inside, and their paths are limited.
_RAY_PREFIX = re.compile(r"^\((WorkerActor|Controller) pid=[^)]*\) ")
# This message is dropped. Ray guesses at length why a worker died, and the controller says it in
# one line.
_RAY_OBITUARY = "A worker died or was killed while executing a task"


class LaunchSpec(msgspec.Struct):
    """What the driver is to run. It is sent over a socket, since others can read arguments."""

    config: ClusterConfig
    secret: str


class DriverReply(msgspec.Struct):
    """The driver's report: the control plane's address once it serves, or why it failed."""

    address: str = ""
    failure: str = ""


class DriverHandle:
    """The launcher's end of the connection to the driver process."""

    def __init__(self, replies: asyncio.StreamReader) -> None:
        self._replies = replies
        self.control_address: asyncio.Future[str] = asyncio.Future()

    async def watch(self) -> None:
        """Set `control_address` once it is known, and raise the reason if the cluster ever ends."""
        try:
            reply = await asyncio.wait_for(self._next_reply(), _RAY_TIMEOUT_S)
        except asyncio.TimeoutError:
            reply = DriverReply(failure=f"Ray did not start the controller in {_RAY_TIMEOUT_S:g} s")
        if reply.address:
            self.control_address.set_result(reply.address)
            reply = await self._next_reply()
        raise KvferryError(reply.failure)

    async def _next_reply(self) -> DriverReply:
        with contextlib.suppress(ConnectionError):
            if line := await self._replies.readline():
                return msgspec.json.decode(line, type=DriverReply)
        return DriverReply(failure="the connection to Ray was lost")


@contextlib.asynccontextmanager
async def launch(spec: LaunchSpec, on_log: Callable[[str], None]) -> AsyncIterator[DriverHandle]:
    """Run a driver for the length of the block. `on_log` gets each line of the cluster's output."""
    async with contextlib.AsyncExitStack() as cleanup:
        folder = make_ray_folder()
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "deploy.runtime.driver"),
                # Ray puts the working folder first on every worker's import path, so it must not be
                # the user's.
                cwd=folder,
                env=_environment(),
                stdin=theirs.fileno(),
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                # Ctrl-C goes only to the parent, which ends things in order.
                start_new_session=True,
            )
        assert process.stdout
        cleanup.callback(asyncio.create_task(_relay(process.stdout, on_log)).cancel)
        # The driver may have died without doing so.
        cleanup.callback(clean_up, process.pid, folder)
        cleanup.push_async_callback(_await_exit, process)
        replies, writer = await asyncio.open_connection(sock=ours)
        cleanup.callback(writer.close)
        writer.write(msgspec.json.encode(spec) + b"\n")
        yield DriverHandle(replies)


async def _await_exit(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(process.wait(), _EXIT_TIMEOUT_S)


def make_ray_folder() -> Path:
    short = len(tempfile.gettempdir()) <= _LONGEST_TEMP_DIR
    return Path(tempfile.mkdtemp(prefix="kvferry-", dir=None if short else "/tmp"))


def clean_up(session: int, folder: Path) -> None:
    """Kill every other process of the driver's session, and remove Ray's files."""
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    while (members := _members(session)) and time.monotonic() < deadline:
        for member in members:
            with contextlib.suppress(psutil.Error):
                member.kill()
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)


def _members(session: int) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            ours = process.pid not in (0, os.getpid()) and os.getsid(process.pid) == session
            if ours and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def _environment() -> dict[str, str]:
    """Return the environment for Ray and the workers, without the keys and the secret."""
    withheld = ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, SECRET_VARIABLE
    kept = {name: value for name, value in os.environ.items() if name not in withheld}
    return kept | {"PYTHONPATH": python_path()}


def python_path() -> str:
    """Return a PYTHONPATH with which a child in any folder imports this copy of our packages."""
    root = Path(__file__).resolve().parents[2]
    installed = root == Path(sysconfig.get_path("purelib")).resolve()
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return os.pathsep.join([*([] if installed else [str(root)]), *map(os.path.abspath, inherited)])


async def _relay(output: asyncio.StreamReader, on_log: Callable[[str], None]) -> None:
    while not output.at_eof():
        with contextlib.suppress(ValueError):  # A line that is too long is dropped.
            line = (await output.readline()).decode(errors="replace").rstrip()
            if line and _RAY_OBITUARY not in line:
                on_log(_RAY_PREFIX.sub("", line))
