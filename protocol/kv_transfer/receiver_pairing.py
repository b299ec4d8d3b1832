"""The receiver's end of pairing, as a state machine with no I/O and no clock of its own.

    RESTING -> GREETING -> OFFERING -> OPENING -> SELECTING -> CLEARING -> PROBING -> CHECKING
       ^                                                          ^                      |
       |                                                          +------- LINKED <------+
       +-- WRITER_STOPPED <-- FENCING <-- CLOSING <-- (any state above, on a fault)

This machine decides when quarantined pages are released and when a writer is fenced. Each method
returns effects for the worker to carry out: messages to send, the handoff's tasks, and rank ops.
A rank op supersedes the one before it, so only the newest is reported to `ranks_done`.
"""

import enum
import math

from protocol.config import HandoffConfig
from protocol.kv_transfer import pairing, rank_ops
from protocol.kv_transfer.handoff import Commit, Drained, Effects, HandoffReceiver, Working
from protocol.status import PairStatus

LONGEST_REST_S = 30.0


class ReceiverState(enum.Enum):
    """Most states wait either for the peer's answer or for our own ranks, never for both."""

    RESTING = enum.auto()  # No pairing exists, and no page is granted.
    GREETING = enum.auto()  # Hello awaits Welcome.
    OFFERING = enum.auto()  # Our ranks run OpenWriters.
    OPENING = enum.auto()  # Open awaits Linked.
    SELECTING = enum.auto()  # Our ranks run SelectBackend.
    CLEARING = enum.auto()  # Our ranks run ClearProbe.
    PROBING = enum.auto()  # Probe awaits ProbeAck.
    CHECKING = enum.auto()  # Our ranks run ReadProbe.
    LINKED = enum.auto()  # The last probe was intact, and the next is not due yet.
    CLOSING = enum.auto()  # Close awaits Closed, while the writer has time to drain.
    FENCING = enum.auto()  # Our ranks run Fence.
    WRITER_STOPPED = enum.auto()  # No write can land, but checksums may still read granted pages.


_ENDING = ReceiverState.CLOSING, ReceiverState.FENCING, ReceiverState.WRITER_STOPPED


