"""The holder's part in each transfer: it writes the granted rows, and sums what it wrote."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from typing import TYPE_CHECKING

import numpy as np

from engine.core.prefix_cache import PrefixCache
from hardware.pending import Pending
from kv_connector.context import WorkerContext
from protocol.errors import WireError
from protocol.kv_transfer import handoff
from protocol.kv_transfer.handoff import TransferRequest, TransferResult
from protocol.kv_transfer.holder_pairing import HolderPairing
from protocol.kv_transfer.rank_ops import RankResult, WritePages, first_error
from protocol.layout import PageRows, PoolLayout, prefix_block

if TYPE_CHECKING:
    from torch.cuda import Event


class GrantRefused(WireError):
    """A sender's constructor raises this if it cannot meet its grant. It then holds nothing."""


def rows_to_send(request: TransferRequest, tokens: int, target: PoolLayout) -> list[list[PageRows]]:
    """Check a grant for the first `tokens` tokens, and return its rows in the receiver's pages."""
    if len(request.targets) != len(target.kv_groups):
        raise GrantRefused(
            f"the grant names {len(request.targets)} KV groups, not {len(target.kv_groups)}"
        )
    block, granted = prefix_block(target.kv_groups), []
    for group, total, rows in zip(target.kv_groups, target.pages, request.targets, strict=True):
        name = f"KV group {group.name}"
        if rows.start % group.rows_per_page:
            raise GrantRefused(f"row {rows.start} does not begin a page of {name}")
        if not rows.start <= rows.end == group.live_rows(tokens).stop:
            raise GrantRefused(f"rows {rows.start} to {rows.end} are not the end of {name}")
        entries = handoff.granted_entries(group, rows.start, tokens, block)
        if not len(set(rows.pages)) == len(rows.pages) == len(entries):
            raise GrantRefused(f"{name} needs {len(entries)} distinct pages")
        if max(rows.pages, default=-1) >= total:
            raise GrantRefused(f"page {max(rows.pages)} is outside the {total} pages of {name}")
        granted.append(handoff.granted_rows(group, rows, entries))
    return granted


class KVSender(ABC):
    """One attempt's writes. A subclass knows where the rows come from, and when they are ready."""

    def __init__(
        self,
        context: WorkerContext,
        pairing: HolderPairing,
        request: TransferRequest,
        tokens: int,
        tier: PrefixCache | None = None,
    ) -> None:
        """The rows are in the pool, unless `tier` is the one in host memory."""
        self._tier = tier or context.engine.cache.prefixes
        self._from_host = self._tier is not context.engine.cache.prefixes
        # Nobody but the receiver checks pages from the host, so those always bring their sums.
        self._summed = request.checksums or self._from_host
        self.error = ""  # Once a write has failed, some of its bytes may land at any time.
        self._context, self._pairing, self._request = context, pairing, request
        # For each KV group, these granted rows are still to be sent. The pages are the receiver's.
        self._unsent = rows_to_send(request, tokens, pairing.target)
        # Each write holds its rows, since the attempt may be stopped meanwhile.
        self._writes: deque[tuple[list[list[PageRows]], Pending[list[RankResult]]]] = deque()
        self._written = [(rows.start, rows.start) for rows in request.targets]
        # The checksums so far are indexed by rank, then by KV group.
        self._sums = [[b""] * len(request.targets) for _ in context.rank_group.members]

    @property
    def writing(self) -> bool:
        return bool(self._writes)

    @property
    @abstractmethod
    def stopped(self) -> bool: ...

    @abstractmethod
    def stop(self) -> None:
        """Start no more writes, and let go of all but the rows of those in flight.

        The call may be repeated.
        """

    @abstractmethod
    def poll(self) -> TransferResult | None:
        """Write what is ready. Once all is written, return the result. `stop` must follow."""

    def _write(self, rows: list[list[PageRows]], after: "Event | None" = None) -> None:
        """Send each KV group's next unsent rows, which `rows` finds in our own pages."""
        target_pages = []
        for unsent, own in zip(self._unsent, rows, strict=True):
            target_pages.append([part.page for part in unsent[: len(own)]])
            del unsent[: len(own)]
        op = WritePages(self._pairing.id, rows, target_pages, self._summed, self._from_host)
        self._tier.hold_rows(rows)
        self._writes.append((rows, self._context.rank_group.collective_rpc(op, after)))

    def _finish_writes(self) -> None:
        """Record the writes whose pages no rank reads any more, whether or not they succeeded."""
        while self._writes and (results := self._writes[0][1].poll()):
            rows, _ = self._writes.popleft()
            self.error = self.error or first_error(results)
            for index, parts in enumerate(rows):
                if parts:
                    self._written[index] = self._written[index][0], parts[-1].end_row
            for sums, result in zip(self._sums, results, strict=True):
                for index, more in enumerate(result.data):
                    sums[index] += more
                for backend, size, seconds in result.writes:
                    self._context.counters.count_write(backend, size, seconds)
            self._tier.release_rows(rows)

    def _result(self) -> TransferResult:
        checksums = self._checksums() if self._summed else None
        return TransferResult(written=self._written, checksums=checksums)

    def _checksums(self) -> list[bytes]:
        """Reassemble our ranks' sums into what each target rank must find in each KV group."""
        kv_groups = self._context.engine.cache.kv_groups
        pieces: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)
        for route in self._pairing.routes:
            for index, (first, _, length) in enumerate(route.heads):
                sums = np.frombuffer(self._sums[route.source][index], np.uint64)
                by_page = sums.reshape(-1, kv_groups[index].heads)
                pieces[route.target, index].append(by_page[:, first : first + length])
        return [np.hstack(heads).tobytes() for heads in pieces.values()]
