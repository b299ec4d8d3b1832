"""What workers say about themselves. The controller gathers it, and routers watch it."""

from typing import Annotated, Literal

from msgspec import Struct

from protocol.config import Role, about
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


class WorkerCounters(Struct, kw_only=True):
    """The totals since a worker started, which its scheduler, role and loop add to.

    A field here is all that a counter needs. It appears in WorkerStatus and /v1/cluster, is summed
    over data-parallel ranks, and becomes a Prometheus counter with its description as help text.
    The metric's name is the field's title or name, with a final `_s` spelled as `_seconds`.
    A dictionary holds one total for each transport.
    """

    prompt_tokens: Annotated[int, about("Tokens of prompts served here, wherever computed")] = 0
    cached_tokens: Annotated[int, about("Prompt tokens that a prefix cache supplied")] = 0
    prompt_tokens_computed: Annotated[int, about("Prompt tokens computed or recomputed here")] = 0
    tokens_generated: Annotated[int, about("Tokens sampled")] = 0
    preemptions: Annotated[int, about("Sequences that gave up their pages to an older one")] = 0
    drafted_steps: Annotated[int, about("Steps of a sequence in which drafts were verified")] = 0
    accepted_drafts: Annotated[int, about("Draft tokens that equalled the sampled token")] = 0
    first_tokens: Annotated[int, about("Requests whose answer began here")] = 0
    first_token_s: Annotated[float, about("Time from arrival at a router to a first token")] = 0.0
    busy_s: Annotated[float, about("Time with sequences to compute")] = 0.0
    sequence_s: Annotated[float, about("Busy time, counted once for each sequence")] = 0.0
    grants: Annotated[int, about("Grants issued (decode) or accepted (prefill)")] = 0
    handoffs: Annotated[int, about("Handoffs received and verified")] = 0
    handoff_failures: Annotated[int, about("Handoffs that gave no readable pages")] = 0
    checksum_failures: Annotated[int, about("Handoffs whose pages failed their checksums")] = 0
    transfer_s: Annotated[float, about("Time that received handoffs took beyond prefill")] = 0.0
    kv_bytes_sent: Annotated[int, about("KV bytes written into decode workers' pools")] = 0
    kv_bytes_received: Annotated[int, about("KV bytes received and verified")] = 0
    refused_frames: Annotated[int, about("Frames that were malformed, or lacked the secret")] = 0
    bytes_by_transport: Annotated[
        dict[str, int], about("KV bytes written to decode workers", "written_bytes")
    ] = {}
    write_s_by_transport: Annotated[
        dict[str, float], about("Time with a write in flight, summed over links", "write_seconds")
    ] = {}

    def count_write(self, transport: str, size: int, seconds: float) -> None:
        # The dictionaries are replaced, because another thread may be reading them in a status.
        sizes, times = self.bytes_by_transport, self.write_s_by_transport
        self.kv_bytes_sent += size
        self.bytes_by_transport = sizes | {transport: sizes.get(transport, 0) + size}
        self.write_s_by_transport = times | {transport: times.get(transport, 0.0) + seconds}


class WorkerStatus(WorkerCounters, frozen=True):  # type: ignore[misc]
    """A snapshot of one worker. It is an entry of /v1/cluster, so no field may be renamed.

    It is not `kw_only`, which makes msgspec write its own fields before the counters.
    """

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
