"""A worker of several ranks, as the rest of the cluster sees it."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from msgspec.structs import astuple, replace

from protocol.config import ParallelConfig
from protocol.errors import ConfigError
from protocol.status import PageCounts, PairStatus, WorkerCounters, WorkerState, WorkerStatus

Number = TypeVar("Number", int, float)
_SIZES = "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens", "kv_offloading_tokens"
_SUMMED = (*_SIZES, "running", "waiting", *WorkerCounters.__struct_fields__)
_WORST_FIRST: tuple[WorkerState, ...] = ("failed", "starting", "draining", "ready")
MOST_LISTED_PAIRS = 1 << 14  # That covers 11 + 11 workers of DP 8.
_NEW_AT_EACH_START = re.compile(r"(?<=\d)-[0-9a-f]+(?=(\.\d+)?$)")


def combine(ranks: Sequence[WorkerStatus]) -> WorkerStatus:
    """Merge the statuses of a worker's ranks, given in rank order. The worst state wins."""
    first = ranks[0]
    # A rank that fails on its settings takes the others with it, and only it knows why.
    worst = min(ranks, key=lambda rank: (_WORST_FIRST.index(rank.state), not rank.fatal))
    status = replace(first, pids=[rank.pid for rank in ranks], state=worst.state, fatal=worst.fatal)
    blames = len(ranks) > 1 and worst.state == "failed"
    status = replace(status, detail=_failures(ranks, worst.fatal) if blames else worst.detail)
    # A worker that changes its role keeps the old identity until its last rank has changed.
    status = replace(status, id=worst.id, role=worst.role)
    if first.dp == 1:
        return status
    shared = {"role": status.role, "state": status.state}
    schedulers = [
        replace(rank, id=scheduler_id(status.id, rank), **shared) for rank in ranks[:: first.tp]
    ]
    transports = {rank.transport for rank in schedulers if rank.transport}
    counts = zip(*(astuple(rank.pages) for rank in schedulers), strict=True)
    columns = zip(*map(attrgetter(*_SUMMED), schedulers), strict=True)
    return replace(
        status,
        ranks=schedulers,
        pairs=_all_pairs(schedulers),
        transport=",".join(sorted(transports)) or None,
        evacuating=any(rank.evacuating for rank in schedulers),
        pages=PageCounts(*map(sum, counts)),
        **dict(zip(_SUMMED, map(_total, columns), strict=True)),
    )


def with_pairs(
    worker: WorkerStatus, pairs_of: Callable[[WorkerStatus], list[PairStatus]]
) -> WorkerStatus:
    """Return a worker's status with other pairs for each of its schedulers."""
    ranks = [replace(rank, pairs=pairs_of(rank)) for rank in worker.ranks]
    return replace(worker, ranks=ranks, pairs=_all_pairs(ranks) if ranks else pairs_of(worker))


def abridge(workers: list[WorkerStatus]) -> list[WorkerStatus]:
    """Bound the pairs for a user, since they grow as the square of the cluster.

    Past the limit, each scheduler keeps an equal share: one that works, and then those that do not.
    """
    schedulers = [each for worker in workers for each in worker.schedulers]
    if sum(len(each.pairs) for each in schedulers) <= MOST_LISTED_PAIRS:
        return workers
    share, kept = max(2, MOST_LISTED_PAIRS // len(schedulers)), {}
    # Most schedulers share one list of pairs, which is looked through only once.
    for key, pairs in {id(each.pairs): each.pairs for each in schedulers}.items():
        up, down = [p for p in pairs if p.healthy], [p for p in pairs if not p.healthy]
        kept[key] = [*up[:1], *down, *up[1:]][:share]

    def shorten(status: WorkerStatus) -> WorkerStatus:
        ranks = [*map(shorten, status.ranks)]
        pairs = _all_pairs(ranks) if ranks else kept[id(status.pairs)]
        unlisted = len(status.pairs) - len(pairs)
        return replace(status, ranks=ranks, pairs=pairs, unlisted_pairs=unlisted)

    return [*map(shorten, workers)]


def _all_pairs(schedulers: Sequence[WorkerStatus]) -> list[PairStatus]:
    pairs: list[PairStatus] = []
    for scheduler in schedulers:
        pairs += scheduler.pairs
    return pairs


def _total(values: Sequence[Any]) -> Any:
    return add_up(values) if isinstance(values[0], dict) else sum(values)


def _failures(ranks: Sequence[WorkerStatus], fatal: bool) -> str:
    """List each distinct reason, since the first failure cannot be told from those it caused."""
    reasons: dict[str, int] = {}
    for index, rank in enumerate(ranks):
        if (rank.state, rank.fatal) == ("failed", fatal):
            reasons.setdefault(rank.detail, index)
    return "; ".join(f"rank {index}: {reason}" for reason, index in reasons.items())


def add_up(counts: Iterable[Mapping[str, Number]]) -> dict[str, Number]:
    """Sum mappings key by key."""
    total: dict[str, Number] = {}
    for count in counts:
        for name, value in count.items():
            total[name] = total.get(name, 0) + value
    return total


def scheduler_id(worker_id: str, rank: ParallelConfig | WorkerStatus) -> str:
    return f"{worker_id}.{rank.dp_rank}" if rank.dp > 1 else worker_id


def stable_name(worker_id: str) -> str:
    """Return the name that outlasts a worker's restarts: decode-0.1 for decode-0-7f3a.1."""
    return _NEW_AT_EACH_START.sub("", worker_id)


def is_called(status: WorkerStatus, name: str) -> bool:
    return name in (status.id, stable_name(status.id))


def find_worker(name: str, workers: Sequence[WorkerStatus]) -> WorkerStatus:
    """Find a worker by its id or its stable name, or by those of one of its schedulers."""
    found = [w for w in workers if any(is_called(each, name) for each in (w, *w.ranks))]
    if not found:
        raise ConfigError(f"there is no worker {name}, only {', '.join(w.id for w in workers)}")
    # While a worker and its replacement overlap, the one that is ready has their name.
    return max(found, key=lambda worker: worker.state == "ready")


def reachable(
    scheduler: WorkerStatus, workers: Sequence[WorkerStatus], same_rail: bool
) -> list[WorkerStatus]:
    """Return the schedulers of `workers` that this scheduler can exchange pages with."""
    return [
        other
        for worker in workers
        for other in worker.schedulers
        if other.dp_rank == scheduler.dp_rank or not same_rail
    ]


def partners(
    scheduler: WorkerStatus, workers: Sequence[WorkerStatus], same_rail: bool
) -> list[WorkerStatus]:
    """Return the schedulers of `workers` that this scheduler always pairs with, for handoffs."""
    return [
        each for each in reachable(scheduler, workers, same_rail) if each.role != scheduler.role
    ]


def unproven(
    workers: Sequence[WorkerStatus], same_rail: bool
) -> list[tuple[WorkerStatus, WorkerStatus]]:
    """Return the pairs of schedulers that should have verified a transfer, and have not."""
    decodes = [each for worker in workers if worker.role == "decode" for each in worker.schedulers]
    missing, found = [], dict[tuple[int, int], list[WorkerStatus]]()
    for decode in decodes:
        # Most schedulers share one list of pairs, which is looked through only once.
        if (key := (id(decode.pairs), decode.dp_rank)) not in found:
            proven = {pair.peer for pair in decode.pairs if pair.healthy}
            found[key] = [p for p in partners(decode, workers, same_rail) if p.id not in proven]
        missing += [(prefill, decode) for prefill in found[key]]
    return missing
