"""What the replay needs of a data set, so that one loop drives traces and ShareGPT."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from kvferry.bench.replay.sender import TurnSender
from protocol.errors import ConfigError


@dataclass(frozen=True)
class Planned:
    """A conversation that is ready to start."""

    turns: int
    start_s: float  # It starts this long into the run, which is 0 unless the data set is timed.
    play: Callable[[TurnSender, float], Awaitable[None]]  # It takes the time at which it was due.


@dataclass(frozen=True)
class Fit:
    """How much of a data set fits in the server's context."""

    max_model_len: int | None
    turns: int
    kept: int
    longest: int  # The longest turn has this many tokens, with its answer.

    def check(self) -> "Fit":
        if not self.kept:
            raise ConfigError(f"no conversation fits {self._advice()}")
        return self

    def __str__(self) -> str:
        if self.kept == self.turns:
            return f"{self.turns:,} turns, of up to {self.longest:,} tokens"
        left_out = f"{self.turns - self.kept:,} of {self.turns:,} turns are left out"
        return f"{left_out}, as a conversation ends once it outgrows {self._advice()}"

    def _advice(self) -> str:
        return (
            f"the context of {self.max_model_len:,} tokens. "
            f"The longest turn has {self.longest:,}: lower --length-scale to fit more"
        )


class ReplaySource(Protocol):
    """A data set that is scaled, and cut to the server's context."""

    timed: bool
    size: int  # One pass over the data has this many conversations.
    fit: Fit

    def plan(self, run: int) -> Iterator[Planned]:
        """Yield the same conversations for every run. They repeat unless they are timed."""
