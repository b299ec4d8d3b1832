"""Everything that moves KV into or out of one scheduler's pools, in either role."""

from engine.core.scheduler import EngineOutput
from kv_connector.adopter import Adopter
from kv_connector.context import WorkerContext
from kv_connector.evacuator import Evacuator
from kv_connector.fetcher import Fetcher
from kv_connector.holder import Holder
from kv_connector.offloader import Offloader
from kv_connector.receiver import Receiver
from protocol.config import Role
from protocol.kv_transfer.adoption import Adopt, AdoptReply
from protocol.kv_transfer.pairing import PairMessage
from protocol.status import PairStatus, WorkerStatus
from transport.channel import Address


class KVConnector:
    """Joins the parts of this package. It outlasts a change of role, to answer late messages."""

    ACCEPTS = Receiver.ACCEPTS | Holder.ACCEPTS | Adopt | AdoptReply

    def __init__(self, context: WorkerContext) -> None:
        self.context = context
        self.receiver = Receiver(context)
        self.holder = Holder(context)
        self.fetcher = Fetcher(context, self.receiver)
        self.evacuator = Evacuator(context)
        self.adopter = Adopter(context, self.fetcher)
        host = context.engine.cache.host
        self._offloader = Offloader(context, host) if host else None

    @property
    def awaits_device(self) -> bool:
        """Return whether it must be polled, because no message will announce some work's end."""
        return (
            any(session.kv_receiver.verifying for session in self.receiver.sessions.values())
            or any(session.writing for session in self.holder.sessions.values())
            or (self._offloader is not None and self._offloader.copying)
        )

    @property
    def retired(self) -> bool:
        """Return whether it holds no page, and no write of its pairs can still land."""
        return self.holder.retiring and not (self.holder.sessions or self.receiver.sessions)

    def pairs(self) -> list[PairStatus]:
        """Return the pairs that carry handoffs. The others would swell the membership."""
        incoming = [s.pairing.status for s in self.receiver.sessions.values() if not s.on_demand]
        outgoing = [session.pairing for session in self.holder.sessions.values()]
        return incoming + [pairing.status for pairing in outgoing if not pairing.hello.on_demand]

    def set_peers(self, peers: list[WorkerStatus], role: Role, now: float) -> None:
        """Take the schedulers that this one, in `role`, can reach."""
        lasting = [peer.id for peer in peers if (role, peer.role) == ("decode", "prefill")]
        self.receiver.set_peers(peers, lasting, now)
        self.holder.set_peers(peers)
        self.evacuator.set_peers(peers, role)
        self.adopter.set_peers(peers)

    def retire(self, now: float) -> None:
        """End all pairs, and make no more. The call may be repeated."""
        self.holder.retire()
        self.receiver.retire(now)

    def resume(self, id: str) -> None:
        """Go on under a new id, once retired."""
        self.context.id = id
        self.holder.resume()
        self.receiver.resume()

    def handle(
        self, sender: Address, message: PairMessage | Adopt | AdoptReply, now: float
    ) -> None:
        if isinstance(message, Holder.ACCEPTS):
            self.holder.handle(sender, message, now)
        elif isinstance(message, Adopt):
            self.adopter.handle(sender, message, now)
        elif isinstance(message, AdoptReply):
            self.evacuator.handle(sender, message)
        else:
            self.receiver.handle(message, now)

    def poll(self, now: float) -> None:
        """Call it before a step, which then uses what is verified now, and delays no commit."""
        self.receiver.poll(now)
        self.fetcher.poll(now)
        if self._offloader:
            self._offloader.poll(now)
        self.holder.poll(now)
        self.adopter.poll(now)
        self.evacuator.poll(now)

    def advance(self, output: EngineOutput, now: float) -> None:
        """Begin the fetches and reloads that the scheduler has just decided on."""
        self.fetcher.advance(output, now)
        if self._offloader:
            self._offloader.advance(output, now)
