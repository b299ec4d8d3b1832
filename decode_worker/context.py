"""What the decode role shares with its peer sessions."""

from dataclasses import dataclass
from typing import Protocol

from engine.core.sequence import Sequence
from engine.engine import Engine
from protocol.config import HandoffConfig
from protocol.kv_transfer.handoff import TransferResult
from protocol.status import WorkerCounters
from transport.channel import ZmqChannel
from transport.ranks.rank_group import RankGroup


class HandoffListener(Protocol):
    """Hears how each handoff ends, unless it aborted that handoff itself."""

    def handoff_accepted(self, sequence: Sequence, result: TransferResult, seconds: float) -> None:
        """`seconds` is the part of the transfer that the prefill did not hide."""

    def handoff_failed(self, sequence: Sequence, reason: str) -> None: ...


@dataclass(slots=True)
class DecodeContext:
    """The parts of one decode worker."""

    id: str
    config: HandoffConfig
    engine: Engine
    rank_group: RankGroup
    channel: ZmqChannel
    counters: WorkerCounters
    listener: HandoffListener
