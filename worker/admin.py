"""Carries out the operator's commands that a router passes on to one scheduler."""

import gzip
import logging
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from engine.engine import Engine
from protocol.requests import CommandDone, ResetCache, StartProfile
from protocol.wire import MAX_FRAME_BYTES
from transport.channel import Address, ZmqChannel

log = logging.getLogger(__name__)

MAX_TRACE_BYTES = MAX_FRAME_BYTES // 2


@dataclass
class _Profile:
    """A profile that is being taken, and who waits for it."""

    profiler: torch.profiler.profile
    caller: Address
    command_id: int
    steps_left: int
    ends_at: float


class AdminCommands:
    """Resets the prefix cache and takes profiles, on the thread of the worker's loop."""

    ACCEPTS = ResetCache | StartProfile

    def __init__(self, engine: Engine, channel: ZmqChannel) -> None:
        self._engine, self._channel = engine, channel
        self._profile: _Profile | None = None

    def handle(self, caller: Address, command: ResetCache | StartProfile, now: float) -> None:
        if isinstance(command, ResetCache):
            self._reset_cache()
            self._channel.send(caller, CommandDone(command_id=command.command_id))
        elif error := self._start_profile(caller, command, now):
            self._channel.send(caller, CommandDone(command_id=command.command_id, error=error))

    def advance(self, launched: bool, now: float) -> None:
        """Count a turn of the loop, and end the profile if that is due."""
        if profile := self._profile:
            profile.steps_left -= launched
            if profile.steps_left <= 0 or now >= profile.ends_at:
                self._profile = None
                self._channel.send(profile.caller, _finish(profile))

    def _reset_cache(self) -> None:
        cache = self._engine.cache
        cache.prefixes.clear()
        if cache.host:
            cache.host.clear()
        log.info("the prefix cache was reset")

    def _start_profile(self, caller: Address, command: StartProfile, now: float) -> str:
        """Return why it cannot start, or nothing."""
        if self._profile:
            return "it is being profiled already"
        profiler = torch.profiler.profile()
        try:
            profiler.start()
        except RuntimeError as error:
            return f"torch's profiler did not start: {error}"
        ends_at = now + command.seconds
        self._profile = _Profile(profiler, caller, command.command_id, command.steps, ends_at)
        return ""


def _finish(profile: _Profile) -> CommandDone:
    try:
        profile.profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            profile.profiler.export_chrome_trace(str(path))
            trace = gzip.compress(path.read_bytes(), compresslevel=1)
    except (OSError, RuntimeError) as error:  # A full disk must not end the worker.
        return CommandDone(command_id=profile.command_id, error=f"it wrote no profile: {error}")
    if len(trace) > MAX_TRACE_BYTES:
        problem = f"the profile is over {MAX_TRACE_BYTES >> 20} MiB, so ask for fewer steps"
        return CommandDone(command_id=profile.command_id, error=problem)
    return CommandDone(command_id=profile.command_id, trace=trace)
