"""Reads from a kvferry cluster's own counters what its answers do not show."""

import asyncio

from kvferry.remote import AdminClient
from protocol.errors import KvferryError
from protocol.status import Membership

_STATUS_AGE_S = 1.0  # /v1/cluster is at most this stale.


async def read_workers(url: str, api_key: str | None) -> Membership:
    await asyncio.sleep(_STATUS_AGE_S)
    return await asyncio.to_thread(AdminClient(url, api_key).membership)


async def speculates(url: str, api_key: str | None) -> bool:
    try:
        membership = await asyncio.to_thread(AdminClient(url, api_key).membership)
    except KvferryError:  # The server need not be kvferry.
        return False
    return any("drafts" in worker.kernels for worker in membership.workers)


def growth(before: Membership, after: Membership, counter: str, key: str | None = None) -> int:
    """Sum a counter's growth over the workers. `key` picks one total of a dictionary."""

    def read(membership: Membership) -> dict[str, int]:
        values = {worker.id: getattr(worker, counter) for worker in membership.workers}
        return values if key is None else {each: by.get(key, 0) for each, by in values.items()}

    earlier = read(before)
    return sum(max(0, value - earlier.get(each, 0)) for each, value in read(after).items())


def acceptance_by_position(before: Membership, after: Membership) -> list[float] | None:
    """Return the share of steps with drafts that accepted their first, their second, and so on."""
    if not (steps := growth(before, after, "drafted_steps")):
        return None
    deepest = max(len(worker.accepted_by_position) for worker in after.workers)
    positions = map(str, range(1, max(1, deepest) + 1))
    return [growth(before, after, "accepted_by_position", each) / steps for each in positions]
