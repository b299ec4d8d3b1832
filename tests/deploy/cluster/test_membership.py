"""Statuses reach the controller and the routers whole, in bytes that grow linearly."""

import msgspec
from msgspec.structs import replace

from deploy.controller.pool_state import PoolState
from deploy.runtime.messages import DesiredState, RankStatus
from deploy.runtime.reports import read_reports, write_report
from deploy.state_updates import StateUpdate, UpdateReader, UpdateWriter
from protocol.group import MOST_LISTED_PAIRS, abridge, combine, unproven
from protocol.status import ClusterState, Membership, PairStatus, WorkerStatus
from tests.released.interface import RELEASES, read
from tests.released.takeover import unpack

DP = 4


def pairs_with(role, workers, down=()):
    peers = (f"{role}-{index}.{rank}" for index in range(workers) for rank in range(DP))
    return [PairStatus(peer=peer, healthy=peer not in down) for peer in peers]


def worker(name, pairs):
    status = WorkerStatus(id=name, role=name.partition("-")[0], state="ready", dp=DP, pairs=pairs)
    return combine([replace(status, dp_rank=rank) for rank in range(DP)])


def cluster(size):
    pools = {"prefill": pairs_with("decode", size), "decode": pairs_with("prefill", size)}
    return [worker(f"{role}-{i}", pairs) for role, pairs in pools.items() for i in range(size)]


class Stream:
    def __init__(self):
        self.writer, self.reader = UpdateWriter(), UpdateReader()

    def send(self, workers):
        """Checks what arrives, and gives the bytes that it took."""
        state = ClusterState(membership=Membership(workers=workers), phase="ready")
        data = msgspec.msgpack.encode(self.writer.write(state))
        self.seen = self.reader.read(msgspec.msgpack.decode(data, type=StateUpdate))
        assert self.seen == state
        return len(data)


def test_a_stream_grows_linearly_and_then_carries_only_changes():
    stream, workers = Stream(), cluster(32)
    whole = stream.send(workers)
    assert whole < 4.2 * Stream().send(cluster(8))
    first, last = stream.seen.membership.workers[::63]
    workers[-1] = replace(workers[-1], running=1)
    assert stream.send(workers) < whole / 32
    assert stream.seen.membership.workers[0] is first
    assert stream.seen.membership.workers[-1].ranks[0].pairs is last.ranks[0].pairs


def test_a_stream_follows_broken_pairs_and_workers_that_come_and_go():
    stream, workers = Stream(), cluster(3)
    broken = worker("decode-2", pairs_with("prefill", 3, down={"prefill-1.2"}))
    single = WorkerStatus(id="one", role="decode", state="ready", pairs=pairs_with("prefill", 1))
    starting = WorkerStatus(id="new", role="prefill", state="starting")
    for listed in workers, [*workers[:-1], broken], [starting, single, broken], [], workers:
        stream.send(listed)
    missing = {(p.id, d.id) for p, d in unproven([*workers[:-1], broken], same_rail=False)}
    assert missing == {("prefill-1.2", f"decode-2.{rank}") for rank in range(DP)}


def test_the_whole_states_of_an_earlier_controller_are_read():
    state = ClusterState(membership=Membership(workers=cluster(2)))
    update = msgspec.msgpack.decode(msgspec.msgpack.encode(state), type=StateUpdate)
    assert UpdateReader().read(update) == state


def report(pairs, known):
    status = WorkerStatus(id="decode-0", role="decode", state="ready", protocol=3, pairs=pairs)
    desired = DesiredState(worker_id=status.id, role=status.role, known_pairs=known)
    return write_report(RankStatus(status=status), desired)


def test_a_rank_sends_its_pairs_only_when_they_are_new():
    pairs, broken = pairs_with("prefill", 9), pairs_with("prefill", 9, down={"prefill-0.0"})
    first = read_reports([report(pairs, []), report(pairs[::-1], [])], [])
    assert first[0].status.pairs == pairs and first[1].status.pairs is first[0].status.pairs
    known = [first[0].pairs_digest]
    short = report(pairs, known)
    assert b"prefill-0.0" not in short
    second = read_reports([short, report(broken, known)], first)
    assert [each.status.pairs for each in second] == [pairs, broken]
    assert read_reports([short], []) == []  # It answered the controller before this one.
    assert msgspec.msgpack.decode(report(pairs, None), type=RankStatus).status.pairs == pairs


def test_a_released_ranks_protocol_version_is_known():
    for release in RELEASES:
        answers = next(iter(read(release, "ray")["actors"].values()))
        [found] = read_reports([unpack(answers["tell"])["report"]], [])
        assert found.status.protocol == read(release, "wire")["version"]


def test_the_stored_state_grows_linearly():
    def stored(size):
        state = PoolState()
        state.resize({"prefill": size, "decode": size}, {})
        for slot, status in zip(state.slots, cluster(size), strict=True):
            slot.status = status
        return len(msgspec.msgpack.encode(state.for_storing()))

    assert stored(64) < 2.1 * stored(32)


def test_users_get_every_pair_of_a_small_cluster_and_the_broken_ones_of_a_large():
    assert abridge(cluster(22)) == cluster(22)
    peers = [pair.peer for pair in pairs_with("prefill", 64)]
    one_down = worker("decode-64", pairs_with("prefill", 64, down=peers[-1:]))
    one_up = worker("decode-65", pairs_with("prefill", 64, down=peers[:-1]))
    single = WorkerStatus(id="one", role="decode", state="ready", pairs=pairs_with("prefill", 64))
    whole = [*cluster(64), single, one_down, one_up]
    short = abridge(whole)
    assert sum(len(each.pairs) for each in short) <= MOST_LISTED_PAIRS
    for each in (each for status in short for each in status.schedulers):
        assert len(each.pairs) + each.unlisted_pairs == len(peers)
        assert any(pair.healthy for pair in each.pairs)
    assert [len(w.pairs) + w.unlisted_pairs for w in short] == [len(w.pairs) for w in whole]
    assert [pair.peer for pair in short[-2].pairs if not pair.healthy] == peers[-1:] * DP
