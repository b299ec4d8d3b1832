"""The policies alone, and then behind a router."""

import random
from collections import Counter

import pytest

from protocol.status import PageCounts
from router.policy import POLICIES, Demand, Leg, Load, place
from tests.router.simulated import finish, wait_until
from tests.router.test_failures import PATH

PROMPT = Demand(1001, hashes=range(100), block=10)


def prefill(name, **load):
    return Load(name, step_tokens=2048, **load)


def decode(name, partners=("a", "b"), **load):
    return Load(name, max_sequences=100, pool_tokens=100_000, partners=partners, **load)


def chosen_prefill(policy, *prefills):
    legs = place(POLICIES[policy], PROMPT, [decode("d")], prefills)
    return legs and legs[1]


def chosen_decode(policy, *decodes, demand=PROMPT):
    legs = place(POLICIES[policy], demand, decodes, None)
    return legs and legs[0].worker


@pytest.mark.parametrize(("queued", "expected"), [(700, Leg("a", 201)), (900, Leg("b", 1001))])
def test_affinity_is_worth_the_tokens_that_it_saves(queued, expected):
    warm = prefill("a", cached=set(range(80)), tokens=queued)
    assert chosen_prefill("cache-aware", warm, prefill("b")) == expected


def test_prefill_load_is_tokens_and_not_requests():
    few_long, many_short = (
        prefill("a", tokens=3000, sequences=1),
        prefill("b", tokens=90, sequences=9),
    )
    for policy in "least-loaded", "cache-aware":
        assert chosen_prefill(policy, few_long, many_short).worker == "b"


def test_decode_load_is_pages_and_batch_size():
    wide, long = (
        decode("wide", sequences=30, tokens=1000),
        decode("long", sequences=2, tokens=50_000),
    )
    assert chosen_decode("least-loaded", wide, long) == "wide"
    long.tokens = 10_000
    assert chosen_decode("least-loaded", wide, long) == "long"


@pytest.mark.parametrize(("sequences", "expected"), [(3, "warm"), (5, "cold")])
def test_decode_affinity_yields_to_load(sequences, expected):
    warm = decode("warm", cached=set(range(100)), sequences=sequences)
    assert chosen_decode("cache-aware", decode("cold"), warm) == expected


@pytest.mark.parametrize("policy", POLICIES)
def test_no_policy_places_without_room_or_a_proven_pair(policy):
    assert chosen_prefill(policy, prefill("a", tokens=4095))
    assert not chosen_prefill(policy, prefill("a", tokens=4096), prefill("stranger"))
    assert not chosen_decode(policy, decode("d", sequences=100))
    assert not chosen_decode(policy, decode("d", sequences=1, tokens=99_500, pool_is_tight=True))
    assert chosen_decode(policy, decode("d"), demand=Demand(10, sequences=128))
    decodes = [decode("idle", partners=()), decode("busy", partners=("b",), sequences=50)]
    legs = place(POLICIES[policy], PROMPT, decodes, [prefill("a"), prefill("b", tokens=99)])
    assert [leg.worker for leg in legs] == ["busy", "b"]


def shares(cluster, since=0):
    return sorted(Counter(request.prefill for request in cluster.generates[since:]).values())


def random_tokens(length, seed):
    return random.Random(seed).choices(range(10, 250), k=length)


def test_round_robin_takes_turns(simulate):
    cluster, router = simulate(3, 2, policy="round-robin")
    for _ in range(6):
        router.complete("x" * 100)
    assert shares(cluster) == [2, 2, 2]
    assert [len(worker.generates) for worker in cluster.role("decode")] == [3, 3]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_burst_waits_in_the_router_and_spreads_evenly(simulate, policy):
    cluster, router = simulate(prefill=4, policy=policy)
    cluster.hold_prefill = True
    prompts = [random_tokens(1024, seed) for seed in range(64)]
    connection = router.start(PATH, {"prompt": prompts, "max_tokens": 1})
    wait_until(lambda: len(cluster.generates) == 16)
    assert shares(cluster) == [4] * 4  # two steps of 2,048 tokens
    assert router.metric("num_requests_waiting") == 48
    cluster.hold_prefill = False
    assert finish(connection).status == 200
    assert 12 <= shares(cluster)[0] <= shares(cluster)[-1] <= 20


