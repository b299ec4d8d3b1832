"""What one worker is told at start-up. None means the platform's default."""

from typing import Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

Role = Literal["prefill", "decode"]
DeviceName = Literal["auto", "cpu", "cuda"]  # torch calls ROCm devices "cuda" too.
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
LoadFormat = Literal["auto", "dummy"]
SpeculativeMethod = Literal["dspark", "mtp", "ngram"]
BackendName = Literal["auto", "mori", "ipc", "shm", "tcp"]

# These are the shares of the free memory that the workers on one device take by default.
GPU_MEMORY_SHARE = 0.9
HOST_MEMORY_SHARE = 0.5  # A host's memory also serves the page cache, Ray, the router and the user.


def about(description: str, title: str | None = None) -> Meta:
    """Annotate a field with the help text of its flag or metric."""
    return Meta(description=description, title=title)


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of all settings, which are immutable and refuse unknown keys."""


class ParallelConfig(Settings, frozen=True, kw_only=True):
    """One process's place among a worker's tp x dp ranks. Each `tp` in a row share a scheduler."""

    tp: int = 1
    dp: int = 1
    rank: int = 0
    rendezvous: str = ""  # The ranks meet at this address, which rank 0 opens.
    # This limits the wait for others to join, and each step and collective.
    timeout_s: float = 120.0

    @property
    def size(self) -> int:
        return self.tp * self.dp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    @property
    def dp_rank(self) -> int:
        return self.rank // self.tp


class EngineConfig(Settings, frozen=True, kw_only=True):
    """The settings of one rank's engine: its model, device, memory and batch limits."""

    folder: str  # The model must already have been downloaded to this local folder.
    load_format: LoadFormat = "auto"
    device: DeviceName = "auto"
    gpu: int = 0  # This is an ordinal among the visible GPUs.
    dtype: Dtype = "auto"
    quantization: Literal["fp8"] | None = None  # An FP8 checkpoint needs no setting.
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    # This covers weights, activations and the KV pool. None takes a share of what is free now.
    memory_bytes: int | None = None
    kv_cache_tokens: int | None = None
    block_size: int = 16
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    speculative_tokens: int | None = None  # A step verifies this many draft tokens per sequence.
    kernels: dict[str, str] = {}  # These override the platform's defaults, by operation.
    # Unlike None, UNSET keeps the stored digest of a worker's settings as it was released.
    tuned_tiles: str | UnsetType = UNSET
    tokenizer: str | UnsetType = UNSET  # This local folder's tokenizer replaces the model's.
    speculative_method: SpeculativeMethod | UnsetType = UNSET  # By default the checkpoint decides.
    prefill_only: bool | UnsetType = (
        UNSET  # It never samples, so it loads nothing that only drafts.
    )
    cpu_threads: int | None = None
    # The stored digest of a worker's settings knows this field by its earlier name.
    parallel: ParallelConfig = field(default=ParallelConfig(), name="place")

    @property
    def tokenizer_folder(self) -> str:
        return self.folder if self.tokenizer is UNSET else self.tokenizer


class TransportConfig(Settings, frozen=True, kw_only=True):
    """The settings of the back ends that move KV pages between workers."""

    backend: BackendName = "auto"
    # This lets `auto` use TCP on a machine with RDMA NICs, where that could hide a fault.
    allow_tcp_fallback: bool = False
    rdma_devices: tuple[str, ...] = ()  # If this is empty, all active NICs are used.
    rdma_queue_pairs: int = 4  # Each peer gets this many.
    rdma_region_bytes: int = 1 << 30  # It is lowered to what the NIC accepts.
    # A peer that takes no bytes for this long has failed.
    timeout_s: float = 30.0


class HandoffConfig(Settings, frozen=True, kw_only=True):
    """The settings of pairing, and of the KV handoff from a prefill to a decode worker."""

    min_remote_tokens: int | None = None  # None leaves it to the router, request by request.
    checksums: bool = True
    same_rail: bool = False  # If set, a scheduler pairs only with those of its own dp_rank.
    # Decode steps are this far apart while a prefill worker on the same GPU computes a prompt.
    shared_gpu_step_interval_s: float = 0.08
    # A peer that says nothing for this long is given up. A busy one still answers between steps.
    peer_timeout_s: float = 60.0
    # A live peer that was told to stop has this long to confirm it, and is then fenced.
    drain_timeout_s: float = 30.0
    # Unanswered messages are repeated this often.
    repeat_s: float = 1.0
    # An idle pair verifies its data path this often.
    proof_interval_s: float = 10.0


class ReuseConfig(Settings, frozen=True, kw_only=True):
    """The settings by which a worker reuses KV that is not in its own pool."""

    kv_fetch: bool = True  # It fetches cached prefixes from other workers, and gives them its own.
    min_fetch_tokens: int = 256  # A fetch must save at least this many tokens.
    # A fetch that has taken this long is given up, and its tokens are computed.
    fetch_timeout_s: float = 10.0
    kv_offloading_size: float = 0.0  # The worker's ranks share this many GiB of host memory.


class BatchLimits(Settings, frozen=True, kw_only=True):
    """The limits on one step's batch, which may differ between the two roles."""

    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None


class WorkerConfig(Settings, frozen=True, kw_only=True):
    """Everything that one rank of a worker is started with."""

    id: str  # A worker's id is new at each start.
    role: Role
    engine: EngineConfig
    transport: TransportConfig = TransportConfig()
    handoff: HandoffConfig = HandoffConfig()
    reuse: ReuseConfig = ReuseConfig()
    # If given, the engine is built for the larger of each limit, and keeps to those of its role.
    limits_by_role: dict[Role, BatchLimits] = {}
    # If set, a prefill worker loads all of its drafter, since it may have to decode.
    may_draft_later: bool | UnsetType = UNSET
    host: str = "127.0.0.1"  # Its ports bind and advertise this address.