class ReceiverPairing:
    """The successive pairings with one holder. Grant only while `status` is healthy."""

    def __init__(
        self, peer: str, probe_slot: int, pages: tuple[int, ...], config: HandoffConfig
    ) -> None:
        self.id = ""
        self.state = ReceiverState.RESTING
        self.status = PairStatus(peer=peer, healthy=False, detail="pairing")
        self.handoffs = HandoffReceiver(self.id, config.repeat_s)
        self.probe_slot = probe_slot
        self._pages, self._config = pages, config
        self._tp, self._probes, self._pattern = 0, 0, b""
        self._verified = self.status  # The status becomes this when a probe arrives intact.
        self._question: pairing.PairMessage | None = None  # It is repeated until the state ends.
        # Time-outs count from `_since`, when the state began, and repeats count from `_sent_at`.
        self._since = self._sent_at = -math.inf
        self._rest_s = 0.0

    def may_greet(self, now: float) -> bool:
        return self.state is ReceiverState.RESTING and now - self._since >= self._rest_s

    def is_idle(self, now: float) -> bool:
        """Return whether `tick` has nothing to do."""
        quiet = self.state is ReceiverState.LINKED and not self.handoffs
        return quiet and now - self._since < self._config.proof_interval_s

    def greet(self, hello: pairing.Hello, now: float) -> Effects:
        """Begin a new pairing. Call it only when `may_greet` is true."""
        self.id, self._tp, self._probes = hello.pairing, hello.tp, 0
        self.handoffs = HandoffReceiver(self.id, self._config.repeat_s)
        return self._enter(ReceiverState.GREETING, now, hello)

    def receive(self, message: pairing.PairMessage, now: float) -> Effects:
        if message.pairing != self.id:
            return []
        match self.state, message:
            case ReceiverState.GREETING, pairing.Welcome(writers=writers):
                if len(writers) != self._tp:
                    return self.close(f"it would write to {len(writers)} ranks", now)
                self._pattern = message.pattern
                admit = rank_ops.OpenWriters(pairing=self.id, writers=writers)
                return self._enter(ReceiverState.OFFERING, now, admit)
            case ReceiverState.OPENING, pairing.Linked(backends=backends):
                if len(backends) != self._tp:
                    return self.close(f"it has linked to {len(backends)} ranks", now)
                self._verified = message.status(self.status.peer, healthy=True)
                select = rank_ops.SelectBackend(pairing=self.id, backends=backends)
                return self._enter(ReceiverState.SELECTING, now, select)
            case ReceiverState.PROBING, pairing.ProbeAck(number=self._probes):
                return self._enter(
                    ReceiverState.CHECKING, now, rank_ops.ReadProbe(slot=self.probe_slot)
                )
            case _, pairing.Closed():
                effects = self.close(message.reason, now, message.refused, fence_now=True)
                if message.drained and self.state in _ENDING:
                    self._enter(ReceiverState.WRITER_STOPPED, now)
                return effects
            case _, Working() | Commit() | Drained():
                if self.state is ReceiverState.PROBING:
                    self._since = now  # The probe may be queued behind pages on a slow link.
                return self.handoffs.receive(message, now)
        return []

    def ranks_done(self, results: list[rank_ops.RankResult], now: float) -> Effects:
        """Every rank has finished the newest rank op."""
        error = rank_ops.first_error(results)
        match self.state:
            case ReceiverState.FENCING if error:
                # The fence is tried again after another drain time-out.
                return self._enter(ReceiverState.CLOSING, now, pairing.Close(pairing=self.id))
            case ReceiverState.FENCING:
                self._enter(ReceiverState.WRITER_STOPPED, now)
            case _ if error:
                return self.close(error, now)
            case ReceiverState.OFFERING:
                offers = [result.offers for result in results]
                question = pairing.Open(pairing=self.id, offers=offers, pages=self._pages)
                return self._enter(ReceiverState.OPENING, now, question)
            case ReceiverState.SELECTING:
                return self._enter(
                    ReceiverState.CLEARING, now, rank_ops.ClearProbe(slot=self.probe_slot)
                )
            case ReceiverState.CLEARING:
                self._probes += 1
                probe = pairing.Probe(pairing=self.id, number=self._probes, slot=self.probe_slot)
                return self._enter(ReceiverState.PROBING, now, probe)
            case ReceiverState.CHECKING:
                return self._check_probe(results, now)
        return []

    def tick(self, now: float) -> Effects:
        """Repeat what is unanswered and apply the time-outs, which never release a page."""
        config, effects = self._config, self.handoffs.tick(now)
        asked_at = min(self._since if self._question else now, self.handoffs.unanswered_since(now))
        if self.state in _ENDING:
            effects += self._continue_closing(now)
        elif now - asked_at > config.peer_timeout_s:
            effects += self.close(f"no answer for {config.peer_timeout_s:g} s", now)
        elif self.state is ReceiverState.LINKED and now - self._since >= config.proof_interval_s:
            effects += self._enter(
                ReceiverState.CLEARING, now, rank_ops.ClearProbe(slot=self.probe_slot)
            )
        if self._question and now - self._sent_at >= config.repeat_s:
            self._sent_at = now
            effects.append(self._question)
        return effects

    def close(
        self, reason: str, now: float, refused: bool = False, fence_now: bool = False
    ) -> Effects:
        """Fail the handoffs in progress. Their pages stay in quarantine until the writer stops.

        A fence may kill the writer's process, so it first gets time to drain, unless `fence_now`.
        """
        effects: Effects = []
        if self.state not in (ReceiverState.RESTING, *_ENDING):
            peer = self.status.peer
            self.status = PairStatus(peer=peer, healthy=False, detail=reason, refused=refused)
            effects += self._enter(ReceiverState.CLOSING, now, pairing.Close(pairing=self.id))
            effects += self.handoffs.break_off(reason)
        if fence_now and self.state is ReceiverState.CLOSING:
            self._since = -math.inf
        return effects

    def _continue_closing(self, now: float) -> Effects:
        effects = self.handoffs.fenced() if self.state is ReceiverState.WRITER_STOPPED else []
        if not self.handoffs:
            # With no attempt open, a stray write can only be a probe, which cannot touch a page.
            self._rest_s = min(2 * self._rest_s or self._config.repeat_s / 4, LONGEST_REST_S)
            effects += self._enter(ReceiverState.RESTING, now, rank_ops.Forget(pairing=self.id))
        elif (
            self.state is ReceiverState.CLOSING and now - self._since > self._config.drain_timeout_s
        ):
            # Close is still repeated, because a late confirmation is as good as the fence.
            self.state = ReceiverState.FENCING
            effects.append(rank_ops.Fence(pairing=self.id))
        return effects

    def _check_probe(self, slots: list[rank_ops.RankResult], now: float) -> Effects:
        for rank, slot in enumerate(slots):
            if slot.data != [self._pattern]:
                path = f"{self._verified.transport}{f' to rank {rank}' if len(slots) > 1 else ''}"
                reason = f"a test transfer over {path} arrived damaged, or not at all"
                return self.close(reason, now)
        self.status, self._rest_s = self._verified, 0.0
        return self._enter(ReceiverState.LINKED, now)

    def _enter(
        self,
        state: ReceiverState,
        now: float,
        awaited: pairing.PairMessage | rank_ops.RankOp | None = None,
    ) -> Effects:
        """`awaited` is the question or rank op whose answer ends the state.

        While our own ranks work the peer owes us nothing, so only a question can time out.
        """
        self.state, self._since, self._sent_at = state, now, now
        self._question = awaited if isinstance(awaited, pairing.PairMessage) else None
        return [awaited] if awaited else []
