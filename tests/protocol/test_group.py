from msgspec.structs import asdict, replace

from protocol.group import combine, unproven
from protocol.status import PageCounts, PairStatus, WorkerCounters, WorkerStatus


def ranks(name, tp, dp, **fields):
    role = name.split("-")[0]
    first = WorkerStatus(id=name, role=role, state="ready", tp=tp, dp=dp, **fields)
    return [replace(first, pid=rank + 1, dp_rank=rank // tp) for rank in range(tp * dp)]


def test_a_worker_holds_the_sums_of_its_schedulers():
    counts = {"running": 3, "pages": PageCounts(8, 4, 3, 1), "bytes_by_transport": {"shm": 5}}
    status = combine(ranks("decode-0", 2, 2, **counts))
    assert [(rank.id, rank.pid) for rank in status.ranks] == [("decode-0.0", 1), ("decode-0.1", 3)]
    assert (status.pids, status.running) == ([1, 2, 3, 4], 6)
    assert (status.pages, status.bytes_by_transport) == (PageCounts(16, 8, 6, 2), {"shm": 10})


def test_every_declared_counter_is_summed():
    def counters(n):
        zeros = asdict(WorkerCounters())
        return {name: {"shm": n} if zero == {} else n for name, zero in zeros.items()}

    status = combine(ranks("decode-0", 1, 3, **counters(2)))
    assert counters(6).items() <= asdict(status).items()


def test_the_rank_that_knows_why_is_quoted():
    group = ranks("decode-0", 4, 1)
    group[0] = replace(group[0], state="failed", detail="another rank left")
    group[2] = replace(group[2], state="failed", detail="too little memory", fatal=True)
    status = combine(group)
    assert (status.state, status.detail) == ("failed", "rank 2: too little memory")
    assert status.fatal
    group[1], group[2] = group[0], replace(group[2], fatal=False)
    assert combine(group).detail == "rank 0: another rank left; rank 2: too little memory"


def test_a_worker_keeps_its_identity_until_its_last_rank_has_changed_role():
    new, old = ranks("prefill-1", 1, 2)[0], ranks("decode-0", 1, 2)[1]
    status = combine([new, replace(old, state="draining")])
    shown = {(each.id[:8], each.role, each.state) for each in (status, *status.ranks)}
    assert shown == {("decode-0", "decode", "draining")}


def test_on_isolated_rails_only_equal_ranks_must_have_paired():
    decode = [
        replace(rank, pairs=[PairStatus(peer=f"prefill-0.{rank.dp_rank}", healthy=True)])
        for rank in ranks("decode-0", 1, 2)
    ]
    workers = [combine(ranks("prefill-0", 1, 2)), combine(decode)]
    assert not unproven(workers, same_rail=True)
    missing = [(prefill.id, decode.id) for prefill, decode in unproven(workers, same_rail=False)]
    assert missing == [("prefill-0.1", "decode-0.0"), ("prefill-0.0", "decode-0.1")]
