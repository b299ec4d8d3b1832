"""The one description of a cluster. Each setting is also a flag of `kvferry serve`."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, field
from msgspec.structs import asdict, force_setattr, replace

from protocol.addresses import check_control_address
from protocol.config import (
    GPU_MEMORY_SHARE,
    HOST_MEMORY_SHARE,
    BackendName,
    BatchLimits,
    DeviceName,
    Dtype,
    EngineConfig,
    HandoffConfig,
    LoadFormat,
    ReuseConfig,
    Role,
    Settings,
    SpeculativeMethod,
    TransportConfig,
    WorkerConfig,
    about,
)
from protocol.errors import ConfigError

ROLES: tuple[Role, ...] = ("prefill", "decode")
PolicyName = Literal["cache-aware", "least-loaded", "round-robin"]
ToolCallFormat = Literal[
    "auto",
    "hermes",
    "llama3_json",
    "deepseek_v4",
    "qwen3_coder",
    "mistral",
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "glm47",
    "kimi_k2",
]
ReasoningFormat = Literal["auto", "think", "none"]
LogFormat = Literal["text", "json"]
Text = Annotated[str, Meta(min_length=1)]
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
SecondsOrZero = Annotated[float, Meta(ge=0, le=1e9)]
Share = Annotated[float, Meta(gt=0, le=1)]
S = TypeVar("S", bound=Settings)


class RoleSettings(Settings, frozen=True, kw_only=True):
    """Settings that may be given for the whole cluster or for one pool. The pool's value wins."""

    gpu_memory_utilization: Annotated[
        Share | None,
        about(
            "Each worker's share of the memory that is free at start-up. By default the workers "
            f"on a GPU split {GPU_MEMORY_SHARE} of it, "
            f"and those on a CPU split {HOST_MEMORY_SHARE} of the host's."
        ),
    ] = None
    kv_cache_tokens: Annotated[
        Positive | None, about("Tokens in each worker's KV pool, in place of what memory allows.")
    ] = None
    kv_offloading_size: Annotated[
        Annotated[float, Meta(ge=0, le=1e6)] | None,
        about("GiB of host memory in which each worker keeps the prefixes that its pool evicts."),
    ] = None
    max_num_seqs: Annotated[Positive | None, about("The most sequences in one step.")] = None
    max_num_batched_tokens: Annotated[
        Positive | None, about("The most tokens in one step. Longer prompts are read in chunks.")
    ] = None
    cpu_threads: Annotated[
        Positive | None, about("Threads for each worker. By default a host's cores are split.")
    ] = None
    ray_resource: Annotated[
        Text | None,
        about("A custom Ray resource, of which each rank takes 1. It keeps a pool on its nodes."),
    ] = None
    min_workers: Annotated[
        Count | None, about("The fewest workers that the autoscaler leaves in each pool.")
    ] = None
    max_workers: Annotated[
        Positive | None, about("The most workers that each pool may be scaled to.")
    ] = None
    env: Annotated[dict[Text, str], about("An environment variable for the workers.")] = field(
        default_factory=dict
    )


class PoolConfig(RoleSettings, frozen=True, kw_only=True):
    """The size and settings of the prefill pool or the decode pool."""

    workers: Count = 1
    tp: Annotated[
        Positive, about("Tensor parallelism: the ranks that share each request of a worker.")
    ] = 1
    dp: Annotated[
        Positive, about("Data-parallel attention, with the experts sharded over all of the ranks.")
    ] = 1
    ranks_per_node: Annotated[
        Positive | None,
        about("A worker's ranks on each of its nodes. By default, as many as Ray can pack."),
    ] = None

    @property
    def ranks(self) -> int:
        return self.tp * self.dp

    @property
    def ranks_together(self) -> int:
        """Return how many of a worker's ranks are meant to share a node."""
        return min(self.ranks_per_node or self.ranks, self.ranks)


