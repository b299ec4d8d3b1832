"""Detects CPU, CUDA or ROCm, and holds the one table of their defaults.

torch is imported only where needed, so that a controller on a host without GPUs stays small.
"""

import logging
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil
from msgspec import structs

from hardware.distributed.parallel_state import ParallelState
from hardware.tiles import TileTable, read_tiles
from hardware.vendor import GLUON_VERSIONS, has_gluon, has_triton, triton_modules
from protocol.config import GPU_MEMORY_SHARE, HOST_MEMORY_SHARE, EngineConfig
from protocol.errors import ConfigError

log = logging.getLogger(__name__)

CGROUP_ROOT = Path("/sys/fs/cgroup")
GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
# This is a workgroup's shared memory (LDS) on the AMD cards that our kernels are written for.
CDNA_LDS_BYTES = {"gfx942": 64 << 10, "gfx950": 160 << 10}
BFLOAT16_ON_GPU = ("auto", "bfloat16")

# These are each operation's kernels. "torch" is the reference, which runs anywhere.
KERNEL_CHOICES = {
    "linear": ("tma", "triton", "onednn", "torch"),
    "norm": ("triton", "torch"),
    "activation": ("triton", "torch"),
    "rope": ("triton", "torch"),
    "decode_attention": ("triton", "torch"),
    "prefill_attention": ("cudnn", "triton", "torch"),
    "sample": ("triton", "torch"),
    "experts": ("triton", "torch"),
    "native_gemm": ("on", "off"),  # With off, FP8 and FP4 weights are unpacked by shifts and masks.
    "fp8_activations": ("on", "off"),  # With off, the grouped GEMM never rounds its inputs.
    "cublas_gemm": ("on", "off"),  # With off, the grouped GEMM takes long prompts too.
    "dispatch": ("routed", "broadcast"),  # Graphs always broadcast tokens to DP's experts.
    "hyper_connections": ("triton", "torch"),
    "compressor": ("triton", "torch"),
    "indexer": ("triton", "torch"),
    "sparse_attention": ("triton", "torch"),
    "mla": ("gluon", "triton", "torch"),
    "sparse_prefill": ("on", "off"),  # With off, prompts use the same tiling as decode steps.
    "unpack_kv": ("on", "off"),  # With off, each token of a prompt unpacks FP8 rows for itself.
    "split_kv": ("on", "off"),  # With off, one program reads all the rows that a decode sees.
    "copy": ("triton", "torch"),
    "checksum": ("triton", "torch"),
    "dependent_launch": ("on", "off"),
    "aux_stream": ("on", "off"),  # With off, a decode graph runs one kernel at a time.
}
# The references of these operations read lengths or settings on the host, so a CUDA graph cannot
# replay them.
GRAPH_KERNELS = (
    "rope",
    "decode_attention",
    "sample",
    "experts",
    "compressor",
    "indexer",
    "sparse_attention",
    "mla",
)


