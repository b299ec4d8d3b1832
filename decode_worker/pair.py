"""A decode worker's relation to one prefill worker: pairing, proof, fencing, and pairing again."""

import enum
import logging
from dataclasses import dataclass

from decode_worker.intake import Intake, Owner
from engine.engine import Engine
from protocol.config import HandoffConfig
from protocol.errors import KvferryError
from protocol.handoff import Commit, Drained, Working
from protocol.pairing import (
    PROOF_BYTES,
    Challenge,
    Hello,
    Linked,
    Open,
    PairMessage,
    Part,
    Parted,
    Proof,
    Welcome,
    slot_offset,
)
from protocol.requests import Message
from protocol.status import PairStatus, Traffic, WorkerStatus
from transport.endpoint import Endpoint
from transport.mailbox import Mailbox

log = logging.getLogger(__name__)

LONGEST_REST_S = 30.0


@dataclass(slots=True)
class Home:
    """What all pairs of one decode worker share."""

    id: str
    config: HandoffConfig
    engine: Engine
    endpoint: Endpoint
    mailbox: Mailbox
    traffic: Traffic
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
        self._line = home.mailbox.dial(peer.address)
        self.status = PairStatus(peer=peer.id, healthy=False, detail="pairing")
        self._rest_s = home.config.repeat_s / 4
        self._phase = Phase.RESTING
        self._proofs = 0
        self._parted: Parted | None = None
        self._question: PairMessage | None = None  # repeated until it is answered
        self._due = now  # when to repeat it, or else to take the next step
        self._greet(now)

    @property
    def over(self) -> bool:
        return (self.departed or self._home.retiring) and self._phase is Phase.RESTING

    def receive(self, message: PairMessage, now: float) -> None:
        match self._phase, message:
            case Phase.GREETING, Welcome(writer=writer, pattern=pattern):
                self._open(writer, pattern, now)
            case Phase.OPENING, Linked() as linked:
                self._link(linked, now)
            case Phase.LINKED, Proof(number=number) if self._question and number == self._proofs:
                self._check_proof(now)
            case _, Parted() as parted:
                self.part(parted.reason, now, parted.refused)
                self._parted = parted
            case _, Working() | Commit() | Drained() as answer:
                if self._phase is Phase.LINKED:
                    self._asked_at = now  # a proof may be queued behind the pages of a slow link
                self.intake.receive(answer, now)

    def poll(self, now: float) -> None:
        config = self._home.config
        self.intake.poll(now)
        if self._phase is Phase.RESTING:
            if now >= self._due and not self.over:
                self._greet(now)
            return
        if self._phase is Phase.FENCING:
            self._fence(now)
        elif now - self._unanswered_since(now) > config.peer_timeout_s:
            self.part(f"no answer for {config.peer_timeout_s:g} s", now)
        elif self._phase is Phase.LINKED and not self._question and now >= self._due:
            self._challenge(now)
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
        self._phase = Phase.FENCING
        self._ask(Part(pairing=self.pairing), now)
        self.intake.carry_out(self.intake.receiver.break_off(reason))

    def close(self) -> None:
        self._home.mailbox.hang_up(self._line)

    def _greet(self, now: float) -> None:
        home = self._home
        home.generation += 1
        self.pairing = f"{home.id}/{home.generation}"
        self.intake = Intake(
            self.pairing, home.engine, home.config, home.traffic, home.owner, self._send
        )
        self._phase = Phase.GREETING
        self._parted = None
        self._proofs = 0
        hello = Hello(
            pairing=self.pairing,
            decode=home.id,
            generation=home.generation,
            fingerprint=home.engine.fingerprint,
        )
        self._ask(hello, now)

    def _open(self, writer: bytes, pattern: bytes, now: float) -> None:
        try:
            offers = self._home.endpoint.offer(self.pairing, writer)
        except KvferryError as error:
            return self.part(str(error), now)
        self._pattern = pattern
        self._phase = Phase.OPENING
        pages = self._home.engine.runner.layout.pages
        return self._ask(Open(pairing=self.pairing, offers=offers, pages=pages), now)

    def _link(self, linked: Linked, now: float) -> None:
        try:
            self._home.endpoint.use(self.pairing, linked.backend)
        except KvferryError as error:
            return self.part(str(error), now)
        self._linked = linked
        self._phase = Phase.LINKED
        return self._challenge(now)

    def _challenge(self, now: float) -> None:
        runner = self._home.engine.runner
        runner.pool.write(slot_offset(runner.layout, self.slot), bytes(PROOF_BYTES))
        self._proofs += 1
        self._ask(Challenge(pairing=self.pairing, number=self._proofs, slot=self.slot), now)

    def _check_proof(self, now: float) -> None:
        runner, backend, why = self._home.engine.runner, self._linked.backend, self._linked.reason
        if runner.pool.read(slot_offset(runner.layout, self.slot), PROOF_BYTES) != self._pattern:
            self.part(f"a test transfer over {backend} arrived damaged, or not at all", now)
            return
        if not self.status.healthy:
            log.info("paired with %s over %s: %s", self.peer, backend, why)
            self.status = PairStatus(peer=self.peer, healthy=True, transport=backend, detail=why)
        self._question = None
        self._due = now + self._home.config.proof_interval_s
        self._rest_s = self._home.config.repeat_s / 4

    def _fence(self, now: float) -> None:
        receiver, endpoint = self.intake.receiver, self._home.endpoint
        if self._parted:
            must_fence = not self._parted.drained
        else:
            # With no attempt open, a stray write can only be a proof, which lands in the scratch.
            # Otherwise a live peer gets time to drain first, since a fence may end its process.
            overdue = now - self._asked_at > self._home.config.drain_timeout_s
            must_fence = len(receiver) > 0 and (self.departed or overdue)
        if must_fence and not endpoint.fence(self.pairing):
            return
        if must_fence or self._parted:
            self.intake.carry_out(receiver.fenced())
        if not len(receiver):
            endpoint.forget(self.pairing)
            self._phase, self._question = Phase.RESTING, None
            self._due = now + self._rest_s
            self._rest_s = min(2 * self._rest_s, LONGEST_REST_S)

    def _ask(self, question: PairMessage, now: float) -> None:
        self._question, self._asked_at = question, now
        self._due = now + self._home.config.repeat_s
        self._send(question)

    def _unanswered_since(self, now: float) -> float:
        asked_at = self._asked_at if self._question else now
        return min(asked_at, self.intake.receiver.unanswered_since(now))

    def _send(self, message: Message) -> None:
        # What cannot be queued counts as lost, which the protocol allows for.
        self._home.mailbox.send(self._line, message)
