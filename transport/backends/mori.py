"""`mori`: one-sided RDMA writes through MORI-IO.

MORI can neither cancel a write nor take back one peer's access. Destroying the engine does both,
at a cost to all of its pairs, so it is rebuilt for nothing else. A connection that has merely
failed is replaced alone, in mori_paths.py.

A dead path
-----------

A path that fails costs its own pairs, which try again at least every 30 s. Each try is a trial
between two throw-away engines, in a child process of each rank, so it leaves no queue pair behind.
Once a trial passes, the ranks connect anew. If that connection keeps failing, the pause before the
next doubles, up to an hour.

Limits
------

- A fence rebuilds the target's engine under a new key, so its other pairs pair anew and their
  handoffs in progress fail. Under TP, that happens on each of the scheduler's ranks. A holder on
  another host is fenced in this way if it, or its path, dies during a transfer.
- A write that neither ends nor fails in 30 s can be cancelled only by rebuilding the writer's
  engine. Its other pairs pause until the pool is registered again.
- MORI frees queue pairs only with their engine. So each replaced connection or departed peer leaves
  `--rdma-queue-pairs` of them on a rank.
- Transfers and session set-up run beside the engine loop. MORI holds Python's lock while it
  deregisters a region or tears an engine down, so a rebuild can delay steps.
- Each engine keeps one CPU core busy, even while idle.
- The probe cannot reserve anything. Workers that start together on one NIC can each pass it and
  exceed a total limit between them.
"""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from msgspec.msgpack import encode
from msgspec.structs import replace

from hardware.memory import HostPool, Pool
from protocol.config import TransportConfig
from protocol.errors import ConfigError, TransportError
from transport.backends.mori_engine import MoriEngine, MoriOffer, PostedWorkError, RemoteEngine
from transport.backends.mori_paths import Paths
from transport.backends.mori_tier import MoriTier
from transport.backends.mori_trials import Trials
from transport.link import Backend, Link, ThreadedLink, decode
from transport.process import Process
from transport.rdma.probe import FIXES, probe_pool
from transport.rdma.verbs import open_nics

if TYPE_CHECKING:
    from torch.cuda import Event

logger = logging.getLogger(__name__)


