"""What one worker is told at start-up. None means the platform's default."""

from typing import Literal

from msgspec import Meta, Struct

Role = Literal["prefill", "decode"]
Device = Literal["auto", "cpu", "cuda"]  # torch calls ROCm devices "cuda" too
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
LoadFormat = Literal["auto", "dummy"]
Backend = Literal["auto", "mori", "ipc", "shm", "tcp"]

# These are the shares of the free memory that the workers on one device take by default.
GPU_MEMORY_SHARE = 0.9
HOST_MEMORY_SHARE = 0.5  # A host's memory also serves the page cache, Ray, the router and the user.


def about(description: str, title: str | None = None) -> Meta:
    """Annotate a field with the help text of its flag or metric."""
    return Meta(description=description, title=title)


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class ParallelConfig(Settings, frozen=True, kw_only=True):
    """One process among a worker's tp x dp ranks. Each run of `tp` ranks shares a scheduler."""

    tp: int = 1
    dp: int = 1
    rank: int = 0
    rendezvous: str = ""  # where the ranks find each other; rank 0 opens it
    timeout_s: float = 120.0  # for the others to join, and then for each step and collective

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
    folder: str  # local; whoever builds the engine has downloaded the model
    load_format: LoadFormat = "auto"
    device: Device = "auto"
    gpu: int = 0  # ordinal among the visible GPUs
    dtype: Dtype = "auto"
    quantization: Literal["fp8"] | None = None  # an FP8 checkpoint needs no setting
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    # For weights, activations and the pool together. None takes a share of what is free now.
    memory_bytes: int | None = None
    kv_cache_tokens: int | None = None
    block_size: int = 16
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    speculative_tokens: int | None = None  # drafts that a step verifies for each sequence
    kernels: dict[str, str] = {}  # overrides of the platform table, by operation
    cpu_threads: int | None = None
    place: ParallelConfig = ParallelConfig()


class TransportConfig(Settings, frozen=True, kw_only=True):
    backend: Backend = "auto"
    # Lets `auto` use TCP on a machine with RDMA NICs, where that would hide a fault.
    allow_tcp_fallback: bool = False
    rdma_devices: tuple[str, ...] = ()  # empty for all that are active
    rdma_queue_pairs: int = 4  # for each peer
    rdma_region_bytes: int = 1 << 30  # lowered to what the NIC accepts
    # A peer that takes no bytes for this long has failed.
    timeout_s: float = 30.0


class HandoffConfig(Settings, frozen=True, kw_only=True):
    min_remote_tokens: int | None = None  # None takes the one that comes with each request
    checksums: bool = True
    same_rail: bool = False  # a scheduler pairs only with those of its own dp_rank
    # Seconds between decode steps while a prefill worker on the same GPU computes a prompt.
    shared_gpu_step_interval_s: float = 0.08
    # A peer that says nothing for this long is given up. A busy one still answers between steps.
    peer_timeout_s: float = 60.0
    # How long a live peer that was told to stop has to confirm it, before it is fenced.
    drain_timeout_s: float = 30.0
    # How often unanswered messages are repeated.
    repeat_s: float = 1.0
    # How often an idle pair proves its data path again.
    proof_interval_s: float = 10.0


class BatchLimits(Settings, frozen=True, kw_only=True):
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None


class WorkerConfig(Settings, frozen=True, kw_only=True):
    id: str  # new at each start
    role: Role
    engine: EngineConfig
    transport: TransportConfig = TransportConfig()
    handoff: HandoffConfig = HandoffConfig()
    # If given, the engine is built for the larger of each limit, and keeps to those of its role.
    limits_by_role: dict[Role, BatchLimits] = {}
    host: str = "127.0.0.1"  # the address that its ports bind and advertise
