"""Runs rank ops on a modelled memory. A write cannot be recalled: only a fence stops it."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from msgspec.structs import replace

from benchmarks.simulator.engine import Step
from benchmarks.simulator.faults import Faults, Violation
from benchmarks.simulator.memory import Contents, Memory, Rows
from benchmarks.simulator.timing import Timing
from hardware.pending import Pending
from protocol.kv_transfer import rank_ops
from protocol.kv_transfer.offer import Offer
from protocol.kv_transfer.rank_ops import RankOp, RankResult
from protocol.layout import PoolLayout
from transport.ranks.rank_group import RankInfo

# They differ in their fences: tcp shuts one writer out, ipc kills it, and mori shuts all out.
Backend = Literal["tcp", "ipc", "mori"]
Finish = Callable[[RankResult], None]
DONE = RankResult()


class Process(Protocol):
    """The process that a rank runs in."""

    alive: bool

    def kill(self) -> None: ...


@dataclass(frozen=True)
class Fabric:
    """What all the ranks of a cluster share. They are keyed by their addresses."""

    backend: Backend
    timing: Timing
    faults: Faults
    ranks: Mapping[str, "RankOps"]


@dataclass(eq=False)
class RankOps:
    """Stands for a `RankGroup` of one rank, with its transport and its host tier."""

    address: str
    fabric: Fabric
    process: Process
    wake: Callable[[], None]
    layout: PoolLayout
    memory: Memory
    host: Memory | None
    followers_copy = False

    def __post_init__(self) -> None:
        self.members = [RankInfo(0, self.address, self.address.encode())]
        self._later = asyncio.get_running_loop().call_later
        self._writers: dict[str, RankOps] = {}  # These two are keyed by pairing.
        self._links: dict[str, tuple[RankOps, bytes]] = {}
        self._fenced: set[str] = set()
        self._revoked: list[str] = []
        self._probe_slots: dict[int, bytes] = {}

    def __len__(self) -> int:
        return 1

    def poll(self, now: float) -> None:
        """It has no other rank to watch."""

    def revoked(self) -> list[str]:
        revoked, self._revoked = self._revoked, []
        return revoked

    def collective_rpc(self, op: RankOp, after: Step | None = None) -> Pending[list[RankResult]]:
        results: list[RankResult] = []

        def finish(result: RankResult) -> None:
            results.append(result)
            self.wake()

        if after and after.tokens is None:
            after.waiters.append(lambda: self._start(op, finish))
        else:
            self._start(op, finish)
        return Pending(lambda: bool(results), lambda: results)

    def _start(self, op: RankOp, finish: Finish) -> None:
        timing = self.fabric.timing
        match op:
            case rank_ops.WritePages() | rank_ops.WriteProbe() if op.pairing not in self._links:
                finish(RankResult(error="the link was closed"))
            case rank_ops.WritePages():
                self._write_pages(op, finish)
            case rank_ops.Checksum(rows=rows):
                self._later(timing.checksum_s, lambda: finish(_sums(self.memory.read(rows))))
            case rank_ops.OffloadPages() | rank_ops.ReloadPages():
                seconds = timing.host_copy(self.layout.bytes_of(op.rows))
                self._later(seconds, lambda: finish(self._copy(op)))
            case rank_ops.Fence(pairing=pairing):
                self._later(self.fabric.faults.delay(), lambda: finish(self._fence(pairing)))
            case _:
                finish(self._pair(op))

    def _pair(self, op: RankOp) -> RankResult:
        ranks, backend = self.fabric.ranks, self.fabric.backend
        match op:
            case rank_ops.OpenWriters(pairing=pairing, writers=writers):
                self._writers[pairing] = ranks[writers[0][0].decode()]
                return RankResult(offers={0: [Offer(backend, self.address.encode())]})
            case rank_ops.Connect(pairing=pairing, offers=offers):
                self._links[pairing] = ranks[offers[0][0][0].details.decode()], op.pattern
                return RankResult(links={0: (backend, "simulated")})
            case rank_ops.WriteProbe(pairing=pairing, slot=slot):
                target, pattern = self._links[pairing]
                if pairing not in target._fenced:
                    target._probe_slots[slot] = pattern
            case rank_ops.ClearProbe(slot=slot):
                self._probe_slots[slot] = b""
            case rank_ops.ReadProbe(slot=slot):
                return RankResult(data=[self._probe_slots[slot]])
            case rank_ops.Disconnect(pairing=pairing):
                self._links.pop(pairing, None)
            case rank_ops.Forget(pairing=pairing):
                self._writers.pop(pairing, None)
        return DONE

    def _write_pages(self, op: rank_ops.WritePages, finish: Finish) -> None:
        faults, target = self.fabric.faults, self._links[op.pairing][0]
        source = self.host if op.from_host else self.memory
        assert source
        sent, nbytes = source.read(op.rows), self.layout.bytes_of(op.rows)
        seconds = self.fabric.timing.transfer(nbytes)
        seconds += faults.delay() if faults.strikes("stalled write") else 0.0

        def land() -> None:
            # A NIC may still deliver what a dead process has posted.
            posted = self.process.alive or self.fabric.backend != "ipc"
            if posted and op.pairing not in target._fenced and not faults.strikes("lost write"):
                contents = _damaged(sent) if faults.strikes("damaged write") else sent
                target.memory.write(_in_pages(op.rows, op.target_pages), contents)

        def end() -> None:
            if source.read(op.rows) != sent:
                raise Violation("a page was reused while it was being sent")
            if op.pairing in target._fenced or faults.strikes("late write"):
                self._later(faults.delay(), land)
                return finish(RankResult(error="the link is broken"))
            land()
            writes: list[tuple[str, int, float]] = [(self.fabric.backend, nbytes, seconds)]
            sums = (_kept_sums if op.from_host else _sums)(sent).data
            return finish(RankResult(data=sums if op.checksums else [], writes=writes))

        self._later(seconds, end)

    def _copy(self, op: rank_ops.OffloadPages | rank_ops.ReloadPages) -> RankResult:
        assert self.host
        on_host = _in_pages(op.rows, op.host_pages)
        if isinstance(op, rank_ops.OffloadPages):
            contents, faults = self.memory.read(op.rows), self.fabric.faults
            rotten = faults.strikes("damaged host page")
            self.host.write(on_host, _damaged(contents) if rotten else contents)
            return DONE
        self.memory.write(op.rows, contents := self.host.read(on_host))
        intact = _sums(contents) == _kept_sums(contents)
        return DONE if intact else RankResult(error="the pages failed their checksums")

    def _fence(self, pairing: str) -> RankResult:
        if self.process.alive and (writer := self._writers.pop(pairing, None)):
            self.fabric.faults.counts["fence"] += 1
            self._fenced.add(pairing)
            if self.fabric.backend == "ipc":
                writer.process.kill()
            elif self.fabric.backend == "mori":
                self._fenced.update(self._writers)
                self._revoked += self._writers
                self._writers = {}
        return DONE


def _in_pages(rows: Rows, pages: list[list[int]]) -> Rows:
    return [
        [replace(part, page=page) for part, page in zip(parts, own, strict=True)]
        for parts, own in zip(rows, pages, strict=True)
    ]


def _sums(contents: Contents) -> RankResult:
    def of(page: list[int]) -> bytes:
        return hash(tuple(page)).to_bytes(8, "little", signed=True)

    return RankResult(data=[b"".join(map(of, pages)) for pages in contents])


def _damaged(contents: Contents) -> Contents:
    """Spoil the first row of each KV group's last page, by making it negative."""
    return [
        [*pages[:-1], [-abs(pages[-1][0]), *pages[-1][1:]]] if pages else [] for pages in contents
    ]


def _kept_sums(contents: Contents) -> RankResult:
    """Return the sums that the host tier took of these pages, before any damage."""
    return _sums([[[abs(page[0]), *page[1:]] for page in pages] for pages in contents])