class MoriBackend(Backend):
    """Owns the rank's MORI engine, and replaces it to fence a writer or to cancel a write."""

    def __init__(
        self, pool: Pool, config: TransportConfig, host: str, tier: HostPool | None
    ) -> None:
        finding = probe_pool(pool, config, host)
        if finding.passed_over:
            logger.warning("%s. %s", finding.passed_over, FIXES["provider_mismatch"])
        finding.require()
        if finding.cause:
            logger.warning("%s: %s; using regions of that size", finding.cause, finding.detail)
        self.nic = finding.nic
        config = replace(config, rdma_devices=(finding.nic,))
        self._pool = pool
        mori_tier = MoriTier(tier, open_nics([self.nic])[0]) if tier else None
        self._recipe = pool, config, host, finding.region_bytes, mori_tier
        # MORI's tables have no lock, so engines are made and destroyed on this one thread.
        self._supervisor = ThreadPoolExecutor(1, "mori")
        try:
            self._engine = self._supervisor.submit(MoriEngine, *self._recipe).result()
            self._trials = Trials(config, host)
        except (OSError, RuntimeError) as error:
            raise ConfigError(f"MORI cannot start on {host}: {error}") from error
        registered = "registered %(regions)d regions of up to %(region_bytes)d bytes on %(nic)s"
        logger.info(registered, self.stats() | {"nic": self.nic})

        self._paths = Paths(self._trials.run)
        self._changed = threading.Condition()
        self._users = 0  # This many threads are inside the engine.
        self._retiring: Future[None] | None = None  # It is set while a rebuild is due or running.
        self._problem = ""  # While there is no engine, this says why.
        self._closed = False
        self._offered: dict[str, MoriEngine] = {}  # Each writer maps to the engine it can reach.
        self._revoked: list[str] = []

    def offer(self, writer_id: str, writer: Process) -> bytes:
        with self._changed:
            self._require_engine()
            self._offered[writer_id] = self._engine
            return encode(self._trials.invite(self._engine.offer))

    def fence(self, writer_id: str, writer: Process) -> bool:
        engine = self._offered.get(writer_id)
        if engine is None or writer.has_exited():
            return True
        self._retire(engine)
        return False

    def forget(self, writer_id: str) -> None:
        with self._changed:
            self._offered.pop(writer_id, None)
            self._revoked = [other for other in self._revoked if other != writer_id]

    def revoked(self) -> list[str]:
        with self._changed:
            revoked, self._revoked = self._revoked, []
        return revoked

    def connect(self, details: bytes) -> Link:
        remote = self._paths.open(decode(details, MoriOffer))
        with self._using() as engine, self._paths.watching(remote):
            engine.reach(remote)
        return MoriLink(self._pool, self, remote)

    def write(self, remote: RemoteEngine, source: Pool, spans: np.ndarray) -> None:
        try:
            with self._using() as engine, self._paths.watching(remote):
                engine.write(remote, source, spans)
        except PostedWorkError as error:
            if not error.final:
                self._retire(engine).result()
            raise

    def stats(self) -> dict[str, int]:
        sizes = np.diff(self._engine.edges)
        return {"regions": len(sizes), "region_bytes": int(sizes.max())}

    def close(self) -> None:
        with self._changed:
            self._closed, self._problem = True, "the endpoint is closed"
            self._retire(self._engine)
        self._supervisor.shutdown(wait=False)
        self._trials.close()

    def _require_engine(self) -> None:
        if not self._problem:
            return
        # No engine starts while the NIC's port is down, so each new pairing tries again.
        if not self._closed and self._retiring and self._retiring.done():
            self._retiring = self._supervisor.submit(self._start_successor)
        raise TransportError(self._problem)

    @contextmanager
    def _using(self) -> Iterator[MoriEngine]:
        with self._changed:
            self._changed.wait_for(lambda: self._retiring is None or self._problem)
            self._require_engine()
            self._users += 1
            engine = self._engine
        try:
            yield engine
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def _retire(self, engine: MoriEngine) -> Future[None]:
        """Have this engine replaced, unless that has happened or is under way."""
        with self._changed:
            if engine is not self._engine:
                gone: Future[None] = Future()
                gone.set_result(None)
                return gone
            if self._retiring is None:
                self._retiring = self._supervisor.submit(self._rebuild)
            return self._retiring

    def _rebuild(self) -> None:
        with self._changed:
            # This wait ends, because every thread inside the engine has a deadline.
            self._changed.wait_for(lambda: not self._users)
        self._engine.destroy()
        self._start_successor()

    def _start_successor(self) -> None:
        successor, problem = None, ""
        try:
            if not self._closed:
                successor = MoriEngine(*self._recipe)
                logger.warning("rebuilt the MORI engine as %s", successor.key)
        except (OSError, RuntimeError, ConfigError) as error:
            problem = f"the MORI engine could not be rebuilt: {error}"
            if problem != self._problem:
                logger.error(problem)
        with self._changed:
            self._revoked += self._offered
            self._offered.clear()
            if not self._closed:
                self._problem = problem
                if successor is not None:
                    self._engine, self._retiring = successor, None
            elif successor is not None:
                successor.destroy()
            self._changed.notify_all()


class MoriLink(ThreadedLink):
    """A link that survives a rebuild of the writer's engine, but not one of the target's."""

    def __init__(self, pool: Pool, backend: MoriBackend, remote: RemoteEngine) -> None:
        super().__init__(pool, int(remote.edges[-1]))
        self._backend, self._remote = backend, remote

    def _send(self, source: Pool, spans: np.ndarray, after: "Event | None") -> None:
        if after is not None:
            after.synchronize()  # The NIC cannot wait for a GPU event, so this thread does.
        self._backend.write(self._remote, source, spans)
