"""One MORI engine, from registering a whole pool until it is destroyed. Every call blocks."""

import itertools
import logging
import mmap
import os
import secrets
import socket
import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Raw, Struct
from msgspec.msgpack import encode

from hardware.memory import Pool, allocate_pool
from hardware.vendor import mori_io
from protocol.config import TransportConfig
from protocol.errors import TransportError, WireError
from transport.backends.mori_tier import MoriTier
from transport.link import decode
from transport.rdma.regions import region_edges, split_by_region
from transport.spans import batches

logger = logging.getLogger(__name__)

MESSAGE_BYTES = 1 << 20  # This reaches a NIC's full rate, and is below every port's limit.
BATCH_BYTES = 256 << 20
BATCH_SPANS = 2048


class MoriOffer(Struct, frozen=True):
    """MORI's packed descriptors of the target's engine and of its regions."""

    engine: bytes
    regions: list[bytes]
    # A writer asks at this port, with this token, for a trial of the path.
    trial_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    trial_token: bytes = b""


class RemoteEngine:
    """A target's engine and regions, unpacked from its offer.

    MORI keeps one set of queue pairs for each key, even once they have failed. The target never
    checks the key that it is known by, so under an `alias` it is connected anew.
    """

    def __init__(self, offer: MoriOffer, alias: str = "") -> None:
        io = mori_io()

        def named(packed: bytes) -> bytes:
            # Either kind of descriptor is a msgpack array that starts with the engine's key.
            return encode([alias, *decode(packed, list[Raw])[1:]]) if alias else packed

        try:
            self.engine = io.EngineDesc.unpack(named(offer.engine))
            self.regions = [io.MemoryDesc.unpack(named(region)) for region in offer.regions]
        except (RuntimeError, ValueError) as error:
            raise WireError(f"malformed MORI descriptor: {error}") from error
        if not self.regions:
            raise WireError("a MORI offer lists no region")
        self.edges = np.cumsum([0, *(region.size for region in self.regions)])


class PostedWorkError(TransportError):
    """Work that reached the NIC has failed, which ruins this engine's connection to that peer."""

    def __init__(self, message: str, final: bool) -> None:
        super().__init__(message)
        self.final = final  # MORI reports none of that work as still in progress.


