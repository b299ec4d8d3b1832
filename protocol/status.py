"""What workers say about themselves. The controller gathers it, and routers watch it."""

from typing import Annotated, Literal

from msgspec import Struct

from protocol.config import Role, about
from protocol.prefix import PrefixRule

WorkerState = Literal["starting", "ready", "draining", "failed"]


class ModelInfo(Struct, frozen=True, kw_only=True):
    """What a router must know about the model that a worker has loaded."""

    # This is the most that the model, the settings and this worker's pool allow.
    max_model_len: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    # These come from the model's generation config, and have SamplingParams' names.
    sampling_defaults: dict[str, float] = {}
    prefix_block: int
    prefix_rule: PrefixRule = PrefixRule()


class PageCounts(Struct, frozen=True):
    """How many pages of a worker's KV pool are in each state."""

    total: int = 0
    free: int = 0
    cached: int = 0
    held: int = 0  # Requests, transfers and quarantine hold these.


class PairStatus(Struct, frozen=True, kw_only=True):
    """The state of one prefill-decode pair, as one of its two workers sees it."""

    peer: str
    healthy: bool  # Its last transfer was verified.
    transport: str | None = None
    detail: str = ""  # This says why the transport was chosen, or why the pair is down.
    refused: bool = False  # The fingerprints or the transports can never match.


# A worker with this as its `kernels["drafts"]` has loaded only the part of its drafter that stores
# KV rows, so it cannot become a decode worker.
STORES_ONLY = "kv_only"


