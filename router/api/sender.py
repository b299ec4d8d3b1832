"""Sends a large reply in chunks, each of which is rendered only when the client has room for it."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass

from aiohttp import web

from router.api.context import REQUEST_CONTEXT
from router.api.middleware import as_api_error, id_headers, json_response
from router.errors import slow_reader

CHUNK_BYTES = 256 << 10


@dataclass
class ChunkSender:
    """Renders on one thread, so that large replies take turns and leave the event loop the GIL."""

    thread: Executor
    timeout_s: float  # A client has this long for each chunk.

    async def send_json(self, request: web.Request, pieces: Iterator[bytes]) -> web.StreamResponse:
        chunk = await self._render(pieces)
        if len(chunk) < CHUNK_BYTES:
            return json_response(chunk)
        headers = {"Content-Type": "application/json"} | id_headers(request)
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        try:
            await self._write(response, chunk)
            await self.send(response, pieces)
        except ConnectionError:
            raise
        except Exception as error:
            REQUEST_CONTEXT.get().error = as_api_error(request, error)
            if request.transport:  # The status has been sent, so only this can tell the client.
                request.transport.abort()
        return response

    async def send(self, response: web.StreamResponse, pieces: Iterator[bytes]) -> None:
        while chunk := await self._render(pieces):
            await self._write(response, chunk)

    async def _render(self, pieces: Iterator[bytes]) -> bytes:
        return await asyncio.wrap_future(self.thread.submit(_next_chunk, pieces))

    async def _write(self, response: web.StreamResponse, chunk: bytes) -> None:
        memory = REQUEST_CONTEXT.get().memory
        memory.grow(len(chunk))
        try:
            for start in range(0, len(chunk), CHUNK_BYTES):
                part = chunk[start : start + CHUNK_BYTES]
                await asyncio.wait_for(response.write(part), self.timeout_s)
        except asyncio.TimeoutError:
            raise slow_reader() from None
        finally:
            memory.release(len(chunk))


def _next_chunk(pieces: Iterator[bytes]) -> bytes:
    """Return at least CHUNK_BYTES, unless the pieces run out."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= CHUNK_BYTES:
            break
    return b"".join(taken)
