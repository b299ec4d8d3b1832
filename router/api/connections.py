"""Closes connections that never send a request."""

import asyncio
import time

from aiohttp import web

# A connection that has been used may be idle for this long. Load balancers keep theirs for up to
# 600 s, and a request that crosses our closing one would fail.
KEEP_ALIVE_S = 620.0


class SilentConnections:
    """Gives each new connection a deadline for the headers of its first request."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._heard: set[web.RequestHandler] = set()

    def heard(self, request: web.Request) -> None:
        self._heard.add(request.protocol)

    async def close_them(self, server: web.Server) -> None:
        """Run until cancelled."""
        first_seen: dict[web.RequestHandler, float] = {}
        while True:
            await asyncio.sleep(min(1.0, self._timeout_s))
            now, connections = time.monotonic(), set(server.connections)
            self._heard &= connections
            first_seen = {each: first_seen.get(each, now) for each in connections - self._heard}
            for connection, since in first_seen.items():
                if now - since >= self._timeout_s:
                    connection.force_close()
