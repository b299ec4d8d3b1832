"""What the prefill role shares with its peer sessions."""

from dataclasses import dataclass

from engine.engine import Engine
from protocol.status import WorkerCounters
from transport.channel import ZmqChannel
from transport.ranks.rank_group import RankGroup


@dataclass(slots=True)
class PrefillContext:
    """The parts of one prefill worker."""

    engine: Engine
    rank_group: RankGroup
    channel: ZmqChannel
    counters: WorkerCounters