@dataclass(frozen=True)
class Platform:
    """The device that one rank computes on, and the properties that select its kernels."""

    kind: Literal["cpu", "cuda", "rocm"]
    name: str = "cpu"
    gpu: int | None = None
    arch: str = ""  # Examples are sm_90 and gfx942.
    capability: int = 0  # This is CUDA's compute capability, such as 90.
    cores: int = 8  # This counts NVIDIA's multiprocessors or AMD's compute units.
    shared_memory: int = 64 << 10  # One Triton program may use this many bytes.
    onednn: bool = False  # oneDNN needs an x86 CPU, and a torch that was built with it.
    cuda_version: int = 0  # This is the major version that torch was built for.
    on_meta: bool = False  # Kernels are chosen for the card, but tensors have shapes and no memory.

    @property
    def device(self) -> str:
        if self.on_meta:
            return "meta"
        return "cpu" if self.gpu is None else f"cuda:{self.gpu}"

    @property
    def card(self) -> str:
        """Name the kind of card. Some ROCm builds give several kinds the same `name`."""
        return f"{self.name} ({self.arch})"

    @property
    def pipeline_stages(self) -> int:
        """Return the most stages for Triton's pipelining. Its AMD back end is built around two."""
        return 2 if self.kind == "rocm" else 16

    @property
    def has_fp8(self) -> bool:
        """Say whether it is a GPU with FP8 arithmetic."""
        return self.capability >= 89 or self.arch.startswith(("gfx94", "gfx95", "gfx12"))

    @property
    def scaled_mfma(self) -> bool:
        """Say whether its matrix instructions apply E8M0 block scales, and take FP4."""
        return self.arch == "gfx950"

    @property
    def block_scaled_cublas(self) -> bool:
        """Say whether torch can have cuBLAS multiply FP8 with a scale for each block."""
        return self.capability == 90 and self.cuda_version >= 13

    @property
    def fp8(self) -> str:
        """Return the name in torch of this device's 8-bit float."""
        return "float8_e4m3fnuz" if self.arch == "gfx942" else "float8_e4m3fn"


class Default(NamedTuple):
    """A default value, and the reason for it that is logged."""

    value: Any
    reason: str


# A GPU's runtime reads these variables as it starts, before anything can tell which card it has.
ENVIRONMENT: dict[str, dict[str, Default]] = {
    "cpu": {},
    "cuda": {},
    "rocm": {
        "HSA_NO_SCRATCH_RECLAIM": Default(
            "1", "RCCL needs it where the GPU's firmware is old, or its version cannot be read"
        ),
    },
}


def defaults(platform: Platform, dtype: str = "auto") -> dict[str, Default]:
    """Return the platform's defaults: settings by EngineConfig name, and kernels by operation."""
    on_gpu = platform.kind != "cpu"
    if on_gpu:
        table = {
            "dtype": Default("bfloat16", "the matrix units' format with float32's range"),
            "max_num_seqs": Default(256, "larger batches are bound by arithmetic"),
            "max_num_batched_tokens": Default(8192, "fills the matrix units"),
        }
    else:
        table = {
            "dtype": Default("float32", "most CPUs have no fast 16-bit arithmetic"),
            "max_num_seqs": Default(64, "larger batches are bound by arithmetic"),
            "max_num_batched_tokens": Default(512, "keeps a step under about a second"),
        }
    if on_gpu and has_triton():
        kernel = Default("triton", "one source serves both GPU vendors")
    else:
        kernel = Default("torch", "Triton is not installed" if on_gpu else "Triton needs a GPU")
    table |= dict.fromkeys(KERNEL_CHOICES, kernel)
    table["sparse_prefill"] = Default(
        "off", "its wide tiles are sized for Hopper, gfx942 and gfx950"
    )
    table["split_kv"] = Default("off", "has not been timed on this kind of device")
    if kernel.value == "triton":
        table["unpack_kv"] = Default("on", "a prompt's tokens share the work of unpacking FP8 rows")
    else:
        table["unpack_kv"] = Default("off", "only the Triton kernels use it")
    table["dispatch"] = Default("routed", "sends a token only to the ranks of its experts")
    table["native_gemm"] = Default("off", "is written for bfloat16 on gfx942 and gfx950")
    table["fp8_activations"] = Default(
        "off", "is written for bfloat16 on Hopper, gfx942 and gfx950"
    )
    if kernel.value == "triton" and platform.arch in CDNA_LDS_BYTES:
        table["sparse_prefill"] = Default("on", "more of a prompt's heads share each row read")
        table["split_kv"] = Default("on", "a few decodes cannot fill the card otherwise")
        if dtype in BFLOAT16_ON_GPU:
            table["native_gemm"] = Default("on", "the card's own instructions convert FP8 and FP4")
            table["fp8_activations"] = Default("on", "doubles the matrix units' rate on prompts")
    table["cublas_gemm"] = Default("off", "needs bfloat16, a Hopper GPU and CUDA 13")
    if kernel.value == "triton" and platform.block_scaled_cublas and dtype in BFLOAT16_ON_GPU:
        table["cublas_gemm"] = Default("on", "faster than Triton on long prompts")
    table["aux_stream"] = Default("off", "has not been timed on this kind of device")
    table["dependent_launch"] = Default("off", "needs Triton on CUDA compute capability 9.0")
    if kernel.value == "triton" and platform.capability >= 90:
        table["dependent_launch"] = Default("on", "overlaps a kernel's start with the one before")
        table["aux_stream"] = Default("on", "a decode step's small kernels run side by side")
        table["sparse_prefill"] = Default("on", "more of a prompt's heads share each row read")
        table["split_kv"] = Default("on", "a few decodes cannot fill the card otherwise")
        if dtype != "float32":
            table["prefill_attention"] = Default("cudnn", "faster than Triton on long prompts")
            if platform.capability == 90:
                table["linear"] = Default("tma", "Triton, with the gate fused for long prompts too")
        if platform.capability == 90 and dtype in BFLOAT16_ON_GPU:
            table["fp8_activations"] = Default("on", "doubles the matrix units' rate on prompts")
            table["mla"] = (
                Default("gluon", "some warps multiply while others load")
                if has_gluon()
                else Default("triton", f"the faster gluon needs {GLUON_VERSIONS}")
            )
    if platform.onednn and dtype in ("auto", "float32"):
        table["linear"] = Default("onednn", "packed weights are faster from two tokens on")
    if platform.kind == "cuda" and platform.capability < 80:
        table["dtype"] = Default("float16", "bfloat16 needs compute capability 8.0")
    return table


