"""Has other workers take over a draining worker's conversations, the most recently used first."""

import logging
from collections import Counter
from typing import NamedTuple

from engine.core.conversations import EndedSequence
from kv_connector.context import WorkerContext
from protocol.config import Role
from protocol.kv_transfer.adoption import MAX_POINTS, Adopt, AdoptReply
from protocol.status import WorkerStatus
from transport.channel import Address

log = logging.getLogger(__name__)

# After its last request, a worker leaves this long to the streams that moved, to fetch their KV.
QUIET_S = 1.0
MAX_HEIRS_AT_ONCE = 8


class _Asked(NamedTuple):
    """A conversation that an heir has yet to answer for."""

    heir: str
    conversation: EndedSequence
    deadline: float


class Evacuator:
    """Asks each heir for one conversation at a time. Heirs of its own role come first."""

    def __init__(self, context: WorkerContext) -> None:
        self.active = False  # While this is true, the worker should not be stopped.
        self._context, self._cache = context, context.engine.cache
        self._enabled = False
        self._pools: list[list[WorkerStatus]] = []
        self._asked: dict[Address, _Asked] = {}
        self._given: Counter[str] = Counter()
        self._refused: set[str] = set()
        self._busy_at = 0.0

    def set_peers(self, peers: list[WorkerStatus], role: Role) -> None:
        able = [p for p in peers if p.state == "ready" and p.min_fetch_tokens]
        able = [peer for peer in able if peer.id != self._context.id]
        self._pools = [[p for p in able if (p.role == role) is same] for same in (True, False)]
        present = {peer.id for peer in peers}
        for address, asked in list(self._asked.items()):
            if asked.heir not in present:
                self._end(address, "it left the cluster")

    def enable(self, enabled: bool, now: float) -> None:
        """Begin, or give up what is left. The call may be repeated."""
        enabled &= self._context.reuse.kv_fetch
        if enabled != self._enabled:
            for address in list(self._asked):
                self._end(address, "the drain's time is up")
            self._enabled = self.active = enabled
            self._given, self._refused, self._busy_at = Counter(), set(), now

    def handle(self, sender: Address, reply: AdoptReply) -> None:
        if sender in self._asked:
            self._end(sender, reply.refusal)

    def poll(self, now: float) -> None:
        if not self._enabled:
            return
        for address, asked in list(self._asked.items()):
            if now > asked.deadline:
                self._end(address, "it gave no answer")
        scheduler = self._context.engine.scheduler
        if scheduler.running or scheduler.waiting or scheduler.receiving:
            self._busy_at = now
        if quiet := now - self._busy_at > QUIET_S:
            while self._cache.conversations and (heir := self._next_heir()):
                self._ask(heir, self._cache.conversations.pop_latest(), now)
        self.active = not quiet or bool(self._asked)

    def _next_heir(self) -> WorkerStatus | None:
        if len(self._asked) >= MAX_HEIRS_AT_ONCE:
            return None
        willing = ([p for p in pool if p.id not in self._refused] for pool in self._pools)
        busy = {asked.heir for asked in self._asked.values()}
        idle = [peer for peer in next(filter(None, willing), []) if peer.id not in busy]
        return min(idle, key=lambda peer: self._given[peer.id], default=None)

    def _ask(self, heir: WorkerStatus, conversation: EndedSequence, now: float) -> None:
        context, (hashes, _, prompt_end) = self._context, conversation
        ends = {self._cache.longest_hit(part) for part in (hashes, hashes[:prompt_end])}
        least = context.reuse.min_fetch_tokens / self._cache.block
        if points := sorted((end for end in ends if end >= least), reverse=True):
            adopt = Adopt(holder=context.id, block_hashes=hashes[: points[0]], points=points)
            context.channel.send(address := context.channel.dial(heir.address), adopt)
            # At each point, the heir may wait for pages and then for the fetch.
            deadline = now + 2 * MAX_POINTS * context.reuse.fetch_timeout_s
            self._asked[address] = _Asked(heir.id, conversation, deadline)
            self._given[heir.id] += 1

    def _end(self, address: Address, refusal: str) -> None:
        asked = self._asked.pop(address)
        self._context.channel.hang_up(address)
        if refusal:
            log.info("%s takes no more of this worker's cache: %s", asked.heir, refusal)
            self._refused.add(asked.heir)
            self._cache.conversations.add(asked.conversation)
