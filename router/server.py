"""Builds a router from its parts, and runs it."""

import asyncio
import contextlib
import gc
import logging
import resource
import socket
import sys
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from protocol.admin import Relay
from protocol.status import Membership
from router.api.admin import AdminRoutes
from router.api.capacity import MemoryBudget
from router.api.connections import KEEP_ALIVE_S, SilentConnections
from router.api.cors import allow_origins
from router.api.middleware import RequestMiddleware, without_request_bytes
from router.api.monitoring import MonitoringRoutes
from router.api.preprocessor import RequestPreprocessor
from router.api.request_log import RequestLog
from router.api.routes import InferenceRoutes
from router.api.sender import ChunkSender
from router.config import RouterConfig
from router.metrics import Metrics
from router.routing.dispatcher import Dispatcher
from router.routing.link import open_links
from router.shutdown import Shutdown
from router.tenants.directory import TenantDirectory

logger = logging.getLogger(__name__)
logger.addFilter(without_request_bytes)

THREADS = 4
BACKLOG = 4096
OPEN_FILES = 1 << 16
READ_BUFFER_BYTES = 64 << 10
# The event loop waits this long for the GIL each time, while a thread is busy. Python's is 5 ms.
SWITCH_INTERVAL_S = 0.001


async def serve(
    config: RouterConfig,
    secret: str,
    listener: socket.socket,
    membership: AsyncIterator[Membership],
    relay: Relay | None = None,
    stopping: asyncio.Event | None = None,
    ready: asyncio.Event | None = None,
) -> None:
    """Serve on the bound socket. If `membership` pauses or ends, its last value stays in force.

    Once `stopping` is set, it lets the requests under way finish, and returns. Cancelling it ends
    them at once. It sets `ready` when it first has connections to workers that can answer.
    """
    preprocessor = await asyncio.to_thread(RequestPreprocessor, config)
    _allow_many_connections()
    gc.freeze()  # A full garbage collection over the modules would stall every stream for 50 ms.
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        # Compiling a new schema can take seconds, so that has threads of its own.
        threads, grammar_threads = (ThreadPoolExecutor(THREADS, n) for n in ("router", "grammar"))
        reply_thread = ThreadPoolExecutor(1, "reply")
        for pool in threads, grammar_threads, reply_thread:
            cleanup.callback(pool.shutdown, wait=False, cancel_futures=True)
        metrics, connect = Metrics(), cleanup.enter_context(open_links(secret))
        # uvloop rounds its own clock to milliseconds, which is too coarse for the latency metrics.
        dispatcher = Dispatcher(config, connect, metrics, time.monotonic)
        cleanup.callback(dispatcher.registry.close)

        tenants = TenantDirectory(config, dispatcher.fair_share, metrics)
        budget = MemoryBudget(config.max_buffered_bytes)
        log = _request_log(config, metrics, cleanup)
        metrics.buffered_bytes.set_function(lambda: budget.total)
        shutdown, silent = Shutdown(), SilentConnections(config.client_timeout_s)
        middleware = RequestMiddleware(config, tenants, budget, log, silent, shutdown)
        app = web.Application(middlewares=[middleware.handle])
        app.on_response_prepare.append(shutdown.end_keep_alive)
        allow_origins(app, config)
        app.add_routes(MonitoringRoutes(dispatcher, metrics, shutdown).routes())
        app.add_routes(AdminRoutes(config, secret, dispatcher.registry, relay).routes())
        sender = ChunkSender(reply_thread, config.client_timeout_s)
        api = InferenceRoutes(
            config, preprocessor, dispatcher, metrics, threads, grammar_threads, sender
        )
        app.add_routes(api.routes())
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            logger=logger,
            access_log=None,
            shutdown_timeout=0.5,
            keepalive_timeout=KEEP_ALIVE_S,
            read_bufsize=READ_BUFFER_BYTES,
        )
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        cleanup.callback(dispatcher.shut_down)
        await web.SockSite(runner, listener, backlog=BACKLOG).start()

        if ready:
            dispatcher.registry.became_ready = ready

        async def follow_membership() -> None:
            async for members in membership:
                dispatcher.registry.update(members)
            await asyncio.Future()  # The router goes on with the last membership.

        async def stop_when_told() -> None:
            await (stopping or asyncio.Event()).wait()
            assert runner.server
            logger.info("stopping: requests under way have %g s", config.drain_grace_s)
            await shutdown.finish(runner.server.connections, config.drain_grace_s)

        assert runner.server
        jobs = [follow_membership(), dispatcher.run_timers(), stop_when_told()]
        jobs += tenants.follow_file(), silent.close_them(runner.server)
        tasks = [asyncio.create_task(job) for job in jobs]
        # The caller can close `membership` only once no task is inside it.
        cleanup.push_async_callback(asyncio.wait, tasks)
        for task in tasks:
            cleanup.callback(task.cancel)
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()


def _request_log(
    config: RouterConfig, metrics: Metrics, cleanup: contextlib.AsyncExitStack
) -> RequestLog:
    if not config.otlp_traces_endpoint:
        return RequestLog(metrics, None)
    from router.tracing import Tracer  # OpenTelemetry takes a while to import.

    tracer = Tracer(config.otlp_traces_endpoint, config.served_model_name)
    cleanup.push_async_callback(asyncio.to_thread, tracer.close)
    return RequestLog(metrics, tracer)


def _allow_many_connections() -> None:
    """Raise the limit on open files, as one busy router has more than the usual 1,024 streams."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
