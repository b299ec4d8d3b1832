"""The real dispatcher, schedulers and caches together, on modelled time."""

import asyncio
from dataclasses import replace

import pytest

from benchmarks.simulator import clock
from benchmarks.simulator.cluster import Cluster, ClusterShape
from benchmarks.simulator.memory import ANSWER_TOKEN
from benchmarks.simulator.replay import replay
from benchmarks.simulator.workers import RankConfig
from kvferry.bench.traces import Conversation, Trace, Turn
from kvferry.bench.traces.blocks import Blocks
from protocol.config import ReuseConfig
from tests.engine.core.bare import kv_groups_of_flash, text


def shape(pool_tokens=1 << 20, min_remote_tokens=0, max_num_seqs=256, fetch=False, **more):
    settings = {"min_remote_tokens": min_remote_tokens, "max_num_seqs": max_num_seqs}
    settings["reuse"] = ReuseConfig(kv_fetch=fetch)
    return ClusterShape(RankConfig(kv_groups_of_flash(), pool_tokens, **settings), **more)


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
    "layout",
    [{}, {"dp": 3, "min_remote_tokens": None, "fetch": True}, {"prefill": 0, "decode": 3}],
    ids=str,
)
def test_the_hit_rate_is_near_the_best_and_a_seed_fixes_the_run(layout):
    result, again = (replay(TRACE, shape(**layout), 12, 96, seed=1) for _ in range(2))
    assert result.outcomes == again.outcomes
    assert result.best.rate > 0.7 and result.hit_rate == pytest.approx(result.best.rate, abs=0.02)
    uncached = result.best.prompt_tokens * (1 - result.hit_rate)
    assert sum(result.computed_tokens.values()) == pytest.approx(uncached)


@pytest.mark.parametrize("min_remote_tokens", [0, None])
@pytest.mark.parametrize("step_tokens", [8192, 512], ids=["gpu", "cpu"])
def test_short_prompts_get_through_the_whole_cluster_behind_long_ones(
    min_remote_tokens, step_tokens
):
    async def clients(cluster):
        def start(prompt, max_tokens=1):
            return asyncio.create_task(cluster.complete(prompt, max_tokens))

        histories = [text(50_000, seed) for seed in range(2)]
        await asyncio.gather(*map(start, histories))
        # With these answers running, the decode worker is no cheap place for a prompt.
        others = [start(text(20, seed), max_tokens=400) for seed in range(40)]
        others += [start(text(300_000, seed)) for seed in "ab"]
        await asyncio.sleep(2)
        others.append(start(histories[0] + text(20_000, "too long to overtake")))
        short = await asyncio.gather(start(text(1000, "new")), start(histories[1] + text(1000, 0)))
        return short, (await asyncio.gather(*others))[40]

    rank = RankConfig(kv_groups_of_flash(), 1 << 20, 64, step_tokens, min_remote_tokens)
    short, long = simulate(ClusterShape(rank), clients)
    step_s = (long.first_token_at - long.sent_at) * step_tokens / 300_000
    assert [outcome.cached_tokens for outcome in short] == [0, 49_920]
    own_steps = 2200 // step_tokens
    assert all(o.first_token_at - o.sent_at < (2 + own_steps) * step_s for o in short)


def test_a_conversation_counts_once_although_it_resumes_after_its_answers():
    async def clients(cluster):
        history = text(5000, "history")
        for turn in range(3):
            await cluster.complete(history := history + text(1000, turn), 300)
            history += [ANSWER_TOKEN] * 300
        return cluster.dispatcher.registry.decodes[0].live_tokens

    assert simulate(shape(prefill=0), clients) == 5000 + 3 * 1000 + 2 * 300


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
    fetching = shape(prefill=2, policy="round-robin", fetch=True)
    assert reasons(fetching, first, turn) == {"new": 1000}


def test_a_host_tier_makes_up_for_pools_that_are_far_too_small():
    small = shape(100_000, max_num_seqs=2, fetch=True)
    tiered = replace(small, rank=replace(small.rank, kv_offloading_tokens=1 << 20))
    without, result = (replay(TRACE, each, 12, 96, seed=1) for each in (small, tiered))
    assert without.hit_rate < 0.5 and 1 - result.hit_rate < 1.1 * (1 - result.best.rate)


@pytest.mark.parametrize("prefill", [0, 1])
def test_answers_leave_a_draining_worker_with_their_kv_and_then_its_conversations(prefill):
    async def clients(cluster):
        first = cluster.workers[-1]
        await cluster.complete(history := text(30_000, "history"), 1000)
        streams = [cluster.complete(text(20_000, seed), 3000) for seed in range(12)]
        streams = list(map(asyncio.create_task, streams))
        await asyncio.sleep(25)
        cluster.start("decode")
        began, computed = clock.now(), cluster.total("prompt_tokens_computed")
        await cluster.drain(first)
        assert clock.now() - began < 20 and not any(stream.done() for stream in streams)
        assert {(await stream).output_tokens for stream in streams} == {3000}
        assert cluster.total("prompt_tokens_computed") - computed <= 12 * 2 * 256
        return await cluster.complete(history + [ANSWER_TOKEN] * 1000, 1)

    turn = simulate(shape(prefill=prefill, fetch=True, drain_grace_s=20), clients)
    assert turn.cached_tokens == 30_976
