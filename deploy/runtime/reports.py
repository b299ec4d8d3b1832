"""Writes and reads the ranks' reports, so that a list of pairs crosses only when it is new.

Each rank has a pair with every scheduler of the other pool, so the lists grow as the square of the
cluster. Equal lists become one object in the controller.
"""

import functools
import hashlib
from collections.abc import Sequence

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from deploy.runtime.messages import DesiredState, RankStatus
from protocol.status import PairStatus


class _StatusKeys(Struct):
    """A field that c4dd7a5's statuses lack, and all later ones have."""

    min_fetch_tokens: int | UnsetType | None = UNSET


class _ReportKeys(Struct):
    """The part of a report that tells the first two releases apart."""

    status: _StatusKeys


def write_report(report: RankStatus, desired: DesiredState) -> bytes:
    if desired.known_pairs is not None:
        pairs = msgspec.msgpack.encode(sorted(report.status.pairs, key=lambda pair: pair.peer))
        digest = hashlib.blake2b(pairs, digest_size=16).digest()
        report = replace(
            report,
            status=replace(report.status, pairs=[]),
            pairs_digest=digest,
            pairs=b"" if digest in desired.known_pairs else pairs,
        )
    return msgspec.msgpack.encode(report)


def read_reports(encoded: Sequence[bytes], earlier: Sequence[RankStatus]) -> list[RankStatus]:
    """Return every rank's whole report, or nothing if one has yet to answer this controller."""
    known, reports = {report.pairs_digest: report.status.pairs for report in earlier}, []
    for data in encoded:
        if not data:
            return []
        report = msgspec.msgpack.decode(data, type=RankStatus)
        status = report.status
        if digest := report.pairs_digest:
            if not (report.pairs or digest in known):
                return []
            pairs = known[digest] if digest in known else _decode_pairs(report.pairs)
            status = replace(status, pairs=pairs)
        if not status.protocol:
            status = replace(status, protocol=_released_protocol(data))
        reports.append(replace(report, status=status, pairs=b""))
    return reports


@functools.lru_cache(128)
def _decode_pairs(encoded: bytes) -> list[PairStatus]:
    return msgspec.msgpack.decode(encoded, type=list[PairStatus])


def _released_protocol(report: bytes) -> int:
    """Return the protocol version of c4dd7a5 or a3ac061, whose ranks do not state theirs."""
    status = msgspec.msgpack.decode(report, type=_ReportKeys).status
    return 2 if status.min_fetch_tokens is UNSET else 3