class ClusterConfig(RoleSettings, frozen=True, kw_only=True):
    """Every setting of a cluster. The flags and the config file's keys are made from its fields."""

    model: Annotated[Text, about("A Hugging Face model id, or a folder.")]
    prefill: Annotated[
        PoolConfig, about("Prefill workers. With 0, decode workers compute every prompt.")
    ] = PoolConfig()
    decode: Annotated[PoolConfig, about("Decode workers.")] = PoolConfig()

    host: Annotated[Text, about("The address that the API listens on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), about("The API's port; 0 picks a free one.")] = 8000
    served_model_name: Annotated[Text | None, about("The model's name in the API.")] = None
    api_key: Annotated[Text | None, about("A key that clients must send.")] = None
    tenants_file: Annotated[
        Text | None,
        about("A YAML file of tenants' keys, weights and limits. Changes are followed."),
    ] = None
    admin_key: Annotated[Text | None, about("A key that opens the admin routes.")] = None
    otlp_traces_endpoint: Annotated[
        Text | None, about("The URL of an OpenTelemetry collector, for a trace of each request.")
    ] = None
    allowed_origins: Annotated[
        tuple[Text, ...], about("The origins of web pages that may call the API (CORS), or *.")
    ] = ()
    allow_credentials: Annotated[bool, about("Let those pages send cookies too.")] = False
    policy: Annotated[PolicyName, about("How requests are placed on workers.")] = "cache-aware"
    chat_template: Annotated[Text | None, about("A Jinja file to replace the model's.")] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any], about("Variables for the chat template, unless a request sets them.")
    ] = field(default_factory=dict)
    tool_call_parser: Annotated[ToolCallFormat, about("How the model writes tool calls.")] = "auto"
    reasoning_parser: Annotated[ReasoningFormat, about("How the model marks reasoning.")] = "auto"
    max_queued_requests: Annotated[
        Positive | None, about("Prompts that may wait for a worker. Further ones get 429.")
    ] = None
    max_body_bytes: Annotated[Positive | None, about("The largest request.")] = None
    max_buffered_bytes: Annotated[
        Positive | None, about("A router's memory for bodies and replies. Beyond it comes 429.")
    ] = None
    max_retries: Annotated[
        Count | None, about("How often a request is placed again after a worker failed it.")
    ] = None
    suspect_wait_s: Annotated[
        SecondsOrZero | None,
        about("How long a request that may have crashed a worker waits for a spare one."),
    ] = None
    queue_timeout_s: Annotated[
        Seconds | None, about("How long a request may wait for a worker with room.")
    ] = None
    unavailable_timeout_s: Annotated[
        Seconds | None, about("How long a request may wait while no worker is ready.")
    ] = None
    stall_timeout_s: Annotated[
        Seconds | None, about("How long a worker may say nothing about a request.")
    ] = None
    client_timeout_s: Annotated[
        Seconds | None, about("How long a client may take to send, or to read a finished reply.")
    ] = None
    fallback_grace_s: Annotated[
        Seconds | None, about("How long without prefill workers before decode ones read prompts.")
    ] = None

    revision: Annotated[Text | None, about("The model's branch, tag or commit on the hub.")] = None
    tokenizer: Annotated[
        Text | None, about("A model id or a folder, whose tokenizer and chat template are used.")
    ] = None
    tokenizer_revision: Annotated[
        Text | None, about("The tokenizer's branch, tag or commit on the hub.")
    ] = None
    load_format: Annotated[LoadFormat, about("With dummy, the weights are random.")] = "auto"
    device: Annotated[DeviceName, about("AMD GPUs are cuda too, as in torch.")] = "auto"
    dtype: Annotated[Dtype, about("The type of weights and activations.")] = "auto"
    quantization: Annotated[
        Literal["fp8"] | None, about("Quantize the weights as they load. FP8 ones need no flag.")
    ] = None
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], about("The type of the KV pool.")] = "auto"
    max_model_len: Annotated[
        Positive | None,
        about("The longest prompt plus answer. By default, what the model and both pools hold."),
    ] = None
    block_size: Annotated[
        Positive | None,
        about(
            "Tokens in a KV page. The default is 64 for V3, R1, Kimi and over 2^18 positions. "
            "V4 ignores it."
        ),
    ] = None
    enable_prefix_caching: Annotated[bool, about("Reuse the pages of earlier prompts.")] = True
    speculative_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=16)] | None,
        about("Tokens to draft and verify in each step, by the model's drafter or by n-grams."),
    ] = None
    speculative_method: Annotated[
        SpeculativeMethod | None,
        about("How drafts are made. By default, by the checkpoint's drafter, or else by n-grams."),
    ] = None
    enforce_eager: Annotated[bool, about("Capture no GPU graphs.")] = False
    kernels: Annotated[dict[Text, Text], about("The kernel to use for an operation.")] = field(
        default_factory=dict
    )
    tuned_tiles: Annotated[
        Text | None, about("A table from `kvferry tune`, at this path on every worker's node.")
    ] = None

    transport: Annotated[BackendName, about("How KV pages cross between workers.")] = "auto"
    allow_tcp_fallback: Annotated[
        bool, about("Let auto choose tcp on a machine whose RDMA NICs do not work.")
    ] = False
    rdma_devices: Annotated[
        tuple[Text, ...], about("The RDMA NICs to use. By default, all that are active.")
    ] = ()
    rdma_queue_pairs: Annotated[Positive | None, about("RDMA queue pairs for each peer.")] = None
    rdma_region_bytes: Annotated[
        Positive | None, about("The largest region to register. A NIC's own limit lowers it.")
    ] = None
    same_rail: Annotated[
        bool, about("Let rank i send only to rank i, for fabrics whose rails are isolated.")
    ] = False
    min_remote_tokens: Annotated[
        Count | None,
        about(
            "A decode worker computes a prompt with fewer uncached tokens itself. By default the "
            "router chooses the cheaper place for each prompt."
        ),
    ] = None
    shared_gpu_step_interval_s: Annotated[
        Annotated[float, Meta(ge=0, le=10)] | None,
        about(
            "Seconds between decode steps while a prefill worker on the same GPU computes a "
            "prompt. Less gives smoother streams, and more gives throughput."
        ),
    ] = None
    peer_timeout_s: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        about("Seconds that a worker waits for a peer's answer or write before it ends the pair."),
    ] = None
    drain_timeout_s: Annotated[
        Annotated[float, Meta(gt=0)] | None,
        about("Seconds that a prefill worker then has to finish its writes, before it is fenced."),
    ] = None
    checksums: Annotated[bool, about("Verify the contents of every page that crosses.")] = True
    kv_fetch: Annotated[
        bool, about("Fetch a prefix from any worker that has it cached, instead of computing it.")
    ] = True
    min_fetch_tokens: Annotated[
        Positive | None, about("The fewest tokens that a fetch must save.")
    ] = None
    fetch_timeout_s: Annotated[
        Seconds | None, about("How long a fetch may take before its tokens are computed instead.")
    ] = None

    control_address: Annotated[
        Text | None,
        about("The control plane's HOST:PORT, for further routers. They share KVFERRY_SECRET."),
    ] = None
    ray_address: Annotated[
        Text | None, about("Join the Ray cluster at HOST:PORT (or auto) instead of starting one.")
    ] = None
    startup_stall_timeout_s: Annotated[
        Seconds, about("How long a starting worker may go without progress.")
    ] = 600.0
    worker_stall_timeout_s: Annotated[
        Seconds, about("How long a ready worker may hang, or spend on one step, until replaced.")
    ] = 300.0
    drain_grace_s: Annotated[
        SecondsOrZero,
        about("How long requests may go on in a draining worker or router."),
    ] = 30.0
    max_surge: Annotated[
        Annotated[int, Meta(ge=0, le=1)],
        about("With 0, a pool's last worker is replaced in its place, with no wait for room."),
    ] = 1
    switchable: Annotated[
        bool, about("Build each worker for both pools' batch limits, so that it can switch roles.")
    ] = False
    autoscale: Annotated[bool, about("Resize the pools to hold the two targets.")] = False
    ttft_target_s: Annotated[
        Seconds | None, about("The autoscaler's target for the mean time to first token.")
    ] = None
    tpot_target_s: Annotated[
        Seconds | None, about("The autoscaler's target for the mean time per output token.")
    ] = None
    autoscale_window_s: Annotated[
        Seconds, about("How long the autoscaler watches before each decision.")
    ] = 30.0
    log_format: Annotated[LogFormat, about("With json, each log line is one object.")] = "text"

    def __post_init__(self) -> None:
        if self.decode.workers == 0:
            raise ConfigError("--decode must be at least 1: decode workers own the requests")
        if self.control_address:
            check_control_address(self.control_address)
        self._trim_keys()
        self._check_origins()
        endpoint = self.otlp_traces_endpoint
        if endpoint and not re.fullmatch(r"((grpc|https?)://)?[\w.:\[\]-]+(/\S*)?", endpoint):
            raise ConfigError("--otlp-traces-endpoint must look like grpc://localhost:4317")
        if self.autoscale and not (self.ttft_target_s and self.tpot_target_s):
            raise ConfigError("--autoscale needs --ttft-target-s and --tpot-target-s")
        for role in ROLES:
            self._check_bounds(role)
            if self.pool(role).kv_offloading_size and not self.enable_prefix_caching:
                raise ConfigError(
                    "--kv-offloading-size needs the prefix cache, which is turned off"
                )
        shapes = {(pool.tp, pool.dp) for pool in (self.prefill, self.decode)}
        if self.same_rail and self.prefill.workers and len(shapes) > 1:
            raise ConfigError(
                "--same-rail needs --prefill-tp equal to --decode-tp, "
                "and --prefill-dp equal to --decode-dp"
            )
        if self.speculative_method and self.speculative_tokens is None:
            raise ConfigError("--speculative-method needs --speculative-tokens")
        for name in (*self.env, *self.prefill.env, *self.decode.env):
            if name.endswith("_VISIBLE_DEVICES"):
                raise ConfigError(
                    f"set {name} for kvferry serve or for Ray, not through --env: "
                    "workers are given their GPUs, and must see each other's"
                )

    def _trim_keys(self) -> None:
        """A Secret that was made from a file ends with a line break, which no client can send."""
        for name in "api_key", "admin_key":
            if key := (getattr(self, name) or "").rstrip():
                force_setattr(self, name, key)

    def _check_origins(self) -> None:
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[\w.:\[\]-]+/?", origin, re.ASCII):
                raise ConfigError(
                    f"--allowed-origins: {origin} is not * or an origin such as https://example.com"
                )
        if self.allow_credentials and "*" in self.allowed_origins:
            raise ConfigError("--allow-credentials needs --allowed-origins to name each, without *")

    def _check_bounds(self, role: Role) -> None:
        pool = self.pool(role)
        if self.autoscale and pool.max_workers is None:
            raise ConfigError(f"--autoscale needs --max-workers or --{role}-max-workers")
        if pool.max_workers is not None and pool.workers > pool.max_workers:
            raise ConfigError(f"--{role} {pool.workers} is above max_workers, {pool.max_workers}")
        if pool.workers < (pool.min_workers or 0):
            raise ConfigError(f"--{role} {pool.workers} is below min_workers, {pool.min_workers}")
        if pool.ranks % pool.ranks_together:
            raise ConfigError(
                f"--{role}-ranks-per-node {pool.ranks_per_node} does not divide "
                f"a worker's {pool.ranks} ranks"
            )

    def pool(self, role: Role) -> PoolConfig:
        """Return a role's settings, with the cluster's filled in."""
        own: PoolConfig = getattr(self, role)
        return derive(PoolConfig, self, own, env=self.env | own.env)

    def without_keys(self) -> "ClusterConfig":
        """Only routers need the keys, so no other process is told them."""
        return replace(self, api_key=None, admin_key=None)

    @property
    def expects_switches(self) -> bool:
        return self.switchable or (self.autoscale and self.prefill.workers > 0)

    def obstacles_to_switching(self) -> list[str]:
        """List the settings in which the pools differ, and which a running worker cannot change."""
        free = {"workers", "min_workers", "max_workers"}
        if self.expects_switches:
            free.update(BatchLimits.__struct_fields__)
        prefill, decode = (asdict(self.pool(role)) for role in ROLES)
        return [name for name in prefill if name not in free and prefill[name] != decode[name]]

    def worker(self, worker_id: str, role: Role, host: str, **engine: Any) -> WorkerConfig:
        """Build a worker's config. `engine` has what its node decides: folder, GPU and budget."""
        limits = {each: derive(BatchLimits, self.pool(each)) for each in ROLES}
        if self.obstacles_to_switching() or limits["prefill"] == limits["decode"]:
            limits = {}
        fetches = self.kv_fetch and self.enable_prefix_caching
        return WorkerConfig(
            id=worker_id,
            role=role,
            host=host,
            engine=derive(EngineConfig, self, self.pool(role), **engine),
            transport=derive(TransportConfig, self, backend=self.transport),
            handoff=derive(HandoffConfig, self),
            reuse=derive(ReuseConfig, self, self.pool(role), kv_fetch=fetches),
            limits_by_role=limits,
            may_draft_later=True if self.expects_switches and self.speculative_tokens else UNSET,
        )


def derive(kind: type[S], *sources: Settings, **extra: Any) -> S:
    """Build `kind` from settings of the same name. Later sources win, and None leaves a default."""
    layers = [*map(asdict, sources), extra]
    given = {name: value for layer in layers for name, value in layer.items() if value is not None}
    return kind(**{name: given[name] for name in kind.__struct_fields__ if name in given})


def flag_name(*path: str) -> str:
    """Return a flag's name: ("decode", "tp") is --decode-tp, ("decode", "workers") --decode."""
    return "--" + "-".join(part for part in path if part != "workers").replace("_", "-")


def parse_cluster_config(settings: dict[str, Any]) -> ClusterConfig:
    try:
        return msgspec.convert(settings, ClusterConfig)
    except msgspec.ValidationError as error:
        where = re.search(r"`\$\.([\w.]+)", str(error))
        subject = flag_name(*where[1].split(".")) if where else "the settings"
        raise ConfigError(f"{subject}: {problem_in(error)}") from None


def problem_in(error: msgspec.DecodeError) -> str:
    """Return the error's text without msgspec's path, since users know a flag or a line instead."""
    problem = str(error).partition(" - at ")[0].replace("`", "")
    return problem if problem.startswith("JSON") else problem[0].lower() + problem[1:]
