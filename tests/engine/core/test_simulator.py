"""The real dispatcher, schedulers and caches together, on modelled time."""

import asyncio

import pytest

from benchmarks.simulator import clock
from benchmarks.simulator.cluster import Cluster, ClusterShape
from benchmarks.simulator.replay import replay
from benchmarks.simulator.workers import RankConfig
from kvferry.bench.traces import Conversation, Trace, Turn
from kvferry.bench.traces.blocks import Blocks
from tests.engine.core.bare import streams_of_flash, text


def shape(pool_tokens=1 << 20, min_remote_tokens=0, max_num_seqs=256, **more):
    settings = {"min_remote_tokens": min_remote_tokens, "max_num_seqs": max_num_seqs}
    return ClusterShape(RankConfig(streams_of_flash(), pool_tokens, **settings), **more)


def simulate(shape, clients):
    async def main():
        cluster = Cluster(shape)
        return await cluster.serve(clients(cluster))

    return clock.run(main())


def conversation(number):
    lengths = range(30_000 + 999 * number, 50_000, 1000)
    turns = (
        Turn(i, length, 3, Blocks.of(range(-(-length // 64)), 64), pause_s=1.0 + number)
        for i, length in enumerate(lengths)
    )
    return Conversation(str(number), tuple(turns))


TRACE = Trace(tuple(map(conversation, range(4))), timed=False)


@pytest.mark.parametrize(
    "layout", [{}, {"dp": 3, "min_remote_tokens": None}, {"prefill": 0, "decode": 3}], ids=str
)
def test_the_hit_rate_is_near_the_best_and_a_seed_fixes_the_run(layout):
    result, again = (replay(TRACE, shape(**layout), 12, 96, seed=1) for _ in range(2))
    assert result.outcomes == again.outcomes
    assert result.best.rate > 0.7 and result.hit_rate == pytest.approx(result.best.rate, abs=0.02)
    uncached = result.best.prompt_tokens * (1 - result.hit_rate)
    assert sum(result.computed_tokens.values()) == pytest.approx(uncached)


def test_a_short_turn_gets_through_the_whole_cluster_behind_cold_prompts():
    async def clients(cluster):
        history = text(100_000, "history")
        await cluster.complete(history, 1)
        colds = [asyncio.create_task(cluster.complete(text(300_000, i), 1)) for i in range(2)]
        await asyncio.sleep(3)
        short = await cluster.complete(history + text(1000, "turn"), 1)
        return short, await asyncio.gather(*colds)

    short, (first, _) = simulate(shape(), clients)
    step_s = (first.first_token_at - first.sent_at) / 37
    assert short.cached_tokens == 99_840
    assert short.first_token_at - short.sent_at < 2 * step_s


def reasons(shape, *prompts):
    """Why the tokens of the last prompt were computed."""

    async def clients(cluster):
        for prompt in prompts:
            before = cluster.computed_tokens()
            await cluster.complete(prompt, 1)
        counts = cluster.computed_tokens().items()
        return {
            reason: count - before[reason] for reason, count in counts if count > before[reason]
        }

    return simulate(shape, clients)


def test_a_new_conversation_goes_to_the_cache_with_most_room():
    async def clients(cluster):
        for prompt in text(400_000, "large"), text(30_000, "small"):
            await cluster.complete(prompt, 1)
        # These short turns let the router forget which worker has computed more of late.
        for _ in range(200):
            await cluster.complete(text(300, "short"), 1)
        await cluster.complete(text(100_000, "new"), 1)
        return sorted(load.live_tokens // 1000 for load in cluster.dispatcher.registry.prefills)

    assert simulate(shape(prefill=2), clients) == [130, 400]


def test_the_router_says_why_each_token_was_computed():
    first, turn = text(25_601, 0), text(25_601, 0) + text(999, 1)
    assert reasons(shape(), first) == {"new": 25_601}
    assert reasons(shape(), first, turn) == {"new": 1000}
    flush = text(200_000, "flush")
    assert reasons(shape(200_001), first, flush, turn) == {"evicted": 25_600, "new": 1000}
    rewound = first[:12_800] + text(100, 2)
    assert reasons(shape(max_num_seqs=4), first, flush, rewound) == {
        "window_gone": 12_800,
        "new": 100,
    }
    alternating = shape(prefill=2, policy="round-robin")
    assert reasons(alternating, first, turn) == {"other_worker": 25_600, "new": 1000}
