"""One rank's part in every handoff: the chores that touch its own pool and endpoint."""

import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from hardware.checksums import PendingChecksums, start_checksums
from hardware.memory import Pool
from protocol.errors import KvferryError, TransportError
from protocol.kv_transfer import rank_ops as rank_ops
from protocol.kv_transfer.head_mapping import Route
from protocol.kv_transfer.pairing import PROOF_BYTES, slot_offset
from protocol.kv_transfer.rank_ops import Chore, Done
from protocol.layout import PoolLayout
from transport.endpoint import Connecting, Endpoint, Unreachable
from transport.link import Link
from transport.spans import LENGTH, page_spans

if TYPE_CHECKING:
    from torch.cuda import Event

T = TypeVar("T")
Waiting = Generator[None, None, T]  # yields for as long as it must wait


class Work:
    """A chore that has begun. It moves on only while it is polled."""

    def __init__(self, steps: Waiting[Done]) -> None:
        self._steps = steps
        self._done: Done | None = None
        self.poll()

    def poll(self) -> Done | None:
        if self._done is None:
            try:
                next(self._steps)
            except StopIteration as end:
                self._done = end.value
            except KvferryError as error:
                self._done = Done(error=str(error), unreachable=isinstance(error, Unreachable))
        return self._done


@dataclass(slots=True)
class Outlet:
    """The way from this rank into one rank of a peer."""

    route: Route
    target: PoolLayout
    proof: range  # its share of that rank's proof slot
    connecting: Connecting
    link: Link | None = None
    free_at: float = field(default_factory=time.monotonic)  # when its last write was complete


class TransferWorker:
    def __init__(self, pool: Pool, layout: PoolLayout, endpoint: Endpoint, rank: int) -> None:
        self.endpoint = endpoint
        self.outlets: dict[str, list[Outlet]] = {}  # by pairing
        self._pool, self._layout, self._rank = pool, layout, rank
        self._sources: dict[str, list[int]] = {}  # by pairing, the ranks that may write here

    def start(self, chore: Chore, after: "Event | None" = None) -> Work:
        """`after` marks this rank's newest step."""
        return Work(self._do(chore, after))

    def revoked(self) -> list[str]:
        return [writer.rpartition("#")[0] for writer in self.endpoint.revoked()]

    def _do(self, chore: Chore, after: "Event | None") -> Waiting[Done]:
        endpoint, pool, layout = self.endpoint, self._pool, self._layout
        match chore:
            case rank_ops.Survey():
                return Done(stats=endpoint.stats(), revoked=self.revoked())
            case rank_ops.Admit(pairing=pairing, writers=writers):
                self._sources[pairing] = list(writers[self._rank])
                offers = {
                    source: endpoint.offer(_writer_id(pairing, source), writer)
                    for source, writer in writers[self._rank].items()
                }
                return Done(offers=offers)
            case rank_ops.Expect(pairing=pairing, backends=backends):
                for source in self._sources[pairing]:
                    endpoint.use(_writer_id(pairing, source), backends[self._rank].get(source, ""))
            case rank_ops.Clear(slot=slot):
                pool.write(slot_offset(layout, slot), bytes(PROOF_BYTES))
            case rank_ops.Read(slot=slot):
                return Done(data=[pool.read(slot_offset(layout, slot), PROOF_BYTES)])
            case rank_ops.Sum(rows=rows):
                return Done(data=(yield from _sums(start_checksums(pool, layout, rows))))
            case rank_ops.Fence(pairing=pairing):
                unfenced = [_writer_id(pairing, rank) for rank in self._sources.get(pairing, ())]
                while unfenced := [writer for writer in unfenced if not endpoint.fence(writer)]:
                    yield
            case rank_ops.Forget(pairing=pairing):
                for source in self._sources.pop(pairing, ()):
                    endpoint.forget(_writer_id(pairing, source))
            case rank_ops.Connect():
                return (yield from self._connect(chore))
            case rank_ops.Prove():
                yield from self._prove(chore)
            case rank_ops.Ship():
                return (yield from self._ship(chore, after))
            case rank_ops.Disconnect(pairing=pairing):
                for outlet in self.outlets.pop(pairing, ()):
                    (outlet.link or outlet.connecting).close()
        return Done()

    def _connect(self, chore: rank_ops.Connect) -> Waiting[Done]:
        self._pool.write(slot_offset(self._layout, 0), chore.pattern)
        outlets = self.outlets[chore.pairing] = []
        for route in chore.routes:
            if route.source == self._rank:
                sharers = [other for other in chore.routes if other.target == route.target]
                start, end = (
                    (sharers.index(route) + edge) * PROOF_BYTES // len(sharers) for edge in (0, 1)
                )
                connecting = self.endpoint.connect(chore.offers[route.target].get(self._rank, []))
                outlets.append(Outlet(route, chore.target, range(start, end), connecting))
        links = {}
        for outlet in outlets:
            while chore.pairing in self.outlets and not (link := outlet.connecting.poll()):
                yield
            if chore.pairing not in self.outlets:
                raise TransportError("the pairing ended while it was connecting")
            assert link is not None
            outlet.link, links[outlet.route.target] = link, (link.backend, link.reason)
        return Done(links=links)

    def _prove(self, chore: rank_ops.Prove) -> Waiting[None]:
        transfers = []
        for outlet, link in self._links(chore.pairing):
            source = slot_offset(self._layout, 0) + outlet.proof.start
            target = slot_offset(outlet.target, chore.slot) + outlet.proof.start
            transfers.append(link.write(np.array([[source, target, len(outlet.proof)]], np.int64)))
        for transfer in transfers:
            while not transfer.poll():
                yield

    def _ship(self, chore: rank_ops.Ship, after: "Event | None") -> Waiting[Done]:
        links = self._links(chore.pairing)
        started_at, problem = time.monotonic(), ""
        transfers, writes = [], []
        try:
            for outlet, link in links:
                spans = self._spans(chore, outlet)
                size = int(spans[:, LENGTH].sum())
                transfers.append((outlet, link.backend, size, link.write(spans, after)))
        except KvferryError as error:
            problem = str(error)
        pending = None
        if chore.checksums and links:
            pending = start_checksums(self._pool, self._layout, chore.rows, after)
        while after is not None and not after.query():
            started_at = time.monotonic()  # the step's time is not the link's
            yield
        for outlet, backend, size, transfer in transfers:
            try:
                while not transfer.poll():
                    yield
            except TransportError as error:
                problem = problem or str(error)
                continue
            began = max(started_at, outlet.free_at)
            outlet.free_at = max(began, transfer.finished_at or time.monotonic())
            writes.append((backend, size, outlet.free_at - began))
        sums = (yield from _sums(pending)) if pending else []
        return Done(error=problem, data=sums, writes=writes)

    def _spans(self, chore: rank_ops.Ship, outlet: Outlet) -> np.ndarray:
        kv_groups = zip(chore.rows, chore.target_pages, outlet.route.heads, strict=True)
        spans = [
            page_spans(self._layout, outlet.target, index, rows, pages, heads)
            for index, (rows, pages, heads) in enumerate(kv_groups)
            if rows
        ]
        return np.concatenate(spans)

    def _links(self, pairing: str) -> list[tuple[Outlet, Link]]:
        if pairing not in self.outlets:
            raise TransportError("the link was closed")
        return [(outlet, outlet.link) for outlet in self.outlets[pairing] if outlet.link]


def _sums(pending: PendingChecksums) -> Waiting[list[bytes]]:
    while (sums := pending.poll()) is None:
        yield
    return sums


def _writer_id(pairing: str, source: int) -> str:
    return f"{pairing}#{source}"
