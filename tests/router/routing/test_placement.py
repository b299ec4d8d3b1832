"""The policies alone, and then behind a router."""

import random
from collections import Counter

import pytest

from protocol.overtaking import PromptWork
from protocol.prefix import PrefixRule
from protocol.status import PageCounts
from router.routing.load import Demand, Lane, WorkerLoad
from router.routing.policy import POLICIES, Placement, Wait, WorkerShare, place
from tests.router.routing.test_failures import PATH
from tests.router.simulated import finish, wait_until

WINDOWED = PrefixRule(window_blocks=1)
SHARED = Counter(dict.fromkeys(range(100), 100))  # Many prompts have resumed from these.


def prompt(tokens=1001, **more):
    return Demand(tokens, hashes=range((tokens - 1) // 10), block=10, **more)


def prefill(name, **load):
    by_lane = Counter({Lane.SHORT: load.get("tokens", 0)})
    return WorkerLoad(name, step_tokens=2048, **{"by_lane": by_lane} | load)


def reading(tokens):
    """The load of a prefill worker that is computing one long prompt."""
    long_prompts = {"request": PromptWork(tokens, tokens)}
    return {"tokens": tokens, "by_lane": Counter({Lane.LONG: tokens}), "long_prompts": long_prompts}


def decode(name, partners=("a", "b"), min_remote_tokens=0, group=None, **load):
    sizes = {"max_sequences": 100, "pool_tokens": 100_000, "step_tokens": 2048}
    sizes["cache_tokens"] = sizes["pool_tokens"]
    load |= {"partners": partners, "min_remote_tokens": min_remote_tokens}
    return WorkerLoad(name, group or name, **sizes | load)


def chosen_prefill(policy, *prefills, demand=None, closed=()):
    placed = place(POLICIES[policy], demand or prompt(), [decode("d")], prefills, closed)
    return placed.prefill if isinstance(placed, Placement) else placed


def chosen_decode(policy, *decodes):
    placed = place(POLICIES[policy], prompt(), decodes, [prefill("a")])
    return placed if isinstance(placed, Wait) else placed.decode.worker


@pytest.mark.parametrize(
    ("queued", "expected"), [(700, WorkerShare("a", 201)), (900, WorkerShare("b", 1001))]
)
def test_a_shared_prefix_is_worth_the_tokens_that_it_saves(queued, expected):
    warm = prefill("a", cached=set(range(80)), resumed=SHARED, tokens=queued)
    assert chosen_prefill("cache-aware", warm, prefill("b")) == expected


def test_a_conversation_stays_with_its_history_behind_a_cold_prompt():
    busy = reading(300_000) | {"recent_tokens": 600_000}
    warm = prefill("a", cached=set(range(10_000)), **busy)
    turn = prompt(101_001)
    assert chosen_prefill("cache-aware", warm, prefill("b"), demand=turn) == WorkerShare("a", 1001)


def test_a_prefix_whose_window_is_gone_draws_no_prompt():
    gone = prefill("a", cached=set(range(100)))
    shorter = prefill("b", cached=set(range(50)), windows={29, 70})
    placed = chosen_prefill("cache-aware", gone, shorter, demand=prompt(rule=WINDOWED))
    assert placed == WorkerShare("b", 701)


def test_a_prefill_worker_is_charged_only_for_what_it_cannot_fetch():
    def charged(least=256, rail=None, avoid=None):
        demand = prompt(avoid=avoid)
        demand.find_holders({None: [decode("holder", cached=set(range(90)))]}, but=demand.avoid)
        own = prefill("a", cached=set(range(10)), min_fetch_tokens=least, rail=rail)
        return chosen_prefill("cache-aware", own, demand=demand).uncached_tokens

    assert charged() == charged(least=800) == 101
    assert charged(least=801) == charged(least=None) == 901
    assert charged(rail=1) == charged(avoid="holder") == 901


GAPPED = set(range(100)) - {10}  # A binary search jumps over this gap.


def test_blocks_behind_a_gap_are_no_hit():
    gapped, whole = prefill("a", cached=GAPPED), prefill("b", cached=set(range(40)))
    assert prompt().estimate([gapped]).cached(gapped) == 1000
    assert chosen_prefill("cache-aware", gapped) == WorkerShare("a", 901)
    assert chosen_prefill("cache-aware", gapped, whole) == WorkerShare("b", 601)
    assert prompt().best_hit([gapped, whole]).tokens == 400
    decodes = decode("gapped", cached=GAPPED), decode("whole", cached=whole.cached)
    assert chosen_decode("cache-aware", *decodes) == "whole"


@pytest.mark.parametrize("rule", [PrefixRule(), WINDOWED, PrefixRule(0, 2, full_attention=False)])
def test_an_estimate_is_exact_without_gaps_and_never_too_short(rule):
    draws = random.Random(0)
    for gaps in [0, 2] * 200:
        blocks = set(range(draws.randint(0, 100))) - set(draws.sample(range(100), gaps))
        load = prefill("a", cached=blocks, windows=set(draws.sample(range(100), 30)))
        demand = prompt(rule=rule)
        exact, estimate = demand.match(load), demand.estimate([load]).match(load)
        assert estimate.blocks >= exact.blocks and estimate.hit >= exact.hit
        assert gaps or estimate == exact


def test_only_the_chosen_workers_are_matched_block_by_block():
    class Counting(set):
        lookups = 0

        def __contains__(self, block_hash):
            self.lookups += 1
            return super().__contains__(block_hash)

    best, other = Counting(range(90)), Counting(range(80))
    chosen_prefill("cache-aware", prefill("a", cached=other), prefill("b", cached=best))
    assert other.lookups < 10 and best.lookups > 90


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


def test_without_prefill_workers_a_history_outweighs_more_load():
    warm = decode("warm", cached=set(range(100)), sequences=30)
    placed = place(POLICIES["cache-aware"], prompt(), [decode("cold"), warm], None)
    assert placed == Placement(WorkerShare("warm", 1), local_tokens=1)


@pytest.mark.parametrize("policy", POLICIES)
def test_no_policy_places_without_room_or_a_proven_pair(policy):
    assert chosen_prefill(policy, prefill("a", tokens=4095)) == WorkerShare("a", 1001)
    assert chosen_prefill(policy, prefill("a", tokens=4096), prefill("stranger")) is Lane.SHORT
    assert chosen_decode(policy, decode("d", requests=100)) is Wait.FULL
    tight = decode("d", requests=1, tokens=99_500, pool_is_tight=True)
    assert chosen_decode(policy, tight) is Wait.FULL
    assert chosen_decode(policy, decode("d", requests=1, sequences=128)) == "d"
    decodes = [decode("idle", partners=()), decode("busy", partners=("b",), sequences=50)]
    placed = place(POLICIES[policy], prompt(), decodes, [prefill("a"), prefill("b", tokens=99)])
    assert (placed.decode.worker, placed.prefill.worker) == ("busy", "b")


def test_the_lanes_do_not_take_each_other_s_room():
    def chosen(length, closed=(), **load):
        placed = chosen_prefill(
            "cache-aware", prefill("a", **load), demand=prompt(length), closed=closed
        )
        return getattr(placed, "uncached_tokens", placed)

    assert chosen(5001, **reading(9000)) is chosen(5001, closed={Lane.LONG}) is Lane.LONG
    assert chosen(5001, **reading(300_000)) == chosen(5001, tokens=9000) == 5001
    assert chosen(1001, closed={Lane.LONG}, **reading(9000)) == 1001
    assert chosen(1001, tokens=9000) is Lane.SHORT
    assert chosen(1001, closed={Lane.SHORT}, tokens=90_000, cached=set(range(90))) == 101


HISTORY = set(range(10_000))


@pytest.mark.parametrize(
    ("here", "there", "new_tokens", "local"),
    [
        ({}, {}, 1001, True),
        ({"sequences": 1}, {}, 1001, False),
        ({"sequences": 1}, {"tokens": 3000}, 1001, True),
        ({"sequences": 8}, {"tokens": 3000}, 1001, False),
        ({"sequences": 8}, {"cached": set()}, 1001, True),
        ({"local_tokens": 2000}, {}, 1001, False),
        ({"windows": set()}, {}, 1001, False),
        ({}, {}, 3001, False),
        ({}, {"cached": set()}, 3001, True),
        ({"sequences": 30}, reading(300_000), 1001, False),
        ({"sequences": 30}, reading(300_000) | {"overtaken": 25_000}, 1001, True),
        ({"min_remote_tokens": 0}, {}, 1001, False),
    ],
    ids=[
        *("idle", "an answer runs", "the prefill worker has a queue", "many answers run"),
        *("the prefill worker lacks the history", "a prompt waits here", "its window is gone"),
        *("several steps", "several steps, and only it has the history", "it may overtake"),
        *("no more may overtake", "the setting decides"),
    ],
)
def test_cost_decides_where_a_turn_is_computed(here, there, new_tokens, local):
    warm = {"cached": HISTORY, "windows": HISTORY}
    decodes = [decode("d", **warm | {"min_remote_tokens": None} | here)]
    turn = prompt(100_000 + new_tokens, rule=WINDOWED)
    placed = place(POLICIES["cache-aware"], turn, decodes, [prefill("a", **warm | there)])
    assert placed.local_tokens == (new_tokens if local else 0)
    assert placed.prefill.worker == "a"


def test_answers_on_the_other_ranks_of_a_worker_count_against_computing_there():
    idle = decode("d.0", min_remote_tokens=None, group="d")
    for group, local_tokens in ("d", 0), ("e", 1001):
        decodes = [idle, decode("busy", min_remote_tokens=None, group=group, sequences=5)]
        placed = place(POLICIES["cache-aware"], prompt(), decodes, [prefill("a")])
        assert (placed.decode.worker, placed.local_tokens) == ("d.0", local_tokens)


def shares(cluster, since=0):
    return sorted(Counter(request.prefill for request in cluster.generates[since:]).values())


def random_tokens(length, seed):
    return random.Random(seed).choices(range(10, 250), k=length)


def start_held(cluster, router, prompts):
    """No prompt ends before the router has seen the last, so placement cannot depend on timing."""
    cluster.hold_prefill, total = True, len(cluster.generates) + len(prompts)
    connection = router.start(PATH, {"prompt": prompts, "max_tokens": 1})
    wait_until(lambda: router.metric("num_requests_waiting") + len(cluster.generates) == total)
    return connection


def test_round_robin_takes_turns(simulate):
    cluster, router = simulate(3, 2, policy="round-robin")
    for _ in range(6):
        router.complete("x" * 100)
    assert shares(cluster) == [2, 2, 2]
    assert [len(worker.generates) for worker in cluster.role("decode")] == [3, 3]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_burst_waits_in_the_router_and_spreads_evenly(simulate, policy):
    cluster, router = simulate(prefill=4, policy=policy)
    connection = start_held(cluster, router, [random_tokens(1024, seed) for seed in range(64)])
    assert shares(cluster) == [4] * 4  # two steps of 2,048 tokens
    cluster.hold_prefill = False
    assert finish(connection).status == 200
    assert 12 <= shares(cluster)[0] <= shares(cluster)[-1] <= 20


def test_mixed_lengths_spread_by_tokens(simulate):
    cluster, router = simulate(prefill=4, status={"max_num_batched_tokens": 1 << 20})
    prompts = [random_tokens(2000 if i % 4 == 0 else 50, i) for i in range(64)]
    connection = start_held(cluster, router, prompts)
    cluster.hold_prefill = False
    assert finish(connection).status == 200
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
    prompts = [hot + random_tokens(128, i) for i in range(8, 72)]
    connection = start_held(cluster, router, prompts)
    *cold, warm = shares(cluster, 8)
    assert cold == [4] * 3 and warm > 32  # Each cold worker takes two steps of 2,048 tokens.
    cluster.hold_prefill = False
    usage = finish(connection).json["usage"]
    assert 0.8 < usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"] < 0.9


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


def test_a_short_turn_passes_the_cold_prompts_that_wait_in_the_router(simulate):
    cluster, router = simulate(status={"max_num_batched_tokens": 100})
    cluster.hold_prefill = True
    cold = router.start(PATH, {"prompt": [random_tokens(1000, seed) for seed in range(3)]})
    wait_until(lambda: router.metric("num_requests_waiting") == 2)
    short = router.start(PATH, {"prompt": "x" * 50})
    wait_until(lambda: len(cluster.generates) == 2)
    assert [len(request.prompt) for request in cluster.generates] == [1000, 50]
    cluster.hold_prefill = False
    assert finish(cold).status == finish(short).status == 200


def test_many_choices_neither_wait_for_an_empty_batch_nor_fill_one(simulate):
    cluster, router = simulate(status={"max_num_seqs": 64})
    cluster.hold_after, connections = 1, []
    for n in 1, 64, 1:
        connections.append(router.start(PATH, {"prompt": "x", "n": n}))
        wait_until(lambda: len(cluster.generates) == len(connections))
    cluster.hold_after = None
    assert [len(finish(c).json["choices"]) for c in connections] == [1, 64, 1]


def test_a_prompt_left_to_the_decode_worker_is_not_charged_to_the_prefill_worker(simulate):
    cluster, router = simulate(status={"min_remote_tokens": None})
    cluster.hold_prefill = True
    connection = router.start(PATH, {"prompt": ["x" * 100, "y" * 300]})
    wait_until(lambda: len(cluster.generates) == 2)
    assert [request.min_remote_tokens for request in cluster.generates] == [200, 0]
    assert router.metric("charged_tokens", role="prefill") == 300
    cluster.hold_prefill = False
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
