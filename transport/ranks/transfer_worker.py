"""One rank's part in every transfer: the rank ops that touch its own pool and endpoint."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from hardware.checksums import start_checksums
from hardware.memory import Pool
from hardware.pending import Pending, next_poll, spawn
from protocol.errors import KvferryError, TransportError
from protocol.kv_transfer import rank_ops
from protocol.kv_transfer.head_mapping import Route
from protocol.kv_transfer.pairing import PROBE_BYTES, slot_offset
from protocol.kv_transfer.rank_ops import RankOp, RankResult
from protocol.layout import PoolLayout
from transport.endpoint import Endpoint, Unreachable
from transport.host_tier import HostTier
from transport.link import Link
from transport.ranks.leader_pool import LeaderPool
from transport.spans import LENGTH, page_spans

if TYPE_CHECKING:
    from torch.cuda import Event


@dataclass(slots=True)
class RankLink:
    """The link from this rank to one rank of a peer, and what travels over it."""

    route: Route
    target: PoolLayout
    probe: range  # This rank writes these bytes of the target's probe slot.
    connecting: Pending[Link]
    link: Link | None = None
    free_at: float = field(default_factory=time.monotonic)  # Its last write was complete then.


class TransferWorker:
    """Runs rank ops on this rank. An op that must wait is a coroutine, which polling advances."""

    def __init__(self, pool: Pool, layout: PoolLayout, endpoint: Endpoint, rank: int) -> None:
        self.endpoint = endpoint
        self.leader_pool: LeaderPool | None = None  # Only a follower can have one.
        self.host_tier: HostTier | None = None
        # Both dictionaries are keyed by pairing. The second lists the ranks that may write here.
        self.links: dict[str, list[RankLink]] = {}
        self._sources: dict[str, list[int]] = {}
        self._pool, self._layout, self._rank = pool, layout, rank

    def start(self, op: RankOp, after: "Event | None" = None) -> Pending[RankResult]:
        """`after` marks this rank's newest step. An op's error is reported in its result."""
        return spawn(self._run_guarded(op, after))

    def revoked(self) -> list[str]:
        return [writer.rpartition("#")[0] for writer in self.endpoint.revoked()]

    async def _run_guarded(self, op: RankOp, after: "Event | None") -> RankResult:
        try:
            return await self._run(op, after)
        except KvferryError as error:
            return RankResult(error=str(error), unreachable=isinstance(error, Unreachable))

    async def _run(self, op: RankOp, after: "Event | None") -> RankResult:
        endpoint, pool, layout = self.endpoint, self._pool, self._layout
        match op:
            case rank_ops.Heartbeat():
                return RankResult(stats=endpoint.stats(), revoked=self.revoked())
            case rank_ops.OpenWriters(pairing=pairing, writers=writers):
                self._sources[pairing] = list(writers[self._rank])
                offers = {
                    source: endpoint.offer(_writer_id(pairing, source), writer)
                    for source, writer in writers[self._rank].items()
                }
                return RankResult(offers=offers)
            case rank_ops.SelectBackend(pairing=pairing, backends=backends):
                for source in self._sources[pairing]:
                    endpoint.use(_writer_id(pairing, source), backends[self._rank].get(source, ""))
            case rank_ops.ClearProbe(slot=slot):
                pool.write(slot_offset(layout, slot), bytes(PROBE_BYTES))
            case rank_ops.ReadProbe(slot=slot):
                return RankResult(data=[pool.read(slot_offset(layout, slot), PROBE_BYTES)])
            case rank_ops.Checksum(rows=rows):
                return RankResult(data=await start_checksums(pool, layout, rows))
            case rank_ops.CopyFromLeader(rows=rows):
                if self.leader_pool:
                    await self.leader_pool.copy_rows(rows)
                if op.checksums:
                    return RankResult(data=await start_checksums(pool, layout, rows))
            case rank_ops.OffloadPages(rows=rows, host_pages=pages):
                assert self.host_tier
                await self.host_tier.offload(rows, pages, after)
            case rank_ops.ReloadPages(rows=rows, host_pages=pages):
                assert self.host_tier
                await self.host_tier.reload(rows, pages)
            case rank_ops.Fence(pairing=pairing):
                unfenced = [_writer_id(pairing, rank) for rank in self._sources.get(pairing, ())]
                while unfenced := [writer for writer in unfenced if not endpoint.fence(writer)]:
                    await next_poll()
            case rank_ops.Forget(pairing=pairing):
                for source in self._sources.pop(pairing, ()):
                    endpoint.forget(_writer_id(pairing, source))
            case rank_ops.Connect():
                return await self._connect(op)
            case rank_ops.WriteProbe():
                await self._write_probe(op)
            case rank_ops.WritePages():
                return await self._write_pages(op, after)
            case rank_ops.Disconnect(pairing=pairing):
                for peer in self.links.pop(pairing, ()):
                    peer.connecting.cancel()
        return RankResult()

    async def _connect(self, op: rank_ops.Connect) -> RankResult:
        self._pool.write(slot_offset(self._layout, 0), op.pattern)
        peers = self.links[op.pairing] = []
        for route in op.routes:
            if route.source == self._rank:
                sharers = [other for other in op.routes if other.target == route.target]
                start, end = (
                    (sharers.index(route) + edge) * PROBE_BYTES // len(sharers) for edge in (0, 1)
                )
                connecting = self.endpoint.connect(op.offers[route.target].get(self._rank, []))
                peers.append(RankLink(route, op.target, range(start, end), connecting))
        chosen = {}
        for peer in peers:
            while op.pairing in self.links and not peer.connecting.done():
                await next_poll()
            if op.pairing not in self.links:
                raise TransportError("the pairing ended while it was connecting")
            peer.link = link = peer.connecting.result()
            chosen[peer.route.target] = link.backend, link.reason
        return RankResult(links=chosen)

    async def _write_probe(self, op: rank_ops.WriteProbe) -> None:
        writes = []
        for peer, link in self._open_links(op.pairing):
            source = slot_offset(self._layout, 0) + peer.probe.start
            target = slot_offset(peer.target, op.slot) + peer.probe.start
            writes.append(link.write(np.array([[source, target, len(peer.probe)]], np.int64)))
        for write in writes:
            await write

    async def _write_pages(self, op: rank_ops.WritePages, after: "Event | None") -> RankResult:
        links = self._open_links(op.pairing)
        started_at, problem = time.monotonic(), ""
        started, completed = [], []
        tier = self.host_tier if op.from_host else None
        try:
            for peer, link in links:
                spans = self._spans(op, peer, tier.layout if tier else self._layout)
                size = int(spans[:, LENGTH].sum())
                write = link.write_from(tier.memory, spans) if tier else link.write(spans, after)
                started.append((peer, link.backend, size, write))
        except KvferryError as error:
            problem = str(error)
        sums = None
        if tier and links:
            kept = tier.checksums([[part.page for part in parts] for parts in op.rows])
            sums = Pending(lambda: True, lambda: kept)
        elif op.checksums and links:
            sums = start_checksums(self._pool, self._layout, op.rows, after)
        while after is not None and not (tier or after.query()):
            started_at = time.monotonic()  # The step's time does not count as the link's.
            await next_poll()
        # Every write is awaited even after an error, since each still reads the source rows.
        for peer, backend, size, write in started:
            try:
                finished_at = await write
            except TransportError as error:
                problem = problem or str(error)
                continue
            began = max(started_at, peer.free_at)
            peer.free_at = max(began, finished_at)
            completed.append((backend, size, peer.free_at - began))
        return RankResult(error=problem, data=await sums if sums else [], writes=completed)

    def _spans(self, op: rank_ops.WritePages, peer: RankLink, source: PoolLayout) -> np.ndarray:
        groups = zip(op.rows, op.target_pages, peer.route.heads, strict=True)
        spans = [
            page_spans(source, peer.target, index, rows, pages, heads)
            for index, (rows, pages, heads) in enumerate(groups)
            if rows
        ]
        return np.concatenate(spans)

    def _open_links(self, pairing: str) -> list[tuple[RankLink, Link]]:
        if pairing not in self.links:
            raise TransportError("the link was closed")
        return [(peer, peer.link) for peer in self.links[pairing] if peer.link]


def _writer_id(pairing: str, source: int) -> str:
    return f"{pairing}#{source}"
