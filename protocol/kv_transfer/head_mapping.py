"""Which rank of a holder writes which KV heads to which rank of a receiver."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from protocol.errors import WireError
from protocol.layout import KVCacheGroup, held_heads


class Heads(NamedTuple):
    """Neighbouring heads of a KV group, numbered within each end's own page."""

    source: int
    target: int
    length: int


class Route(Struct, frozen=True):
    """The heads that one tensor-parallel rank writes to one rank of its peer."""

    source: int
    target: int
    heads: tuple[Heads, ...]  # There is one run of heads for each KV group.


def peer_kv_groups(
    kv_groups: Sequence[KVCacheGroup], tp: int, heads: Sequence[int]
) -> tuple[KVCacheGroup, ...]:
    """Return our KV groups as each of a peer's `tp` ranks holds them, given its `heads`."""
    totals = [kv_group.whole.heads for kv_group in kv_groups]
    if len(heads) != len(totals) or any(
        own != total and (own != max(1, total // tp) or max(total, tp) % min(total, tp))
        for own, total in zip(heads, totals, strict=True)
    ):
        raise WireError(f"{tp} ranks cannot hold {list(heads)} each of {totals} KV heads")
    return tuple(
        replace(kv_group, heads=own, all_heads=total)
        for kv_group, own, total in zip(kv_groups, heads, totals, strict=True)
    )


def plan_routes(
    sources: Sequence[KVCacheGroup], source_tp: int, targets: Sequence[KVCacheGroup], target_tp: int
) -> list[Route]:
    """Each target rank gets each of its heads once, in order. Ranks that hold the same head share
    the sending of it, and between equal sizes rank i writes only to rank i.
    """
    routes = []
    for target in range(target_tp):
        by_group = [
            _senders(ours, source_tp, _held(theirs, target_tp, target), target)
            for ours, theirs in zip(sources, targets, strict=True)
        ]
        for source in sorted(set().union(*by_group)):
            heads = tuple(senders.get(source, Heads(0, 0, 0)) for senders in by_group)
            routes.append(Route(source, target, heads))
    return routes


def _senders(kv_group: KVCacheGroup, tp: int, wanted: range, target: int) -> dict[int, Heads]:
    senders: dict[int, Heads] = {}
    for head in wanted:
        holders = [rank for rank in range(tp) if head in _held(kv_group, tp, rank)]
        source = target if target in holders else holders[target % len(holders)]
        start = Heads(_held(kv_group, tp, source).index(head), wanted.index(head), 0)
        run = senders.get(source, start)
        senders[source] = run._replace(length=run.length + 1)
    return senders


def _held(kv_group: KVCacheGroup, tp: int, rank: int) -> range:
    total = kv_group.whole.heads
    return range(total) if kv_group.heads == total else held_heads(total, tp, rank)
