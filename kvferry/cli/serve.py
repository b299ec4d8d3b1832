"""`kvferry serve`, `kvferry router` and `kvferry controller`."""

import asyncio
import contextlib
import inspect
import logging
import re
import signal
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

import typer

from kvferry.cli.flags import cluster_config, cluster_signature, translation_of
from kvferry.parent import report_startup
from protocol.cluster import ClusterConfig
from protocol.errors import ConfigError
from protocol.status import ClusterState
from router.config import RouterConfig

ROUTER_SETTINGS = {
    "model",
    "revision",
    "tokenizer_revision",
    "host",
    "port",
    "control_address",
    "log_format",
    *RouterConfig.__struct_fields__,
}

log = logging.getLogger(__name__)


def serve(**flags: Any) -> None:
    """Start a cluster, and serve the HTTP API until Ctrl-C or SIGTERM."""
    config = cluster_config(flags)

    import uvloop

    from deploy.cluster import listen, run_cluster
    from deploy.logs import log_to, protect_output
    from kvferry.cli.progress import StartupProgress
    from router.metrics import DROPPED_LOG_LINES

    def on_state(state: ClusterState) -> None:
        progress.update(state)
        if state.phase == "ready":
            report_startup(url=progress.url)

    protect_output("router", config.log_format, DROPPED_LOG_LINES.inc)
    with listen(config.host, config.port) as listener, StartupProgress(config) as progress:
        log_to(progress, "router", config.log_format)
        config, folder = _find_model(config, flags["context"])
        progress.starting(config, listener.getsockname()[:2])
        stopping = asyncio.Event()
        cluster = run_cluster(config, folder, listener, on_state, progress.relay, stopping)
        uvloop.run(_until_signalled(cluster, stopping))


def router(**flags: Any) -> None:
    """Serve the HTTP API for a running cluster, beside its own router."""
    config = cluster_config(flags)
    if not config.control_address:
        raise ConfigError("--control-address must name the one that `kvferry serve` was given")

    import uvloop

    from deploy.cluster import listen, run_router
    from deploy.logs import log_to_stderr, protect_output
    from router.metrics import DROPPED_LOG_LINES

    protect_output("router", config.log_format, DROPPED_LOG_LINES.inc)
    with listen(config.host, config.port) as listener:
        log_to_stderr("router", config.log_format)
        config, folder = _find_model(config, flags["context"])
        host, port = listener.getsockname()[:2]
        message = "listening on %s, port %d, for the cluster at %s"
        log.info(message, host, port, config.control_address)
        stopping = asyncio.Event()
        uvloop.run(_until_signalled(run_router(config, folder, listener, stopping), stopping))


def controller(
    *,
    name: Annotated[str, typer.Option(help="Tells it from others on the same Ray.")] = "default",
    remove_workers: Annotated[
        bool, typer.Option("--remove-workers", help="End its workers, forget it, and exit.")
    ] = False,
    **flags: Any,
) -> None:
    """Run a cluster's workers on Ray. They go on when it ends, and the next one adopts them."""
    config = cluster_config(flags)
    if not (config.ray_address and (config.control_address or remove_workers)):
        raise ConfigError("the controller needs --ray-address and --control-address")
    if not re.fullmatch(r"[\w.-]{1,63}", name):
        raise ConfigError(f"--name may hold up to 63 letters, digits, dots and dashes, not {name}")

    from deploy.cluster import check_control_port, cluster_secret
    from deploy.logs import log_to_stderr, protect_output
    from deploy.runtime.driver import remove_cluster
    from deploy.standalone import ray_connection, run_controller

    protect_output("controller", config.log_format)
    log_to_stderr("controller", config.log_format)
    if remove_workers:
        with ray_connection(config.ray_address, name):
            remove_cluster()
        return
    secret = cluster_secret(config)
    check_control_port(config)
    pinned, _ = _find_model(config.without_keys(), flags["context"])
    with ray_connection(config.ray_address, name):
        asyncio.run(_until_signalled(run_controller(pinned, secret)))


serve.__signature__ = cluster_signature()  # type: ignore[attr-defined]
router.__signature__ = cluster_signature(ROUTER_SETTINGS)  # type: ignore[attr-defined]
controller.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [
        *cluster_signature().parameters.values(),
        *list(inspect.signature(controller).parameters.values())[:-1],
    ]
)


def _find_model(config: ClusterConfig, context: typer.Context) -> tuple[ClusterConfig, Path]:
    """Pin the model, and log what became of vLLM's flags, one of which depends on the model."""
    from deploy.download import pin_model

    vllm = translation_of(context)
    config, folder = pin_model(config)
    config = vllm.fit(config, folder)
    for note in dict.fromkeys(vllm.notes):
        log.info("%s", note)
    return config, folder


async def _until_signalled(
    job: Coroutine[Any, Any, None], stopping: asyncio.Event | None = None
) -> None:
    """Run the job. The first SIGTERM sets `stopping`, if given. Other signals cancel the job."""
    task, loop = asyncio.create_task(job), asyncio.get_running_loop()
    signalled = loop.create_future()
    # The task is cancelled only once, so that its clean-up is not cut short.
    signalled.add_done_callback(lambda _: task.cancel())

    def terminate() -> None:
        if stopping and not stopping.is_set():
            stopping.set()
        else:
            signalled.cancel()

    loop.add_signal_handler(signal.SIGINT, signalled.cancel)
    loop.add_signal_handler(signal.SIGTERM, terminate)
    with contextlib.suppress(asyncio.CancelledError):
        await task