@dataclass(frozen=True)
class ResolvedConfig:
    """An engine's config with every default filled in for its platform."""

    config: EngineConfig
    platform: Platform
    dtype: str
    max_num_seqs: int
    max_num_batched_tokens: int
    memory_bytes: int
    kernels: dict[str, str]
    graphs: bool
    ranks: ParallelState = field(default_factory=ParallelState)
    tiles: TileTable = field(default_factory=TileTable)

    @property
    def speculative_tokens(self) -> int:
        return self.config.speculative_tokens or 0

    @property
    def wants_drafter(self) -> bool:
        """Say whether to load the checkpoint's own drafter, if it has one."""
        return self.speculative_tokens > 0 and self.config.speculative_method != "ngram"

    @property
    def max_samples(self) -> int:
        """Return the most tokens that a step samples: one per sequence, and one per draft token."""
        verified = self.max_num_seqs * (1 + self.speculative_tokens)
        return max(self.max_num_seqs, min(verified, self.max_num_batched_tokens))


def resolve(config: EngineConfig, platform: Platform | None = None) -> ResolvedConfig:
    """Fill in what the config leaves open, and log each choice with its reason."""
    _check_settings(config)
    platform = platform or detect(config.device, config.gpu)
    table = defaults(platform, config.dtype)
    explicit = structs.asdict(config) | config.kernels
    for name in table:
        if explicit.get(name) not in (None, "auto"):
            table[name] = Default(explicit[name], "set explicitly")
    native_off = table["native_gemm"].value == "off" and platform.capability != 90
    by_default = table["fp8_activations"].value == "on" and "fp8_activations" not in config.kernels
    if native_off and by_default:
        table["fp8_activations"] = Default("off", "needs native_gemm")
    if config.memory_bytes is None:
        share, free = memory_share(platform.gpu), free_memory(platform.gpu)
        table["memory_bytes"] = Default(int(share * free), f"{share:.0%} of what is free")
    else:
        table["memory_bytes"] = Default(config.memory_bytes, "this rank's share of the memory")
    for name, default in ENVIRONMENT[platform.kind].items():
        value = os.environ.get(name, default.value)
        table[name] = default if value == default.value else Default(value, "set explicitly")
    for choice in dict.fromkeys(table.values()):
        names = ", ".join(name for name in table if table[name] == choice)
        log.info("%s: %s = %s (%s)", platform.name, names, *choice)

    kernels = {operation: table[operation].value for operation in KERNEL_CHOICES}
    _check_kernels(kernels, platform, explicit["dtype"])
    if "fp8" in (config.quantization, config.kv_cache_dtype):
        require_fp8(platform)
    references = [name for name in GRAPH_KERNELS if kernels[name] == "torch"]
    graphs = platform.gpu is not None and not config.enforce_eager
    if graphs and references:
        log.warning("graphs are off: they cannot replay the reference of %s", ", ".join(references))
    return ResolvedConfig(
        config=config,
        platform=platform,
        dtype=table["dtype"].value,
        max_num_seqs=table["max_num_seqs"].value,
        max_num_batched_tokens=table["max_num_batched_tokens"].value,
        memory_bytes=table["memory_bytes"].value,
        kernels=kernels,
        graphs=graphs and not references,
        tiles=_tile_table(config, platform),
    )


