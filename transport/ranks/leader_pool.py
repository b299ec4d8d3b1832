"""Lets tensor-parallel ranks that all hold the same KV copy it from their first rank's pool.

That KV then crosses the network once. The followers only read the leader's pool, so they need no
fence, and each verifies its own copy against the holder's checksums.

A holder on another host, or any under `--transport tcp` or `mori`, writes only to the leader. The
followers map and test its pool at start-up. If they cannot map it, as when they span hosts, the
worker logs a warning and every rank gets its own copy.
"""

import logging
import secrets
from collections.abc import Callable

import numpy as np
from msgspec import Struct
from msgspec.msgpack import encode

from hardware.memory import Pool
from hardware.pending import Pending
from protocol.config import ParallelConfig
from protocol.errors import KvferryError, TransportError
from protocol.kv_transfer.pairing import PROBE_BYTES, slot_offset
from protocol.layout import PageRows, PoolLayout
from transport.backends.mapped import IpcBackend, ShmBackend, map_gpu_pool, map_host_pool
from transport.link import decode
from transport.local_copy import start_copy
from transport.peer import wait_for
from transport.process import Process
from transport.spans import merge, page_spans

log = logging.getLogger(__name__)


class _Invitation(Struct, frozen=True):
    """How to map a leader's pool, and the bytes that a test copy must find there."""

    process: Process
    details: bytes = b""
    pattern: bytes = b""
    problem: str = ""


class LeaderPool:
    """A follower's mapping of its leader's pool. It lasts as long as the process."""

    def __init__(self, pool: Pool, layout: PoolLayout, invitation: _Invitation) -> None:
        if invitation.problem or not invitation.process.is_visible():
            raise TransportError(invitation.problem or "the ranks do not share a host")
        self._pool, self._layout = pool, layout
        self._mapping: np.ndarray | None = None
        if pool.gpu is None:
            self._mapping = map_host_pool(invitation.details)
            self._address = self._mapping.ctypes.data
        else:
            self._address, _ = map_gpu_pool(pool.gpu, invitation.details)
        offset = slot_offset(layout, 0)
        wait_for(self._copy(np.array([[offset, offset, PROBE_BYTES]])).poll)
        if pool.read(offset, PROBE_BYTES) != invitation.pattern:
            raise TransportError("a test copy from the first rank arrived damaged")

    def copy_rows(self, rows: list[list[PageRows]]) -> Pending[float]:
        """Copy each KV group's rows into the same pages of our own pool."""
        layout = self._layout
        spans = [
            page_spans(layout, layout, index, parts, [part.page for part in parts])
            for index, parts in enumerate(rows)
        ]
        return self._copy(merge(np.concatenate(spans)))

    def _copy(self, spans: np.ndarray) -> Pending[float]:
        bases = np.array([self._address, self._pool.address, 0])
        return start_copy(self._pool, spans + bases, self._mapping)


def share_leader_pool(
    pool: Pool,
    layout: PoolLayout,
    parallel: ParallelConfig,
    exchange: Callable[[bytes], list[bytes]],
) -> tuple[bool, LeaderPool | None]:
    """Return whether the followers can copy from their leaders, and a follower's mapping.

    Every rank of a worker must call it, since they agree through `exchange`.
    """
    if parallel.tp == 1 or any(group.heads != group.whole.heads for group in layout.kv_groups):
        return False, None
    invitations = exchange(b"" if parallel.tp_rank else encode(_invite(pool, layout)))
    mapping, problem = None, ""
    if parallel.tp_rank:
        try:
            invitation = decode(invitations[parallel.rank - parallel.tp_rank], _Invitation)
            mapping = LeaderPool(pool, layout, invitation)
        except (OSError, KvferryError) as error:
            problem = str(error)
    problem = next(filter(None, exchange(problem.encode())), b"").decode()
    if problem and not parallel.rank:
        log.warning("KV will cross the network once for each rank, not once: %s", problem)
    return not problem, mapping


def _invite(pool: Pool, layout: PoolLayout) -> _Invitation:
    try:
        backend = ShmBackend(pool) if pool.gpu is None else IpcBackend(pool)
    except KvferryError as error:
        return _Invitation(Process.current(), problem=str(error))
    pattern = secrets.token_bytes(PROBE_BYTES)
    pool.write(slot_offset(layout, 0), pattern)
    return _Invitation(Process.current(), backend.details, pattern)
