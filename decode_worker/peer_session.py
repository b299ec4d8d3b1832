"""A decode worker's relation to one prefill worker: pairing, proof, fencing, and pairing again."""

import enum
import logging
from collections.abc import Callable
from dataclasses import dataclass

from decode_worker.kv_receiver import KVReceiver, Owner
from engine.engine import Engine
from protocol.config import HandoffConfig
from protocol.kv_transfer.handoff import Commit, Drained, Working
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
)
from protocol.kv_transfer.rank_ops import Admit, Chore, Clear, Done, Expect, Fence, Forget, Read
from protocol.requests import Message
from protocol.status import PairStatus, WorkerCounters, WorkerStatus
from transport.channel import ZmqChannel
from transport.ranks.rank_group import Errand, RankGroup, first_error

log = logging.getLogger(__name__)

LONGEST_REST_S = 30.0

Sequel = Callable[[list[Done], float], None]


@dataclass(slots=True)
class Home:
    """What all pairs of one decode worker share."""

    id: str
    config: HandoffConfig
    engine: Engine
    rank_group: RankGroup
    channel: ZmqChannel
    counters: WorkerCounters
    owner: Owner
    generation: int = 0
    retiring: bool = False  # it is changing its role, so nobody is greeted again


class Phase(enum.Enum):
    GREETING = enum.auto()
    OPENING = enum.auto()
    LINKED = enum.auto()
    FENCING = enum.auto()
    RESTING = enum.auto()