def setup_without_device(
    config: EngineConfig, platform: Platform, dtype: str, **kernels: str
) -> ResolvedConfig:
    """Return a setup for building layers or compiling kernels, which has no room to run a step.

    Unlike `resolve`, it checks and logs nothing. `kernels` replace the platform's defaults.
    """
    table = defaults(platform, dtype)
    chosen = {operation: table[operation].value for operation in KERNEL_CHOICES} | kernels
    return ResolvedConfig(config, platform, dtype, 1, 1, 1, chosen, graphs=False)


def _tile_table(config: EngineConfig, platform: Platform) -> TileTable:
    if not isinstance(config.tuned_tiles, str):
        return TileTable()
    triton = triton_modules()[0].__version__ if has_triton() else "absent"
    return TileTable(read_tiles(Path(config.tuned_tiles), platform.card, triton))


def _check_settings(config: EngineConfig) -> None:
    for name, value in structs.asdict(config).items():
        if type(value) is int and value < 1 and name not in ("gpu", "speculative_tokens"):
            raise ConfigError(f"{name} must be at least 1, not {value}")
    for operation, choice in config.kernels.items():
        if operation not in KERNEL_CHOICES:
            known = ", ".join(KERNEL_CHOICES)
            raise ConfigError(f"kernels has no operation {operation!r}; there are {known}")
        if choice not in KERNEL_CHOICES[operation]:
            known = " or ".join(KERNEL_CHOICES[operation])
            raise ConfigError(f"kernels.{operation} must be {known}, not {choice!r}")


def _check_kernels(kernels: dict[str, str], platform: Platform, dtype: str) -> None:
    triton = (platform.gpu is not None or os.getenv("TRITON_INTERPRET") == "1") and has_triton()
    cudnn = triton and platform.capability >= 80 and dtype != "float32"
    gluon = triton and platform.capability == 90 and dtype in BFLOAT16_ON_GPU and has_gluon()
    needs = {
        "triton": (triton, "a GPU and Triton"),
        "cudnn": (cudnn, "CUDA, Triton and a 16-bit dtype"),
        "tma": (cudnn and platform.capability == 90, "a Hopper GPU, Triton and a 16-bit dtype"),
        "gluon": (gluon, f"a Hopper GPU, bfloat16 and {GLUON_VERSIONS}"),
        "onednn": (platform.onednn and dtype in ("auto", "float32"), "an x86 CPU and float32"),
    }
    switch_needs = {"dependent_launch": (platform.capability >= 90, "CUDA compute capability 9.0")}
    if kernels["experts"] == "triton":  # The reference takes every layout and rounding.
        native = platform.has_fp8 and dtype in BFLOAT16_ON_GPU
        switch_needs["native_gemm"] = native, "bfloat16, and a GPU with FP8 arithmetic"
        rounds = kernels["native_gemm"] == "on" or (native and platform.capability == 90)
        switch_needs["fp8_activations"] = rounds, "native_gemm = on, or bfloat16 on Hopper"
        cublas = native and platform.block_scaled_cublas
        switch_needs["cublas_gemm"] = cublas, "bfloat16, a Hopper GPU and CUDA 13"
    for operation, choice in kernels.items():
        need = switch_needs.get(operation) if choice == "on" else needs.get(choice)
        if need and not need[0]:
            raise ConfigError(f"kernels.{operation} = {choice} needs {need[1]}")


