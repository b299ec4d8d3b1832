"""Estimates how much of each worker's cache is taken by conversations that are still going on."""

from collections import OrderedDict

from router.routing.load import Demand, WorkerLoad

# The most recent conversations count as going on, up to this share of all the workers' pools.
LIVE_SHARE = 0.75


class WorkingSets:
    """Keeps `live_tokens` in the loads of one pool of workers.

    Each worker evicts on its own, so one that has more than its share of the recent conversations
    loses some, while another still holds those that ended long ago.
    """

    def __init__(self) -> None:
        # Each conversation is known by its worker and its last block, least recently used first.
        self._conversations: OrderedDict[tuple[str, int], tuple[WorkerLoad, int]] = OrderedDict()
        self._tokens = 0

    def add(self, demand: Demand, load: WorkerLoad, pool_tokens: int) -> None:
        """Note a turn, in place of the one that it continues. `pool_tokens` is of all workers."""
        if not demand.hashes:
            return
        for end in demand.resume_point(load), demand.hashes[-1]:
            if end is not None and (load.id, end) in self._conversations:
                self._forget((load.id, end))
        self._conversations[load.id, demand.hashes[-1]] = load, demand.tokens
        load.live_tokens += demand.tokens
        self._tokens += demand.tokens
        while self._tokens > LIVE_SHARE * pool_tokens:
            self._forget(next(iter(self._conversations)))

    def _forget(self, key: tuple[str, int]) -> None:
        load, tokens = self._conversations.pop(key)
        load.live_tokens -= tokens
        self._tokens -= tokens
