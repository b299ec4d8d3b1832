"""Starts a rank: it joins the others, loads the model, compiles its kernels and warms up."""

import json
import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch

from engine.models.loader import load_model
from engine.models.sizes import check_sizes
from engine.runner.model_runner import ModelRunner, ReportStage, silent
from engine.runner.precompile import precompile
from hardware.distributed.bootstrap import join_ranks
from hardware.platform import ResolvedConfig, resolve
from protocol.config import EngineConfig
from protocol.errors import ConfigError

log = logging.getLogger(__name__)


def load_runner(
    config: EngineConfig, progress: ReportStage = silent, host: str = "127.0.0.1", secret: str = ""
) -> ModelRunner:
    """Load the model and warm it up, so that nothing compiles afterwards.

    All the ranks of a worker must call it at once. They meet on `host`, and need the `secret`.
    """
    setup = resolve(config)
    if setup.platform.gpu is not None:
        torch.cuda.set_device(setup.platform.gpu)
    if config.cpu_threads is not None:
        torch.set_num_threads(config.cpu_threads)
    with ExitStack() as on_failure:
        if config.parallel.size > 1:
            progress("joining the other ranks")
            setup = _joined(setup, host, secret)
            on_failure.callback(setup.ranks.close)
            _check_alike(setup)
        try:
            model = load_model(setup, progress)
            precompile(setup, progress)
            runner = ModelRunner(model, setup, progress)
        except torch.OutOfMemoryError as error:
            cause = ". ".join(str(error).split(". ")[:3])
            raise ConfigError(f"too little memory on {setup.platform.name}: {cause}") from error
        on_failure.pop_all()
    return runner


def _joined(setup: ResolvedConfig, host: str, secret: str) -> ResolvedConfig:
    parallel = setup.config.parallel
    check_sizes(Path(setup.config.folder), parallel.tp, parallel.dp)
    ranks = join_ranks(parallel, setup.platform, host, secret)
    if setup.graphs and ranks.groups[0].backend == "gloo":
        log.warning("graphs are off: ranks that share a GPU use gloo, which they cannot replay")
        setup = replace(setup, graphs=False)
    return replace(setup, ranks=ranks)


def _check_alike(setup: ResolvedConfig) -> None:
    """Refuse ranks whose machines gave them different defaults: their collectives would differ."""
    own = setup.kernels | {"dtype": setup.dtype, "fp8": setup.platform.fp8, "graphs": setup.graphs}
    first, *others = map(json.loads, setup.ranks.exchange(json.dumps(own).encode()))
    for rank, settings in enumerate(others, 1):
        for name, value in settings.items():
            if value != first[name]:
                raise ConfigError(
                    f"a worker's ranks must be alike, but {name} is {first[name]} on rank 0 and "
                    f"{value} on rank {rank}: give them one kind of GPU, and the same packages"
                )