def require_fp8(platform: Platform) -> None:
    if platform.kind != "cpu" and not platform.has_fp8:
        raise ConfigError(f"{platform.card} has no FP8 arithmetic")


def detect(device: str, gpu: int = 0) -> Platform:
    import torch

    count = gpu_count(device)
    if count == 0:
        x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        return Platform("cpu", onednn=x86 and torch.backends.mkldnn.is_available())
    if not 0 <= gpu < count:
        raise ConfigError(f"there is no GPU {gpu}: {count} are visible")
    card = torch.cuda.get_device_properties(gpu)
    cores = card.multi_processor_count
    if torch.version.hip:
        arch = card.gcnArchName.split(":")[0]
        lds = CDNA_LDS_BYTES.get(arch, Platform.shared_memory)
        return Platform("rocm", card.name, gpu, arch, cores=cores, shared_memory=lds)
    capability = 10 * card.major + card.minor
    shared_memory = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
    arch, version = f"sm_{capability}", int(str(torch.version.cuda).split(".")[0])
    return Platform(
        "cuda", card.name, gpu, arch, capability, cores, shared_memory, cuda_version=version
    )


def gpu_count(device: str) -> int:
    """Return how many GPUs this `device` setting may use here.

    Counting may start the GPU's runtime, so this first sets the variables that the user has not.
    """
    has_driver = sys.platform != "linux" or any(map(os.path.exists, GPU_DEVICE_FILES))
    if device == "cpu" or (device == "auto" and not has_driver):
        return 0
    import torch

    for name, default in ENVIRONMENT["rocm" if torch.version.hip else "cuda"].items():
        os.environ.setdefault(name, default.value)
    count = torch.cuda.device_count()
    if count == 0 and device == "cuda":
        raise ConfigError(f"device is cuda, but torch {torch.__version__} sees no GPU")
    return count


def memory_share(gpu: int | None) -> float:
    """Return the default share of a GPU's free memory, or of the host's for None."""
    return HOST_MEMORY_SHARE if gpu is None else GPU_MEMORY_SHARE


def free_memory(gpu: int | None) -> int:
    """Return the free bytes of a GPU, or of the host for None. It creates a context on that GPU."""
    if gpu is not None:
        import torch

        return torch.cuda.mem_get_info(gpu)[0]
    return min([psutil.virtual_memory().available, *_cgroup_headrooms()])


def _cgroup_headrooms() -> list[int]:
    """Return the bytes left under each cgroup limit of this process. File cache counts as free."""
    try:
        memberships = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    own = next((Path(line[3:].lstrip("/")) for line in memberships if line[:3] == "0::"), Path())
    groups = [
        (CGROUP_ROOT / path, "memory.max", "memory.current", "") for path in (own, *own.parents)
    ]
    version_1 = (CGROUP_ROOT / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
    headrooms = []
    for folder, limit, usage, prefix in [*groups, version_1]:
        try:
            headroom = int((folder / limit).read_text()) - int((folder / usage).read_text())
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        except (OSError, ValueError):  # The controller is absent, or its limit is "max".
            continue
        cached = sum(int(stats.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
        headrooms.append(max(0, headroom + cached))
    return headrooms
