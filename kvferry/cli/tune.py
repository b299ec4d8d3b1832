"""`kvferry tune`."""

import gc
import inspect
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from hardware.tiles import TunedTile
from kvferry.cli.flags import cluster_config, cluster_signature
from protocol.cluster import ROLES, ClusterConfig, derive
from protocol.config import EngineConfig, ParallelConfig
from protocol.errors import ConfigError

_BATCH_LIMITS = ("max_num_seqs", "max_num_batched_tokens")
# These are the settings that change what a rank launches.
TUNE_SETTINGS = {
    *("model", "revision", "dtype", "quantization", "kv_cache_dtype", "block_size", "kernels"),
    *("max_model_len", *_BATCH_LIMITS),
    *(f"{role}__{name}" for role in ROLES for name in ("tp", "dp", *_BATCH_LIMITS)),
}


def tune(
    *,
    output: Annotated[
        Path, typer.Option(help="The table to write. One that exists keeps what it has.")
    ] = Path("tuned-tiles.json"),
    **flags: Any,
) -> None:
    """Time the kernels' tiles on this GPU, and write a table for `serve --tuned-tiles`."""
    config = cluster_config(flags)

    import torch
    from rich.progress import Progress

    from deploy.download import pin_model
    from engine import tuning
    from engine.models.loader import default_block_size
    from hardware.platform import gpu_count, resolve
    from hardware.vendor import has_triton

    if not (gpu_count(config.device) and has_triton()):
        raise ConfigError("tuning times Triton kernels: run it on a worker's GPU, with Triton")
    config, folder = pin_model(config)
    config = replace(config, block_size=config.block_size or default_block_size(folder))
    added: dict[str, TunedTile] = {}
    with Progress() as bar:
        task = bar.add_task("starting", total=None)

        def show(stage: str, done: int, total: int | None) -> None:
            bar.update(task, description=stage, completed=done, total=total)

        for engine in engines_to_tune(config, folder):
            added |= tuning.tune(resolve(engine), output, show)
            gc.collect()
            torch.cuda.empty_cache()  # The next role's weights need the room.
    for key, tuned in added.items():
        if tuned.microseconds < tuned.default_microseconds:
            print(f"{key}: {tuned.default_microseconds:.1f} to {tuned.microseconds:.1f} us")
    print(f"Tuned {len(added)} launches. Serve with --tuned-tiles {output.resolve()}")


def engines_to_tune(config: ClusterConfig, folder: Path) -> list[EngineConfig]:
    """Return the first rank of each role, with random weights, or one if the roles are alike."""
    engines: list[EngineConfig] = []
    for pool in map(config.pool, ROLES):
        parallel = ParallelConfig(tp=pool.tp, dp=pool.dp)
        sources = replace(config, tuned_tiles=None, load_format="dummy"), pool
        engine = derive(EngineConfig, *sources, folder=str(folder), parallel=parallel)
        if pool.workers and engine not in engines:
            engines.append(engine)
    return engines


tune.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        *cluster_signature(TUNE_SETTINGS).parameters.values(),
        inspect.signature(tune).parameters["output"],
    ]
)