class Pair:
    def __init__(self, home: Home, peer: WorkerStatus, slot: int, now: float) -> None:
        self.peer = peer.id
        self.slot = slot
        self.shares_card = bool(peer.card) and peer.card == home.engine.card
        self.departed = False  # it left the cluster, so it is not greeted again
        self._home = home
        self._line = home.channel.dial(peer.address)
        self.status = PairStatus(peer=peer.id, healthy=False, detail="pairing")
        self._rest_s = home.config.repeat_s / 4
        self._phase = Phase.RESTING
        self._proofs = 0
        self._parted: Parted | None = None
        self._question: PairMessage | None = None  # repeated until it is answered
        self._errand: tuple[Errand, Sequel | None] | None = None  # our own ranks' part
        self._due = now  # when to repeat it, or else to take the next step
        self._greet(now)

    @property
    def over(self) -> bool:
        return (self.departed or self._home.retiring) and self._phase is Phase.RESTING

    @property
    def _proving(self) -> bool:
        return bool(self._question or self._errand)

    def receive(self, message: PairMessage, now: float) -> None:
        match self._phase, message:
            case Phase.GREETING, Welcome() as welcome:
                self._open(welcome, now)
            case Phase.OPENING, Linked() as linked:
                self._link(linked, now)
            case Phase.LINKED, Proof(number=number) if self._question and number == self._proofs:
                self._have(Read(slot=self.slot), self._check_proof, now)
            case _, Parted() as parted:
                self.part(parted.reason, now, parted.refused)
                self._parted = parted
            case _, Working() | Commit() | Drained() as answer:
                if self._phase is Phase.LINKED:
                    self._asked_at = now  # a proof may be queued behind the pages of a slow link
                self.kv_receiver.receive(answer, now)

    def poll(self, now: float) -> None:
        idle = self._phase is Phase.LINKED and not (self._proving or self.kv_receiver.receiver)
        if idle and now < self._due:
            return  # most pairs, in most turns: there is one for each prefill scheduler
        config = self._home.config
        self.kv_receiver.poll(now)
        self._follow_up(now)
        if self._phase is Phase.RESTING:
            if now >= self._due and not self.over:
                self._greet(now)
            return
        if self._phase is Phase.FENCING:
            self._fence(now)
        elif now - self._unanswered_since(now) > config.peer_timeout_s:
            self.part(f"no answer for {config.peer_timeout_s:g} s", now)
        elif self._phase is Phase.LINKED and now >= self._due and not self._proving:
            self._have(Clear(slot=self.slot), self._challenge, now)
        if self._question and now >= self._due:
            self._due = now + config.repeat_s
            self._send(self._question)

    def part(self, reason: str, now: float, refused: bool = False) -> None:
        """Fail the handoffs in progress. Their pages stay held until the writer is harmless."""
        if self._phase in (Phase.FENCING, Phase.RESTING):
            return
        if reason != self.status.detail:
            log.warning("the pair with %s is down: %s", self.peer, reason)
        self.status = PairStatus(peer=self.peer, healthy=False, detail=reason, refused=refused)
        self._phase, self._errand = Phase.FENCING, None
        self._ask(Part(pairing=self.pairing), now)
        self.kv_receiver.carry_out(self.kv_receiver.receiver.break_off(reason))

    def revoke(self, now: float) -> None:
        """One rank has shut the writers out. The others must follow now, if at all: on mori, a
        later fence would cut the pairs that had recovered, and each of those would do the same.
        """
        self._revoked = True
        self.part("its access to the pool was revoked", now)

    def close(self) -> None:
        self._home.channel.hang_up(self._line)

    def _greet(self, now: float) -> None:
        home = self._home
        home.generation += 1
        self.pairing = f"{home.id}/{home.generation}"
        self.kv_receiver = KVReceiver(
            self.pairing,
            home.engine,
            home.rank_group,
            home.config,
            home.counters,
            home.owner,
            self._send,
        )
        self._phase = Phase.GREETING
        self._parted = None
        self._revoked = False
        self._fencing: Errand | None = None
        self._proofs = 0
        hello = Hello(
            pairing=self.pairing,
            decode=home.id,
            generation=home.generation,
            fingerprint=home.engine.fingerprint,
            tp=len(home.rank_group),
            heads=tuple(kv_group.heads for kv_group in home.engine.cache.kv_groups),
        )
        self._ask(hello, now)

    def _open(self, welcome: Welcome, now: float) -> None:
        if len(welcome.writers) != len(self._home.rank_group):
            return self.part(f"it would write to {len(welcome.writers)} ranks", now)
        self._pattern = welcome.pattern
        self._phase = Phase.OPENING
        return self._have(Admit(pairing=self.pairing, writers=welcome.writers), self._offer, now)

    def _offer(self, results: list[Done], now: float) -> None:
        offers, pages = [done.offers for done in results], self._home.engine.runner.layout.pages
        self._ask(Open(pairing=self.pairing, offers=offers, pages=pages), now)

    def _link(self, linked: Linked, now: float) -> None:
        if len(linked.backends) != len(self._home.rank_group):
            return self.part(f"it has linked to {len(linked.backends)} ranks", now)
        self._linked = linked
        self._phase, self._due = Phase.LINKED, now
        return self._have(Expect(pairing=self.pairing, backends=linked.backends), None, now)

    def _challenge(self, cleared: list[Done], now: float) -> None:
        self._proofs += 1
        self._ask(Challenge(pairing=self.pairing, number=self._proofs, slot=self.slot), now)

    def _check_proof(self, slots: list[Done], now: float) -> None:
        backend, why = self._linked.transport, self._linked.reason
        for rank, slot in enumerate(slots):
            if slot.data != [self._pattern]:
                where = f" to rank {rank}" if len(slots) > 1 else ""
                self.part(
                    f"a test transfer over {backend}{where} arrived damaged, or not at all", now
                )
                return
        if not self.status.healthy:
            log.info("paired with %s over %s: %s", self.peer, backend, why)
            self.status = PairStatus(peer=self.peer, healthy=True, transport=backend, detail=why)
        self._due = now + self._home.config.proof_interval_s
        self._rest_s = self._home.config.repeat_s / 4

    def _fence(self, now: float) -> None:
        receiver, rank_group = self.kv_receiver.receiver, self._home.rank_group
        if self._parted:
            given_up = not self._parted.drained
        else:
            # A live peer gets time to drain first, since a fence may end its process.
            overdue = now - self._asked_at > self._home.config.drain_timeout_s
            given_up = self.departed or self._revoked or overdue
        # With no attempt open, a stray write can only be a proof, which lands in the scratch.
        must_fence = given_up and len(receiver) > 0
        if must_fence:
            self._fencing = self._fencing or rank_group.ask(Fence(pairing=self.pairing))
            if not (results := self._fencing.poll()) or first_error(results):
                return
        if must_fence or self._parted:
            self.kv_receiver.carry_out(receiver.fenced())
        if not len(receiver):
            rank_group.ask(Forget(pairing=self.pairing))
            self._phase, self._question = Phase.RESTING, None
            self._due = now + self._rest_s
            self._rest_s = min(2 * self._rest_s, LONGEST_REST_S)

    def _have(self, chore: Chore, sequel: Sequel | None, now: float) -> None:
        """Have every rank do its part, and go on once all have. The peer owes us nothing then."""
        self._question, self._errand = None, (self._home.rank_group.ask(chore), sequel)
        self._follow_up(now)

    def _follow_up(self, now: float) -> None:
        if self._errand and (results := self._errand[0].poll()):
            sequel, self._errand = self._errand[1], None
            if error := first_error(results):
                self.part(error, now)
            elif sequel:
                sequel(results, now)

    def _ask(self, question: PairMessage, now: float) -> None:
        self._question, self._asked_at = question, now
        self._due = now + self._home.config.repeat_s
        self._send(question)

    def _unanswered_since(self, now: float) -> float:
        asked_at = self._asked_at if self._question else now
        return min(asked_at, self.kv_receiver.receiver.unanswered_since(now))

    def _send(self, message: Message) -> None:
        # What cannot be queued counts as lost, which the protocol allows for.
        self._home.channel.send(self._line, message)
