"""What the controller and a rank tell each other.

They travel as msgpack, which ignores added fields, so a controller can adopt older workers.
"""

from importlib import metadata

from msgspec import Struct, field

from deploy.controller.budgets import Budget, DeviceInfo
from protocol.cluster import ClusterConfig
from protocol.config import Role
from protocol.status import WorkerStatus

STARTING = "starting its process"
VANISHED = "with its Ray actor or node"


class Assignment(Struct, frozen=True, kw_only=True):
    worker_id: str
    role: Role
    rank: int
    # The rank uses the GPU with this number, modulo their count. None means that Ray reserves one.
    local_rank: int | None = field(name="seat")
    config: ClusterConfig
    secret: str
    version: str


class Node(Struct, frozen=True, kw_only=True):
    """What Ray knows about where a rank landed."""

    id: str
    host: str
    cores: int
    reserved_gpu: int | None


class PeerStatus(WorkerStatus, frozen=True, omit_defaults=True):  # type: ignore[misc]
    """What pairing needs. With each peer's own pairs, orders would grow as a cluster's cube."""

    @classmethod
    def of(cls, status: WorkerStatus) -> WorkerStatus:
        names = "id", "role", "state", "address", "card", "dp_rank"
        ranks = [cls.of(rank) for rank in status.ranks]
        return cls(ranks=ranks, **{name: getattr(status, name) for name in names})


class DesiredState(Struct, frozen=True, kw_only=True):
    """Says how things should be, so that it may be repeated or skipped."""

    worker_id: str  # a new one switches the role
    role: Role
    budget: Budget | None = None
    rendezvous: str = ""
    drain: bool = False
    peers: list[WorkerStatus] | None = None  # None if the rank has them
    peers_digest: int = 0


class RankStatus(Struct, frozen=True, kw_only=True):
    status: WorkerStatus
    device: DeviceInfo | None = field(default=None, name="site")
    rendezvous: str = ""
    peers_digest: int = 0


class ProcessStatus(Struct, frozen=True, kw_only=True):
    """A rank as its actor sees it."""

    report: bytes = b""  # the last that it gave
    silent: bool = False  # it has not answered the last order
    stopped_s: float = 0.0  # for how long a signal has held it
    ending: str = ""  # how its process ended


class CrashReport(Struct, frozen=True, kw_only=True):
    host: str = ""
    pid: int = 0
    process: str  # its state, or how it ended
    stacks: str = ""
    output: str = ""


def version() -> str:
    try:
        return metadata.version("kvferry")
    except metadata.PackageNotFoundError:
        return "unknown"
