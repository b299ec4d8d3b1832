"""The messages between the controller and a rank.

They travel as msgpack, which ignores added fields, so a controller can adopt older workers. For the
same reason, a renamed field keeps its name on the wire.
"""

from msgspec import Struct, field

from deploy.controller.budgets import Budget, DeviceInfo
from protocol.cluster import ClusterConfig
from protocol.config import Role
from protocol.status import WorkerStatus

STARTING = "starting its process"
VANISHED = "with its Ray actor or node"


class Assignment(Struct, frozen=True, kw_only=True):
    """Tells a new rank's process which worker and rank it is."""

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
    """A worker's status, reduced to what another worker needs to pair with it.

    With each peer's own list of pairs, the controller's traffic would grow as the cube of the
    number of workers.
    """

    @classmethod
    def of(cls, status: WorkerStatus) -> WorkerStatus:
        names = "id", "role", "state", "address", "card", "dp_rank", "min_fetch_tokens"
        ranks = [cls.of(rank) for rank in status.ranks]
        return cls(ranks=ranks, **{name: getattr(status, name) for name in names})


class DesiredState(Struct, frozen=True, kw_only=True):
    """The state that the controller wants a rank in. It may safely be repeated or skipped."""

    worker_id: str  # A new id makes the worker switch to `role`.
    role: Role
    budget: Budget | None = None
    rendezvous: str = ""
    drain: bool = False
    evacuate: bool = False  # The drain still has time to move the cache.
    evacuation_is_urgent: bool = False  # That time is too short to wait for running requests.
    peers: list[WorkerStatus] | None = None  # This is None if the rank's list is up to date.
    peers_digest: int = 0
    # The controller has the lists of pairs with these digests. An earlier release sends None.
    known_pairs: list[bytes] | None = None


class RankStatus(Struct, frozen=True, kw_only=True):
    """A rank's answer to a DesiredState."""

    status: WorkerStatus
    device: DeviceInfo | None = field(default=None, name="site")
    rendezvous: str = ""
    peers_digest: int = 0
    # With a digest, the status has no pairs. They are encoded here, unless they were known.
    pairs_digest: bytes = b""
    pairs: bytes = b""


class ProcessStatus(Struct, frozen=True, kw_only=True):
    """A rank's process, as its actor sees it from outside."""

    report: bytes = b""  # This is the last RankStatus that it sent, encoded.
    silent: bool = False  # It has not answered the last DesiredState.
    stopped_s: float = 0.0  # A signal has kept it stopped for this long.
    ending: str = ""  # Once the process has ended, this says how.


class CrashReport(Struct, frozen=True, kw_only=True):
    """One rank's stacks and last output, for an incident or a support bundle."""

    host: str = ""
    pid: int = 0
    process: str  # This is the process's state, or how it ended.
    stacks: str = ""
    output: str = ""