class MoriEngine:
    """Wraps MORI's IOEngine: it registers the pool in regions, and posts and awaits writes."""

    def __init__(
        self,
        pool: Pool,
        config: TransportConfig,
        host: str,
        region_bytes: int,
        tier: MoriTier | None = None,
    ) -> None:
        # MORI has no argument for its NICs. Given just one, it never registers memory on another.
        os.environ["MORI_RDMA_DEVICES"] = ",".join(config.rdma_devices)
        os.environ["MORI_IO_RDMA_NIC_IDX"] = "0"
        self._io = io = mori_io()
        self._timeout_s, self._queue_pairs = config.timeout_s, config.rdma_queue_pairs
        self._uids = itertools.count()
        self._known_peers: set[str] = set()
        self._reached: set[tuple[str, int | None]] = set()  # Each is a peer's key and a sink's.
        # MORI keeps bare pointers to statuses, and may use them even after reporting a failure.
        self._retained: list[Any] = []

        # A peer that has met a key once can never reach another engine under it.
        self.key = f"kvferry-{os.getpid()}-{secrets.token_hex(8)}"
        self._engine = io.IOEngine(self.key, io.IOEngineConfig(socket.gethostbyname(host), 0))
        settings = io.RdmaBackendConfig(
            qp_per_transfer=config.rdma_queue_pairs,
            enable_notification=False,
            enable_transfer_chunking=True,
            chunk_bytes=MESSAGE_BYTES,
        )
        self._engine.create_backend(io.BackendType.RDMA, settings)

        self._tier, self._gpu = tier, pool.gpu
        self._sources: dict[Pool, tuple[np.ndarray, list[Any]]] = {}  # Each has edges and regions.
        self.edges, self._regions = self._add_source(pool, region_bytes)
        # The one-byte transfers that test a region or a peer land in a sink. MORI gives GPU memory
        # and host memory queue pairs of their own, so each has its sink.
        places = {pool.gpu, None} if tier else {pool.gpu}
        self._sink_pools = [allocate_pool(mmap.PAGESIZE, gpu) for gpu in places]
        self._sinks = {sink.gpu: self._describe(sink, 0, sink.nbytes) for sink in self._sink_pools}
        own = self._engine.get_engine_desc()
        self.offer = MoriOffer(own.pack(), [region.pack() for region in self._regions])
        self._register_now(own, self._regions)
        if tier:
            _, regions = self._add_source(tier.registrable(region_bytes), region_bytes)
            self._register_now(own, [*regions, self._sinks[None]])

    def reach(self, remote: RemoteEngine) -> None:
        """Connect, and prove the path by reads, which change nothing in the peer's pool."""
        self._read_into_sink(remote, self._gpu)

    def write(self, remote: RemoteEngine, source: Pool, spans: np.ndarray) -> None:
        if source not in self._sources:
            assert self._tier
            self._tier.send_copied(spans, partial(self.write, remote))
            return
        if (remote.engine.key, source.gpu) not in self._reached:
            self._read_into_sink(remote, source.gpu)  # A later flush needs this connection.
        earlier: list[Any] = []
        for batch in batches(spans, BATCH_BYTES, BATCH_SPANS):
            try:
                later = self._post(remote, source, batch)
            except RuntimeError as error:
                # The traceback is all that still holds the statuses of the call that raised.
                self._retained += [earlier, error]
                cause = f"cannot reach {remote.engine.host}: {error}"
                raise PostedWorkError(cause, self._flush(remote, source.gpu)) from error
            self._wait(earlier, later)
            earlier = later
        self._wait(earlier)

    def destroy(self) -> None:
        """Afterwards no peer can touch the pool through this engine, and it touches nothing."""
        regions = (region for _, own in self._sources.values() for region in own)
        for region in [*regions, *self._sinks.values()]:
            self._engine.deregister_memory(region)
        self._engine.remove_backend(self._io.BackendType.RDMA)
        self._retained.clear()
        for sink in self._sink_pools:
            sink.close()

    def _read_into_sink(self, remote: RemoteEngine, gpu: int | None) -> None:
        self._meet(remote.engine)
        # MORI picks a queue pair by the uid, so this reads once on each.
        first = next(self._uids) * self._queue_pairs
        reads = []
        try:
            for uid in range(first, first + self._queue_pairs):
                reads.append(self._engine.read(self._sinks[gpu], 0, remote.regions[0], 0, 1, uid))
        except RuntimeError as error:
            self._retained += reads
            raise TransportError(f"cannot reach {remote.engine.host}: {error}") from error
        self._wait(reads)
        self._reached.add((remote.engine.key, gpu))

    def _flush(self, remote: RemoteEngine, gpu: int | None) -> bool:
        """Return whether all work for this peer has ended, as a queue pair ends it in order."""
        try:
            self._read_into_sink(remote, gpu)
        except TransportError as error:
            return isinstance(error, PostedWorkError) and error.final
        return True

    def _add_source(self, memory: Pool, region_bytes: int) -> tuple[np.ndarray, list[Any]]:
        edges = region_edges(memory.address, memory.nbytes, region_bytes)
        regions = [self._describe(memory, *ends) for ends in itertools.pairwise(edges.tolist())]
        self._sources[memory] = edges, regions
        return edges, regions

    def _describe(self, pool: Pool, start: int, end: int) -> Any:
        kinds = self._io.MemoryLocationType
        place = (-1, kinds.CPU) if pool.gpu is None else (pool.gpu, kinds.GPU)
        return self._engine.register_memory(pool.address + start, end - start, *place)

    def _register_now(self, own: Any, regions: list[Any]) -> None:
        """MORI gives a region to the NIC at its first use, so use each before any request can."""
        self._meet(own)
        sink = self._sinks[self._gpu]
        statuses = [self._engine.write(each, 0, sink, 0, 1, next(self._uids)) for each in regions]
        try:
            self._wait(statuses)
        except PostedWorkError as error:
            logger.warning("the pool is registered, but the NIC cannot reach itself: %s", error)

    def _meet(self, engine: Any) -> None:
        if engine.key not in self._known_peers:
            self._engine.register_remote_engine(engine)
            self._known_peers.add(engine.key)

    def _post(self, remote: RemoteEngine, source: Pool, batch: np.ndarray) -> list[Any]:
        """Post a batch with `batch_write`, which, unlike `create_session`, releases the GIL."""
        edges, regions = self._sources[source]
        pairs = split_by_region(batch, edges, remote.edges)
        sources, targets, sizes = zip(*(spans.T.tolist() for _, _, spans in pairs), strict=True)
        return self._engine.batch_write(
            [regions[index] for index, _, _ in pairs],
            sources,
            [remote.regions[target] for _, target, _ in pairs],
            targets,
            sizes,
            [next(self._uids) for _ in pairs],
        )

    def _wait(self, statuses: list[Any], later: Sequence[Any] = ()) -> None:
        """Wait for `statuses`. If they fail, so does the work posted `later`."""
        code = self._engine.wait_all(statuses, int(self._timeout_s * 1000))
        if code == self._io.StatusCode.SUCCESS:
            return
        statuses = [*statuses, *later]
        self._retained += statuses
        failures = [status.Message() for status in statuses if status.Failed()]
        deadline = time.monotonic() + (self._timeout_s if failures else 0)
        while any(status.InProgress() for status in statuses) and time.monotonic() < deadline:
            time.sleep(0.01)
        final = not any(status.InProgress() for status in statuses)
        cause = failures[0] if failures else f"the peer was silent for {self._timeout_s:g} s"
        raise PostedWorkError(cause.partition(" Hint:")[0], final)  # MORI logs the hint itself.
