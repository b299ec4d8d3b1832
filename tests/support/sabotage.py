"""Faults that a test plants in one rank's process, through `Rank.call`."""

import time

from msgspec.structs import replace

from hardware.pending import Pending
from protocol.errors import TransportError
from protocol.kv_transfer.pairing import PROBE_BYTES
from transport.link import Link
from transport.spans import LENGTH, TARGET

_write = Link.write
_held = []


def _tamper_with_pages(write):
    def choose(link, spans, after=None):
        is_probe = spans[:, LENGTH].sum() <= PROBE_BYTES
        return (_write if is_probe else write)(link, spans, after)

    Link.write = choose


def flip_a_bit(worker):
    """In the target's pool, after each write over shm."""

    def write(link, spans, after):
        transfer = _write(link, spans, after)
        while not transfer.poll():
            pass
        link._target[spans[0, TARGET]] ^= 1
        return transfer

    _tamper_with_pages(write)


def copy_nothing_from_the_leader(worker):
    worker.loop.transfer_worker.leader_pool.copy_rows = lambda rows: Pending(lambda: True, float)


def fail_to_copy_from_the_leader(worker):
    def fail(rows):
        raise TransportError("the copy failed")

    worker.loop.transfer_worker.leader_pool.copy_rows = fail


def forget_host_tier(worker):
    host = worker.loop.engine.cache.host
    host.forget(list(host.prefixes.full.pages_of))


def hold_writes(worker):
    """They cannot be recalled, and land only when the links are mended."""

    def write(link, spans, after):
        sent = []
        _held.append(lambda: sent.append(_write(link, spans, after)))
        return Pending(lambda: bool(sent) and sent[0].done(), lambda: sent[0].result())

    _tamper_with_pages(write)


def lose_writes(worker):
    Link.write = lambda link, spans, after=None: Pending(lambda: True, time.monotonic)


def mend_links(worker):
    Link.write = _write
    while _held:
        _held.pop(0)()


def shorten_patience(worker):
    rank_group = worker.loop.rank_group
    rank_group._config = replace(rank_group._config, peer_timeout_s=0.5)


def turn_checksums_off(worker):
    context = worker.loop.connector.context
    context.config = replace(context.config, checksums=False)


def stats(worker):
    return _endpoint(worker).stats()


def revoke_writers(worker):
    """As MORI does when it rebuilds its engine."""
    unreported = writers(worker)
    _endpoint(worker).revoked = lambda: [unreported.pop() for _ in unreported[:]]
    return writers(worker)


def writers(worker):
    return list(_endpoint(worker)._writers)


def _endpoint(worker):
    return getattr(worker.loop, "rank_group", worker.loop).transfer_worker.endpoint