class WorkerCounters(Struct, kw_only=True):
    """The totals since a worker started, which its scheduler, role and loop add to.

    A field here is all that a counter needs. It appears in WorkerStatus and /v1/cluster, is summed
    over data-parallel ranks, and becomes a Prometheus counter with its description as help text.
    The metric's name is the field's title or name, with a final `_s` spelled as `_seconds`.
    A dictionary holds one total for each value of a label, whose name follows `_by_` in its own.
    It is replaced and never changed, because another thread may be reading it in a status.
    """

    prompt_tokens: Annotated[int, about("Tokens of prompts served here, wherever computed")] = 0
    cached_tokens: Annotated[int, about("Prompt tokens that a prefix cache supplied")] = 0
    prompt_tokens_computed: Annotated[int, about("Prompt tokens computed or recomputed here")] = 0
    tokens_generated: Annotated[int, about("Tokens sampled")] = 0
    preemptions: Annotated[int, about("Sequences that gave up their pages to an older one")] = 0
    drafted_steps: Annotated[int, about("Steps of a sequence in which drafts were verified")] = 0
    accepted_drafts: Annotated[int, about("Draft tokens that equalled the sampled token")] = 0
    accepted_by_position: Annotated[
        dict[str, int], about("Accepted drafts, by place in their step", "accepted_drafts_per_pos")
    ] = {}
    first_tokens: Annotated[int, about("Requests whose answer began here")] = 0
    first_token_s: Annotated[float, about("Time from arrival at a router to a first token")] = 0.0
    busy_s: Annotated[float, about("Time with sequences to compute")] = 0.0
    sequence_s: Annotated[float, about("Busy time, counted once for each sequence")] = 0.0
    grants: Annotated[int, about("Grants issued (decode) or accepted (prefill)")] = 0
    handoffs: Annotated[int, about("Handoffs received and verified")] = 0
    handoff_failures: Annotated[int, about("Handoffs that gave no readable pages")] = 0
    checksum_failures: Annotated[int, about("Transfers whose pages failed their checksums")] = 0
    transfer_s: Annotated[float, about("Time that received handoffs took beyond prefill")] = 0.0
    device_hit_tokens: Annotated[int, about("Tokens found in this pool, of prompts begun here")] = 0
    fetched_tokens: Annotated[int, about("Tokens that fetches from other workers saved")] = 0
    fetches: Annotated[int, about("Fetches received and verified")] = 0
    fetch_failures: Annotated[int, about("Fetches that gave no readable pages")] = 0
    fetch_s: Annotated[float, about("Time that verified fetches took")] = 0.0
    fetched_bytes: Annotated[int, about("KV bytes that verified fetches brought")] = 0
    adopted_tokens: Annotated[int, about("Cached tokens taken over from draining workers")] = 0
    reloaded_tokens: Annotated[int, about("Tokens that reloads from host memory saved")] = 0
    reloads: Annotated[int, about("Prefixes reloaded from host memory and verified")] = 0
    reload_failures: Annotated[int, about("Reloads whose pages failed their checksums")] = 0
    reload_s: Annotated[float, about("Time that verified reloads took")] = 0.0
    reloaded_bytes: Annotated[int, about("KV bytes that verified reloads brought")] = 0
    offloaded_bytes: Annotated[int, about("KV bytes copied to host memory")] = 0
    kv_bytes_sent: Annotated[int, about("KV bytes written into other workers' pools")] = 0
    kv_bytes_received: Annotated[int, about("KV bytes received and verified")] = 0
    refused_frames: Annotated[int, about("Frames that were malformed, or lacked the secret")] = 0
    bytes_by_transport: Annotated[
        dict[str, int], about("KV bytes written to other workers", "written_bytes")
    ] = {}
    write_s_by_transport: Annotated[
        dict[str, float], about("Time with a write in flight, summed over links", "write_seconds")
    ] = {}

    def count_accepted_draft(self, position: int) -> None:
        counts, key = self.accepted_by_position, str(position)
        self.accepted_drafts += 1
        self.accepted_by_position = counts | {key: counts.get(key, 0) + 1}

    def count_write(self, transport: str, size: int, seconds: float) -> None:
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
    detail: str = ""  # This is the start-up stage, or the reason for a failure.
    fatal: bool = False  # It failed on its settings, so a restart would fail too.
    pid: int = 0  # This is the first rank's process.
    pids: list[int] = []  # These are every rank's processes.
    node: str = ""  # This is the address of the first rank's node.
    nodes: list[str] = []  # These are the addresses of all its nodes.
    tp: int = 1
    dp: int = 1
    dp_rank: int = 0
    # With dp above 1, these are its schedulers. Each has its own id, address, pairs and cache,
    # and this entry holds their sums.
    ranks: "list[WorkerStatus]" = []
    restarts: int = 0  # This many workers have failed in its slot.
    last_failure: str = ""  # This says why the last of those failed.
    # This is the id of the last one that failed while serving, unless it was ended from outside.
    last_crashed: str = ""
    address: str = ""  # This is its request-plane port, as tcp://host:port.
    protocol: int = 0  # This is the version of the frames on that port, or 0 until it is known.
    metrics_url: str = ""
    model: ModelInfo | None = None
    device: str = ""
    card: str = ""  # This is its GPU's UUID.
    kernels: dict[str, str] = {}
    transport: str | None = None  # This joins the transports of its healthy pairs with commas.
    # A decode worker's entries decide where traffic may go. Pairs that only fetch are left out.
    pairs: list[PairStatus] = []
    unlisted_pairs: int = 0  # In a large cluster, /v1/cluster leaves this many out of `pairs`.
    max_num_seqs: int = 0
    max_num_batched_tokens: int = 0
    kv_cache_tokens: int = 0
    kv_offloading_tokens: int = 0  # Its tier in host memory has room for this many.
    prefix_caching: bool = True
    min_remote_tokens: int | None = None  # None leaves it to the router, request by request.
    min_fetch_tokens: int | None = None  # With None, it neither fetches nor lets others fetch.
    continues_choices: bool = False  # It takes several begun choices in one request.
    same_rail: bool = False  # It reaches only the schedulers of its own dp_rank.
    evacuating: bool = False  # It is draining, and may yet move KV to other workers.
    turns: int = 0  # Its loop counts iterations even while idle, so this stops only in a hang.
    running: int = 0
    waiting: int = 0
    pages: PageCounts = PageCounts()

    @property
    def schedulers(self) -> list["WorkerStatus"]:
        """Return the statuses of its schedulers. Routers place requests on these, and they pair."""
        return self.ranks or [self]

    def may_speak(self, protocol: int) -> bool:
        return self.protocol in (0, protocol)


class Membership(Struct, frozen=True, kw_only=True):
    """Every worker of a cluster, as routers and /v1/cluster see them."""

    workers: list[WorkerStatus]
    unified: bool = False  # No prefill workers were asked for.


class ClusterState(Struct, frozen=True, kw_only=True):
    """What the controller streams to routers: the workers, and how start-up is going."""

    membership: Membership
    # The phase describes only the first start-up. Once ready, a cluster replaces what fails.
    phase: Literal["starting", "ready", "failed"] = "starting"
    failure: str = ""