def test_mixed_lengths_spread_by_tokens(simulate):
    cluster, router = simulate(prefill=4, status={"max_num_batched_tokens": 1 << 20})
    prompts = [random_tokens(2000 if i % 4 == 0 else 50, i) for i in range(64)]
    router.complete(prompts, max_tokens=1)
    tokens = Counter()
    for request in cluster.generates:
        tokens[request.prefill] += len(request.prompt)
    assert max(tokens.values()) < 1.25 * tokens.total() / 4


def test_a_hot_prefix_is_reused_but_does_not_pile_up(simulate):
    cluster, router = simulate(prefill=4)
    hot = random_tokens(1024, "hot")
    for i in range(8):
        router.complete(hot + random_tokens(128, i), max_tokens=1)
    assert shares(cluster) == [8]
    reply = router.complete([hot + random_tokens(128, i) for i in range(8, 72)], max_tokens=1)
    # Each cold worker takes its two steps before the warm one has room again.
    assert len(shares(cluster, 8)) == 4
    assert shares(cluster, 8)[0] >= 4
    assert 0.8 < reply.usage.prompt_tokens_details.cached_tokens / reply.usage.prompt_tokens < 0.9


def test_a_salt_keeps_affinity_apart(simulate):
    cluster, router = simulate(prefill=2)
    for salt in "abab":
        router.complete("x" * 1000, extra_body={"cache_salt": salt})
    first, second, third, fourth = (request.prefill for request in cluster.generates)
    assert first == third != second == fourth


def test_each_leg_is_released_when_it_ends(cluster, router):
    cluster.hold_prefill, cluster.hold_after = True, 2
    connection = router.start(PATH, {"prompt": "x" * 100})
    wait_until(lambda: router.metric("charged_tokens", role="prefill") == 100)
    cluster.hold_prefill = False
    wait_until(lambda: router.metric("charged_tokens", role="decode") == 102)
    assert router.metric("charged_tokens", role="prefill") == 0
    cluster.hold_after = None
    assert finish(connection).status == 200


def test_a_tight_pool_holds_requests_back(simulate):
    status = {"kv_cache_tokens": 150, "pages": PageCounts(total=10, held=9)}
    cluster, router = simulate(status=status)
    cluster.hold_after = 1
    connection = router.start(PATH, {"prompt": ["x" * 100, "y" * 100]})
    wait_until(lambda: router.metric("charged_tokens", role="decode") == 101)
    assert router.metric("num_requests_waiting") == 1
    cluster.hold_after = None
    assert finish(connection).status == 200


def test_only_healthy_pairs_get_traffic(simulate):
    cluster, router = simulate(prefill=2, decode=2, policy="round-robin")
    (a, b), (one, two) = cluster.role("prefill"), cluster.role("decode")
    one.unhealthy, two.unhealthy = {a.id, b.id}, {a.id}
    router.settle()
    router.complete(["x"] * 6)
    assert [request.prefill for request in two.generates] == [b.id] * 6


def test_routers_share_a_cluster(simulate):
    cluster, first = simulate(prefill=2, decode=2)
    first.complete("x" * 1000)
    (warm,) = cluster.generates
    second = cluster.add_router()
    cluster.wait_until_connected()
    wait_until(lambda: len(cluster.workers[warm.prefill].watchers) == 2)
    second.settle()
    second.complete("x" * 1000)
    assert [request.prefill for request in cluster.generates] == [warm.prefill] * 2

    cluster.script = lambda request, choice: request.prompt
    cluster.hold_after = 1
    connections = [first.start(PATH, {"prompt": "first", "n": 20})]
    (busy,) = wait_until(lambda: [worker for worker in cluster.role("decode") if worker.active])
    second.settle()
    connections.append(second.start(PATH, {"prompt": ["second"] * 4}))
    wait_until(lambda: len(cluster.generates) == 7)
    assert len(busy.active) == 1
    cluster.hold_after = None
    texts = [{choice["text"] for choice in finish(c).json["choices"]} for c in connections]
    assert texts == [{"first"}, {"second"}]
