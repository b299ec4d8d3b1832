import itertools

import pytest

from protocol.errors import WireError
from protocol.kv_transfer.head_mapping import peer_kv_groups, plan_routes
from protocol.layout import KVCacheGroup, held_heads

SIZES = (1, 2, 4, 8, 16)


def shard(heads, tp):
    whole = KVCacheGroup(name="kv", heads=heads, layers=1, parts=2, row_bytes=4, rows_per_page=4)
    return peer_kv_groups([whole], tp, [max(1, heads // tp)])


@pytest.mark.parametrize("heads", [1, 2, 8])
def test_each_rank_gets_each_of_its_heads_once_and_the_senders_share_the_work(heads):
    for ours, theirs in itertools.product(SIZES, SIZES):
        routes = plan_routes(shard(heads, ours), ours, shard(heads, theirs), theirs)
        received, load = [[] for _ in range(theirs)], [0] * ours
        for route in routes:
            [(source, target, length)] = route.heads
            assert target == len(received[route.target])
            received[route.target] += held_heads(heads, ours, route.source)[source:][:length]
            load[route.source] += length
        assert received == [list(held_heads(heads, theirs, rank)) for rank in range(theirs)]
        assert max(load) == -(-sum(load) // ours)
        if ours == theirs:
            assert all(route.source == route.target for route in routes)


@pytest.mark.parametrize(("tp", "heads"), [(2, [3]), (3, [2]), (2, []), (4, [0])])
def test_a_peer_whose_heads_do_not_add_up_is_refused(tp, heads):
    with pytest.raises(WireError, match="cannot hold"):
        peer_kv_groups(shard(8, 1), tp, heads)
