"""A pool's door to its peers. It picks a back end for each pair, and shuts writers out.

One thread calls all of it, and only the constructor blocks.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakSet

from msgspec.msgpack import encode

from hardware.checksums import warm_up_checksums
from hardware.copies import warm_up_copies
from hardware.memory import GpuPool, Pool
from protocol.config import TransportConfig
from protocol.errors import TransportError, WireError
from protocol.kv_transfer.offer import Offer
from transport.backends.selection import open_backends
from transport.link import Backend, Link, decode
from transport.process import Process

logger = logging.getLogger(__name__)


class Unreachable(TransportError):
    """A network back end that both ends have did not connect. Trying again may help."""


@dataclass
class _Pairing:
    writer: Process
    offers: list[Offer]
    backend: str | None = None


class Connecting:
    def __init__(self, attempt: Future[Link], links: WeakSet[Link]) -> None:
        self._attempt, self._links = attempt, links
        self._taken = False

    def poll(self) -> Link | None:
        """The link once it is up, or a TransportError with why no back end works."""
        if not self._attempt.done():
            return None
        self._taken = True
        self._links.add(link := self._attempt.result())
        return link

    def close(self) -> None:
        """Give up. A link that `poll` has handed out stays open."""
        if not self._taken:
            self._attempt.add_done_callback(_close_result)


class Endpoint:
    def __init__(self, pool: Pool, config: TransportConfig, host: str, secret: str) -> None:
        self._explicit = config.backend != "auto"
        self._pairings: dict[str, _Pairing] = {}
        self._attempts: WeakSet[Future[Link]] = WeakSet()
        self._links: WeakSet[Link] = WeakSet()
        if isinstance(pool, GpuPool):
            warm_up_copies(pool)
            warm_up_checksums(pool)
        self._ways = open_backends(pool, config, host, secret)
        self._backends = {name: way for name, way in self._ways.items() if isinstance(way, Backend)}

    def describe(self) -> bytes:
        """This writer's identity, which a target needs in order to fence it."""
        return encode(Process.current())

    def offer(self, writer_id: str, writer: bytes) -> list[Offer]:
        """How a writer may reach our pool. `writer_id` is new for each pairing."""
        process = decode(writer, Process)
        if writer_id not in self._pairings:
            offers = [self._offer(name, writer_id, process) for name in self._ways]
            self._pairings[writer_id] = _Pairing(process, offers)
        return self._pairings[writer_id].offers

    def use(self, writer_id: str, backend: str) -> None:
        """Note the writer's choice. Until then it must not write, and has nothing to fence."""
        pairing = self._pairings.get(writer_id)
        if pairing is None or pairing.backend not in (None, backend):
            raise WireError(f"pairing {writer_id} has ended, or has chosen another back end")
        if not any(offer.backend == backend and not offer.problem for offer in pairing.offers):
            raise WireError(f"pairing {writer_id} was not offered {backend!r}")
        pairing.backend = backend
        for name, unused in self._backends.items():
            if name != backend:
                unused.forget(writer_id)

    def fence(self, writer_id: str) -> bool:
        """Shut a writer out. Poll until True: then none of its writes can land any more.

        On `shm` and `ipc` this kills the writer's process. On `mori` it revokes every pairing.
        """
        pairing = self._pairings.get(writer_id)
        if pairing and pairing.backend:
            if not self._backends[pairing.backend].fence(writer_id, pairing.writer):
                return False
            logger.info("fenced %s on %s", writer_id, pairing.backend)
        self.forget(writer_id)
        return True

    def forget(self, writer_id: str) -> None:
        """Drop a writer that is known to have drained."""
        self._pairings.pop(writer_id, None)
        for backend in self._backends.values():
            backend.forget(writer_id)

    def revoked(self) -> list[str]:
        """The writers whose offers have stopped working since the last call."""
        return [writer for backend in self._backends.values() for writer in backend.revoked()]

    def connect(self, offers: Sequence[Offer]) -> Connecting:
        thread = ThreadPoolExecutor(1, "connect")
        attempt = thread.submit(self._connect, {offer.backend: offer for offer in offers})
        thread.shutdown(wait=False)
        self._attempts.add(attempt)
        return Connecting(attempt, self._links)

    def stats(self) -> dict[str, int]:
        stats = {"writers": len(self._pairings)}
        for backend in self._backends.values():
            stats |= backend.stats()
        return stats

    def close(self) -> None:
        for attempt in list(self._attempts):
            attempt.add_done_callback(_close_result)
        for link in list(self._links):
            link.close()
        for backend in self._backends.values():
            backend.close()

    def _offer(self, name: str, writer_id: str, writer: Process) -> Offer:
        try:
            return Offer(name, self._backend(name).offer(writer_id, writer))
        except TransportError as error:
            return Offer(name, b"", str(error))

    def _connect(self, offers: dict[str, Offer]) -> Link:
        passed_over: list[str] = []
        failure = TransportError
        for name in self._ways:
            try:
                backend = self._common_backend(name, offers)
                if name in ("mori", "tcp"):
                    failure = Unreachable
                link = backend.connect(offers[name].details)
            except (OSError, TransportError, WireError) as error:
                passed_over.append(f"{name}: {error}")
                continue
            link.backend = name
            link.reason = "; ".join(passed_over) or "the target's pool can be mapped"
            if self._explicit:
                link.reason = "set by --transport"
            return link
        raise failure(f"no transport reaches the target: {'; '.join(passed_over)}")

    def _common_backend(self, name: str, offers: dict[str, Offer]) -> Backend:
        backend = self._backend(name)
        if name not in offers:
            raise TransportError(f"the target offers only {', '.join(offers) or 'nothing'}")
        if offers[name].problem:
            raise TransportError(f"at the target, {offers[name].problem}")
        return backend

    def _backend(self, name: str) -> Backend:
        way = self._ways[name]
        if isinstance(way, str):
            raise TransportError(way)
        return way


def _close_result(attempt: Future[Link]) -> None:
    if attempt.exception() is None:
        attempt.result().close()
