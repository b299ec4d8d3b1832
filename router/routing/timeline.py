"""Where one prompt spent its time, for its request's log line and trace."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from protocol.requests import BroughtTokens

StageName = Literal["queue", "prefill", "handoff", "decode"]


class Visit(NamedTuple):
    """One placement of a prompt."""

    at: float
    decode: str
    prefill: str | None  # With None, the decode worker was to compute the prompt.


class Stage(NamedTuple):
    """A stretch of a request's life, on the router's clock."""

    name: StageName
    start: float
    end: float
    worker: str = ""


@dataclass(slots=True)
class Timeline:
    """One prompt's milestones. Only RequestMetrics writes to it."""

    visits: list[Visit] = field(default_factory=list)
    # These are set when a decode worker first has the prompt's KV.
    prefilled: Visit | None = None
    prefill_s: float = 0.0
    handoff_s: float = 0.0
    brought: BroughtTokens = field(default_factory=BroughtTokens)

    def stages(self, arrived_at: float, ended_at: float) -> list[Stage]:
        """Divide the request's whole time. Failed attempts at the prompt count as queueing."""
        if not self.visits:
            return [Stage("queue", arrived_at, ended_at)]
        if not (ready := self.prefilled):
            last = self.visits[-1]
            prefill = Stage("prefill", last.at, ended_at, last.prefill or last.decode)
            return [Stage("queue", arrived_at, last.at), prefill]
        computed_at = max(arrived_at, ready.at - self.handoff_s)
        began_at = max(arrived_at, computed_at - self.prefill_s)
        stages = [
            Stage("queue", arrived_at, began_at),
            Stage("prefill", began_at, computed_at, ready.prefill or ready.decode),
        ]
        if ready.prefill:
            stages.append(Stage("handoff", computed_at, ready.at, ready.decode))
        homes = [ready, *(visit for visit in self.visits if visit.at > ready.at)]
        ends = [*(visit.at for visit in homes[1:]), ended_at]
        pairs = zip(homes, ends, strict=True)
        return stages + [Stage("decode", home.at, end, home.decode) for home, end in pairs]
