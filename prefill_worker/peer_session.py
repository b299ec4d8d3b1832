"""One pairing as the prefill worker sees it: links into a peer's pools, and its jobs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from engine.engine import Engine
from prefill_worker.kv_sender import KVSender, find_fault
from protocol.config import HandoffConfig
from protocol.errors import KvferryError, WireError
from protocol.kv_transfer.handoff import (
    Abort,
    Action,
    Effects,
    Grant,
    Query,
    Sender,
    Task,
    TransferRequest,
)
from protocol.kv_transfer.head_mapping import Route, peer_streams, plan_routes
from protocol.kv_transfer.pairing import (
    Challenge,
    Hello,
    Linked,
    Open,
    PairMessage,
    Part,
    Parted,
    Proof,
    Welcome,
    fingerprint_mismatch,
)
from protocol.kv_transfer.rank_ops import Connect, Disconnect, Done, Prove
from protocol.layout import PoolLayout
from protocol.status import PairStatus, WorkerCounters
from transport.channel import Address, ZmqChannel
from transport.ranks.rank_group import Errand, RankGroup, first_error

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_JOBS = 8192


@dataclass(slots=True)
class Home:
    """What all pairings of one prefill worker share."""

    config: HandoffConfig
    engine: Engine
    rank_group: RankGroup
    channel: ZmqChannel
    counters: WorkerCounters
    pattern: bytes  # in slot 0 of the scratch


class Pairing:
    def __init__(self, home: Home, hello: Hello, caller: Address, now: float) -> None:
        self.id = hello.pairing
        self.decode = hello.decode
        self.generation = hello.generation
        self._home = home
        self._caller = caller
        self._heard_at = now
        self._stuck_since: float | None = None  # since when no write of pages has completed
        self._sender = Sender(self.id)
        self._jobs: dict[int, KVSender] = {}
        self._target = home.engine.runner.layout  # until the peer says how many pages it has
        self._target_tp = hello.tp
        self._routes: list[Route] = []
        self._connecting: Errand | None = None
        self._linked: Linked | None = None
        self._proof: tuple[int, Errand] | None = None
        self._proven = False
        self._farewell: str | None = None
        self._drained = True
        self._refused = False
        if mismatch := fingerprint_mismatch(home.engine.fingerprint, hello.fingerprint):
            self.part(mismatch, refused=True)

    @property
    def over(self) -> bool:
        return self._farewell is not None and not self._jobs

    @property
    def writing(self) -> bool:
        busy_jobs = (job.writing for job in self._jobs.values())
        return bool(self._connecting or self._proof) or any(busy_jobs)

    @property
    def commit_is_near(self) -> bool:
        return any(job.computed for job in self._jobs.values())

    def status(self) -> PairStatus:
        linked = self._linked
        return PairStatus(
            peer=self.decode,
            healthy=self._proven and self._farewell is None,
            transport=linked.transport if linked else None,
            detail=self._farewell or (linked.reason if linked else "pairing"),
            refused=self._refused,
        )

    def receive(self, caller: Address, message: PairMessage, now: float) -> None:
        self._caller, self._heard_at = caller, now
        if self._farewell is not None:
            self._say_farewell()
            return
        try:
            self._answer(message)
        except KvferryError as error:
            self.part(str(error))

    def poll(self, now: float) -> None:
        timeout_s = self._home.config.peer_timeout_s
        self._poll_link()
        sent = self._home.counters.kv_bytes_sent
        # A write begun after a step is timed from the next turn: `now` is from before that step.
        waiting = any(job.writing for job in self._jobs.values())
        for attempt, job in list(self._jobs.items()):
            self._poll_job(attempt, job)
        if not waiting or self._home.counters.kv_bytes_sent > sent:
            self._stuck_since = None
        elif self._stuck_since is None:
            self._stuck_since = now
        elif now - self._stuck_since > timeout_s:
            self.part(f"no write completed in {timeout_s:g} s")
        if now - self._heard_at > timeout_s + self._home.config.proof_interval_s:
            self.part("the decode worker fell silent")

    def part(self, reason: str, refused: bool = False) -> None:
        """Stop all work, and let go of the peer's pool, which may be all that keeps it alive."""
        self._close_link()
        self.wind_down(reason, refused)

    def wind_down(self, reason: str, refused: bool = False) -> None:
        """Start no more writes, and let those in flight finish."""
        if self._farewell is not None:
            return
        log.info("parting from %s: %s", self.decode, reason)
        self._farewell, self._refused = reason, refused
        for job in self._jobs.values():
            job.stop()
        self._say_farewell()

    def _close_link(self) -> None:
        if self._connecting or self._linked:
            self._home.rank_group.ask(Disconnect(pairing=self.id))
        self._connecting = self._linked = self._proof = None

    def _poll_job(self, attempt: int, job: KVSender) -> None:
        receipt = job.poll()
        if job.error:
            self._drained = False
            self.part(f"a write failed: {job.error}")
        if job.writing or not job.stopped:
            return
        del self._jobs[attempt]
        if self._farewell is not None:
            self._say_farewell()
        elif receipt:
            self._carry_out(self._sender.written(attempt, receipt))
        else:
            self._carry_out(self._sender.drained(attempt))

    def _answer(self, message: PairMessage) -> None:
        rank_group, linked = self._home.rank_group, self._linked
        match message:
            case Hello():
                self._welcome(message)
            case Open() if linked:
                self._send(linked)
            case Open() if not self._connecting:
                self._connect(message)
            case Challenge(number=number, slot=slot) if linked and not self._proof:
                self._proof = number, rank_group.ask(Prove(pairing=self.id, slot=slot))
            case Grant(order=order) if linked:
                self._carry_out(self._sender.receive(message), order)
            case Query() | Abort():
                self._carry_out(self._sender.receive(message))
            case Part():
                # Closing the link would fail its queued writes, and so get this process fenced.
                self.wind_down("the decode worker asked to")

    def _welcome(self, hello: Hello) -> None:
        rank_group, ours = self._home.rank_group, self._home.engine.cache.kv_groups
        if not self._routes:
            self._target = PoolLayout(peer_streams(ours, hello.tp, hello.heads), self._target.pages)
            self._routes = plan_routes(ours, len(rank_group), self._target.kv_groups, hello.tp)
        writers = self._by_target(lambda route: rank_group.members[route.source].writer)
        self._send(Welcome(pairing=self.id, writers=writers, pattern=self._home.pattern))

    def _connect(self, message: Open) -> None:
        offers, pages = message.offers, message.pages
        if (len(offers), len(pages)) != (self._target_tp, len(self._target.kv_groups)):
            raise WireError(f"the peer has {len(offers)} pools of {len(pages)} KV groups")
        self._target = PoolLayout(self._target.kv_groups, pages)
        connect = Connect(
            pairing=self.id,
            routes=self._routes,
            offers=offers,
            target=self._target,
            pattern=self._home.pattern,
        )
        self._connecting = self._home.rank_group.ask(connect)

    def _poll_link(self) -> None:
        if self._connecting and (ranks := self._succeeded(self._connecting)):
            backends = self._by_target(lambda route: ranks[route.source].links[route.target][0])
            reasons = sorted({reason for done in ranks for _, reason in done.links.values()})
            self._linked = Linked(pairing=self.id, backends=backends, reason="; ".join(reasons))
            self._connecting = None
            self._send(self._linked)
        if self._proof and self._succeeded(self._proof[1]):
            self._send(Proof(pairing=self.id, number=self._proof[0]))
            self._proof, self._proven = None, True

    def _succeeded(self, errand: Errand) -> list[Done] | None:
        """Its results once it is over, unless a rank has failed, which ends the pairing."""
        results = errand.poll()
        if not (results and (error := first_error(results))):
            return results
        self._drained = False
        hopeless = any(done.error and not done.unreachable for done in results)
        self.part(error, refused=hopeless and not self._linked)
        return None

    def _by_target(self, value: Callable[[Route], T]) -> list[dict[int, T]]:
        return [
            {route.source: value(route) for route in self._routes if route.target == target}
            for target in range(self._target_tp)
        ]

    def _carry_out(self, effects: Effects, order: TransferRequest | None = None) -> None:
        for effect in effects:
            if not isinstance(effect, Task):
                self._send(effect)
            elif effect.duty is Action.STOP:
                self._jobs[effect.attempt].stop()
            else:
                assert order is not None
                self._start(effect.attempt, order)

    def _start(self, attempt: int, order: TransferRequest) -> None:
        home = self._home
        fault = find_fault(order, home.engine.runner.info, self._target)
        if len(self._jobs) >= MAX_JOBS:
            fault = f"the prefill worker holds {MAX_JOBS} of this decode worker's prompts"
        if fault:
            log.warning("refused request %s: %s", order.trace_id, fault)
            self._carry_out(self._sender.reject(attempt, fault))
            return
        log.info("request %s is granted by %s", order.trace_id, self.decode)
        home.counters.grants += 1
        self._jobs[attempt] = KVSender(
            order, self.id, self._routes, home.engine, home.rank_group, home.counters
        )

    def _say_farewell(self) -> None:
        """Only once the last write is final: the peer fences us if we have not drained."""
        if self._farewell is None or self._jobs:
            return
        self._close_link()
        drained = self._drained
        self._send(
            Parted(pairing=self.id, reason=self._farewell, drained=drained, refused=self._refused)
        )

    def _send(self, message: PairMessage) -> None:
        # What cannot be queued counts as lost. The decode worker will ask again.
        self._home.channel.send(self._caller, message)
