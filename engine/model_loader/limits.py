"""Checks a model against a worker's limits, first before it loads and again to size the pool."""

from hardware.platform import ResolvedConfig
from protocol.errors import ConfigError

# A GPU needs this much for the driver's context, loaded kernels, library workspaces and graphs.
GPU_RUNTIME_BYTES = 3 << 29
COLLECTIVE_BYTES = 1 << 30  # NCCL keeps buffers of this size for each process group.


def gib(nbytes: int) -> str:
    return f"{nbytes / (1 << 30):.2f} GiB"


def context_limit(asked: int | None, max_positions: int) -> int:
    if asked is not None and asked > max_positions:
        raise ConfigError(f"max_model_len is {asked}, but the model has {max_positions} positions")
    return asked or max_positions


def spare_memory(setup: ResolvedConfig, weight_bytes: int, working_bytes: int) -> int:
    """Return the bytes that are left for the KV cache, or raise ConfigError if there are none."""
    working_bytes += 0 if setup.platform.gpu is None else GPU_RUNTIME_BYTES
    working_bytes += COLLECTIVE_BYTES * sum(group.backend == "nccl" for group in setup.ranks.groups)
    spare = setup.memory_bytes - weight_bytes - working_bytes
    if spare <= 0:
        raise ConfigError(
            f"too little memory on {setup.platform.name}: this worker has "
            f"{gib(setup.memory_bytes)}, but needs {gib(weight_bytes)} for weights and at least "
            f"{gib(working_bytes)} to run them, before any KV cache"
        )
    return spare
