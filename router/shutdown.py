"""Lets the requests under way finish before a router stops.

On SIGTERM, a router answers 503 to `/ready`, `/accepting` and requests on new connections. A
connection that was open gets one more answer, and is then closed. Requests under way have
`--drain-grace-s` to finish; the rest end with the error "the router is shutting down".
"""

import asyncio
import contextlib
from collections.abc import Collection

from aiohttp import web

from router.errors import shutting_down


class Shutdown:
    """Counts the requests under way, and turns new connections away once a stop has begun."""

    def __init__(self) -> None:
        self.begun = False
        self._connections: Collection[web.RequestHandler] = ()
        self._requests = 0
        self._idle = asyncio.Event()

    def check(self, request: web.Request) -> None:
        """Refuse new connections. An open one gets one more answer, as no balancer can move it."""
        if self.begun and request.protocol not in self._connections:
            raise shutting_down()

    def request_began(self) -> None:
        self._requests += 1

    def request_ended(self) -> None:
        self._requests -= 1
        if self.begun and not self._requests:
            self._idle.set()

    async def end_keep_alive(self, request: web.Request, response: web.StreamResponse) -> None:
        if self.begun:
            response.force_close()
            response.headers["Connection"] = "close"

    async def finish(self, connections: Collection[web.RequestHandler], grace_s: float) -> None:
        self.begun, self._connections = True, set(connections)
        if self._requests:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._idle.wait(), grace_s)
