"""What the parts of a connector share."""

from collections.abc import Callable
from dataclasses import dataclass

from engine.engine import Engine
from protocol.config import HandoffConfig, ReuseConfig
from protocol.status import WorkerCounters
from transport.channel import ZmqChannel
from transport.ranks.rank_group import RankGroup

RETIRING = "the worker is stopping, or changing its role"


@dataclass(slots=True)
class WorkerContext:
    """The parts of one scheduler's rank."""

    id: str  # It changes with the worker's role.
    config: HandoffConfig
    reuse: ReuseConfig
    engine: Engine
    rank_group: RankGroup
    channel: ZmqChannel
    counters: WorkerCounters
    clock: Callable[[], float]  # The simulator runs a worker on modelled time.
