"""The reply of /v1/cluster, which lists every pair, and so can reach a hundred megabytes."""

import asyncio
from collections.abc import AsyncIterator

import msgspec
from aiohttp import web
from msgspec.structs import replace

from protocol.status import Membership


def cluster_response(membership: Membership) -> web.Response:
    """Write one worker at a time, so that streams get their turns in between."""

    async def pieces() -> AsyncIterator[bytes]:
        head, _, tail = msgspec.json.encode(replace(membership, workers=[])).partition(b"[]")
        yield head + b"["
        for index, worker in enumerate(membership.workers):
            yield (b"," if index else b"") + msgspec.json.encode(worker)
            await asyncio.sleep(0)
        yield b"]" + tail

    return web.Response(body=pieces(), content_type="application/json")
