"""A worker as a holder: its sessions with the receivers whose pools it writes into."""

import logging
import secrets
from collections.abc import Iterator

from kv_connector.cache_sender import CacheSender, start_cache_sender
from kv_connector.context import RETIRING, WorkerContext
from kv_connector.holder_session import HolderSession, StartSender
from kv_connector.kv_sender import GrantRefused, KVSender
from protocol.kv_transfer.handoff import Abort, Grant, Query, TransferRequest
from protocol.kv_transfer.holder_pairing import HolderIdentity, HolderPairing, HolderState
from protocol.kv_transfer.pairing import PROBE_BYTES, Close, Closed, Hello, Open, PairMessage, Probe
from protocol.status import WorkerStatus
from transport.channel import Address

log = logging.getLogger(__name__)

# A closed pairing can still tell a slow peer that it drained, and refuse its late messages.
REMEMBERED_PAIRINGS = 1024
MAX_SERVED_FETCHES = 32


class Holder:
    """Routes each receiver's messages to its session, and finds a sender for each grant."""

    ACCEPTS = Hello | Open | Probe | Close | Grant | Query | Abort

    def __init__(self, context: WorkerContext) -> None:
        self.sessions: dict[str, HolderSession] = {}  # The keys are the pairings' ids.
        self.retiring = False
        self.start_prompt: StartSender | None = None  # Only the prefill role sets this.
        self._context, engine = context, context.engine
        writers = [member.writer for member in context.rank_group.members]
        pattern = secrets.token_bytes(PROBE_BYTES)
        self._identity = HolderIdentity(engine.fingerprint, engine.runner.layout, writers, pattern)
        self._closed: dict[str, HolderSession] = {}
        self._peers: set[str] = set()

    def senders(self) -> Iterator[KVSender]:
        return (each for session in self.sessions.values() for each in session.senders.values())

    def set_peers(self, peers: list[WorkerStatus]) -> None:
        # A Hello can come before the controller names its sender, so only a departure counts.
        present = {peer.id for peer in peers}
        departed, self._peers = self._peers - present, present
        for session in self.sessions.values():
            if session.pairing.hello.receiver in departed:
                session.carry_out(session.pairing.close("it left the cluster"))

    def retire(self) -> None:
        self.retiring = True
        for session in self.sessions.values():
            session.carry_out(session.pairing.drain(RETIRING))

    def resume(self) -> None:
        self.retiring, self.start_prompt = False, None

    def handle(self, sender: Address, message: PairMessage, now: float) -> None:
        if isinstance(message, Abort) and (host := self._context.engine.cache.host):
            # The tier keeps its old sums, so it would send the same bad pages again and again.
            host.forget(message.damaged)
        session = self.sessions.get(message.pairing) or self._closed.get(message.pairing)
        if session is None and isinstance(message, Hello) and self._is_for_us(message):
            session = self._open_session(sender, message)
        if session is not None:
            session.receive(sender, message, now)
        else:
            reason = RETIRING if self.retiring else "no such pairing"
            unknown = Closed(pairing=message.pairing, reason=reason, drained=False)
            self._context.channel.send(sender, unknown)

    def poll(self, now: float) -> None:
        for id, session in list(self.sessions.items()):
            session.poll(now)
            if (pairing := session.pairing).state is HolderState.CLOSED:
                log.info(
                    "the pairing with %s has ended: %s", pairing.status.peer, pairing.status.detail
                )
                self._closed[id] = self.sessions.pop(id)
        while len(self._closed) > REMEMBERED_PAIRINGS:
            del self._closed[next(iter(self._closed))]

    def _is_for_us(self, hello: Hello) -> bool:
        """A pair under our former id would get us fenced, once that id has left the cluster."""
        if self.retiring:
            return False
        # A released decode worker names no holder, and means a prefill worker.
        return hello.holder == self._context.id if hello.holder else self.start_prompt is not None

    def _open_session(self, sender: Address, hello: Hello) -> HolderSession | None:
        """Only a receiver's newest pairing is accepted, and it closes the earlier ones."""
        known = (*self.sessions.values(), *self._closed.values())
        earlier = [each for each in known if each.pairing.hello.receiver == hello.receiver]
        if any(session.pairing.hello.generation >= hello.generation for session in earlier):
            return None
        for session in earlier:
            session.carry_out(session.pairing.close("it paired again"))
        pairing = HolderPairing(hello, self._identity, self._context.config)
        session = HolderSession(self._context, pairing, sender, self._start_sender)
        self.sessions[hello.pairing] = session
        return session

    def _start_sender(self, pairing: HolderPairing, request: TransferRequest) -> KVSender:
        if not request.block_hashes:
            if self.start_prompt is None:
                raise GrantRefused("only a prefill worker computes prompts for others")
            return self.start_prompt(pairing, request)
        if not self._context.reuse.kv_fetch:
            raise GrantRefused("it runs with --no-kv-fetch")
        if sum(isinstance(each, CacheSender) for each in self.senders()) >= MAX_SERVED_FETCHES:
            raise GrantRefused(f"it is serving {MAX_SERVED_FETCHES} fetches")
        sender = start_cache_sender(self._context, pairing, request)
        # The receiver has that conversation from now on, so a drain need not move it.
        self._context.engine.cache.conversations.forget(request.block_hashes)
        return sender
