"""Opens a pool to its peers: it picks a back end for each pair, and fences writers.

All calls come from one thread, and only the constructor blocks.

A pair has one connection for messages, and makes a test transfer of 1 KiB every 10 seconds, into 1
MiB that each pool sets aside. It reserves no pages.

A fetch in any other direction makes a pair of its own when it needs one, and waits until that pair
has verified a test transfer. A scheduler has up to 256 such pairs, and ends each after 10 minutes
without a fetch. They are no part of readiness, and are in the log but not in `/v1/cluster`.

For each two ranks that exchange pages, a back end keeps these:

- `ipc`: a mapping of the target's pool.
- `shm`: a mapping, and up to two threads in the writer.
- `mori`: `--rdma-queue-pairs` queue pairs, and a thread in the writer. A rank has one engine for
  all its pairs.
- `tcp`: two connections, and up to two threads at each end. On a GPU, a transfer borrows up to 32
  MiB of pinned memory at each end.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakSet

from msgspec.msgpack import encode

from hardware.checksums import warm_up_checksums
from hardware.copies import warm_up_copies
from hardware.memory import GpuPool, HostPool, Pool
from hardware.pending import Pending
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
class _Writer:
    """A process that was offered access to our pool, and the back end that it chose."""

    process: Process
    offers: list[Offer]
    backend: str | None = None


class Endpoint:
    """The back ends of one rank's pool, both as a target of writes and as their source."""

    def __init__(
        self,
        pool: Pool,
        config: TransportConfig,
        host: str,
        secret: str,
        tier: HostPool | None = None,
    ) -> None:
        """Links can write from `tier` too, which is never offered to a writer."""
        self._host = host
        self._explicit = config.backend != "auto"
        self._writers: dict[str, _Writer] = {}
        self._attempts: WeakSet[Future[Link]] = WeakSet()
        self._links: WeakSet[Link] = WeakSet()
        if isinstance(pool, GpuPool):
            warm_up_copies(pool)
            warm_up_checksums(pool)
        self._candidates = open_backends(pool, config, host, secret, tier)
        self._backends = {n: b for n, b in self._candidates.items() if isinstance(b, Backend)}

    def may_map(self, host: str) -> bool:
        """Return whether a writer at this address might map our pool, and so use no network."""
        return host == self._host and not self._backends.keys().isdisjoint(("ipc", "shm"))

    def nic(self) -> str:
        """Return the name of the RDMA NIC that holds the pool, or else ""."""
        return "".join(backend.nic for backend in self._backends.values())

    def describe(self) -> bytes:
        """Return this writer's identity, which a target needs in order to fence it."""
        return encode(Process.current())

    def offer(self, writer_id: str, writer: bytes) -> list[Offer]:
        """Return how a writer may reach our pool. `writer_id` is new for each pairing."""
        process = decode(writer, Process)
        if writer_id not in self._writers:
            offers = [self._offer(name, writer_id, process) for name in self._candidates]
            self._writers[writer_id] = _Writer(process, offers)
        return self._writers[writer_id].offers

    def use(self, writer_id: str, backend: str) -> None:
        """Record the writer's choice. Until then it must not write, and has nothing to fence."""
        writer = self._writers.get(writer_id)
        if writer is None or writer.backend not in (None, backend):
            raise WireError(f"pairing {writer_id} has ended, or has chosen another back end")
        if not any(offer.backend == backend and not offer.problem for offer in writer.offers):
            raise WireError(f"pairing {writer_id} was not offered {backend!r}")
        writer.backend = backend
        for name, unused in self._backends.items():
            if name != backend:
                unused.forget(writer_id)

    def fence(self, writer_id: str) -> bool:
        """Shut a writer out. Poll until True: then none of its writes can land any more.

        On `shm` and `ipc` this kills the writer's process. On `mori` it revokes every pairing.
        """
        writer = self._writers.get(writer_id)
        if writer and writer.backend:
            if not self._backends[writer.backend].fence(writer_id, writer.process):
                return False
            logger.info("fenced %s on %s", writer_id, writer.backend)
        self.forget(writer_id)
        return True

    def forget(self, writer_id: str) -> None:
        """Drop a writer that is known to have drained."""
        self._writers.pop(writer_id, None)
        for backend in self._backends.values():
            backend.forget(writer_id)

    def revoked(self) -> list[str]:
        """Return the writers whose offers have stopped working since the last call."""
        return [writer for backend in self._backends.values() for writer in backend.revoked()]

    def connect(self, offers: Sequence[Offer]) -> Pending[Link]:
        """Connect over the first back end that works. Cancelling closes the link, even later."""
        thread = ThreadPoolExecutor(1, "connect")
        attempt = thread.submit(self._connect, {offer.backend: offer for offer in offers})
        thread.shutdown(wait=False)
        self._attempts.add(attempt)

        def take() -> Link:
            self._links.add(link := attempt.result())
            return link

        return Pending(attempt.done, take, lambda: attempt.add_done_callback(_close_result))

    def stats(self) -> dict[str, int]:
        stats = {"writers": len(self._writers)}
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
        for name in self._candidates:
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
        if name not in self._backends:
            raise TransportError(self._candidates[name])
        return self._backends[name]


def _close_result(attempt: Future[Link]) -> None:
    if attempt.exception() is None:
        attempt.result().close()
