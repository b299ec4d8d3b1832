"""`kvferry serve` and `kvferry router`."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Coroutine
from typing import Any

from kvferry.flags import cluster_config, cluster_signature
from protocol.errors import ConfigError
from router.config import RouterConfig

ROUTER_SETTINGS = {
    "model",
    "revision",
    "host",
    "port",
    "control_address",
    *RouterConfig.__struct_fields__,
}


def serve(**flags: Any) -> None:
    """Start a cluster, and serve the OpenAI API until Ctrl-C."""
    config = cluster_config(flags)

    import uvloop

    from deploy.cluster import listen, run_cluster
    from deploy.download import pin_model
    from deploy.logs import log_to
    from kvferry.progress import StartupProgress

    with listen(config.host, config.port) as listener, StartupProgress() as progress:
        log_to(progress, "router")
        config, folder = pin_model(config)
        progress.starting(config, listener.getsockname()[:2])
        cluster = run_cluster(config, folder, listener, progress.update, progress.line)
        uvloop.run(_until_signalled(cluster))


def router(**flags: Any) -> None:
    """Serve the OpenAI API for a running cluster, beside its own router."""
    config = cluster_config(flags)
    if not config.control_address:
        raise ConfigError("--control-address must name the one that `kvferry serve` was given")

    import uvloop

    from deploy.cluster import listen, run_router
    from deploy.download import pin_model
    from deploy.logs import log_to_stderr

    with listen(config.host, config.port) as listener:
        log_to_stderr("router")
        config, folder = pin_model(config)
        host, port = listener.getsockname()[:2]
        message = "listening on %s, port %d, for the cluster at %s"
        logging.getLogger(__name__).info(message, host, port, config.control_address)
        uvloop.run(_until_signalled(run_router(config, folder, listener)))


serve.__signature__ = cluster_signature()  # type: ignore[attr-defined]
router.__signature__ = cluster_signature(ROUTER_SETTINGS)  # type: ignore[attr-defined]


async def _until_signalled(job: Coroutine[Any, Any, None]) -> None:
    task, loop = asyncio.create_task(job), asyncio.get_running_loop()
    signalled = loop.create_future()
    signalled.add_done_callback(lambda _: task.cancel())  # once, so that clean-up is not cut short
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, signalled.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await task
