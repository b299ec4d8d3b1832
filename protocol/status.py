"""What workers say about themselves. The controller gathers it, and routers watch it."""

from typing import Literal

from msgspec import Struct

from protocol.config import Role
from protocol.prefix import PrefixRule

WorkerState = Literal["starting", "ready", "draining", "failed"]


class ModelInfo(Struct, frozen=True, kw_only=True):
    max_model_len: int  # the most that the model, the settings and this worker's pool allow
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, float] = {}  # from the generation config, by SamplingParams name
    prefix_block: int
    prefix_rule: PrefixRule = PrefixRule()


class PageCounts(Struct, frozen=True):
    total: int = 0
    free: int = 0
    cached: int = 0
    held: int = 0  # by requests, transfers and quarantine


class PairStatus(Struct, frozen=True, kw_only=True):
    peer: str
    healthy: bool  # its last transfer was verified
    transport: str | None = None
    detail: str = ""  # why this transport was chosen, or why the pair is down
    refused: bool = False  # the fingerprints or transports can never match


class Traffic(Struct):
    """What a role counts. Each is a field of WorkerStatus too."""

    grants: int = 0
    kv_bytes_sent: int = 0
    kv_bytes_received: int = 0
    handoffs: int = 0  # received and verified
    transfer_s: float = 0.0  # what they took beyond computing the prompt
    bytes_by_transport: dict[str, int] = {}  # sent
    write_s_by_transport: dict[str, float] = {}  # for which each link had a write in flight
    handoff_failures: int = 0
    checksum_failures: int = 0
    busy_s: float = 0.0  # spent with sequences to compute
    sequence_s: float = 0.0  # the same, once for each of those sequences
    prompt_tokens: int = 0  # of the prompts that it served, wherever they were computed
    cached_tokens: int = 0  # of those, the ones that nobody computed
    first_tokens: int = 0  # requests whose answer began here
    first_token_s: float = 0.0  # their times to that token, from their arrival at a router

    def count_write(self, transport: str, size: int, seconds: float) -> None:
        # New dictionaries: another thread may be reading the last ones in a status.
        sizes, times = self.bytes_by_transport, self.write_s_by_transport
        self.kv_bytes_sent += size
        self.bytes_by_transport = sizes | {transport: sizes.get(transport, 0) + size}
        self.write_s_by_transport = times | {transport: times.get(transport, 0.0) + seconds}


class WorkerStatus(Struct, frozen=True, kw_only=True):
    """An entry of /v1/cluster, so fields may be added but not renamed."""

    id: str
    role: Role
    state: WorkerState
    detail: str = ""  # the start-up stage, or the reason for a failure
    fatal: bool = False  # it failed on its settings, so a restart would fail too
    pid: int = 0  # of its first rank
    pids: list[int] = []  # of every rank
    node: str = ""  # the address of its first rank's node
    tp: int = 1
    dp: int = 1
    dp_rank: int = 0
    # With dp above 1, its schedulers: each has an id, an address, pairs and a cache of its own,
    # and this entry holds their sums.
    ranks: "list[WorkerStatus]" = []
    restarts: int = 0  # how many workers have failed in its place
    last_failure: str = ""  # why the last of those failed
    last_crashed: str = ""  # the id of the last that had served, unless it was ended from outside
    address: str = ""  # of its request-plane port, as tcp://host:port
    metrics_url: str = ""
    model: ModelInfo | None = None
    device: str = ""
    card: str = ""  # its GPU's UUID
    kernels: dict[str, str] = {}
    transport: str | None = None  # those of its healthy pairs, joined by commas
    pairs: list[PairStatus] = []  # a decode worker's entries decide where traffic may go
    max_num_seqs: int = 0
    max_num_batched_tokens: int = 0
    kv_cache_tokens: int = 0
    prefix_caching: bool = True
    min_remote_tokens: int | None = None  # None leaves it to the router, request by request
    turns: int = 0  # of its loop, also while idle: this stops only if it or its GPU hangs
    running: int = 0
    waiting: int = 0
    prompt_tokens_computed: int = 0
    tokens_generated: int = 0
    preemptions: int = 0
    drafted_steps: int = 0
    accepted_drafts: int = 0
    grants: int = 0
    kv_bytes_sent: int = 0
    kv_bytes_received: int = 0
    handoffs: int = 0
    transfer_s: float = 0.0
    bytes_by_transport: dict[str, int] = {}
    write_s_by_transport: dict[str, float] = {}
    handoff_failures: int = 0
    checksum_failures: int = 0
    busy_s: float = 0.0
    sequence_s: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    first_tokens: int = 0
    first_token_s: float = 0.0
    refused_frames: int = 0
    pages: PageCounts = PageCounts()

    @property
    def schedulers(self) -> list["WorkerStatus"]:
        """What requests are placed on, and what pairs are made of."""
        return self.ranks or [self]


class Membership(Struct, frozen=True, kw_only=True):
    workers: list[WorkerStatus]
    unified: bool = False  # no prefill workers were asked for


class ClusterState(Struct, frozen=True, kw_only=True):
    membership: Membership
    # Of the first start-up only: once ready, a cluster replaces what fails.
    phase: Literal["starting", "ready", "failed"] = "starting"
    failure: str = ""
