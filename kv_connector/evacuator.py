"""Has other workers take over a draining worker's conversations, the most recently used first.

- From the start: The next turn of any of its conversations goes to another worker, which fetches
  the history.
- After half of the grace: Answers that are still running, as other decode workers have room. Each
  goes on from its fetched KV.
- A second after its last request has gone, or else after three quarters of the grace: Its
  conversations, from both tiers, the most recently used first. Each brings the resume points after
  its last prompt and its last answer.
- At the end of the grace: The remaining answers. The cache that is left is lost.

Workers of the same role adopt the conversations in turn, and those of the other role once they
refuse or fail four fetches in a row. Each fills its free pages and at most half of its cached ones,
and its own waiting requests come first. A scheduler remembers up to 16,384 conversations for this,
with a million blocks between them.

A pool's last worker waits for its successor if there is room for both, so a rolling upgrade does
not start cold. Nothing can move between workers whose weights, dtype or layout differ.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass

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
# An heir is given up after this many failures in a row. Each earns it a longer rest, in which a
# broken pair can mend.
MAX_FAILURES = 4


@dataclass(slots=True)
class _Heir:
    """How one worker has done in this drain."""

    given: int = 0
    failures: int = 0
    rests_until: float = 0.0


@dataclass(slots=True)
class _Asked:
    """A conversation that an heir has yet to answer for."""

    heir: str
    conversation: EndedSequence
    message: Adopt
    sent_at: float
    deadline: float


class Evacuator:
    """Asks each heir for one conversation at a time. Heirs of its own role come first."""

    def __init__(self, context: WorkerContext) -> None:
        self.active = False  # While this is true, the worker should not be stopped.
        self._context, self._cache = context, context.engine.cache
        self._enabled = self._urgent = False
        self._pools: list[list[WorkerStatus]] = []
        self._asked: dict[Address, _Asked] = {}
        self._heirs: dict[str, _Heir] = defaultdict(_Heir)
        self._busy_at = 0.0

    def set_peers(self, peers: list[WorkerStatus], role: Role) -> None:
        able = [p for p in peers if p.state == "ready" and p.min_fetch_tokens]
        able = [peer for peer in able if peer.id != self._context.id]
        self._pools = [[p for p in able if (p.role == role) is same] for same in (True, False)]
        present = {peer.id for peer in peers}
        for address, asked in list(self._asked.items()):
            if asked.heir not in present:
                self._end(address, "it left the cluster")

    def enable(self, enabled: bool, urgent: bool, now: float) -> None:
        """Begin, or give up what is left. The call may be repeated.

        Once it is `urgent`, conversations no longer wait for the worker's requests to go.
        """
        self._urgent = urgent
        enabled &= self._context.reuse.kv_fetch
        if enabled != self._enabled:
            for address in list(self._asked):
                self._end(address, "the drain's time is up")
            self._enabled = self.active = enabled
            self._heirs, self._busy_at = defaultdict(_Heir), now

    def handle(self, sender: Address, reply: AdoptReply) -> None:
        if sender in self._asked:
            self._end(sender, reply.refusal, reply.temporary)

    def poll(self, now: float) -> None:
        if not self._enabled:
            return
        for address, asked in list(self._asked.items()):
            if now > asked.deadline:
                self._end(address, "it gave no answer")
            elif now - asked.sent_at >= self._context.config.repeat_s:
                asked.sent_at = now
                self._context.channel.send(address, asked.message)
        scheduler = self._context.engine.scheduler
        if scheduler.running or scheduler.waiting or scheduler.receiving:
            self._busy_at = now
        quiet = now - self._busy_at > QUIET_S
        if quiet or self._urgent:
            while self._cache.conversations and (heir := self._next_heir(now)):
                self._ask(heir, self._cache.conversations.pop_latest(), now)
        resting = self._cache.conversations and self._willing()
        self.active = not quiet or bool(self._asked or resting)

    def _willing(self) -> list[WorkerStatus]:
        """Return the heirs of the first role that has any left."""
        heirs = self._heirs
        pools = ([p for p in pool if heirs[p.id].failures < MAX_FAILURES] for pool in self._pools)
        return next(filter(None, pools), [])

    def _next_heir(self, now: float) -> WorkerStatus | None:
        if len(self._asked) >= MAX_HEIRS_AT_ONCE:
            return None
        heirs, busy = self._heirs, {asked.heir for asked in self._asked.values()}
        idle = [p for p in self._willing() if p.id not in busy and now >= heirs[p.id].rests_until]
        return min(idle, key=lambda peer: heirs[peer.id].given, default=None)

    def _ask(self, heir: WorkerStatus, conversation: EndedSequence, now: float) -> None:
        context, (hashes, _, prompt_end) = self._context, conversation
        ends = {self._cache.longest_hit(part) for part in (hashes, hashes[:prompt_end])}
        least = context.reuse.min_fetch_tokens / self._cache.block
        if points := sorted((end for end in ends if end >= least), reverse=True):
            adopt = Adopt(holder=context.id, block_hashes=hashes[: points[0]], points=points)
            context.channel.send(address := context.channel.dial(heir.address), adopt)
            # At each point, the heir may wait for pages and then for the fetch.
            deadline = now + 2 * MAX_POINTS * context.reuse.fetch_timeout_s
            self._asked[address] = _Asked(heir.id, conversation, adopt, now, deadline)
            self._heirs[heir.id].given += 1

    def _end(self, address: Address, refusal: str, temporary: bool = False) -> None:
        context, asked = self._context, self._asked.pop(address)
        heir = self._heirs[asked.heir]
        context.channel.hang_up(address)
        if not refusal:
            heir.failures = 0
            return
        heir.failures = heir.failures + 1 if temporary else MAX_FAILURES
        heir.rests_until = context.clock() + heir.failures * context.config.repeat_s
        if heir.failures >= MAX_FAILURES:
            log.info("%s takes no more of this worker's cache: %s", asked.heir, refusal)
        # A fetch may have failed for this conversation's own fault, so the others then go first.
        self._cache.conversations.add(asked.conversation, as_latest=not temporary)
