"""The holder's end of pairing, as a state machine with no I/O and no clock of its own.

    GREETED -> CONNECTING -> LINKED <-> PROBING
    (any state above) -> DRAINING -> DISCONNECTED -> CLOSED, or DRAINING -> CLOSED

The receiver releases quarantined pages on this machine's word, so it sends Closed only after
its last write has ended, and claims to have drained only if none of them failed. Effects and rank
ops follow the same rules as in receiver_pairing.py.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from protocol.config import HandoffConfig
from protocol.errors import WireError
from protocol.kv_transfer import pairing, rank_ops
from protocol.kv_transfer.handoff import Abort, Effects, Grant, HandoffSender, Query, TransferResult
from protocol.kv_transfer.head_mapping import Route, peer_kv_groups, plan_routes
from protocol.layout import PoolLayout
from protocol.status import PairStatus

T = TypeVar("T")


class HolderIdentity(NamedTuple):
    """What a holder brings to each of its pairings."""

    fingerprint: dict[str, str]
    layout: PoolLayout
    writers: list[bytes]  # Each rank describes its process, so that a target can fence it.
    pattern: bytes  # Probes write these bytes.


class HolderState(enum.Enum):
    """A pairing passes through these once. Pairing again makes a new machine."""

    GREETED = enum.auto()  # Welcome is sent, and Open has yet to come.
    CONNECTING = enum.auto()  # Our ranks run Connect.
    LINKED = enum.auto()  # Grants and probes are accepted.
    PROBING = enum.auto()  # Our ranks run WriteProbe, and grants are still accepted.
    DRAINING = enum.auto()  # No write starts, and those in flight may finish.
    DISCONNECTED = enum.auto()  # The links are closed, so the writes in flight may fail.
    CLOSED = enum.auto()  # Every write has ended, and every message is answered with Closed.


_ENDING = HolderState.DRAINING, HolderState.DISCONNECTED, HolderState.CLOSED


class HolderPairing:
    """One pairing with a receiver. The first message that it receives is its Hello."""

    def __init__(self, hello: pairing.Hello, own: HolderIdentity, config: HandoffConfig) -> None:
        self.id, self.hello = hello.pairing, hello
        self.state = HolderState.GREETED
        self.status = PairStatus(peer=hello.receiver, healthy=False, detail="pairing")
        self.handoffs = HandoffSender(self.id)
        self.target = own.layout  # Hello and Open turn this into the layout of the peer's pools.
        self.routes: list[Route] = []
        self._own, self._config = own, config
        self._linked = pairing.Linked(pairing=self.id, backends=[], reason="")
        self._probe_number = 0
        self._drained = True  # After a failed write, some of its bytes may land at any time.
        self._heard_at = 0.0
        self._stalled_since: float | None = None

    def receive(self, message: pairing.PairMessage, now: float) -> Effects:
        self._heard_at = now
        if self.state in _ENDING:
            return self._confirm_close()
        match self.state, message:
            case _, pairing.Hello():
                return self._welcome()
            case HolderState.GREETED, pairing.Open():
                return self._connect(message)
            case HolderState.LINKED | HolderState.PROBING, pairing.Open():
                return [self._linked]
            case HolderState.LINKED, pairing.Probe():
                self.state, self._probe_number = HolderState.PROBING, message.number
                return [rank_ops.WriteProbe(pairing=self.id, slot=message.slot)]
            case HolderState.LINKED | HolderState.PROBING, Grant():
                return self.handoffs.receive(message)
            case _, Query() | Abort():
                return self.handoffs.receive(message)
            case _, pairing.Close():
                # Disconnecting would fail the queued writes, and so get this process fenced.
                return self.drain("the receiver asked to")
        return []

    def ranks_done(self, results: list[rank_ops.RankResult]) -> Effects:
        """Every rank has finished the newest rank op."""
        if error := rank_ops.first_error(results):
            hopeless = any(result.error and not result.unreachable for result in results)
            return self.fail(error, refused=hopeless and self.state is HolderState.CONNECTING)
        if self.state is HolderState.CONNECTING:
            backends = self._by_target(lambda route: results[route.source].links[route.target][0])
            reasons = sorted({reason for result in results for _, reason in result.links.values()})
            self._linked = replace(self._linked, backends=backends, reason="; ".join(reasons))
            self.state, self.status = HolderState.LINKED, self._linked.status(self.status.peer)
            return [self._linked]
        if self.state is HolderState.PROBING:
            self.state, self.status = HolderState.LINKED, replace(self.status, healthy=True)
            return [pairing.ProbeAck(pairing=self.id, number=self._probe_number)]
        return []

    def attempt_ended(self, attempt: int, result: TransferResult | None) -> Effects:
        """The attempt's last write has ended. It has a result only if it wrote everything."""
        handoffs = self.handoffs
        effects = handoffs.written(attempt, result) if result else handoffs.drained(attempt)
        # The writes may have ended by failing, and unlike Drained, Closed can say so.
        return self._confirm_close() if self.state in _ENDING else effects

    def tick(self, now: float, stalled: bool) -> Effects:
        """`stalled` says that writes were in flight at the last tick, and none has completed."""
        timeout_s = self._config.peer_timeout_s
        if not stalled or self._stalled_since is None:
            self._stalled_since = now if stalled else None
        elif now - self._stalled_since > timeout_s:
            return self.close(f"no write completed in {timeout_s:g} s")
        if now - self._heard_at > timeout_s + self._config.proof_interval_s:
            return self.close("the receiver fell silent")
        return []

    def drain(self, reason: str, refused: bool = False) -> Effects:
        """End the pairing gently: no more writes start, and those in flight may finish."""
        if self.state in _ENDING:
            return []
        self.state = HolderState.DRAINING
        self.status = replace(self.status, healthy=False, detail=reason, refused=refused)
        return self.handoffs.break_off() + self._confirm_close()

    def close(self, reason: str, refused: bool = False) -> Effects:
        """End the pairing and unmap the peer's pool, which would outlive a dead peer."""
        return self.drain(reason, refused) + self._disconnect()

    def fail(self, reason: str, refused: bool = False) -> Effects:
        """End the pairing after a failed write, so that the peer must fence this worker."""
        self._drained = False
        return self.close(reason, refused)

    def _welcome(self) -> Effects:
        own, hello, groups = self._own, self.hello, self._own.layout.kv_groups
        if mismatch := pairing.fingerprint_mismatch(own.fingerprint, hello.fingerprint):
            return self.close(mismatch, refused=True)
        try:
            theirs = peer_kv_groups(groups, hello.tp, hello.heads)
        except WireError as error:
            return self.close(str(error))
        self.target = PoolLayout(theirs, self.target.pages)
        self.routes = plan_routes(groups, len(own.writers), theirs, hello.tp)
        writers = self._by_target(lambda route: own.writers[route.source])
        return [pairing.Welcome(pairing=self.id, writers=writers, pattern=own.pattern)]

    def _connect(self, message: pairing.Open) -> Effects:
        offers, pages, groups = message.offers, message.pages, self.target.kv_groups
        if (len(offers), len(pages)) != (self.hello.tp, len(groups)):
            return self.close(f"the peer has {len(offers)} pools of {len(pages)} KV groups")
        self.state, self.target = HolderState.CONNECTING, PoolLayout(groups, pages)
        return [rank_ops.Connect(self.id, self.routes, offers, self.target, self._own.pattern)]

    def _disconnect(self) -> Effects:
        if self.state is not HolderState.DRAINING:
            return []
        self.state, self.status = HolderState.DISCONNECTED, replace(self.status, transport=None)
        return [rank_ops.Disconnect(pairing=self.id)]

    def _confirm_close(self) -> Effects:
        if self.handoffs.unfinished():
            return []
        effects = self._disconnect()
        self.state, reason, refused = HolderState.CLOSED, self.status.detail, self.status.refused
        closed = pairing.Closed(
            pairing=self.id, reason=reason, drained=self._drained, refused=refused
        )
        return [*effects, closed]

    def _by_target(self, value: Callable[[Route], T]) -> list[dict[int, T]]:
        return [
            {route.source: value(route) for route in self.routes if route.target == target}
            for target in range(self.hello.tp)
        ]
