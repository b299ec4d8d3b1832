"""The cluster's state as a stream of changes, whose size is linear in the number of workers.

A state lists a pair for every prefill and decode scheduler. But most schedulers share one list of
pairs, and it rarely changes, so each list is sent once. Statuses and lists are never changed in
place, so both ends tell what is new by identity.
"""

from msgspec import field
from msgspec.structs import replace

from protocol.group import with_pairs
from protocol.status import ClusterState, PairStatus, WorkerStatus


class StateUpdate(ClusterState, frozen=True, kw_only=True):
    """A state that lists only the workers that have changed, and leaves out their pairs."""

    # These are all the workers, in order. An earlier release sends whole states, which lack them.
    worker_ids: list[str] | None = None
    # These are all the lists in use, by key. None stands for one that the last update had.
    pair_lists: dict[int, list[PairStatus] | None] = field(default_factory=dict)
    # Each changed scheduler that has pairs names its list.
    pair_list_keys: dict[str, int] = field(default_factory=dict)


class UpdateWriter:
    """The controller's end of one stream."""

    def __init__(self) -> None:
        self._workers: dict[str, WorkerStatus] = {}
        # Holding a list keeps its `id` from being given to another.
        self._pair_lists: dict[int, list[PairStatus]] = {}

    def write(self, state: ClusterState) -> StateUpdate:
        workers, sent = state.membership.workers, self._pair_lists
        changed = [worker for worker in workers if self._workers.get(worker.id) is not worker]
        self._workers = {worker.id: worker for worker in workers}
        if changed:
            schedulers = (each for worker in workers for each in worker.schedulers)
            self._pair_lists = {id(each.pairs): each.pairs for each in schedulers if each.pairs}
        bare = [with_pairs(worker, lambda _: []) for worker in changed]
        return StateUpdate(
            membership=replace(state.membership, workers=bare),
            phase=state.phase,
            failure=state.failure,
            worker_ids=[*self._workers],
            pair_lists={key: None if key in sent else new for key, new in self._pair_lists.items()},
            pair_list_keys={s.id: id(s.pairs) for w in changed for s in w.schedulers if s.pairs},
        )


class UpdateReader:
    """A watcher's end of one stream. What has not changed stays the same object."""

    def __init__(self) -> None:
        self._workers: dict[str, WorkerStatus] = {}
        self._pair_lists: dict[int, list[PairStatus]] = {}

    def read(self, update: StateUpdate) -> ClusterState:
        membership, keys = update.membership, update.pair_list_keys
        if update.worker_ids is not None:
            lists = {key: new or self._pair_lists[key] for key, new in update.pair_lists.items()}
            for worker in membership.workers:
                whole = with_pairs(worker, lambda s: lists[keys[s.id]] if s.id in keys else [])
                self._workers[worker.id] = whole
            self._workers = {name: self._workers[name] for name in update.worker_ids}
            self._pair_lists = lists
            membership = replace(membership, workers=[*self._workers.values()])
        return ClusterState(membership=membership, phase=update.phase, failure=update.failure)
